"""cbindgen turns mirror.rs into the declarations of allfold.h."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MIRROR = "tests/abi/mirror.rs"


def run(tool: str, *arguments: str | Path, text: str | None = None) -> str:
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    return subprocess.check_output([tool, *arguments], input=text, text=True)


def declarations(header: str, language: str) -> list[str]:
    """Returns the constants and the declarations, sorted, with one space between tokens."""
    header = re.sub(r"#include .*", "", header)
    code = run("gcc", "-E", "-P", "-x", language, "-", text=header)
    tokens = re.findall(r"\w+|\S", re.sub(r'extern "C" \{(.*)\}', r"\1", code, flags=re.DOTALL))
    # cbindgen writes `extern` before a function, and `struct` where the typedef would do.
    code = re.sub(r"\bextern |(?<!typedef )\bstruct ", "", " ".join(tokens))
    statements = re.findall(r"\w(?:\{.*?\}|[^;{])*;", code)
    assert " ".join(statements) == code
    return sorted(statements + re.findall(r"#define \w+ .+", header))


@pytest.mark.parametrize("language", ["c", "c++"])
def test_cbindgen_writes_the_headers_declarations(language: str) -> None:
    generated = run("cbindgen", "--config", "tests/abi/cbindgen.toml", MIRROR)
    expected = declarations(Path("capi/allfold.h").read_text(), language)
    assert any("allfold_comm_all_reduce (" in line for line in expected)
    assert declarations(generated, language) == expected


def test_the_mirror_is_valid_rust(tmp_path: Path) -> None:
    flags = ["--edition=2021", "--crate-type=lib", "--emit=metadata", "--deny=warnings"]
    run("rustc", *flags, "--out-dir", tmp_path, MIRROR)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
