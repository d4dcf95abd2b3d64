"""Reads and merges the benchmarks' JSON files."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

FLOORS = ("empty", "copy")
KIB, MIB = 1 << 10, 1 << 20

_NAME = re.compile(r"(\w+)/(\w+)/(\w+)/ranks:(\d+)/rows:(\d+)/bytes:(\d+)/([^/]+)")
_DETAILS = ("over_launch", "gap_before", "duration", "gap_after")
_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}


class Case(NamedTuple):
    operation: str
    mode: str
    dtype: str
    ranks: int
    rows: int
    bytes: int

    @property
    def width(self) -> int:
        return self.bytes // self.rows // (4 if self.dtype == "float32" else 2)

    @property
    def shape(self) -> str:
        if self.operation == "rms_norm":
            return f"{self.rows} x {self.width}"
        return size_name(self.bytes)

    def name(self, contender: str) -> str:
        """As the JSON files have it."""
        return "{}/{}/{}/ranks:{}/rows:{}/bytes:{}/".format(*self) + contender

    def __str__(self) -> str:
        return f"{self.mode}, {self.dtype}, {self.ranks} ranks, {self.shape}"


@dataclass(frozen=True)
class Figure:
    """One contender's result. With neither a time nor an error, the case was left out."""

    microseconds: float | None
    blocks: int = 0
    variant: str = ""
    error: str = ""
    one_shot: bool = False  # With more than two ranks, where that moves more bytes.
    two_shot: float | None = None  # If so, the contender's best time with any other algorithm.
    # In microseconds: a call's host time over a bare launch, or the three parts of it in a model.
    details: dict[str, float] = field(default_factory=dict)


@dataclass
class Results:
    context: dict[str, Any] = field(default_factory=dict)
    figures: dict[Case, dict[str, Figure]] = field(default_factory=dict)

    def figure(self, case: Case, contender: str) -> Figure:
        return self.figures.get(case, {}).get(contender, Figure(None))

    def time(self, case: Case, contender: str) -> float | None:
        return self.figure(case, contender).microseconds

    def cases(self, mode: str, operation: str = "all_reduce") -> list[Case]:
        found = [case for case in self.figures if (case.mode, case.operation) == (mode, operation)]
        return sorted(found, key=lambda case: (case.dtype, case.ranks, case.width, case.rows))

    def peers(self, case: Case) -> dict[str, float]:
        """The time of each peer that has one."""
        return {
            name: figure.microseconds
            for name, figure in self.figures.get(case, {}).items()
            if figure.microseconds and name not in FLOORS and not name.startswith("allfold")
        }

    def errors(self) -> list[str]:
        return [
            f"{name}, {case}: {figure.error}"
            for case, figures in self.figures.items()
            for name, figure in figures.items()
            if figure.error
        ]


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def merge(paths: Iterable[Path]) -> dict[str, Any]:
    """Joins files in Google Benchmark's format into one document in that format."""
    merged: dict[str, Any] = {"context": {}, "benchmarks": []}
    for path in paths:
        try:
            document = json.loads(path.read_text())
            merged["context"] = document["context"] | merged["context"]
            merged["benchmarks"] += document["benchmarks"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a whole Google Benchmark file: {error!r}") from error
    return merged


def _figure(entry: dict[str, Any]) -> Figure:
    if entry.get("error_occurred") or entry.get("skipped"):
        return Figure(None, error=entry.get("error_message", ""))
    time = entry["real_time"] * _MICROSECONDS[entry["time_unit"]]
    return Figure(
        time,
        int(entry.get("blocks", 0)),
        entry.get("label", ""),
        one_shot=bool(entry.get("one_shot")),
        two_shot=entry.get("two_shot"),
        details={name: entry[name] for name in _DETAILS if name in entry},
    )


def _better(*runs: Figure) -> Figure:
    """An error counts first, then the best time."""
    best = min(runs, key=lambda run: (not run.error, run.microseconds or float("inf")))
    others = [run.two_shot if run.one_shot else run.microseconds for run in runs]
    return (
        replace(best, two_shot=min(filter(None, others), default=None)) if best.one_shot else best
    )


def parse(document: dict[str, Any]) -> Results:
    """A contender may have run a case more than once, with different settings."""
    results = Results(document["context"])
    for entry in document["benchmarks"]:
        match = _NAME.match(entry["name"])
        if not match:
            raise ValueError(f"'{entry['name']}' is not one of allfold's benchmarks")
        case = Case(match[1], match[2], match[3], int(match[4]), int(match[5]), int(match[6]))
        figures, new = results.figures.setdefault(case, {}), _figure(entry)
        figures[match[7]] = _better(figures.get(match[7], new), new)
    return results
