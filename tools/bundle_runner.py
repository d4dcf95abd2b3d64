"""Runs the tests and tools of a GPU bundle. With no NAME it runs every test.

A skip counts as a failure, since the bundle is there to show that the tests pass on a GPU. Programs
run side by side, the largest first, and then those tagged `exclusive` one at a time.
"""

import argparse
import contextlib
import fnmatch
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from pathlib import Path

from tools.junit import Case, read_cases, summary

_BUNDLE = Path(__file__).resolve().parents[2]
_GRACE_SECONDS = 3
# Programs take turns on the GPU, and each has several ranks that spin.
_CORES_PER_JOB = 4
_MOST_JOBS = 4


@dataclass(frozen=True)
class Target:
    name: str
    command: list[str]
    env: dict[str, str]
    tags: list[str]
    runtimes: list[str] = field(default_factory=list)  # archives in the bundle
    filter: str = ""
    timeout: float = 120  # seconds

    @property
    def is_test(self) -> bool:
        return "gpu" in self.tags

    @property
    def title(self) -> str:
        return f"{self.name}:{self.filter}" if self.filter else self.name


@dataclass
class Result:
    target: Target
    seconds: float = 0
    problem: str = ""  # why the process did not succeed
    output: str = ""
    cases: list[Case] = field(default_factory=list)

    @property
    def failures(self) -> list[Case]:
        return [case for case in self.cases if case.outcome == "failed"]


def _environment(target: Target, scratch: Path) -> dict[str, str]:
    """Returns the caller's environment with what `bazel test` would set."""
    env = dict(os.environ) | target.env
    env["PATH"] = f"{_BUNDLE}/bin:{scratch}/java/bin:{env.get('PATH', os.defpath)}"
    paths = [target.env.get("PYTHONPATH"), os.environ.get("PYTHONPATH"), f"{scratch}/python"]
    env["PYTHONPATH"] = ":".join(filter(None, paths))
    env["PYTHONUNBUFFERED"] = "1"
    env["RUNFILES_DIR"] = env["TEST_SRCDIR"] = f"{_BUNDLE}/files"
    env["TEST_TIMEOUT"] = str(round(target.timeout))
    env["TEST_WORKSPACE"] = "allfold"
    env["TEST_TMPDIR"] = str(scratch / "tmp")
    if target.is_test:
        env["XML_OUTPUT_FILE"] = str(scratch / "report.xml")
    if target.filter:
        env["TESTBRIDGE_TEST_ONLY"] = target.filter
    return env


def _unpack(path: Path, folder: Path) -> None:
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def _supervise(process: "subprocess.Popen[bytes]", timeout: float, stop: threading.Event) -> str:
    """Waits for the process, ends its process group, and returns why it failed, if it did."""
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline and not stop.wait(0.02):
        pass
    status = process.poll()
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_GRACE_SECONDS)
    if status is None:
        return "interrupted" if stop.is_set() else f"timed out after {timeout:g} s"
    if status < 0:
        return f"killed by {signal.Signals(-status).name}"
    return f"exit status {status}" if status else ""


