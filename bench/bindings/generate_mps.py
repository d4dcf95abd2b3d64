"""Tokens per second of the generation example on one GPU: allfold against PyTorch's NCCL.

The ranks are processes under a private MPS daemon. NCCL 2.30.3 or later lets such ranks use its
peer-memory path. They share one memory system, so the figures show no link.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from support import run_processes

KINDS = ["allfold", "allfold-unfused", "torch"]


def control(command: str) -> str:
    program = ["nvidia-cuda-mps-control"]
    return subprocess.run(
        program, input=command + "\n", capture_output=True, text=True, timeout=15, check=False
    ).stdout


@contextlib.contextmanager
def private_mps() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.environ["CUDA_MPS_LOG_DIRECTORY"] = folder
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True, timeout=15)
        try:
            yield Path(folder)
        finally:
            control("quit")


def stop(rank: subprocess.Popen[bytes]) -> None:
    """Drains a rank's kernels first, since a client that dies amid one can wedge the server."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        for server in control("get_server_list").split():
            control(f"terminate_client {server} {rank.pid}")
    rank.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, required=True, help="libnccl.so.2, by absolute path")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--random", default="16,2048,32,8,8192,128256", help="Llama 3.2 1B's shape")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    arguments, others = parser.parse_known_args()
    if not (arguments.nccl.is_absolute() and arguments.nccl.is_file()):
        parser.error(f"{arguments.nccl} is not the absolute path of a file")
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("random", "tokens", "repeats")]
    command = ["examples/python/generate.py", *flags, *others, "--json", "--timeout=20"]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with private_mps() as folder:
        environment = {
            "LD_PRELOAD": str(arguments.nccl),
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": f"{folder}/nccl.%p",
            "NCCL_IB_DISABLE": "1",
            "NCCL_MAX_NCHANNELS": str(min(32, 128 // arguments.ranks)),
            "NCCL_MULTI_RANK_GPU_ENABLE": "1",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        try:
            output, *_ = run_processes(
                arguments.ranks, [*command, "--collective", *KINDS], 60, lambda _: environment, stop
            )
        finally:
            log = "".join(path.read_text() for path in folder.glob("nccl.*"))
            print(*re.findall(r"NCCL WARN.*", log)[:10], sep="\n")
        under_mps = bool(control("get_server_list").strip())

    transports = sorted(set(re.findall(r"\] via (\w+)", log)))
    versions = sorted(set(re.findall(r"NCCL version (\S+)", log)))
    print(f"{arguments.ranks} ranks on one GPU, under MPS: {under_mps}; shape {arguments.random}")
    print(f"NCCL {', '.join(versions)} by {', '.join(transports)}")
    line = next(line for line in output.splitlines() if line.startswith('{"prompt"'))
    for name, runs in json.loads(line)["tokens_per_second"].items():
        spread = f"from {min(runs):.1f} to {max(runs):.1f}"
        print(f"{name}: {statistics.median(runs):.1f} tokens/s ({spread})")
    if not under_mps or transports != ["P2P"]:
        sys.exit("this was not a comparison with NCCL's peer-memory path under MPS")
    return 0


if __name__ == "__main__":
    sys.exit(main())
