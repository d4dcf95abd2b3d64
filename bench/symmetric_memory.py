"""Times PyTorch's symmetric-memory all-reduces back to back in a graph, as gpu_bench times its own.

Usage: python -m bench.symmetric_memory GPU_BENCH_JSON OUTPUT_JSON

It takes that run's cases. Its ranks are processes, so those that share a GPU need MPS.
"""

import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

from bench.results import KIB, MIB, Case, merge, parse

_REPEATS = 7
_MOST_BLOCKS = 24  # PyTorch's own limit.
_MAX_ONE_SHOT_BYTES = 2 * MIB
_HOLD_CYCLES = 1_000_000  # Long enough for the host to queue a replay.
_BARRIER_MILLISECONDS = 0  # A barrier that times out traps, which is worse under MPS than a hang.


def _largest(values: list[float]) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return [float(value) for value in tensor]


class _Rank:
    def __init__(self, rank: int, cases: list[Case]) -> None:
        ranks, most = cases[0].ranks, max(case.bytes for case in cases)
        shared = torch.cuda.device_count() < ranks
        torch.cuda.set_device(0 if shared else rank)
        torch.cuda.set_stream(torch.cuda.Stream())
        processors = torch.cuda.get_device_properties().multi_processor_count
        self.share = processors // ranks if shared else processors
        self.group = dist.group.WORLD.group_name
        device = torch.device("cuda", torch.cuda.current_device())
        self.input = symmetric.empty(most, dtype=torch.uint8, device=device)
        self.output = torch.empty_like(self.input)
        self.memory = symmetric.rendezvous(self.input, self.group)
        # Sums of these small integers are exact in any order.
        torch.manual_seed(0)
        count = max(case.width for case in cases)
        values = torch.randint(-15, 16, (count + ranks,), dtype=torch.int16, device=device)
        self.own = values[rank : rank + count]
        self.total = sum(values[other : other + count] for other in range(ranks))

    def fits(self, blocks: int) -> bool:
        """The kernels wait without limit, so all ranks' blocks must be resident together."""
        return min(blocks, _MOST_BLOCKS) <= self.share

    def time(self, case: Case, call: Callable[[], Any]) -> float:
        calls = max(4, min(512 * MIB // (case.bytes * case.ranks), 96))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for _ in range(calls):
            call()
        graph.capture_end()
        _largest([0])
        events = [[torch.cuda.Event(enable_timing=True) for _ in "ab"] for _ in range(_REPEATS + 1)]
        for start, stop in events:
            torch.cuda._sleep(_HOLD_CYCLES)
            self.memory.barrier(0, _BARRIER_MILLISECONDS)
            start.record()
            graph.replay()
            stop.record()
        torch.cuda.synchronize()
        times = _largest([start.elapsed_time(stop) for start, stop in events[1:]])
        return statistics.median(times) * 1e3 / calls

    def measure(self, case: Case) -> list[dict[str, Any]]:
        """An entry for each algorithm; the report keeps the best."""
        dtype, ops, name = getattr(torch, case.dtype), torch.ops.symm_mem, case.name("torch")
        data, output = (buffer[: case.bytes].view(dtype) for buffer in (self.input, self.output))
        calls: dict[str, Callable[[], Any]] = {}
        if case.bytes <= _MAX_ONE_SHOT_BYTES and self.fits(-(-case.bytes // (8 * KIB))):
            calls["one-shot"] = lambda: ops.one_shot_all_reduce_out(data, "sum", self.group, output)
        if case.bytes >= 32 * KIB and self.fits(-(-case.bytes // case.ranks // (16 * KIB))):
            calls["two-shot, in place"] = lambda: ops.two_shot_all_reduce_(data, "sum", self.group)
        entries = []
        for label, call in calls.items():
            data.copy_(self.own[: case.width])
            output.fill_(torch.nan)
            torch.cuda.synchronize()
            _largest([0])
            right = torch.equal(call(), self.total[: case.width].to(dtype))
            if _largest([not right])[0]:
                return [{"name": name, "error_occurred": True, "error_message": "the sum is wrong"}]
            entry = {"name": name, "label": label, "real_time": self.time(case, call)}
            one_shot = label == "one-shot" and case.ranks > 2
            entries.append(entry | {"time_unit": "us", "one_shot": int(one_shot)})
        return entries or [{"name": name, "skipped": True}]


def _run_rank(rank: int, cases: list[Case], folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    store, ranks = f"file://{folder}/store", cases[0].ranks
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=ranks, rank=rank)
    own = _Rank(rank, cases)
    # From here on kernels wait for each other, and a request to end takes effect between cases.
    requests: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: requests.append(received))
    entries = []
    for case in cases:
        if _largest([len(requests)])[0]:
            break
        entries += own.measure(case)
    if rank == 0:
        (folder / "entries.json").write_text(json.dumps(entries))
    _largest([0])


def main(source: str, output: str) -> int:
    cases = parse(merge([Path(source)])).cases("graph")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    # Forking saves each rank the import of PyTorch.
    context = multiprocessing.get_context("fork")
    entries = []
    for count in sorted({case.ranks for case in cases}):
        with tempfile.TemporaryDirectory() as folder:
            arguments = [case for case in cases if case.ranks == count], Path(folder)
            ranks = [context.Process(target=_run_rank, args=(r, *arguments)) for r in range(count)]
            for process in ranks:
                process.start()
            try:
                for process in ranks:
                    process.join()
            finally:
                for process in ranks:
                    process.terminate()
                    process.join()
            if any(process.exitcode for process in ranks):
                return 1
            entries += json.loads(Path(folder, "entries.json").read_text())
        version = {"torch": f"symmetric memory in PyTorch {torch.__version__}"}
        Path(output).write_text(json.dumps({"context": version, "benchmarks": entries}))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