def _run(target: Target, stop: threading.Event) -> Result:
    if stop.is_set():
        return Result(target, problem="not started", cases=[Case(target.title, "failed")])
    result = Result(target)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        (scratch / "tmp").mkdir()
        for runtime in target.runtimes:
            _unpack(_BUNDLE / f"{runtime}.tar.xz", scratch)
        start = time.monotonic()
        with (scratch / "output").open("wb") as output:
            try:
                process = subprocess.Popen(
                    target.command,
                    cwd=_BUNDLE / "files/allfold",
                    env=_environment(target, scratch),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                result.problem = _supervise(process, target.timeout, stop)
            except OSError as error:
                result.problem = f"cannot start: {error}"
        result.seconds = time.monotonic() - start
        result.output = (scratch / "output").read_text(errors="replace")
        cases = read_cases(target.title, scratch / "report.xml", not result.problem)
    for case in cases or [Case(target.title, "failed", "it ran no test case")]:
        skip = Case(case.name, "failed", f"skipped: {case.message}")
        result.cases.append(skip if case.outcome == "skipped" else case)
    return result


def _run_all(targets: list[Target], jobs: int, stop: threading.Event) -> Iterator[Result]:
    """Yields each result as it comes. A tool or an exclusive test runs alone."""
    alone = [target for target in targets if "exclusive" in target.tags or not target.is_test]
    together = sorted((t for t in targets if t not in alone), key=lambda target: -target.timeout)
    for group, width in ((together, jobs), (alone, 1)):
        with ThreadPoolExecutor(width) as pool:
            for future in as_completed([pool.submit(_run, target, stop) for target in group]):
                yield future.result()


def _report(result: Result) -> str:
    """Returns a line for the result and, if it failed, enough of the output to see why."""
    verdict = "FAIL" if result.failures else "ok"
    detail = ", ".join(filter(None, [summary(result.cases).rpartition(",")[0], result.problem]))
    lines = [f"{verdict:4} {result.seconds:6.1f} s  {result.target.title} ({detail})"]
    explained = [case for case in result.failures if case.message]
    for case in explained[:4]:
        lines += [f"  --- {case.name}", *case.message.strip().splitlines()[:12]]
    if explained[4:]:
        lines.append(f"  --- and {len(explained[4:])} more")
    if not result.target.is_test:
        lines += result.output.splitlines()
    elif len(explained) < len(result.failures):
        lines += result.output.splitlines()[-30:]
    return "\n".join(lines)


def _select(targets: list[Target], choices: list[str], arguments: list[str]) -> list[Target]:
    chosen = [] if choices else [target for target in targets if target.is_test]
    for choice in choices:
        pattern, _, test_filter = choice.partition(":")
        matches = [
            replace(target, filter=test_filter)
            for target in targets
            if fnmatch.filter([target.name, target.name.rpartition("/")[2]], pattern)
        ]
        if not matches:
            sys.exit(f"run: nothing is named {pattern}; --list shows the names")
        chosen += matches
    if not chosen:
        sys.exit("run: the bundle has no tests")
    return [replace(target, command=target.command + arguments) for target in chosen]


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="run", description=__doc__, epilog="Arguments after -- go to each program."
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME[:FILTER]", help="a name or glob, and a test filter")
    jobs = min(max(len(os.sched_getaffinity(0)) // _CORES_PER_JOB, 1), _MOST_JOBS)
    add("-j", "--jobs", type=int, default=jobs, metavar="N", help=f"at a time (default: {jobs})")
    add("--logs", type=Path, metavar="DIR", help="append all output to DIR/run.log")
    add("--timeout", type=float, metavar="S", help="for each program (default: by its size)")
    add("--list", action="store_true", help="list the tests and tools")
    end = words.index("--") if "--" in words else len(words)
    options = parser.parse_intermixed_args(words[:end])
    if options.jobs < 1 or (options.timeout is not None and options.timeout <= 0):
        parser.error("--jobs and --timeout must be positive")
    options.arguments = words[end + 1 :]
    return options


def main() -> int:
    options = _parse(sys.argv[1:])
    listing = json.loads((_BUNDLE / "runner/targets.json").read_text())
    targets = [Target(name, **fields) for name, fields in listing.items()]
    if options.list:
        for target in targets:
            print("test" if target.is_test else "tool", target.name)
        return 0
    chosen = _select(targets, options.names, options.arguments)
    chosen = [replace(target, timeout=options.timeout or target.timeout) for target in chosen]

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    logs = options.logs or _BUNDLE / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    cases, start = [], time.monotonic()
    with (logs / "run.log").open("a") as log:
        for result in _run_all(chosen, options.jobs, stop):
            report = _report(result)
            print(report, flush=True)
            print("=====", report.partition("\n")[0], "\n" + result.output, file=log, flush=True)
            cases += result.cases
    print(f"{time.monotonic() - start:.0f} s in all; full output: {logs / 'run.log'}")
    print(summary(cases))
    return 1 if any(case.outcome == "failed" for case in cases) else 0


if __name__ == "__main__":
    sys.exit(main())
