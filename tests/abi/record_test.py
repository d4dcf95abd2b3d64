"""The header keeps the recorded ABI, and the comparison can tell."""

import shutil
import sys
from pathlib import Path

import pytest
from record import HEADER, VERSION_SCRIPT, changes, describe, incompatibilities

pytestmark = pytest.mark.skipif(not shutil.which("abidw"), reason="abidw is not installed")

BREAKS = {
    "parameter type": ("uint16_t port", "uint32_t port"),
    "parameter sign": ("int64_t timeout_ms", "uint64_t timeout_ms"),
    "pointee type": ("const int32_t *ranks", "const int64_t *ranks"),
    "parameter order": ("allfold_dtype dtype, allfold_op op", "allfold_op op, allfold_dtype dtype"),
    "new parameter": ("allfold_device_count(void)", "allfold_device_count(int32_t kind)"),
    "return type": ("uint32_t allfold_version", "uint64_t allfold_version"),
    "removed function": ("void allfold_graph_free(allfold_graph *graph);", ""),
    "enum value": ("ALLFOLD_OP_AVG = 4", "ALLFOLD_OP_AVG = 5"),
    "removed enum value": ("ALLFOLD_ERROR_CODE_NCCL = 13,", ""),
    "callback's enum": ("ALLFOLD_LOG_LEVEL_DEBUG = 4", "ALLFOLD_LOG_LEVEL_DEBUG = 5"),
    "callback": ("_callback)(void *context);", "_callback)(void *context, int32_t rank);"),
    "struct size": ("const char *reason;", "const char *reason; uint64_t bytes;"),
    "field in a sized struct": ("float epsilon;", "uint64_t new_one; float epsilon;"),
    "sized struct's field": ("float weight_offset;", "int32_t weight_offset;"),
    "constant": ("ALLFOLD_DEVICE_AUTO -2", "ALLFOLD_DEVICE_AUTO -3"),
    "symbol version": ("ALLFOLD_1.0", "ALLFOLD_2.0"),
}
ADDITIONS = {
    "function": ("uint32_t allfold_version", "void allfold_new(void);\nuint32_t allfold_version"),
    "enum value": ("ALLFOLD_OP_AVG = 4,", "ALLFOLD_OP_AVG = 4, ALLFOLD_OP_NEW = 99,"),
    "field after a sized struct": ("float *scales;", "float *scales; uint64_t new_one;"),
}


def edited(folder: Path, old: str, new: str) -> Path:
    header, script = HEADER.read_text(), VERSION_SCRIPT.read_text()
    assert old in header + script
    return describe(header.replace(old, new), script.replace(old, new), folder)


def test_the_header_has_the_recorded_abi(tmp_path: Path) -> None:
    description = describe(HEADER.read_text(), VERSION_SCRIPT.read_text(), tmp_path)
    if report := incompatibilities(description):
        pytest.fail(f"This change would break programs built for liballfold.so.1:\n{report}")
    if report := changes(description):
        pytest.fail(f"Record this change with ./dev bazel run //tests/abi:record:\n{report}")


@pytest.mark.parametrize("name", BREAKS)
def test_a_break_is_refused(name: str, tmp_path: Path) -> None:
    assert incompatibilities(edited(tmp_path, *BREAKS[name]))


@pytest.mark.parametrize("name", ADDITIONS)
def test_an_addition_is_allowed_but_must_be_recorded(name: str, tmp_path: Path) -> None:
    description = edited(tmp_path, *ADDITIONS[name])
    assert not incompatibilities(description)
    assert changes(description)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
