"""Counts test cases. The GPU bundle carries this file, so it needs only the standard library."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

Outcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Outcome
    message: str = ""


def _case(element: ElementTree.Element) -> Case:
    name = ".".join(filter(None, [element.get("classname"), element.get("name")]))
    failures = element.findall("failure") + element.findall("error")
    skips = element.findall("skipped")
    message = "\n".join(note.text or note.get("message") or "" for note in failures or skips)
    if failures:
        return Case(name, "failed", message)
    # GoogleTest marks a DISABLED_ case "notrun".
    return Case(
        name, "skipped" if skips or element.get("status") == "notrun" else "passed", message
    )


def read_cases(name: str, report: Path, succeeded: bool) -> list[Case]:
    """Returns the cases of one run of a test program, from its JUnit report and its exit status.

    A program without a report is one case. A program that fails outside its cases, as it does when
    it crashes or a sanitizer finds a leak, gets a failed case of its own.
    """
    try:
        cases = [_case(element) for element in ElementTree.parse(report).iter("testcase")]
    except FileNotFoundError:
        cases = [Case(name, "passed")] if succeeded else []
    except ElementTree.ParseError as error:
        cases = [Case(name, "failed", f"its report is not XML: {error}")] if succeeded else []
    if not succeeded and all(case.outcome != "failed" for case in cases):
        cases.append(Case(name, "failed"))
    return cases


def summary(cases: Iterable[Case]) -> str:
    """Returns the line that ends a run."""
    counts = Counter(case.outcome for case in cases)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
