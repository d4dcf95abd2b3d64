"""Runs the benchmarks of a bundle, and writes results.json, report.md and latency.svg.

Other flags go to the GPU program; `bin/gpu_bench --help` lists them.
"""

import argparse
import ctypes
import json
import lzma
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import report
from bench.results import merge, parse

_SKIPPED = 77
_MPIRUN = "--allow-run-as-root --use-hwthread-cpus --oversubscribe --bind-to none"
_SHARED_MEMORY = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"


def _words(text: str) -> str:
    """A list with commas, in lower case and without spaces."""
    return "".join(text.lower().split())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, default=Path("bench-results"), help="the folder for the results")
    add("--only", type=_words, choices=["gpu", "cpu"], help="run one of the two suites")
    cpu_ranks = "2,8" if len(os.sched_getaffinity(0)) >= 8 else "2"
    add("--cpu-ranks", type=_words, default=cpu_ranks, metavar="LIST")
    add("--contenders", type=_words, metavar="LIST", help="all that are there, by default")
    add("--variant", action="append", default=[], metavar="NAME:OPTION=VALUE,...")
    for name in ("--sizes", "--types", "--repeats"):
        add(name, help="for both suites")
    add("--nccl", type=Path, help="libnccl.so.2, or its .xz; by default the bundle's")
    add(
        "--nccl-protocols",
        default="auto",
        metavar="LIST",
        help="a run of NCCL for each, such as auto,LL,LL128,Simple; its best time counts",
    )
    add("--trace", action="store_true", help="write trace.json; it distorts the GPU's times")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch, for Gloo")
    return parser


def _unpack(library: Path | None, folder: Path) -> Path | None:
    if library is None or library.suffix != ".xz":
        return library
    with lzma.open(library) as packed, open(folder / library.stem, "wb") as unpacked:
        shutil.copyfileobj(packed, unpacked, 1 << 22)
    return folder / library.stem


def _has_mpi() -> bool:
    try:
        ctypes.CDLL("libmpi.so.40")
    except OSError:
        return False
    return shutil.which("mpirun") is not None


class _Runner:
    """Starts each program as a process, so that a peer's crash loses no other's results."""

    def __init__(self, flags: argparse.Namespace, bundle: Path, scratch: Path) -> None:
        self.flags, self.bundle, self.scratch = flags, bundle, scratch
        self.files: list[Path] = []
        self.failed = False
        self.shared = [
            f"--{name}={value}"
            for name in ("sizes", "types", "repeats")
            if (value := getattr(flags, name))
        ]

    def wants(self, name: str) -> bool:
        return self.flags.contenders is None or name in self.flags.contenders.split(",")

    def selection(self, without: Sequence[str]) -> list[str] | None:
        """The flags that choose a program's contenders, or None if it would have none."""
        variants = [f"--variant={variant}" for variant in self.flags.variant]
        if self.flags.contenders is None:
            return variants
        names = [name for name in self.flags.contenders.split(",") if name not in without]
        if not names and not variants:
            return None
        return [f"--contenders={','.join(names or ['allfold'])}", *variants]

    def start(self, title: str, command: Sequence[str | Path], **env: str) -> Path | None:
        """Runs a command whose last argument is to be its JSON file, and returns that file."""
        output, begun = self.scratch / f"{len(self.files)}.json", time.monotonic()
        status = subprocess.call([*command, output], env=os.environ | env)
        outcome = {0: "done", _SKIPPED: "skipped"}.get(status, f"FAILED with status {status}")
        print(f"bench: {title}: {outcome} after {time.monotonic() - begun:.1f} s", flush=True)
        self.failed |= status not in (0, _SKIPPED)
        try:
            merge([output])
        except (OSError, ValueError):
            return None
        self.files.append(output)
        return output

    def gpu(self, extra: list[str]) -> None:
        program = [f"{self.bundle}/bin/gpu_bench", *self.shared, *extra]
        library = self.flags.nccl or next(self.bundle.glob("lib/libnccl.so.2*"), None)
        trace, env = [], {}
        if self.flags.trace:
            trace = [f"--trace={self.flags.out / 'trace.json'}"]
            # CUPTI comes with the toolkit, and with PyTorch's wheels.
            toolkit = Path(os.environ.get("CUDA_PATH") or "/usr/local/cuda")
            folders = [toolkit / "lib64", toolkit / "lib", toolkit / "extras/CUPTI/lib64"]
            folders += Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/lib")
            paths = [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders)]
            env["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
        with ThreadPoolExecutor() as pool:
            unpacking = pool.submit(_unpack, library if self.wants("nccl") else None, self.scratch)
            if (selection := self.selection(without=["nccl", "mpi", "gloo"])) is not None:
                self.start("GPU", [*program, *selection, *trace, "--json"], **env)
        if nccl := unpacking.result():
            for protocol in self.flags.nccl_protocols.split(","):
                command = [*program, f"--nccl={nccl.resolve()}", "--contenders=nccl", "--json"]
                forced = {} if _words(protocol) == "auto" else {"NCCL_PROTO": protocol.strip()}
                self.start(f"NCCL, protocol {protocol}", command, **forced)
        elif self.wants("nccl"):
            print("bench: NCCL: skipped, because there is no --nccl", flush=True)

    def cpu(self) -> None:
        mpi = self.wants("mpi") and _has_mpi()
        if self.wants("mpi") and not mpi:
            print("bench: MPI: skipped, because Open MPI is not installed", flush=True)
        probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
        gloo = self.wants("gloo") and subprocess.call([self.flags.python, "-c", probe]) == 0
        if self.wants("gloo") and not gloo:
            print("bench: Gloo: skipped, because --python has no PyTorch", flush=True)
        # Gloo takes its cases from allfold's run.
        contenders = [f"--contenders=allfold{',mpi' if mpi else ''}"]
        contenders += [f"--variant={variant}" for variant in self.flags.variant]
        for ranks in self.flags.cpu_ranks.split(","):
            launcher = f"mpirun -n {ranks} {_MPIRUN} {_SHARED_MEMORY}".split() if mpi else []
            program = [
                f"{self.bundle}/bin/cpu_bench",
                f"--ranks={ranks}",
                *self.shared,
                *contenders,
            ]
            ours = self.start(f"CPU, {ranks} ranks", [*launcher, *program, "--json"])
            if ours and gloo:
                command = [self.flags.python, "-B", "-m", "bench.gloo", ours]
                self.start(f"Gloo, {ranks} ranks", command, PYTHONPATH=str(self.bundle))


def main(bundle: Path, arguments: Sequence[str]) -> int:
    parser = _parser()
    flags, extra = parser.parse_known_args(arguments)
    if extra and flags.only == "cpu":
        parser.error(f"the CPU suite does not take {' '.join(extra)}")
    if flags.nccl and not flags.nccl.is_file():
        parser.error(f"there is no file {flags.nccl}")
    if not shutil.which(flags.python):
        parser.error(f"there is no program {flags.python}")
    flags.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        runner = _Runner(flags, bundle, Path(scratch))
        if flags.only != "cpu":
            runner.gpu(extra)
        if flags.only != "gpu":
            runner.cpu()
        merged = merge(runner.files)
    if not merged["benchmarks"]:
        print("bench: nothing was measured", file=sys.stderr)
        return 1
    if (versions := bundle / "versions.json").exists():
        merged["context"] |= json.loads(versions.read_text())
    (flags.out / "results.json").write_text(json.dumps(merged))
    results = parse(merged)
    report.write(results, flags.out)
    return int(runner.failed or bool(results.errors()))
