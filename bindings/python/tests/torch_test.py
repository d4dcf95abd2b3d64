"""allfold with PyTorch on the CPU. The checks in torch_ranks.py share one launch.

This also runs the other files that need PyTorch, so that they share its import.
"""

import importlib.util
import sys
from pathlib import Path

import pytest
from support import run_processes

CHECKS = ["tensors", "eager", "subgroup", "order", "compiled", "pool", "symmetric"]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory: pytest.TempPathFactory) -> list[str]:
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    # A graph from an earlier run would hide a change in the operators.
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("compiled"))}
    arguments = ["bindings/python/tests/torch_ranks.py", "cpu", *CHECKS]
    return run_processes(2, arguments, environment=lambda _: cache)


@pytest.mark.parametrize("check", CHECKS)
def test_on_both_ranks(outputs: list[str], check: str) -> None:
    assert all(f"passed {check}\n" in output for output in outputs)


if __name__ == "__main__":
    others = [str(Path(__file__).with_name(f"{name}_test.py")) for name in ("tensors", "modules")]
    sys.exit(pytest.main([__file__, *others]))
