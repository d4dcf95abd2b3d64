"""What the header and the shared library ask of a program, and what they give it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HEADER = Path("capi/allfold.h")
LIBRARY = Path("capi/liballfold.so.1").resolve()


def run(*command: str | Path, env: dict[str, str] | None = None) -> str:
    result = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def dynamic_entries(tag: str) -> list[str]:
    return re.findall(rf"\({tag}\)\s+(.*)", run("readelf", "--dynamic", "--wide", LIBRARY))


@pytest.mark.parametrize("standard", ["c99", "c17", "c++11", "c++20"])
def test_header_compiles_alone(standard: str) -> None:
    language = "c++" if "++" in standard else "c"
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("gcc", "-x", language, f"-std={standard}", "-fsyntax-only", *warnings, HEADER)


def test_exports_are_the_headers_functions_with_versions() -> None:
    declared = set(re.findall(r"\b(allfold_\w+)\(", run("gcc", "-E", "-P", "-x", "c", HEADER)))
    assert "allfold_comm_all_reduce" in declared
    symbols = [line.split() for line in run("nm", "-D", "--defined-only", LIBRARY).splitlines()]
    # An absolute symbol is the name of a version.
    exported = {name for _, kind, name in symbols if kind != "A"}
    assert {re.sub(r"@@ALLFOLD_1\.\d+$", "", name) for name in exported} == declared
    assert not exported & declared


def test_no_function_slips_into_the_first_version() -> None:
    # Its wildcard takes any function that allfold.map does not list, and then the dynamic linker
    # would start a program that needs that function on a library that lacks it.
    assert run("nm", "-D", "--defined-only", LIBRARY).count("@@ALLFOLD_1.0\n") == 68


def test_needs_only_the_c_library() -> None:
    needed = dynamic_entries("NEEDED")
    assert any("[libc.so.6]" in entry for entry in needed)
    glibc = re.compile(r"\[(lib(c|m|dl|rt|pthread)\.so|ld-linux)")
    assert [entry for entry in needed if not glibc.search(entry)] == []
    assert dynamic_entries("RUNPATH") + dynamic_entries("RPATH") == []


def test_has_its_soname_and_stays_loaded() -> None:
    assert "[liballfold.so.1]" in dynamic_entries("SONAME")[0]
    assert "NODELETE" in dynamic_entries("FLAGS_1")[0]


def test_works_where_the_driver_does_not_load(tmp_path: Path) -> None:
    # The dynamic linker stops at this file, so it hides a real driver too.
    (tmp_path / "libcuda.so.1").write_text("not a library")
    script = f"""
import ctypes
library = ctypes.CDLL({str(LIBRARY)!r})
library.allfold_report_get_text.restype = ctypes.c_char_p
report = ctypes.c_void_p()
assert library.allfold_device_count() == 0
assert not library.allfold_report_new(ctypes.byref(report))
print(library.allfold_report_get_text(report).decode())
"""
    text = run(sys.executable, "-c", script, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert "CUDA driver: none" in text
    assert "GPUs: none (no CUDA driver was found)" in text


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
