"""Runs the program of docs/go.md in a new module, and finds its other snippets in the examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def blocks(language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", Path("docs/go.md").read_text(), re.DOTALL)


def test_the_first_program_runs_in_a_new_module(tmp_path: Path) -> None:
    prefix, module = tmp_path / "prefix", tmp_path / "hello"
    for name, source in {
        "bin/allfold": "cli/allfold",
        "include/allfold.h": "capi/allfold.h",
        "lib/liballfold.so": "capi/liballfold.so.1",
        "lib/liballfold.so.1": "capi/liballfold.so.1",
    }.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).symlink_to(Path(source).absolute())
    (prefix / "lib/pkgconfig").mkdir()
    (prefix / "lib/pkgconfig/allfold.pc").write_text(
        "Name: allfold\nDescription: For a test\nVersion: 0\n"
        f"Cflags: -I{prefix}/include\nLibs: -L{prefix}/lib -lallfold\n"
    )
    module.mkdir()
    (module / "main.go").write_text(blocks("go")[0])
    # With the flags that defs.bzl gave it, the cache spares compiling the standard library.
    shutil.copytree("bindings/go/cache", tmp_path / "cache", copy_function=shutil.copyfile)
    subprocess.check_call(["chmod", "-R", "u+w", tmp_path / "cache"])
    variables = {"GOCACHE": f"{tmp_path}/cache", "GOFLAGS": "-trimpath", "CGO_CFLAGS": "-O2"}
    variables |= {"HOME": str(tmp_path), "GOPROXY": "off"}
    variables |= {"PREFIX": str(prefix), "CHECKOUT": os.getcwd()}
    output = subprocess.check_output(
        ["bash", "-euc", blocks("sh")[0]], cwd=module, env=os.environ | variables, text=True
    )
    assert output.count("[3 3]") == 3


def test_the_other_snippets_are_tested_examples() -> None:
    examples = " ".join(Path("bindings/go/example_test.go").read_text().split())
    snippets = blocks("go")[1:]
    assert snippets
    for snippet in snippets:
        assert " ".join(snippet.split()) in examples


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
