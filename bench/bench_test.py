"""Tests the report on made-up times, and the bundle with the real CPU program."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest

from bench import bundle, plot, report, targets
from bench.compare import compare
from bench.results import KIB, MIB, Case, Figure, merge, parse

PROGRAMS = [Path("bench/cpu/cpu_bench"), Path("bench/gpu/gpu_bench")]
TYPES = {"bfloat16": 2, "float32": 4}
SMALL = Case("all_reduce", "graph", "bfloat16", 2, 1, 8 * KIB)
MODEL = Case("all_reduce", "model", "bfloat16", 2, 1, 4 * KIB)
NORM = Case("rms_norm", "graph", "bfloat16", 8, 128, 2 * MIB)
LINK = SMALL._replace(mode="host_memory", bytes=4 * MIB)
MEAN_AT_2 = "Graph, back to back, 2 ranks"
ANY_SIZE = "Any size in any mode"
# Microseconds, those with further figures, an error, or None for a case that was left out.
Time = float | tuple[float, dict[str, float]] | str | None
Times = dict[tuple[Case, str], Time]


def entry(case: Case, name: str, time: Time) -> dict[str, Any]:
    full = "{}/{}/{}/ranks:{}/rows:{}/bytes:{}".format(*case) + f"/{name}/iterations:1/manual_time"
    if time is None:
        return {"name": full, "skipped": True, "real_time": 0}
    if isinstance(time, str):
        return {"name": full, "error_occurred": True, "error_message": time, "real_time": 0}
    time, details = time if isinstance(time, tuple) else (time, {})
    return {"name": full, "real_time": time * 1000, "time_unit": "ns", "blocks": 4.0} | details


def one_shot(time: float, two_shot: float) -> Time:
    return time, {"one_shot": 1, "two_shot": two_shot}


def in_model(duration: float) -> Time:
    return duration + 1, {"gap_before": 0.75, "duration": duration, "gap_after": 0.25}


def document(times: Times) -> dict[str, Any]:
    context = {"gpu": "Some GPU", "gpus": "1", "num_cpus": 16}
    return {"context": context, "benchmarks": [entry(*key, time) for key, time in times.items()]}


def verdicts(times: Times) -> dict[str, targets.Verdict]:
    return {verdict.scope: verdict for verdict in targets.evaluate(parse(document(times)))}


@pytest.fixture
def times() -> Times:
    """A whole run that meets every target. The floors are the fastest of all."""
    gpu = {"empty": 0.6, "copy": 0.7, "allfold": 1, "vllm": 2, "trtllm": 1.5, "nccl": 4}
    modes: dict[str, dict[str, Time]] = dict.fromkeys(("graph", "after_kernel", "eager"), gpu)
    modes["host_time"] = {"allfold": (4, {"over_launch": 0.4})}
    modes["host_memory"] = {"allfold": 1, "allfold_two_shot": 1, "allfold_chunked": 2, "copy": 0.8}
    modes["cpu"] = {"allfold": 1, "mpi": 3.5, "gloo": 50}
    run: Times = {(MODEL, "allfold"): in_model(1.5), (MODEL, "allfold_base"): in_model(2)}
    for dtype, size in TYPES.items():
        for ranks in (2, 4, 8):
            for mode, row in modes.items():
                for case in (
                    Case("all_reduce", mode, dtype, ranks, 1, KIB << i) for i in range(17)
                ):
                    run |= {(case, name): time for name, time in row.items()}
            for rows, width in ((1 << i, width) for i in range(8) for width in (4096, 8192)):
                case = Case("rms_norm", "graph", dtype, ranks, rows, rows * width * size)
                run |= {(case, "allfold"): 1, (case, "allfold_unfused"): 1.4, (case, "trtllm"): 1.6}
    return run


def test_a_fast_run_meets_every_target(times: Times) -> None:
    found = verdicts(times)
    assert [verdict.status for verdict in found.values()] == ["met"] * 22
    assert found[MEAN_AT_2].measured.startswith("mean 1.50, worst 1.50")


@pytest.mark.parametrize(
    ("case", "name", "time", "missed"),
    [
        (SMALL, "vllm", 0.94, {ANY_SIZE}),
        (SMALL, "vllm", 0.96, set()),
        (SMALL, "sglang", 0.001, {ANY_SIZE, MEAN_AT_2}),
        (SMALL._replace(bytes=32 * MIB), "vllm", 0.001, set()),
        (SMALL._replace(mode="eager"), "trtllm", 1e-6, {ANY_SIZE, "Eager, 2 ranks"}),
        (MODEL, "allfold_base", in_model(1.8), {"In a model, against the first release"}),
        (NORM, "trtllm", 0.1, {"Fused norm, 8 ranks, against TensorRT-LLM"}),
        (NORM, "allfold_unfused", 0.99, {"Fused norm, against the unfused pair"}),
        (
            SMALL._replace(mode="host_time"),
            "allfold",
            (1, {"over_launch": 0.6}),
            {"Host time over a bare launch"},
        ),
        (LINK, "allfold_one_shot", 0.89, {"Host memory, against the best forced algorithm"}),
        (LINK, "copy", 0.1, {"Host memory from 4 MiB, 2 ranks, against plain copies"}),
        (LINK._replace(bytes=2 * MIB), "copy", 0.1, set()),
        (SMALL._replace(mode="cpu"), "mpi", 1.4, {"CPU, 2 ranks, against Open MPI"}),
        (SMALL, "allfold_tuned", 0.1, set()),
        (SMALL, "trtllm", None, set()),
    ],
)
def test_one_time_decides_only_its_targets(
    times: Times, case: Case, name: str, time: Time, missed: set[str]
) -> None:
    times[case, name] = time
    assert {scope for scope, v in verdicts(times).items() if v.status != "met"} == missed


@pytest.mark.parametrize(
    ("ranks", "size", "ours", "theirs", "ratio", "marked"),
    [
        (4, MIB, 1, one_shot(0.8, 1.2), 1.2, True),
        (8, 256 * KIB, 1, one_shot(0.8, 1.2), 1.2, True),
        (4, MIB, 1, one_shot(0.8, 1.9), 1.5, True),  # Another peer is then the best.
        (4, 256 * KIB, 1, one_shot(0.8, 1.2), 0.8, False),  # A link would not punish it.
        (4, MIB, 1, one_shot(1.1, 1.2), 1.1, False),  # It does not win.
        (4, MIB, (1, {"one_shot": 1}), one_shot(0.8, 1.2), 0.8, False),  # We move as many bytes.
        (4, MIB, 1, 0.8, 0.8, False),
    ],
)
def test_a_win_by_more_bytes_is_marked(
    *, ranks: int, size: int, ours: Time, theirs: Time, ratio: float, marked: bool
) -> None:
    case = SMALL._replace(ranks=ranks, bytes=size)
    run = {(case, "allfold"): ours, (case, "vllm"): theirs, (case, "trtllm"): 1.5}
    found = compare(parse(document(run)), case)
    assert (found.ratio, found.marked) == (pytest.approx(ratio), marked)


def test_eager_calls_meet_on_the_same_kind_of_buffer() -> None:
    case = SMALL._replace(mode="eager")
    row = {"allfold": 2, "allfold_registered": 1, "nccl_symmetric": 1.5, "vllm": 3.5}
    results = parse(document({(case, name): time for name, time in row.items()}))
    assert compare(results, case, ["vllm"]).ratio == 1.75
    assert compare(results, case)[:2] == (1.5, "nccl_symmetric")


def test_a_two_shot_from_another_run_is_kept() -> None:
    runs = [entry(SMALL, "torch", time) for time in (5, (2, {"one_shot": 1}), 3, 4)]
    figure = parse({"context": {}, "benchmarks": runs}).figure(SMALL, "torch")
    assert (figure.microseconds, figure.two_shot) == (2, 3)


def test_the_mean_is_geometric(times: Times) -> None:
    times[SMALL, "vllm"] = 1.5 / 2**30
    assert verdicts(times)[MEAN_AT_2].measured.startswith("mean 0.75")


def test_a_partial_or_failed_run_meets_nothing(times: Times) -> None:
    few = verdicts({key: time for key, time in times.items() if key[0] == SMALL})
    assert few[MEAN_AT_2].status == "holds; 1 of 15 cases ran"
    assert few["Eager, 2 ranks"].status == "not measured"
    times[SMALL, "allfold"] = "element 3 is wrong"
    assert verdicts(times)[MEAN_AT_2].status == "not met: allfold failed"


@pytest.mark.parametrize("order", [list, reversed])
def test_merging_keeps_the_best_time_but_hides_no_error(
    tmp_path: Path, order: Callable[..., Any]
) -> None:
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file, row in zip(files, ((5, 2, None), (4, "wrong", 3)), strict=True):
        run = dict(zip([(SMALL, name) for name in ("nccl", "vllm", "trtllm")], row, strict=True))
        file.write_text(json.dumps(document(run)))
    results = parse(merge(order(files)))
    assert results.peers(SMALL) == {"nccl": 4, "trtllm": 3}
    assert results.errors() == ["vllm, graph, bfloat16, 2 ranks, 8 KiB: wrong"]


def test_the_report_has_the_times_and_the_caveat(tmp_path: Path, times: Times) -> None:
    times[SMALL, "trtllm"] = None
    times[SMALL._replace(ranks=4, bytes=MIB), "vllm"] = one_shot(0.8, 1.2)
    (tmp_path / "run.json").write_text(json.dumps(document(times)))
    assert report.main([str(tmp_path / "run.json"), "--out", str(tmp_path)]) == 0
    text = (tmp_path / "report.md").read_text()
    assert "| 8 KiB | 0.60 (4) | 0.70 (4) | 1.00 (4) | 2.00 (4) | - | 4.00 (4) | 2.00 |" in text
    assert "| 1 MiB | 0.60 | 0.70 | 1.00 | 1.50 | 0.80† / 1.20 | 4.00 | 1.20† |" in text
    assert "| allfold 1.0 | 0.75 | 2.00 | 0.25 | 3.00 |" in text
    assert "| 128 x 8192 | 1.00 / 1.40 / 1.60 |" in text
    assert "no NVLink" in text
    assert (tmp_path / "latency.svg").exists()


def test_the_plot_puts_a_faster_contender_lower(times: Times) -> None:
    root = ElementTree.fromstring(plot.latency(parse(document(times))))
    curves = [line.get("points").split() for line in root if line.get("stroke", "#ddd") != "#ddd"]
    assert [len(curve) for curve in curves] == [17] * 15
    empty, nccl, trtllm, vllm, ours = (float(curve[0].split(",")[1]) for curve in curves[:5])
    assert empty > ours > trtllm > vllm > nccl
    assert ours - vllm == pytest.approx(vllm - nccl, abs=0.2)


def test_a_cut_file_is_named(tmp_path: Path) -> None:
    (tmp_path / "cut.json").write_text('{"context": {}, "benchmarks": [')
    with pytest.raises(ValueError, match=r"cut\.json"):
        merge([tmp_path / "cut.json"])


def test_the_results_outlive_a_hang(tmp_path: Path) -> None:
    command = ["bench/suite_probe", tmp_path / "run.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "allfold 2.50  mean 2.00 worst 2.00" in done.stdout
    assert parse(merge([tmp_path / "run.json"])).figures[SMALL] == {
        "allfold": Figure(pytest.approx(2.5), 4, "one_shot"),
        "slow": Figure(pytest.approx(5), one_shot=True, two_shot=6),
        "absent": Figure(None),
        "broken": Figure(None, error="it broke"),
        "stuck": Figure(None, error="it hung, so the cases after it did not run"),
    }


def test_a_moved_bundle_runs_the_cpu_suite(tmp_path: Path) -> None:
    bundle.assemble(tmp_path / "built", PROGRAMS)
    moved = (tmp_path / "built").rename(tmp_path / "moved")
    flags = ["--only=cpu", "--cpu-ranks=3", "--contenders=allfold", "--sizes=4K,384K"]
    flags += ["--variant", "small:workspace_size=1M", "--out", str(tmp_path)]
    subprocess.run([moved / "run", *flags], check=True, timeout=120)
    results = parse(merge([tmp_path / "results.json"]))
    sizes = (4 * KIB, 384 * KIB)
    assert set(results.figures) == {
        Case("all_reduce", "cpu", t, 3, 1, s) for t in TYPES for s in sizes
    }
    for name in ("allfold", "allfold_small"):
        assert all(results.time(case, name) for case in results.figures)


def test_flags_are_read_as_people_type_them(tmp_path: Path) -> None:
    bundle.assemble(tmp_path / "bundle", PROGRAMS)
    flags = ["--only=CPU", "--cpu-ranks= 2", "--contenders= Allfold", "--types=Float32, BFLOAT16"]
    flags += ["--sizes=4 kb, 8KiB : 16 K", "--repeats= 1", "--out", str(tmp_path)]
    env = os.environ | {"OMPI_COMM_WORLD_SIZE": ""}
    subprocess.run([tmp_path / "bundle/run", *flags], env=env, check=True, timeout=120)
    assert set(parse(merge([tmp_path / "results.json"])).figures) == {
        Case("all_reduce", "cpu", t, 2, 1, s * KIB) for t in TYPES for s in (4, 8, 16)
    }


def test_a_flag_may_be_cut_short_and_the_last_counts(tmp_path: Path) -> None:
    flags = ["--size=1K", "--siz", "2K", "--type=float32", "--rep=1", "--js", f"{tmp_path}/a"]
    subprocess.run([PROGRAMS[0], *flags], check=True, timeout=120)
    expected = Case("all_reduce", "cpu", "float32", 2, 1, 2 * KIB)
    assert set(parse(merge([tmp_path / "a"])).figures) == {expected}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--sizes=100", "'100' is not a size"),
        ("--sizes=8K:1K", "is empty"),
        ("--ranks=1", "--ranks takes numbers from 2"),
        ("--types=int8", "unknown 'int8'"),
        ("--contenders=ours", "no contender 'ours'"),
        ("--variant=x:max_blocks", "OPTION=VALUE"),
    ],
)
def test_a_bad_flag_is_named(program: Path, flag: str, message: str) -> None:
    done = subprocess.run([program, flag], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--modes=graph,model", "'model' alone"),
        ("--variant=old:library=", "needs a path"),
        ("--variant=old:library=nowhere/liballfold.so.1", "nowhere/liballfold.so.1: cannot open"),
        ("--variant=x:blocks=4", "blocks"),
    ],
)
def test_a_bad_gpu_flag_is_named(flag: str, message: str) -> None:
    test_a_bad_flag_is_named(PROGRAMS[1], flag, message)


def test_another_build_is_loaded_beside_the_linked_one(tmp_path: Path) -> None:
    bundle.assemble(tmp_path / "a", PROGRAMS[1:])
    library = (tmp_path / "a/lib/liballfold.so.1").read_bytes()
    assert b"max_blocks\0" in library
    (tmp_path / "liballfold.so.1").write_bytes(library.replace(b"max_blocks\0", b"max_chunks\0"))
    command = [tmp_path / "a/bin/gpu_bench", "--variant=x:max_blocks=1"]
    command += ["--variant=y:library=liballfold.so.1,max_chunks=1"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.call(command, cwd=tmp_path, env=env, timeout=60) == 77


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
