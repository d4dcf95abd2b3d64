"""The project's speed targets, and how a run stands against each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import geometric_mean

from bench.compare import compare
from bench.results import KIB, MIB, Case, Results

BASE = "allfold_base"  # The first release, as --variant base:library=PATH names it.
FORCED = ("allfold_one_shot", "allfold_two_shot", "allfold_chunked")

_SIZES = {"bfloat16": 2, "float32": 4}
_RANKS = (2, 4, 8)
_MEANS = {
    "graph": ("Graph, back to back", 1.25),
    "after_kernel": ("Graph, after a kernel", 1.1),
    "eager": ("Eager", 1.15),
}
_HOST_TIME_LIMIT = 0.5  # Microseconds above a bare launch.


@dataclass(frozen=True)
class Verdict:
    scope: str
    target: str
    measured: str
    status: str


def _types(results: Results, mode: str) -> list[str]:
    """A run may leave a type out altogether."""
    return sorted({case.dtype for case in results.figures if case.mode == mode}) or ["bfloat16"]


def _sums(
    results: Results, mode: str, ranks: Sequence[int], least: int = KIB, most: int = 16 * MIB
) -> list[Case]:
    sizes = [least << i for i in range((most // least).bit_length())]
    shapes = product(ranks, _types(results, mode), sizes)
    return [Case("all_reduce", mode, t, r, 1, s) for r, t, s in shapes]


def _norms(results: Results, ranks: Sequence[int]) -> list[Case]:
    shapes = product(ranks, _types(results, "graph"), (4096, 8192), (1 << i for i in range(8)))
    return [Case("rms_norm", "graph", t, r, n, n * w * _SIZES[t]) for r, t, w, n in shapes]


def _status(results: Results, cases: list[Case], compared: int, holds: bool) -> str:
    """A target is met only by a run that has every one of its cases."""
    if any(results.figure(c, n).error for c in cases for n in ("allfold", "allfold_registered")):
        return "not met: allfold failed"
    if compared == 0:
        return "not measured"
    if compared < len(cases):
        return f"{'holds' if holds else 'not met'}; {compared} of {len(cases)} cases ran"
    return "met" if holds else "not met"


def _ratio(
    results: Results,
    scope: str,
    cases: list[Case],
    *,
    mean: float = 0,
    least: float = 0,
    rivals: Sequence[str] = (),
) -> Verdict:
    """Compares allfold with the best of `rivals`, or else with the best peer of each case."""
    found = {case: one for case in cases if (one := compare(results, case, rivals))}
    bounds = [f"mean at least {mean}"] * bool(mean) + [f"never below {least}"] * bool(least)
    measured, holds = "", False
    if found:
        average = geometric_mean(one.ratio for one in found.values())
        where, worst = min(found.items(), key=lambda item: item[1])
        measured = f"mean {average:.2f}, worst {worst.ratio:.2f} ({where}, {worst.rival})"
        if len(cases) == 1:
            measured = f"{average:.2f}"
        elif least and (below := sum(one.ratio < least for one in found.values())):
            measured += f", {below} below {least}"
        if marked := sum(one.marked for one in found.values()):
            plain = [one.unmarked for one in found.values()]
            measured += f"; {marked} marked, else {geometric_mean(plain):.2f} and {min(plain):.2f}"
        holds = average >= mean and worst.ratio >= least
    return Verdict(scope, ", ".join(bounds), measured, _status(results, cases, len(found), holds))


def _host_time(results: Results) -> Verdict:
    cases = _sums(results, "host_time", _RANKS, 8 * KIB, 8 * KIB)
    details = [results.figure(case, "allfold").details for case in cases]
    extra = [one["over_launch"] for one in details if one]
    holds = max(extra, default=0) <= _HOST_TIME_LIMIT
    return Verdict(
        "Host time over a bare launch",
        f"at most {_HOST_TIME_LIMIT} µs",
        f"{min(extra):+.2f} to {max(extra):+.2f} µs" if extra else "",
        _status(results, cases, len(extra), holds),
    )


def evaluate(results: Results) -> Iterator[Verdict]:
    """Ratios are the rival's time over allfold's, from 1 KiB to 16 MiB; means are geometric."""
    for (mode, (name, mean)), ranks in product(_MEANS.items(), _RANKS):
        yield _ratio(results, f"{name}, {ranks} ranks", _sums(results, mode, [ranks]), mean=mean)
    cases = [case for mode in _MEANS for case in _sums(results, mode, _RANKS)]
    yield _ratio(results, "Any size in any mode", cases, least=0.95)

    cases = [Case("all_reduce", "model", "bfloat16", 2, 1, 4 * KIB)]
    yield _ratio(results, "In a model, against the first release", cases, least=1.15, rivals=[BASE])

    for ranks in _RANKS:
        scope = f"Fused norm, {ranks} ranks, against TensorRT-LLM"
        yield _ratio(results, scope, _norms(results, [ranks]), mean=1.5, rivals=["trtllm"])
    scope, cases = "Fused norm, against the unfused pair", _norms(results, _RANKS)
    yield _ratio(results, scope, cases, least=1, rivals=["allfold_unfused"])

    yield _host_time(results)

    scope = "Host memory, against the best forced algorithm"
    yield _ratio(results, scope, _sums(results, "host_memory", _RANKS), least=0.9, rivals=FORCED)
    for ranks in _RANKS:
        scope = f"Host memory from 4 MiB, {ranks} ranks, against plain copies"
        cases = _sums(results, "host_memory", [ranks], least=4 * MIB)
        yield _ratio(results, scope, cases, mean=0.7, rivals=["copy"])

    for ranks in (2, 8):
        scope, cases = f"CPU, {ranks} ranks, against Open MPI", _sums(results, "cpu", [ranks])
        yield _ratio(results, scope, cases, mean=3, least=1.5, rivals=["mpi"])
