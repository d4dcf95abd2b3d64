"""Runs the benchmarks of a bundle, and writes results.json, report.md and latency.svg.

Other flags go to the GPU program; `bin/gpu_bench --help` lists them.
"""

import argparse
import ctypes
import json
import lzma
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from bench import mps, report
from bench.results import merge, parse

_SKIPPED = 77
_SUITES = ("gpu", "model", "cpu")
_PEER_MODES = {"graph", "after_kernel", "eager"}
_OURS = "empty,copy,allfold,allfold_staged,allfold_registered,allfold_unfused"
_OURS += ",allfold_one_shot,allfold_two_shot,allfold_chunked"
_ENGINES = {"flashinfer": ("vllm", "trtllm"), "sglang": ("sglang",)}  # By their wheels.
_NCCL = ("nccl", "nccl_symmetric")
_PEERS = ("vllm", "trtllm", "sglang", *_NCCL, "torch", "mpi", "gloo")
_OTHER_BUILD = re.compile(r"[:,]\s*library\s*=", re.IGNORECASE)
_MPIRUN = "--allow-run-as-root --use-hwthread-cpus --oversubscribe --bind-to none"
_SHARED_MEMORY = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo"


def _words(text: str) -> list[str]:
    """A list with commas, in lower case and without spaces."""
    return "".join(text.lower().split()).split(",")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--out", type=Path, default=Path("bench-results"), help="the folder for the results")
    add("--only", type=_words, default=_SUITES, metavar="LIST", help="of gpu, model and cpu")
    cpu_ranks = "2,8" if len(os.sched_getaffinity(0)) >= 8 else "2"
    add("--cpu-ranks", type=_words, default=cpu_ranks, metavar="LIST")
    add("--contenders", type=_words, metavar="LIST", help="all that are there, by default")
    add("--variant", action="append", default=[], metavar="NAME:OPTION=VALUE,...")
    add("--modes", type=_words, metavar="LIST", help="of the GPU suite")
    for name in ("--sizes", "--types", "--repeats"):
        add(name, help="for the GPU and CPU suites")
    add("--nccl", type=Path, help="libnccl.so.2, or its .xz; by default the bundle's")
    add("--trace", action="store_true", help="write trace.json; it distorts the GPU's times")
    add("--python", default=sys.executable, help="an interpreter that has PyTorch")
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


