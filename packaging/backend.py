"""The PEP 517 back end, which lets pip install from a checkout or a git URL through ./dev dist."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from contents import read_version

_ROOT = Path(__file__).resolve().parent.parent


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    settings = config_settings or {}
    if unknown := sorted(settings.keys() - {"cuda-archs"}):
        raise ValueError(f"allfold has no build setting {unknown[0]}; it has only cuda-archs")
    flags = [f"--{name}={value}" for name, value in settings.items()]
    # pip isolates this interpreter through PYTHONPATH, which must not reach the pinned one.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        command = [str(_ROOT / "dev"), "dist", "--clean", f"--output={folder}", *flags, "wheel"]
        subprocess.run(command, env=env, check=True)
        (wheel,) = Path(folder).iterdir()
        shutil.copyfile(wheel, Path(wheel_directory, wheel.name))
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: dict[str, str] | None = None) -> str:
    version = read_version(_ROOT / "capi/allfold.h")
    stem = f"allfold-{version}"
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=_ROOT, text=True)
    metadata = f"Metadata-Version: 2.1\nName: allfold\nVersion: {version}\n".encode()
    with tarfile.open(Path(sdist_directory, f"{stem}.tar.gz"), "w:gz") as archive:
        for file in filter(None, files.split("\0")):
            archive.add(_ROOT / file, f"{stem}/{file}")
        entry = tarfile.TarInfo(f"{stem}/PKG-INFO")
        entry.size = len(metadata)
        archive.addfile(entry, io.BytesIO(metadata))
    return f"{stem}.tar.gz"
