"""What the two ranks of either engine's test share: starting, inputs, and the common checks.

A rank prints "passed NAME" for each check, and goes on after one that fails. Under cuda-on-cpu
the engine believes in a GPU and runs its code for one on CPU tensors, with no NCCL and no graph.
"""

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import stand_ins
import tomllib
import torch
import torch.distributed as dist
from torch import Tensor

import allfold
from allfold import _engine_group

Check = Callable[[], None]
MODE = sys.argv[1]
DEVICE = torch.device("cuda:0" if MODE == "cuda" else "cpu")
BACKEND = "nccl" if DEVICE.type == "cuda" else "gloo"
NATIVE = "cuda" if DEVICE.type == "cuda" else "host"
LARGE = (9 << 20) // 2  # Elements of bfloat16, for a call above the plug-ins' usual limit.


def both(seed: int, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The inputs of both ranks. Their sum is the same in any order."""
    values = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    return (100 * values).to(DEVICE, dtype)


def same(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def calls(comm: allfold.Communicator, count: int) -> Iterator[None]:
    """Expects that many calls on allfold's own back end."""

    def made() -> int:
        return sum(each.calls for route, each in comm.counters().items() if route[0] == NATIVE)

    before = made()
    yield
    assert made() - before == count, comm.counters()


def variables(**values: str) -> Any:
    return mock.patch.dict(os.environ, values)


@contextlib.contextmanager
def warns(engine: str, text: str) -> Iterator[None]:
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger(f"{engine}.allfold").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger(f"{engine}.allfold").removeHandler(handler)
    assert any("stands aside" in each and text in each for each in messages), messages


def show_routes(comm: allfold.Communicator) -> None:
    if dist.get_rank() == 0:
        print("calls:", {" ".join(route): each.calls for route, each in comm.counters().items()})


def sums(group: Any, comm: allfold.Communicator, reduce: Any = None) -> None:
    """`group` is either engine's GroupCoordinator."""
    cases = [both(0, 3, 4096), both(1, 7, dtype=torch.float16), both(2, 5, 3, dtype=torch.int64)]
    cases += [both(3, 64, 48, dtype=torch.float32).mT, both(4, 6, 40)[..., ::2], both(5, 3 << 20)]
    for xs in cases:
        expected, before = xs[0] + xs[1], xs.clone()
        with calls(comm, 1), torch.inference_mode():
            total = (reduce or group.all_reduce)(xs[dist.get_rank()])
        same(total, expected)
        same(xs, before)
        assert total.stride() == torch.empty_like(xs[0]).stride()
    for xs in both(6, 33, dtype=torch.int8), both(7, 0, 8):
        with calls(comm, 0):
            same(group.all_reduce(xs[dist.get_rank()].clone()), xs[0] + xs[1])


def large_sum(group: Any, comm: allfold.Communicator, on_allfold: bool) -> None:
    xs = both(8, LARGE)
    with calls(comm, int(on_allfold)):
        same(group.all_reduce(xs[dist.get_rank()].clone()), xs[0] + xs[1])


def norm_case(rows: int, offset: float = 0) -> tuple[list[Tensor], Tensor, Tensor]:
    """This rank's x, a residual and a weight; and the norm and the residual that they must give."""
    xs, (residual, _), (weight, _) = both(0, rows, 1024), both(1, rows, 1024), both(2, 1024) / 100
    total = xs[0] + xs[1] + residual
    normed = torch.rms_norm(total.float(), (1024,), weight.float() + offset, 0.5).to(total.dtype)
    return [xs[dist.get_rank()], residual, weight], normed, total


def compiles(group: Any, comm: allfold.Communicator) -> None:
    def layer(x: Tensor) -> Tensor:
        return group.all_reduce(x * 2) + 1

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in 3, 5:
        xs = both(rows, rows, 64)
        with calls(comm, 1):
            same(compiled(xs[dist.get_rank()]), xs[0] * 2 + xs[1] * 2 + 1)


class Step:
    """A step of a model with two all-reduces, which on a GPU is captured as the engines do it."""

    def __init__(self, group: Any, comm: allfold.Communicator, count: int = 4096) -> None:
        self._group, self._count = group, count
        self._x = both(0, count)[dist.get_rank()].clone()
        self._graph = torch.cuda.CUDAGraph() if DEVICE.type == "cuda" else None
        if self._graph:
            with calls(comm, 4), group.graph_capture() as context:
                same(self._forward(), self.expected(0))  # The warm-up.
                with torch.cuda.graph(self._graph, stream=context.stream):
                    self._y = self._forward()

    def _forward(self) -> Tensor:
        return self._group.all_reduce(self._group.all_reduce(self._x) + self._x)

    def expected(self, seed: int) -> Tensor:
        a, b = both(seed, self._count)
        return ((a + b) + a) + ((a + b) + b)

    def run(self, seed: int) -> Tensor:
        self._x.copy_(both(seed, self._count)[dist.get_rank()])
        if not self._graph:
            return self._forward()
        self._y.fill_(-1)
        self._graph.replay()
        return self._y

    def check(self) -> None:
        for seed in 1, 2, 3:
            same(self.run(seed), self.expected(seed))


def lose_rank_1(step: Step, deliver: Callable[[Callable[[], Tensor]], Any]) -> None:
    """`deliver` runs a step, waits for it, and takes the engine's way out with its result."""
    deliver(lambda: step.run(1))
    dist.all_reduce(torch.zeros(1))
    if dist.get_rank() == 1:
        time.sleep(0.3)  # Lets rank 0 start its step.
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(allfold.PeerLostError, match="rank 1") as caught:
        deliver(lambda: step.run(2))
    assert caught.value.rank == 1


def short_roll_call() -> Any:
    return mock.patch.object(_engine_group, "_ROLL_CALL_SECONDS", 1)


def _set_up(folder: Path) -> None:
    """Keeps the engines off the network, and publishes the entry points as the wheel does."""
    os.environ.update(ALLFOLD_HOST_ID="one", ALLFOLD_ENGINES=" ON", PYTHONUNBUFFERED="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1")
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    for name in "XDG_CACHE_HOME", "SGLANG_CACHE_DIR", "TRITON_CACHE_DIR":
        os.environ[name] = str(folder / "cache")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (info := folder / "allfold-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: allfold\nVersion: 0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *map("=".join, entries.items()), sep="\n", file=file)
    sys.path.append(str(folder))


def _import_engine(prepare: Check) -> None:
    stand_ins.install()
    if MODE == "cuda-on-cpu":
        stand_ins.install_gpu()
    try:
        prepare()
    finally:
        print("stand-ins:", *sorted(stand_ins.MISSING))


def _run_rank(rank: int, folder: str, prepare: Check, checks: list[Check]) -> None:
    start = time.monotonic()
    faulthandler.enable()
    if DEVICE.type == "cuda":
        faulthandler.dump_traceback_later(48)
        os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL then accepts two ranks on one GPU.
        _import_engine(prepare)
        torch.cuda.set_device(DEVICE)
        print(f"{time.monotonic() - start:.1f} s: rank {rank} has imported the engine\n", end="")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for check in checks:
        try:
            check()
            print(
                f"{time.monotonic() - start:.1f} s: rank {rank} passed {check.__name__}\n", end=""
            )
        except (Exception, pytest.fail.Exception):
            print(f"rank {rank} FAILED {check.__name__}\n{traceback.format_exc()}", end="")
    os._exit(0)  # NCCL's clean-up would wait for the rank that was killed.


def main(prepare: Check, checks: list[Check]) -> None:
    """`prepare` imports the engine. The last check kills rank 1."""
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        _set_up(Path(folder))
        if DEVICE.type == "cpu":  # The ranks can then share one slow import.
            _import_engine(prepare)
        context = multiprocessing.get_context("fork")
        ranks = [
            context.Process(target=_run_rank, args=(rank, folder, prepare, checks), daemon=True)
            for rank in range(2)
        ]
        for process in ranks:
            process.start()
        ranks[0].join()
    print("checks:", *(check.__name__ for check in checks))
    sys.exit(ranks[0].exitcode)
