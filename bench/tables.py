"""The report's tables in Markdown: first as docs/performance.md has them, then every figure."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from bench.compare import compare
from bench.results import MIB, Case, Figure, Results
from bench.targets import FORCED

# A column's title, the cases that it takes, and its cell for one of them.
Column = tuple[str, list[Case], Callable[[Case], str]]

_TITLES = {
    "empty": "empty kernel",
    "allfold_base": "allfold 1.0",
    "vllm": "vLLM",
    "trtllm": "TensorRT-LLM",
    "sglang": "SGLang",
    "nccl": "NCCL",
    "nccl_symmetric": "NCCL symmetric",
    "torch": "PyTorch",
    "mpi": "Open MPI",
    "gloo": "Gloo",
}
_SHOWN = ("empty", "copy", "allfold", "sglang", "trtllm", "vllm", "nccl_symmetric", "nccl", "torch")
_MODES = ("graph", "after_kernel", "eager", "host_memory", "cpu")
_PARTS = ("gap_before", "duration", "gap_after")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _number(time: float) -> str:
    return f"{time:.{(time < 100) + (time < 10)}f}"


def _time(figure: Figure) -> str:
    if figure.microseconds is None:
        return "failed" if figure.error else "-"
    return _number(figure.microseconds)


def _by_shape(title: str, columns: Sequence[Column]) -> str:
    """A row for each size or shape. Columns with no figure are dropped."""
    every = sorted((c for _, cases, _ in columns for c in cases), key=lambda c: (c.width, c.rows))
    cells = {name: {case.shape: cell(case) for case in cases} for name, cases, cell in columns}
    cells = {name: column for name, column in cells.items() if set(column.values()) - {"-", ""}}
    shapes = dict.fromkeys(case.shape for case in every)
    rows = [[shape, *(column.get(shape, "") for column in cells.values())] for shape in shapes]
    return table([title, *cells], rows) if cells else ""


class _Tables:
    def __init__(self, results: Results) -> None:
        self.results = results

    def by_ranks(self, mode: str, operation: str = "all_reduce") -> dict[int, list[Case]]:
        """In one type: the one that engines use on the GPU, and MPI's own on the CPU."""
        cases = self.results.cases(mode, operation)
        dtype = (max if mode == "cpu" else min)((case.dtype for case in cases), default="")
        chosen = (case for case in cases if case.dtype == dtype)
        return {ranks: list(group) for ranks, group in groupby(chosen, lambda case: case.ranks)}

    def times(self, *names: str) -> Callable[[Case], str]:
        return lambda case: " / ".join(_time(self.results.figure(case, name)) for name in names)

    def marked_time(self, name: str) -> Callable[[Case], str]:
        def cell(case: Case) -> str:
            figure, alone = self.results.figure(case, name), compare(self.results, case, [name])
            if alone and alone.marked and figure.two_shot:
                return f"{_time(figure)}† / {_number(figure.two_shot)}"
            return _time(figure)

        return cell

    def ratio(self, case: Case, rivals: Sequence[str] = ()) -> str:
        found = compare(self.results, case, rivals)
        return f"{found.ratio:.2f}{'†' * found.marked}" if found else ""

    def with_ratio(self, case: Case, rivals: Sequence[str] = ()) -> str:
        ratio = self.ratio(case, rivals)
        return self.times("allfold")(case) + (f" ({ratio})" if ratio else "")

    def graph(self) -> Iterator[str]:
        for ranks, cases in self.by_ranks("graph").items():
            columns = [(_TITLES.get(name, name), cases, self.marked_time(name)) for name in _SHOWN]
            yield f"### {ranks} ranks"
            yield _by_shape("Size", [*columns, ("Ratio", cases, self.ratio)])

    def other_modes(self) -> Iterator[str]:
        columns: list[Column] = [
            (f"{title}, {ranks}", cases, self.with_ratio)
            for mode, title in (("after_kernel", "After a kernel"), ("eager", "Eager"))
            for ranks, cases in self.by_ranks(mode).items()
        ]
        yield _by_shape("Size", columns)

    def registration(self) -> Iterator[str]:
        pairs = (("graph", "allfold", "allfold_staged"), ("eager", "allfold_registered", "allfold"))
        columns: list[Column] = []
        for mode, *names in pairs:
            for ranks, cases in self.by_ranks(mode).items():
                both = [c for c in cases if all(self.results.time(c, name) for name in names)]
                shown = [case for case in both if case.bytes in (MIB, 4 * MIB, 16 * MIB)]
                columns.append((f"{mode.title()}, {ranks}", shown, self.times(*names)))
        yield _by_shape("Size", columns)

    def norm(self) -> Iterator[str]:
        cell = self.times("allfold", "allfold_unfused", "trtllm")
        groups = self.by_ranks("graph", "rms_norm")
        yield _by_shape("Rows x width", [(f"{r} ranks", c, cell) for r, c in groups.items()])

    def model(self) -> Iterator[str]:
        rows = []
        for case in self.results.cases("model") + self.results.cases("model", "rms_norm"):
            for name, figure in self.results.figures[case].items():
                if figure.microseconds:
                    title = _TITLES.get(name, name) + ", fused" * (case.operation == "rms_norm")
                    times = [*(figure.details[part] for part in _PARTS), figure.microseconds]
                    rows.append([title, *(f"{time:.2f}" for time in times)])
        if rows:
            yield table(["Call", "Gap before", "Duration", "Gap after", "In all"], rows)

    def host_time(self) -> Iterator[str]:
        rows = [
            [name, str(ranks), _time(figure), f"{figure.details['over_launch']:+.2f}"]
            for ranks, cases in self.by_ranks("host_time").items()
            for name, figure in self.results.figures[cases[0]].items()
            if figure.details
        ]
        if rows:
            yield table(["Contender", "Ranks", "A call", "Over a bare launch"], rows)

    def host_memory(self) -> Iterator[str]:
        groups = self.by_ranks("host_memory")
        columns: list[Column] = []
        for ranks, cases in groups.items():
            columns.append((f"allfold, {ranks}", cases, lambda c: self.with_ratio(c, FORCED)))
            columns.append((f"Copies, {ranks}", cases, self.times("copy")))
        yield _by_shape("Size", columns)

    def cpu(self) -> Iterator[str]:
        columns: list[Column] = [
            (f"{_TITLES.get(name, name)}, {ranks}", cases, self.times(name))
            for ranks, cases in self.by_ranks("cpu").items()
            for name in self.results.figures[cases[0]]
        ]
        yield _by_shape("Size", columns)

    def in_full(self, case: Case, name: str) -> str:
        figure = self.results.figures[case].get(name)
        if figure is None:
            return ""
        other = f" / {_number(figure.two_shot)}" if figure.two_shot else ""
        return _time(figure) + other + (f" ({figure.blocks})" if figure.blocks else "")

    def everything(self) -> Iterator[str]:
        operations = ("all_reduce", "rms_norm")
        every = [case for o in operations for m in _MODES for case in self.results.cases(m, o)]
        if every:
            yield "Brackets give a rank's blocks, and a slash follows the time of a one-shot."
        for (operation, mode, dtype, ranks), group in groupby(every, lambda case: case[:4]):
            cases = list(group)
            names = list(dict.fromkeys(name for c in cases for name in self.results.figures[c]))
            rows = [[c.shape, *(self.in_full(c, n) for n in names), self.ratio(c)] for c in cases]
            yield f"### {operation}, {mode}, {dtype}, {ranks} ranks"
            yield table(["Size", *names, "Ratio"], rows)


def sections(results: Results) -> Iterator[str]:
    """The sections for which the run has figures. A number in a column's title counts ranks."""
    tables = _Tables(results)
    for title, parts in {
        "In a graph, back to back": tables.graph(),
        "After an ordinary kernel, and eager": tables.other_modes(),
        "Inside a model": tables.model(),
        "Host time": tables.host_time(),
        "Registration: with / without": tables.registration(),
        "Fused RMSNorm: fused / unfused / TensorRT-LLM": tables.norm(),
        "Through host memory, with the ratio to the best forced algorithm": tables.host_memory(),
        "On the CPU": tables.cpu(),
        "Every figure": tables.everything(),
    }.items():
        if blocks := list(filter(None, parts)):
            yield from (f"## {title}", *blocks)
