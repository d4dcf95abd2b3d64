"""The count that ends a run must never report a failure or a skip as a pass."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from tools.gpu_bundle import write_runner
from tools.junit import read_cases, summary
from tools.test import cases_of

PASS = '<testcase classname="Suite" name="Good"/>'
FAIL = '<testcase classname="Suite" name="Bad"><failure>3 is not 4</failure></testcase>'
SKIP = '<testcase classname="Suite" name="Absent"><skipped message="no GPU"/></testcase>'
DISABLED = '<testcase name="DISABLED_Off" status="notrun"/>'


def suite(*cases: str) -> str:
    return f"<testsuites><testsuite>{''.join(cases)}</testsuite></testsuites>"


@pytest.mark.parametrize(
    ("report", "succeeded", "expected"),
    [
        (suite(PASS, PASS, SKIP, DISABLED), True, "2 passed, 0 failed, 2 skipped"),
        (suite(PASS, FAIL), False, "1 passed, 1 failed, 0 skipped"),
        (suite(PASS), False, "1 passed, 1 failed, 0 skipped"),
        (None, True, "1 passed, 0 failed, 0 skipped"),
        (None, False, "0 passed, 1 failed, 0 skipped"),
        ("<testsuites", True, "0 passed, 1 failed, 0 skipped"),
    ],
)
def test_counts(tmp_path: Path, report: str | None, succeeded: bool, expected: str) -> None:
    if report is not None:
        (tmp_path / "report.xml").write_text(report)
    assert summary(read_cases("test", tmp_path / "report.xml", succeeded)) == expected


def test_counts_build_failures_and_timeouts(tmp_path: Path) -> None:
    report = tmp_path / "a report.xml"
    report.write_text(suite(PASS, SKIP))
    outputs = [{"name": "test.xml", "uri": report.as_uri()}]
    events = [
        {"id": {"targetCompleted": {"label": "//:built"}}, "completed": {"success": True}},
        {"id": {"targetCompleted": {"label": "//:broken"}}, "completed": {}},
        {
            "id": {"targetConfigured": {"label": "//:typo"}},
            "aborted": {"reason": "ANALYSIS_FAILURE"},
        },
        {"id": {"testResult": {"label": "//:slow"}}, "testResult": {"status": "TIMEOUT"}},
        {
            "id": {"testResult": {"label": "//:built"}},
            "testResult": {"status": "PASSED", "testActionOutput": outputs},
        },
    ]
    assert summary(cases_of(events)) == "1 passed, 3 failed, 1 skipped"


def run_bundle(bundle: Path, script: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs a bundle whose one test is the script, and whose one tool prints its arguments."""
    (bundle / "files/allfold").mkdir(parents=True)
    test = {"command": ["sh", "-c", script], "env": {"COLOUR": "red"}, "tags": ["gpu"]}
    tool = {"command": ["echo", "got"], "env": {}, "tags": ["gpu-tool"]}
    write_runner(bundle, {"core/the_test": test, "bench/the_tool": tool})
    command = [str(bundle / "run"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)


def writes(report: str) -> str:
    return f"echo '{report}' >$XML_OUTPUT_FILE"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (writes(suite(FAIL)) + "; exit 1", "3 is not 4"),
        (writes(suite(SKIP)), "skipped: no GPU"),
        (writes(suite()), "ran no test case"),
        ("echo last words; exit 3", "last words"),
        ("kill -TERM $$", "killed by SIGTERM"),
    ],
)
def test_runner_explains_failure(tmp_path: Path, script: str, reason: str) -> None:
    done = run_bundle(tmp_path, script)
    assert done.returncode == 1
    assert reason in done.stdout
    assert done.stdout.endswith("0 passed, 1 failed, 0 skipped\n")


def test_runner_ends_a_test_that_hangs(tmp_path: Path) -> None:
    done = run_bundle(tmp_path, "sleep 600", "--timeout=0.2")
    assert done.returncode == 1
    assert "timed out after 0.2 s" in done.stdout


def run_tests(bundle: Path, tests: dict[str, dict[str, Any]]) -> str:
    """Runs tests that are scripts, four at a time, and returns what the runner printed."""
    (bundle / "files/allfold").mkdir(parents=True)
    for test in tests.values():
        test["command"] = ["sh", "-ec", test.pop("script")]
        test |= {"env": {}, "tags": ["gpu", *test.get("tags", [])]}
    write_runner(bundle, tests)
    command = [str(bundle / "run"), "-j4"]
    return subprocess.run(command, capture_output=True, text=True, timeout=50, check=False).stdout


def test_runner_gives_each_test_its_own_limit(tmp_path: Path) -> None:
    small = {"script": "sleep 600", "timeout": 0.2}
    large = {"script": "sleep 0.5; test $TEST_TIMEOUT = 300", "timeout": 300}
    output = run_tests(tmp_path, {"small": small, "large": large})
    assert re.search(r"FAIL +[\d.]+ s  small .*timed out after 0.2 s", output)
    assert re.search(r"ok +[\d.]+ s  large", output)


def test_runner_runs_only_exclusive_tests_alone(tmp_path: Path) -> None:
    alone = 'touch busy$$; sleep 0.3; test "$(echo busy*)" = busy$$; rm busy$$'
    meet = "touch busy$$ {0}; until test -e {1}; do sleep 0.02; done; sleep 0.5; rm busy$$"
    tests: dict[str, dict[str, Any]] = {
        "first": {"script": alone, "tags": ["exclusive"]},
        "left": {"script": meet.format("left", "right"), "timeout": 20},
        "right": {"script": meet.format("right", "left"), "timeout": 20},
        "last": {"script": alone, "tags": ["exclusive"]},
    }
    assert run_tests(tmp_path, tests).endswith("4 passed, 0 failed, 0 skipped\n")


def test_runner_passes_filter_and_environment(tmp_path: Path) -> None:
    script = f'echo "$COLOUR $TESTBRIDGE_TEST_ONLY"; {writes(suite(PASS, PASS))}'
    done = run_bundle(tmp_path, script, "core/*:A.*:B.*", f"--logs={tmp_path}/kept")
    assert done.returncode == 0
    assert done.stdout.endswith("2 passed, 0 failed, 0 skipped\n")
    assert "red A.*:B.*" in (tmp_path / "kept/run.log").read_text()


def test_runner_shows_a_tools_output(tmp_path: Path) -> None:
    assert "got -e 1M" in run_bundle(tmp_path, "false", "the_tool", "--", "-e", "1M").stdout


def test_runner_rejects_an_unknown_name(tmp_path: Path) -> None:
    done = run_bundle(tmp_path, "true", "absent")
    assert done.returncode == 1
    assert "nothing is named absent" in done.stderr


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
