"""What the Python binding adds to an all-reduce, above the same call made from C.

The communicator has one rank on the CPU, so the call itself is short and steady. The cases take
turns, and each figure is the best of its rounds. The exit status is 1 if a limit is missed.
"""

import ctypes
import importlib.util
import sys
import timeit
from typing import Any

import numpy as np

import allfold

CALLS, ROUNDS, COUNT = 1000, 300, 16
LIMITS_US = {"raw address": 1.0, "raw addresses, out=": 1.0, "torch": 3.0, "torch, out=": 4.5}


def main(loop_library: str) -> int:
    loop = ctypes.CDLL(loop_library).TimeAllReduce
    loop.restype = ctypes.c_double
    arrays = [np.zeros(COUNT, "f4") for _ in range(2)]
    kinds: dict[str, list[Any]] = {
        "raw address": [allfold.View(x.ctypes.data, COUNT, "float32") for x in arrays],
        "NumPy": arrays,
    }
    if importlib.util.find_spec("torch"):
        import torch

        kinds["torch"] = [torch.from_numpy(x) for x in arrays]
    comm = allfold.Communicator(allfold.UniqueId.new(), 0, 1, device="cpu")
    timers = {}
    for kind, (x, y) in kinds.items():
        names = {"comm": comm, "x": x, "y": y}
        timers[kind] = timeit.Timer("comm.all_reduce(x)", globals=names)
        plural = kind.replace("address", "addresses")
        timers[f"{plural}, out="] = timeit.Timer("comm.all_reduce(x, y)", globals=names)
    rounds = [
        {"C": loop(CALLS, COUNT)} | {name: timer.timeit(CALLS) for name, timer in timers.items()}
        for _ in range(ROUNDS)
    ]
    best = {name: min(each[name] for each in rounds) / CALLS * 1e6 for name in rounds[0]}
    if best["C"] < 0:
        sys.exit("the call from C failed")
    print(f"{'arguments':22}{'us a call':>10}{'above C':>10}{'limit':>8}")
    for name, time in best.items():
        print(f"{name:22}{time:10.2f}{time - best['C']:10.2f}{LIMITS_US.get(name, ''):>8}")
    return any(best.get(name, 0) - best["C"] > limit for name, limit in LIMITS_US.items())


if __name__ == "__main__":
    sys.exit(int(main(sys.argv[1])))
