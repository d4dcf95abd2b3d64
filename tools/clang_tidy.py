"""Runs clang-tidy on C, C++ and CUDA files, with the flags that Bazel compiles them with."""

import itertools
import json
import os
import re
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tools.sources import ROOT


class _Unit(NamedTuple):
    """Files that Bazel compiles as one, and their macros, instruction sets and include folders."""

    files: list[Path]
    flags: list[str]


def _own_flags(arguments: Sequence[str]) -> list[str]:
    kept = [a for a in arguments if a.startswith(("-D", "-m", "-Wno-")) and "__" not in a[:4]]
    for option, folder in itertools.pairwise(arguments):
        if option == "-isystem" and not folder.startswith("external/"):
            kept.append("-I" + folder)
    return [flag for flag in kept if flag != "-DNDEBUG"]


def _units(files: Sequence[Path]) -> list[_Unit]:
    """Returns units that hold each of the files once, the largest first."""
    patterns = " + ".join(sorted({f"//{file.parts[0]}/..." for file in files}))
    query = f'mnemonic("CppCompile|CudaCompile|FileWrite", {patterns})'
    command = ["bazel", "aquery", "--keep_going", "--output=jsonproto", "--noinclude_artifacts"]
    command += ["--include_file_write_contents", query]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    graph = json.loads(output or "{}")
    labels = {target["id"]: target["label"] for target in graph.get("targets", [])}
    joined, compiled = {}, {}
    for action in graph.get("actions", []):
        if arguments := action.get("arguments"):
            source = re.sub(r"^bazel-out/[^/]+/bin/", "", arguments[arguments.index("-c") + 1])
            compiled[source] = _own_flags(arguments)
        else:  # What joined_sources writes.
            source = labels[action["targetId"]].lstrip("@/").replace(":", "/") + ".cc"
            joined[source] = re.findall(r'#include "(.+\.cc)"', action.get("fileContents", ""))
    units, left = [], set(files)
    for source, flags in compiled.items():
        if own := [file for file in map(Path, joined.get(source, [source])) if file in left]:
            units.append(_Unit(own, flags))
            left -= set(own)
    # A file that has no target yet is still checked, with the common flags alone.
    units += [_Unit([file], []) for file in sorted(left)]
    return sorted(units, key=lambda unit: -len(unit.files))


def _cuda_root() -> Path:
    root = Path(os.environ["CUDA_PATH"])
    # conda-forge has the toolkit's usual layout one level further down.
    return next((nvvm.parent for nvvm in root.glob("targets/*/nvvm")), root)


def _common_flags(stubs: Path) -> list[str]:
    tools, toolkit = Path(os.environ["ALLFOLD_TOOLS"]), _cuda_root() / "include"
    compiler = os.environ["CXX"]
    machine = subprocess.check_output([compiler, "-dumpmachine"], text=True).strip()
    libgcc = subprocess.check_output([compiler, "-print-libgcc-file-name"], text=True).strip()
    sysroot = subprocess.check_output([compiler, "-print-sysroot"], text=True).strip()
    # clang's CUDA prelude includes this header of cuRAND, which a minimal toolkit lacks.
    (stubs / "curand_mtgp32_kernel.h").touch()
    jdk = tools / "lib/jvm/include"
    python = sysconfig.get_path("include")
    system = [toolkit, toolkit / "cccl", tools / "include", python, jdk, jdk / "linux", stubs]
    return [
        f"--target={machine}",
        f"--gcc-install-dir={Path(libgcc).parent}",
        f"--sysroot={sysroot or '/'}",
        *["-I.", "-Icapi", "-Wall", "-Wextra", "-Wno-unknown-warning-option"],
        # g++ 12 and nvcc have no such warning for designated initializers.
        "-Wno-missing-designated-field-initializers",
        *(f"-isystem{folder}" for folder in system),
    ]


def _language_flags(file: Path) -> list[str]:
    if file.suffix == ".c":
        return ["-std=gnu17"]
    flags = ["-std=c++20"]
    if file.suffix in (".h", ".cuh"):
        flags += ["-Wno-pragma-once-outside-header", "-Wno-unused"]
    if file.suffix not in (".cu", ".cuh"):
        return [*flags, "-xc++"]
    # The host pass parses device functions too, but for what __CUDA_ARCH__ guards.
    flags += ["-xcuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]
    return [*flags, f"--cuda-path={_cuda_root()}"]


def _prefix(unit: _Unit) -> str | None:
    """Returns the header to precompile for a unit. That saves half of the time."""
    if unit.files[0].suffix != ".cc" or any(flag.startswith("-m") for flag in unit.flags):
        return None
    tests = any(file.stem.endswith("_test") for file in unit.files)
    return "test_headers.h" if tests else "standard_headers.h"


def check(files: Sequence[Path]) -> bool:
    """Checks the files, and the project's headers that they include, on every core."""
    if not files:
        return True
    units = _units(files)
    # Huge pages for the heap save a sixth of the time, where the kernel grants them on request.
    env = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"} | os.environ

    def run(*command: str, report: bool = True) -> bool:
        done = subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, text=True, check=False
        )
        if done.returncode != 0 and report:
            print(done.stdout or done.stderr, end="", flush=True)
        return done.returncode == 0

    with tempfile.TemporaryDirectory() as folder:
        common = _common_flags(Path(folder))

        def precompile(prefix: str) -> bool:
            flags = [*common, "-std=c++20", "-fpch-instantiate-templates", "-xc++-header"]
            return run("clang-22", *flags, f"bazel/{prefix}", "-o", f"{folder}/{prefix}.pch")

        def check_unit(unit: _Unit) -> bool:
            flags = ["--", *common, *_language_flags(unit.files[0]), *unit.flags]
            if prefix := _prefix(unit):
                flags += ["-include-pch", f"{folder}/{prefix}.pch"]
            # One text, since some checks pass over included files. Only if it has a finding are the
            # files read one by one, for their own line numbers.
            if len(unit.files) > 1:
                text = Path(folder, str(unit.files[0]).replace("/", "_"))
                text.write_text("".join((ROOT / file).read_text() for file in unit.files))
                options = ["--config-file=.clang-tidy", "--checks=-readability-duplicate-include"]
                if run("clang-tidy", *options, str(text), *flags, report=False):
                    return True
            results = [run("clang-tidy", "--quiet", str(file), *flags) for file in unit.files]
            return all(results)

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            if not all(pool.map(precompile, filter(None, set(map(_prefix, units))))):
                return False
            return all(list(pool.map(check_unit, units)))
