"""Turns the benchmarks' JSON into report.md and latency.svg, and prints the targets."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import groupby
from pathlib import Path

from bench import plot, targets
from bench.results import Case, Figure, Results, merge, parse

_MODES = {
    "graph": "in a graph, back to back",
    "after_kernel": "in a graph, with an ordinary kernel before each call (the pair's time)",
    "eager": "eager",
    "host_time": "host time of an eager call",
    "cpu": "on the CPU",
}
_LEGEND = (
    "Times are µs a call: the median run, and its slowest rank. Brackets give the blocks that a"
    " rank launches. Each peer has its fastest settings, which the JSON file names. A dash marks"
    " a case that was left out, as when its blocks cannot all be resident on a shared GPU. Ratios"
    " are the rival's time over allfold's, and means are geometric."
)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return ""
    if figure.microseconds is None:
        return "failed" if figure.error else "-"
    time = figure.microseconds
    blocks = f" ({figure.blocks})" if figure.blocks else ""
    return f"{time:.{(time < 100) + (time < 10)}f}{blocks}"


def _times(results: Results, cases: list[Case]) -> str:
    names = list(dict.fromkeys(name for case in cases for name in results.figures[case]))
    rows = []
    for case in cases:
        ours, peers = results.time(case, "allfold"), results.peers(case)
        ratio = f"{min(peers.values()) / ours:.2f}" if ours and peers else ""
        rows.append([case.shape, *(_cell(results.figures[case].get(n)) for n in names), ratio])
    return _table(["Size", *names, "Best peer / allfold"], rows)


def _machine(results: Results) -> str:
    context = results.context
    text = f"{context.get('num_cpus', '?')} CPU cores"
    if "gpu" in context:
        text = f"{context['gpus']} x {context['gpu']}, {text}"
    labels = [figures["nccl"].variant for figures in results.figures.values() if "nccl" in figures]
    versions = sorted({f"NCCL {label.split(',')[0]}" for label in labels if label})
    versions += [context[key] for key in ("flashinfer", "mpi", "gloo") if key in context]
    text += f". Peers: {', '.join(versions)}." if versions else "."
    if any(c.mode != "cpu" and c.ranks > int(context.get("gpus", 1)) for c in results.figures):
        text += (
            " Ranks shared one GPU wherever they outnumbered the GPUs. Those times show protocol"
            " and launch overhead, with no NVLink or PCIe hop in them."
        )
    return text


def target_table(results: Results) -> str:
    rows = [astuple(verdict) for verdict in targets.evaluate(results)]
    return _table(["Case", "Target", "Measured", "Result"], rows)


def _sections(results: Results, plotted: bool) -> Iterator[str]:
    yield from ("# Benchmark results", _machine(results), _LEGEND)
    if plotted:
        yield "![Latency against size](latency.svg)"
    yield from ("## Targets", target_table(results))
    if errors := results.errors():
        yield from ("## Failures", "\n".join(f"- {error}" for error in errors))
    order = list(_MODES)
    cases = sorted(
        results.figures,
        key=lambda c: (c.operation, order.index(c.mode), c.dtype, c.ranks, c.width, c.rows),
    )
    for (operation, mode, dtype, ranks), group in groupby(cases, key=lambda case: case[:4]):
        name = "All-reduce" if operation == "all_reduce" else "Fused RMSNorm"
        yield f"## {name}, {_MODES[mode]}: {dtype}, {ranks} ranks"
        yield _times(results, list(group))


def write(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if svg := plot.latency(results):
        (folder / "latency.svg").write_text(svg, encoding="utf-8")
    text = "\n\n".join(_sections(results, plotted=svg is not None))
    (folder / "report.md").write_text(text + "\n", encoding="utf-8")
    print(target_table(results))
    print(f"{len(results.errors())} cases failed. The report is {folder / 'report.md'}")


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="JSON files, which are merged")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="the folder")
    flags = parser.parse_args(arguments)
    try:
        write(parse(merge(flags.files)), flags.out)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