def _finding_cupti() -> dict[str, str]:
    """CUPTI comes with the toolkit, and with PyTorch's wheels."""
    toolkit = Path(os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    folders = [toolkit / "lib64", toolkit / "lib", toolkit / "extras/CUPTI/lib64"]
    folders += Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/lib")
    found = [str(folder) for folder in folders if any(folder.glob("libcupti.so*"))]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *found]))}


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Passes a request to end on, but never kills: under MPS a rank must choose its moment."""
    try:
        return process.wait()
    except (KeyboardInterrupt, SystemExit):
        process.terminate()
        process.wait()
        raise


class _Runner:
    """Starts each program as a process, so that a peer's crash loses no other's results."""

    def __init__(
        self, flags: argparse.Namespace, bundle: Path, scratch: Path, nccl: Future[Path | None]
    ) -> None:
        self.flags, self.bundle, self.scratch, self.nccl = flags, bundle, scratch, nccl
        self.files: list[Path] = []
        self.failed = False
        self.shared = [
            f"--{name}={value}"
            for name in ("sizes", "types", "repeats")
            if (value := getattr(flags, name))
        ]
        self.variants = [f"--variant={variant}" for variant in flags.variant]
        versions = bundle / "versions.json"
        self.versions = json.loads(versions.read_text()) if versions.exists() else {}
        self.graphs: Path | None = None  # The file with allfold's own times on the GPU.

    def wanted(self, *names: str) -> list[str]:
        return [n for n in names if self.flags.contenders is None or n in self.flags.contenders]

    def has_torch(self, title: str) -> bool:
        probe = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
        if subprocess.call([self.flags.python, "-c", probe]) == 0:
            return True
        print(f"bench: {title}: skipped, because --python has no PyTorch", flush=True)
        return False

    def start(self, title: str, command: Sequence[str | Path], **env: str) -> Path | None:
        """Runs a command whose last argument is to be its JSON file, and returns that file."""
        output, begun = self.scratch / f"{len(self.files)}.json", time.monotonic()
        status = _wait(subprocess.Popen([*command, output], env=os.environ | env))
        outcome = {0: "done", _SKIPPED: "skipped"}.get(status, f"FAILED with status {status}")
        print(f"bench: {title}: {outcome} after {time.monotonic() - begun:.1f} s", flush=True)
        self.failed |= status not in (0, _SKIPPED)
        try:
            merge([output])
        except (OSError, ValueError):
            return None
        self.files.append(output)
        return output

    def start_gpu(
        self, title: str, names: Sequence[str], flags: Sequence[str], **env: str
    ) -> Path | None:
        program = [f"{self.bundle}/bin/gpu_bench", *self.shared, *flags]
        return self.start(title, [*program, f"--contenders={','.join(names)}", "--json"], **env)

    def nccl_flags(self) -> list[str]:
        if not self.wanted(*_NCCL):
            return []
        if library := self.nccl.result():
            return [f"--nccl={library.resolve()}"]
        print("bench: NCCL: skipped, because there is no --nccl", flush=True)
        return []

    def gpu(self, extra: list[str]) -> None:
        if modes := self.flags.modes:
            extra = [*extra, f"--modes={','.join(modes)}"]
        ours = [name for name in self.flags.contenders or _OURS.split(",") if name not in _PEERS]
        if ours or self.variants:
            trace = [f"--trace={self.flags.out / 'trace.json'}"] * self.flags.trace
            flags, env = [*extra, *self.variants, *trace], _finding_cupti() if trace else {}
            self.graphs = self.start_gpu("GPU", ours or ["allfold"], flags, **env)
        if modes and not _PEER_MODES & set(modes):
            return
        for wheel, peers in _ENGINES.items():
            if (names := self.wanted(*peers)) and (wheel in self.versions or self.flags.contenders):
                self.start_gpu(", ".join(names), names, extra)
        if library := self.nccl_flags():
            for name in self.wanted(*_NCCL):
                self.start_gpu(name, [name], [*extra, *library])

    def processes(self, extra: list[str]) -> None:
        """Runs what needs a process for each rank."""
        model = "model" in self.flags.only
        torch = self.graphs and self.wanted("torch") and parse(merge([self.graphs])).cases("graph")
        if not model and not torch:
            return
        if not mps.installed():
            print("bench: ranks as processes: skipped, because MPS is not installed", flush=True)
            return
        with mps.private() as client:
            flags, env = [*extra, "--modes=model"], client | _finding_cupti()
            if model and (self.wanted("allfold") or self.variants):
                self.start_gpu("model", ["allfold"], [*flags, *self.variants], **env)
            if model and (library := self.nccl_flags()):
                for name in self.wanted(*_NCCL):
                    self.start_gpu(f"model, {name}", [name], [*flags, *library], **env)
            if torch and self.has_torch("PyTorch"):
                # It takes its cases from allfold's run.
                command = [self.flags.python, "-B", "-m", "bench.symmetric_memory", self.graphs]
                self.start("PyTorch", command, PYTHONPATH=str(self.bundle), **client)

    def cpu(self) -> None:
        mpi = self.wanted("mpi") and _has_mpi()
        if self.wanted("mpi") and not mpi:
            print("bench: MPI: skipped, because Open MPI is not installed", flush=True)
        gloo = self.wanted("gloo") and self.has_torch("Gloo")
        # Gloo takes its cases from allfold's run.
        contenders = [f"--contenders=allfold{',mpi' if mpi else ''}"]
        contenders += [flag for flag in self.variants if not _OTHER_BUILD.search(flag)]
        for ranks in self.flags.cpu_ranks:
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
    if unknown := set(flags.only) - set(_SUITES):
        parser.error(f"--only takes {', '.join(_SUITES)}, not '{min(unknown)}'")
    if "model" in (flags.modes or []):
        parser.error("the model is a suite of its own: use --only model")
    if extra and flags.only == ["cpu"]:
        parser.error(f"the CPU suite does not take {' '.join(extra)}")
    if flags.nccl and not flags.nccl.is_file():
        parser.error(f"there is no file {flags.nccl}")
    if not shutil.which(flags.python):
        parser.error(f"there is no program {flags.python}")
    flags.out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("SIGTERM"))
    nccl = flags.nccl or next(bundle.glob("lib/libnccl.so.2*"), None)
    if flags.only == ["cpu"] or not set(_NCCL) & set(flags.contenders or _NCCL):
        nccl = None
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        runner = _Runner(flags, bundle, Path(scratch), pool.submit(_unpack, nccl, Path(scratch)))
        try:
            if "gpu" in flags.only:
                runner.gpu(extra)
            runner.processes(extra)
            if "cpu" in flags.only:
                runner.cpu()
        except (KeyboardInterrupt, SystemExit, subprocess.SubprocessError) as error:
            print(f"bench: cut short by {error!r}; the report has what had ended", file=sys.stderr)
            runner.failed = True
        merged = merge(runner.files)
    if not merged["benchmarks"]:
        print("bench: nothing was measured", file=sys.stderr)
        return 1
    merged["context"] |= runner.versions
    (flags.out / "results.json").write_text(json.dumps(merged))
    results = parse(merged)
    report.write(results, flags.out)
    return int(runner.failed or bool(results.errors()))
