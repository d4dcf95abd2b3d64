"""Turns the benchmarks' JSON into report.md and latency.svg, and prints the targets."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from pathlib import Path

from bench import plot, tables, targets
from bench.results import Results, merge, parse

_LEGEND = (
    "Times are µs a call: the median run, and its slowest rank. Each peer has its fastest settings,"
    " which the JSON file names. A dash marks a case that was left out, as when its blocks cannot"
    " all be resident on a shared GPU. Ratios are the rival's time over allfold's, and means are"
    " geometric. A dagger marks a size that a peer wins only with a one-shot, where a real link"
    " would punish its bytes; the ratio is then with that peer's other algorithm, whose time"
    " follows the slash."
)


def _machine(results: Results) -> str:
    context = results.context
    text = f"{context.get('num_cpus', '?')} CPU cores"
    if "gpu" in context:
        text = f"{context['gpus']} x {context['gpu']}, {text}"
    runs = [f for row in results.figures.values() for n, f in row.items() if n.startswith("nccl")]
    versions = sorted({f"NCCL {run.variant.split(',')[0]}" for run in runs if run.variant})
    keys = ("flashinfer", "sglang", "torch", "mpi", "gloo")
    versions += [context[key] for key in keys if key in context]
    text += f". Peers: {', '.join(versions)}." if versions else "."
    if any(c.mode != "cpu" and c.ranks > int(context.get("gpus", 1)) for c in results.figures):
        text += (
            " Ranks shared one GPU wherever they outnumbered the GPUs. Those times show protocol"
            " and launch overhead, with no NVLink hop in them, and PCIe only through host memory."
        )
    return text


def target_table(results: Results) -> str:
    rows = [astuple(verdict) for verdict in targets.evaluate(results)]
    return tables.table(["Case", "Target", "Measured", "Result"], rows)


def _sections(results: Results, plotted: bool) -> Iterator[str]:
    yield from ("# Benchmark results", _machine(results), _LEGEND)
    if plotted:
        yield "![Latency against size](latency.svg)"
    yield from ("## Targets", target_table(results))
    if errors := results.errors():
        yield from ("## Failures", "\n".join(f"- {error}" for error in errors))
    summary = [(v.scope, v.measured) for v in targets.evaluate(results) if v.measured]
    yield from ("## Summary", tables.table(["Case", "Measured"], summary))
    yield from tables.sections(results)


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
