"""Draws latency against size as SVG, with a panel for each rank count."""

import math
from collections.abc import Iterator
from html import escape

from bench.results import Case, Results, size_name

_COLOURS = {
    "allfold": "#0072b2",
    "vllm": "#e69f00",
    "trtllm": "#009e73",
    "sglang": "#cc79a7",
    "nccl_symmetric": "#d55e00",
    "nccl": "#8c510a",
    "torch": "#56b4e9",
    "mpi": "#e69f00",
    "gloo": "#d55e00",
    "empty": "#999999",
}
_WIDTH, _HEIGHT = 280, 260  # Of a panel's axes.
_LEFT, _TOP, _GAP = 56, 70, 52


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#222") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text {place} fill="{colour}">{escape(text)}</text>'


def _line(points: list[tuple[float, float]], colour: str, width: float = 1) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def _panel(results: Results, cases: list[Case], left: int, decades: range) -> Iterator[str]:
    first, last = math.log2(cases[0].bytes), math.log2(cases[-1].bytes)

    def x(case: Case) -> float:
        return left + _WIDTH * (math.log2(case.bytes) - first) / (last - first or 1)

    def y(time: float) -> float:
        return _TOP + _HEIGHT * (decades[-1] - math.log10(time)) / (len(decades) - 1)

    yield _text(left + _WIDTH / 2, _TOP - 8, f"{cases[0].ranks} ranks")
    for time in (10.0**decade for decade in decades):
        yield _line([(left, y(time)), (left + _WIDTH, y(time))], "#ddd")
        if left == _LEFT:
            yield _text(left - 6, y(time) + 4, f"{time:g}", "end")
    for case in cases[:: math.ceil(len(cases) / 5)]:
        yield _line([(x(case), _TOP), (x(case), _TOP + _HEIGHT)], "#ddd")
        yield _text(x(case), _TOP + _HEIGHT + 16, size_name(case.bytes))
    for name, colour in reversed(_COLOURS.items()):
        points = [(x(case), y(t)) for case in cases if (t := results.time(case, name))]
        if points:
            yield _line(points, colour, 2.5 if name == "allfold" else 1.5)


def latency(results: Results) -> str | None:
    """Plots calls back to back: on the GPU if the run has any, and in bfloat16 if it has that."""
    times = {
        (case, name): time
        for case in results.figures
        if case.operation == "all_reduce" and case.mode in ("graph", "cpu")
        for name in _COLOURS
        if (time := results.time(case, name))
    }
    if not times:
        return None
    _, dtype, mode = min((case.mode == "cpu", case.dtype, case.mode) for case, _ in times)
    times = {key: t for key, t in times.items() if (key[0].mode, key[0].dtype) == (mode, dtype)}
    cases = sorted({case for case, _ in times})
    counts = sorted({case.ranks for case in cases})
    low, high = math.log10(min(times.values())), math.log10(max(times.values()))
    decades = range(math.floor(low), math.floor(high) + 2)

    where = "CPU" if mode == "cpu" else f"in a graph, {results.context.get('gpu', 'GPU')}"
    if mode != "cpu" and int(results.context.get("gpus", 1)) < counts[-1]:
        where += ", ranks sharing one GPU"
    parts = [_text(_LEFT, 18, f"All-reduce, µs a call by bytes: {dtype}, {where}", "start")]
    names = [name for name in _COLOURS if any(name == other for _, other in times)]
    legend = _LEFT
    for name in names:
        parts.append(_text(legend, 38, f"━ {name}", "start", _COLOURS[name]))
        legend += 32 + 7 * len(name)
    for index, ranks in enumerate(counts):
        left = _LEFT + index * (_WIDTH + _GAP)
        parts += _panel(results, [case for case in cases if case.ranks == ranks], left, decades)
    width, height = max(_LEFT + len(counts) * (_WIDTH + _GAP), 640, legend), _TOP + _HEIGHT + 30
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
            ' font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )
