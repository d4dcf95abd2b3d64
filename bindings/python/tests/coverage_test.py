"""The binding covers all of allfold.h."""

import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import allfold
from allfold import _allfold

HEADER = re.sub(r"/\*.*?\*/", "", Path("capi/allfold.h").read_text(), flags=re.DOTALL)
FUNCTIONS = set(re.findall(r"\b(allfold_\w+)\((?!\*)", HEADER))


def test_the_extension_calls_every_function() -> None:
    symbols = subprocess.check_output(["nm", "-Du", _allfold.__file__], text=True)
    assert len(FUNCTIONS) > 60
    assert set(re.findall(r"\ballfold_\w+", symbols)) == FUNCTIONS


def test_the_package_calls_every_function_but_those_that_the_extension_hides() -> None:
    source = "".join(path.read_text() for path in Path(allfold.__file__).parent.glob("*.py"))
    hidden = {name for name in FUNCTIONS if re.search("_free$|_abort$|^allfold_error_", name)}
    assert set(re.findall(r"\.(allfold_\w+)", source)) == FUNCTIONS - hidden
    assert not hidden & set(dir(_allfold))


def test_each_error_code_has_a_class() -> None:
    codes = sorted(map(int, re.findall(r"ALLFOLD_ERROR_CODE_\w+ = ([1-9]\d*)", HEADER)))
    classes = allfold.Error.__subclasses__()
    assert sorted(kind.code for kind in classes) == codes
    assert all(getattr(allfold, kind.__name__) is kind for kind in classes)


def test_op_is_a_literal_of_the_header_s_operators() -> None:
    names = re.findall(r"ALLFOLD_OP_(\w+) = ", HEADER)
    assert typing.get_args(allfold.Op) == tuple(name.lower() for name in names)


def test_version() -> None:
    major, minor, patch = (int(part) for part in allfold.__version__.split("."))
    assert f"ALLFOLD_VERSION {major * 10000 + minor * 100 + patch}\n" in HEADER


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
