"""Chooses, for one case, which of a peer's times goes against which of allfold's."""

from collections.abc import Collection
from typing import NamedTuple

from bench.results import KIB, Case, Results

# An eager call of these needs buffers that were registered beforehand, so allfold gets those too.
_REGISTERED = ("nccl_symmetric",)


class Comparison(NamedTuple):
    ratio: float  # The rival's time over allfold's.
    rival: str
    unmarked: float  # The ratio if every algorithm counted, however many bytes it moves.

    @property
    def marked(self) -> bool:
        return self.ratio != self.unmarked


def _link_punishes_one_shot(case: Case) -> bool:
    """Above these sizes vLLM and SGLang leave their own one-shot kernels, on NVLink."""
    return case.ranks > 2 and case.bytes > (384 * KIB if case.ranks <= 4 else 128 * KIB)


def _with(results: Results, case: Case, rival: str) -> Comparison | None:
    theirs, ours = results.figure(case, rival), results.figure(case, "allfold")
    if case.mode == "eager" and rival in _REGISTERED and results.time(case, "allfold_registered"):
        ours = results.figure(case, "allfold_registered")
    if not theirs.microseconds or not ours.microseconds:
        return None
    ratio = theirs.microseconds / ours.microseconds
    if ratio < 1 and theirs.two_shot and not ours.one_shot and _link_punishes_one_shot(case):
        return Comparison(max(ratio, theirs.two_shot / ours.microseconds), rival, ratio)
    return Comparison(ratio, rival, ratio)


def compare(results: Results, case: Case, rivals: Collection[str] = ()) -> Comparison | None:
    """Against the best of `rivals`, or else of the case's peers."""
    found = [one for name in rivals or results.peers(case) if (one := _with(results, case, name))]
    if not found:
        return None
    return min(found)._replace(unmarked=min(one.unmarked for one in found))
