"""Ranks as threads or processes, and NumPy references, for the Python tests."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import allfold


def in_threads(count: int, body: Callable[[int], Any]) -> list[Any]:
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(body, index) for index in range(count)]
    errors = [error for future in futures if (error := future.exception())]
    # A rank's own failure explains its peers' lost connections.
    for error in sorted(errors, key=lambda error: isinstance(error, allfold.Error)):
        raise error
    return [future.result() for future in futures]


@contextlib.contextmanager
def communicators(count: int, **options: Any) -> Iterator[list[allfold.Communicator]]:
    uid, options = allfold.UniqueId.new(), {"device": "cpu", "timeout": 30.0} | options
    comms = in_threads(count, lambda rank: allfold.Communicator(uid, rank, count, **options))
    try:
        yield comms
    finally:
        for comm in comms:
            comm.close()


def run_ranks(count: int, body: Callable[[allfold.Communicator], Any], **options: Any) -> list[Any]:
    def run(comm: allfold.Communicator) -> Any:
        with comm:
            return body(comm)

    with communicators(count, **options) as comms:
        return in_threads(count, lambda rank: run(comms[rank]))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_processes(
    count: int,
    arguments: Sequence[str],
    timeout: float = 240,
    environment: Callable[[int], dict[str, str]] = lambda rank: {},
) -> list[str]:
    """Runs Python once per rank with torchrun's variables, and returns each rank's output."""
    common = {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "OMP_NUM_THREADS": "1"}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryDirectory() as folder:
        logs, ranks = [Path(folder, str(rank)) for rank in range(count)], []
        try:
            for rank, log in enumerate(logs):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} | environment(rank)
                command, env = [sys.executable, *arguments], os.environ | common | own
                with log.open("w") as file:
                    ranks.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline and None in (codes := [r.poll() for r in ranks]):
                if any(codes):
                    deadline = min(deadline, time.monotonic() + 3)
                time.sleep(0.05)
        finally:
            for process in ranks:
                if process.poll() is None:
                    process.kill()
        codes, outputs = [rank.wait() for rank in ranks], [log.read_text() for log in logs]
    report = "".join(f"\n--- rank {rank}\n{text[-5000:]}" for rank, text in enumerate(outputs))
    assert not any(codes), f"exit statuses {codes}{report}"
    return outputs


def skip_without_gpu() -> None:
    if allfold.device_count() == 0:
        pytest.skip("there is no GPU")


def random_array(seed: int, shape: Any, dtype: Any) -> np.ndarray:
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape), dtype)
    if dtype.kind == "b":
        return np.asarray(generator.integers(0, 2, shape), dtype)
    raw = generator.bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(raw, dtype).reshape(shape).copy()


def poisoned(shape: Any, dtype: Any) -> np.ndarray:
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(0xA5)
    return array


def reduced(inputs: Sequence[np.ndarray], op: str = "sum") -> np.ndarray:
    """The numerical contract: rank order, with float16 in float32."""
    dtype = inputs[0].dtype
    steps = {
        "sum": np.add,
        "avg": np.add,
        "prod": np.multiply,
        "max": np.maximum,
        "min": np.minimum,
    }
    step = (steps | {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor})[op]
    total = functools.reduce(step, [x.astype("f4") if dtype == "f2" else x for x in inputs])
    if op == "avg" and dtype.kind == "f":
        total = total / len(inputs)
    elif op == "avg":
        total = (total - np.fmod(total, len(inputs))) // len(inputs)
    return np.asarray(total).astype(dtype)


def assert_same(actual: np.ndarray, expected: np.ndarray) -> None:
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes(), f"{actual} is not {expected}"


class OnlyDlpack:
    """Hides every other protocol of an array."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__
