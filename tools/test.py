"""./dev test: builds everything, runs every test, and counts the cases."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from tools import bazel
from tools.junit import Case, read_cases, summary
from tools.sources import ROOT


def cases_of(events: Iterable[dict[str, Any]]) -> list[Case]:
    """Returns the cases in Bazel's build events. A target that does not build is a failed case."""
    cases = []
    for event in events:
        if result := event.get("testResult"):
            label = event["id"]["testResult"]["label"]
            files = {file["name"]: file["uri"] for file in result.get("testActionOutput", [])}
            report = Path(unquote(urlparse(files.get("test.xml", "/nonexistent")).path))
            cases += read_cases(label, report, result.get("status") == "PASSED")
        elif target := event["id"].get("targetCompleted") or event["id"].get("targetConfigured"):
            built = event.get("completed", {"success": True}).get("success")
            if not built or event.get("aborted", {}).get("reason") == "ANALYSIS_FAILURE":
                cases.append(Case(target["label"], "failed"))
    return cases


def main() -> int:
    flags, patterns = bazel.split_arguments(sys.argv[1:])
    sanitized = bazel.tagged(["asan", "tsan"], patterns)
    # Tests of timeouts mostly sleep, so one job more than there are cores keeps them all busy.
    jobs = len(os.sched_getaffinity(0)) + 1
    flags = [f"--jobs={jobs}", f"--local_resources=cpu={jobs}", *flags]
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["bazel", "test", "--keep_going", f"--build_event_json_file={log.name}", *flags]
        status = subprocess.call([*command, "--", *patterns, *sanitized], cwd=ROOT)
        cases = cases_of(map(json.loads, log))
    failures = [case.name for case in cases if case.outcome == "failed"]
    if status != 0 and not failures:
        failures.append(f"bazel, with exit status {status}")
        cases.append(Case(failures[0], "failed"))
    for name in failures:
        print("failed:", name)
    print(summary(cases))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
