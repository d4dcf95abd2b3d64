"""allfold with PyTorch on a GPU, beside PyTorch's NCCL. The checks are in torch_ranks.py."""

import importlib.util
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from support import run_processes, skip_without_gpu

# By whether the allocator uses expandable segments. One compile takes longer than all the rest.
CHECKS = {
    False: ["captured", "compiled"],
    True: ["eager", "captured", "tensors", "current_stream", "layouts", "requests", "pool"],
}


def launch(expandable: bool) -> list[str]:
    return run_processes(
        2,
        ["bindings/python/tests/torch_ranks.py", "cuda:0", *CHECKS[expandable]],
        environment=lambda rank: {
            "NCCL_HOSTID": f"host{rank}",  # NCCL then accepts two ranks on one GPU.
            "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}",
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        },
    )


@pytest.fixture(scope="module")
def launches() -> Iterator[dict[bool, Future[list[str]]]]:
    skip_without_gpu()
    if importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    with ThreadPoolExecutor() as pool:
        yield {expandable: pool.submit(launch, expandable) for expandable in CHECKS}


@pytest.mark.parametrize("expandable", CHECKS)
def test_on_both_ranks(launches: dict[bool, Future[list[str]]], expandable: bool) -> None:
    for output in launches[expandable].result():
        if "this PyTorch has no CUDA" in output:
            pytest.skip("this PyTorch has no CUDA")
        assert f"expandable {expandable}," in output
        assert all(f"passed {check}\n" in output for check in CHECKS[expandable])


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
