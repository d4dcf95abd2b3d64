"""Builds the benchmarks into one relocatable folder, for a host that has only Python.

bench-bundle/
  run        runs everything and writes the report
  bin/       gpu_bench and cpu_bench
  lib/       liballfold.so.1, which can be swapped, Google Benchmark and perhaps NCCL
  bench/     the Python scripts
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

_SOURCES = Path(__file__).absolute().parent
_ROOT = _SOURCES.parent
_SCRIPTS = ("__init__", "gloo", "plot", "report", "results", "run", "targets")
_FLASHINFER = "0.7.8"
_FLASHINFER_SHA256 = "6892a80a909c4a3b6f9b20ca60e7d748477f79432873c78d8383ae3eace8923b"
_FLASHINFER_INCLUDE = "flashinfer/data/include"
_RUN = """#!/usr/bin/env python3
import sys
from pathlib import Path

sys.dont_write_bytecode = True
from bench.run import main

sys.exit(main(Path(__file__).resolve().parent, sys.argv[1:]))
"""


def _fetch_flashinfer() -> Path:
    """Returns the wheel's include folder, which is kept in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "allfold")
    folder = cache / f"flashinfer-{_FLASHINFER}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pin = Path(scratch, "requirements.txt")
            pin.write_text(f"flashinfer-python=={_FLASHINFER} --hash=sha256:{_FLASHINFER_SHA256}\n")
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.check_call([*pip, "--only-binary=:all:", "-r", pin, "-d", scratch])
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                headers = [n for n in wheel.namelist() if n.startswith(_FLASHINFER_INCLUDE)]
                wheel.extractall(f"{scratch}/unpacked", headers)
            Path(scratch, "unpacked").rename(folder)
    return folder / _FLASHINFER_INCLUDE


def _libraries(program: Path) -> dict[str, str]:
    """Returns where the program finds the libraries that a host will not have."""
    lines = map(str.split, subprocess.check_output(["ldd", program], text=True).splitlines())
    return {line[0]: line[2] for line in lines if line[0].startswith(("liballfold", "libbench"))}


def assemble(folder: Path, programs: Sequence[Path]) -> None:
    """Fills `folder` from the built programs."""
    for name in ("bin", "lib", "bench"):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir(parents=True)
    for program in programs:
        copy = folder / "bin" / program.name
        subprocess.check_call(["strip", program, "-o", copy])
        copy.chmod(0o755)
        subprocess.check_call(["patchelf", "--set-rpath", "$ORIGIN/../lib", copy])
        for name, path in _libraries(program.resolve()).items():
            shutil.copyfile(path, folder / "lib" / name)
    for name in _SCRIPTS:
        shutil.copyfile(_SOURCES / f"{name}.py", folder / "bench" / f"{name}.py")
    (folder / "run").write_text(_RUN)
    (folder / "run").chmod(0o755)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="./dev bench-bundle",
        description=__doc__,
        epilog="Other flags go to Bazel.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out vLLM and TensorRT-LLM")
    parser.add_argument("--nccl", type=Path, help="a libnccl.so.2, or its .xz, to put in")
    flags, bazel_flags = parser.parse_known_args(arguments)
    if flags.nccl and not flags.nccl.is_file():
        parser.error(f"there is no file {flags.nccl}")

    packages = {"gpu_bench": "bench/gpu", "cpu_bench": "bench/cpu"}
    versions = {}
    if not flags.no_peers:
        packages["gpu_bench"] = "bench/gpu/flashinfer"
        versions["flashinfer"] = f"vLLM's and TensorRT-LLM's kernels in FlashInfer {_FLASHINFER}"
        bazel_flags.append(f"--repo_env=FLASHINFER_INCLUDE={_fetch_flashinfer()}")
    labels = [f"//{package}:{name}" for name, package in packages.items()]
    if subprocess.call(["bazel", "build", "--show_result=0", *bazel_flags, *labels], cwd=_ROOT):
        return 1

    folder = _ROOT / "bench-bundle"
    assemble(folder, [_ROOT / "bazel-bin" / package / name for name, package in packages.items()])
    (folder / "versions.json").write_text(json.dumps(versions))
    if flags.nccl:
        name = "libnccl.so.2.xz" if flags.nccl.suffix == ".xz" else "libnccl.so.2"
        shutil.copyfile(flags.nccl, folder / "lib" / name)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"bench-bundle: {size / 2**20:.1f} MiB; see bench-bundle/run --help")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
