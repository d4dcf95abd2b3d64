"""The project's speed targets, and how a run stands against each."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from statistics import geometric_mean

from bench.results import KIB, MIB, Case, Results

_DTYPES = {"bfloat16": 2, "float32": 4}
_RANKS = (2, 4, 8)
_HOST_TIME_LIMIT = 0.5  # Microseconds above a bare launch.


@dataclass(frozen=True)
class Verdict:
    scope: str
    target: str
    measured: str
    status: str


def _sums(mode: str, ranks: tuple[int, ...], most: int, least: int = KIB) -> list[Case]:
    sizes = [least << i for i in range((most // least).bit_length())]
    return [Case("all_reduce", mode, t, r, 1, s) for r, t, s in product(ranks, _DTYPES, sizes)]


def _norms(ranks: tuple[int, ...], widths: tuple[int, ...]) -> list[Case]:
    shapes = product(ranks, _DTYPES, widths, (1, 2, 4, 8, 16))
    return [Case("rms_norm", "graph", t, r, n, n * w * _DTYPES[t]) for r, t, w, n in shapes]


def _status(results: Results, cases: list[Case], compared: int, holds: bool) -> str:
    """A target is met only by a run that has every one of its cases."""
    ours = [results.figures.get(case, {}).get("allfold") for case in cases]
    if any(figure and figure.error for figure in ours):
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
    rival: str | None = None,
) -> Verdict:
    """Compares allfold with `rival`, or else with the best peer of each case."""
    ratios: dict[Case, float] = {}
    rivals: set[str] = set()
    for case in cases:
        peers = results.peers(case)
        theirs = results.time(case, rival) if rival else min(peers.values(), default=None)
        if theirs and (ours := results.time(case, "allfold")):
            ratios[case] = theirs / ours
            rivals |= {rival} if rival else set(peers)
    bounds = [f"mean at least {mean}"] * bool(mean) + [f"never below {least}"] * bool(least)
    measured, holds = "", False
    if ratios:
        average, worst = geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
        measured = f"mean {average:.2f}, worst {ratios[worst]:.2f} ({worst})"
        if least and (below := sum(ratio < least for ratio in ratios.values())):
            measured += f", {below} below"
        measured += f"; against {', '.join(sorted(rivals))}"
        holds = average >= mean and ratios[worst] >= least
    return Verdict(scope, ", ".join(bounds), measured, _status(results, cases, len(ratios), holds))


def _host_time(results: Results) -> Verdict:
    cases = _sums("host_time", _RANKS, 8 * KIB, least=8 * KIB)
    pairs = [(results.time(case, "allfold"), results.time(case, "empty")) for case in cases]
    extra = [ours - bare for ours, bare in pairs if ours and bare]
    holds = max(extra, default=0) <= _HOST_TIME_LIMIT
    return Verdict(
        "Host time of an eager GPU call",
        f"within {_HOST_TIME_LIMIT} µs of a bare launch",
        f"{min(extra):+.2f} to {max(extra):+.2f} µs" if extra else "",
        _status(results, cases, len(extra), holds),
    )


def evaluate(results: Results) -> Iterator[Verdict]:
    """Ratios are the rival's time over allfold's, for both types; means are geometric."""
    for ranks in _RANKS:
        scope = f"GPU, graph, 1 KiB to 16 MiB, {ranks} ranks"
        yield _ratio(results, scope, _sums("graph", (ranks,), 16 * MIB), mean=1.25)
    for mode in ("graph", "after_kernel", "eager"):
        yield _ratio(results, f"GPU, {mode}, any size", _sums(mode, _RANKS, 64 * MIB), least=0.97)
    cases = _sums("graph", _RANKS, 128 * KIB)
    yield _ratio(results, "GPU, graph, up to 128 KiB, NCCL", cases, least=3.5, rival="nccl")
    cases = _norms(_RANKS, (4096, 8192))
    yield _ratio(results, "GPU, fused RMSNorm, TensorRT-LLM", cases, least=1.15, rival="trtllm")
    scope, cases = "GPU, fused RMSNorm, unfused, 2 ranks", _norms((2,), (4096,))
    yield _ratio(results, scope, cases, least=1.3, rival="allfold_unfused")
    yield _host_time(results)
    for ranks in (2, 8):
        scope = f"CPU, 1 KiB to 16 MiB, {ranks} ranks"
        yield _ratio(results, scope, _sums("cpu", (ranks,), 16 * MIB), mean=2, least=1)
