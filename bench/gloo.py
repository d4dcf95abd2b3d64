"""Times Gloo through PyTorch on the cases of a cpu_bench run, the way that program times its own.

Usage: python -m bench.gloo CPU_BENCH_JSON OUTPUT_JSON

Gloo reduces in place, so it is spared the copy that the others make.
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bench.results import MIB, Case, merge, parse

_REPEATS = 5
_MOST_CALLS = 10  # A call takes a hundred microseconds or more.


def _largest(value: float) -> float:
    tensor = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return float(tensor)


def _measure(case: Case, own: Any, total: Any) -> dict[str, Any]:
    dtype = getattr(torch, case.dtype)
    name = case.name("gloo")
    data = own[: case.width].to(dtype)
    dist.all_reduce(data)
    if _largest(not torch.equal(data, total[: case.width].to(dtype))):
        return {"name": name, "error_occurred": True, "error_message": "the sum is wrong"}
    calls = max(1, min(4 * MIB // case.bytes, _MOST_CALLS))
    samples = []
    for _ in range(_REPEATS):
        data.copy_(own[: case.width])
        _largest(0)  # Lines the ranks up.
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(data)
        samples.append(_largest(time.perf_counter() - start) / calls * 1e6)
    return {"name": name, "real_time": statistics.median(samples), "time_unit": "us"}


def _run_rank(rank: int, cases: list[Case], store: str, output: Path) -> None:
    ranks, count = cases[0].ranks, max(case.width for case in cases)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=ranks, rank=rank)
    # Sums of these small integers are exact in any order.
    torch.manual_seed(0)
    values = torch.randint(-15, 16, (count + ranks,), dtype=torch.int16)
    total = sum(values[other : other + count] for other in range(ranks))
    entries = [_measure(case, values[rank : rank + count], total) for case in cases]
    if rank == 0:
        context = {"gloo": f"Gloo in PyTorch {torch.__version__}"}
        output.write_text(json.dumps({"context": context, "benchmarks": entries}))
    dist.destroy_process_group()


def main(source: str, output: str) -> int:
    cases = list(parse(merge([Path(source)])).figures)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Forking saves each rank the import of PyTorch.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_run_rank, args=(rank, cases, f"{folder}/store", Path(output)))
            for rank in range(cases[0].ranks)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    return int(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
