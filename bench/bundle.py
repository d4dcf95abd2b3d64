"""Builds the benchmarks into one relocatable folder, for a host that has only Python.

bench-bundle/
  run        runs everything and writes the report
  bin/       gpu_bench and cpu_bench
  lib/       liballfold.so.1, which can be swapped, Google Benchmark and perhaps NCCL
  bench/     the Python scripts
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

_SOURCES = Path(__file__).absolute().parent
_ROOT = _SOURCES.parent
_NOT_BUNDLED = ("bench_test", "bundle", "tcp")
_WHEELS = _SOURCES / "gpu/engines/requirements.txt"
_PLATFORM = (
    "--python-version=3.12 --platform=manylinux_2_28_x86_64 --platform=manylinux_2_34_x86_64"
)
_HEADERS = (
    "flashinfer/data/include/",
    "sglang/kernels/jit/csrc/distributed/custom_all_reduce.cuh",
    "sglang/kernels/jit/include/",
    "tvm_ffi/include/",
)
_RUN = """#!/usr/bin/env python3
import sys
from pathlib import Path

sys.dont_write_bytecode = True
from bench.run import main

sys.exit(main(Path(__file__).resolve().parent, sys.argv[1:]))
"""


def _fetch_engines() -> Path:
    """Returns a folder with the wheels' headers, which is kept in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "allfold")
    folder = cache / f"engines-{hashlib.sha256(_WHEELS.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            pip += ["--only-binary=:all:", *_PLATFORM.split()]
            subprocess.check_call([*pip, "-r", _WHEELS, "-d", scratch])
            for path in Path(scratch).glob("*.whl"):
                with zipfile.ZipFile(path) as wheel:
                    headers = [name for name in wheel.namelist() if name.startswith(_HEADERS)]
                    wheel.extractall(f"{scratch}/unpacked", headers)
            Path(scratch, "unpacked").rename(folder)
    return folder


def _engine_versions() -> dict[str, str]:
    pins = dict(re.findall(r"^(\S+)==(\S+)", _WHEELS.read_text(), re.MULTILINE))
    flashinfer = pins["flashinfer-python"]
    return {
        "flashinfer": f"vLLM's and TensorRT-LLM's kernels in FlashInfer {flashinfer}",
        "sglang": f"SGLang {pins['sglang']}",
    }


def _libraries(program: Path) -> dict[str, str]:
    """Returns where the program finds the libraries that a host will not have."""
    lines = map(str.split, subprocess.check_output(["ldd", program], text=True).splitlines())
    found = {line[0]: line[2] for line in lines if line[1:2] == ["=>"]}
    # The pinned compiler's C++ runtime is among them, since it is newer than many a host's.
    return {name: path for name, path in found.items() if not path.startswith(("/lib", "/usr/lib"))}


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
            subprocess.check_call(["strip", "--strip-debug", path, "-o", folder / "lib" / name])
    for script in _SOURCES.glob("*.py"):
        if script.stem not in _NOT_BUNDLED:
            shutil.copyfile(script, folder / "bench" / script.name)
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
    parser.add_argument("--no-peers", action="store_true", help="leave out the engines' kernels")
    parser.add_argument("--nccl", type=Path, help="a libnccl.so.2, or its .xz, to put in")
    flags, bazel_flags = parser.parse_known_args(arguments)
    if flags.nccl and not flags.nccl.is_file():
        parser.error(f"there is no file {flags.nccl}")

    packages = {"gpu_bench": "bench/gpu", "cpu_bench": "bench/cpu"}
    versions = {}
    if not flags.no_peers:
        packages["gpu_bench"] = "bench/gpu/engines"
        versions = _engine_versions()
        bazel_flags.append(f"--repo_env=ENGINE_HEADERS={_fetch_engines()}")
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
