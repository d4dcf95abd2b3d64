"""allfold with PyTorch on the CPU. The checks are in torch_ranks.py, and share one launch."""

import importlib.util
import sys

import pytest
from support import run_processes

CHECKS = ["tensors", "eager", "subgroup", "order", "compiled"]


@pytest.fixture(scope="module")
def outputs() -> list[str]:
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    return run_processes(2, ["bindings/python/tests/torch_ranks.py", "cpu", *CHECKS])


@pytest.mark.parametrize("check", CHECKS)
def test_on_both_ranks(outputs: list[str], check: str) -> None:
    assert all(f"passed {check}\n" in output for output in outputs)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
