"""Runs a Go test binary in its own folder, and reports each test as JUnit XML.

Usage: run_tests.py BINARY [FLAGS]
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

_VERDICT = re.compile(r"--- (PASS|FAIL|SKIP): (\S+)")
_NOTES = {"FAIL": "failure", "SKIP": "skipped"}


def main() -> int:
    binary = Path(sys.argv[1]).absolute()
    command = [str(binary), "-test.v", *sys.argv[2:]]
    if only := os.environ.get("TESTBRIDGE_TEST_ONLY"):
        command.append("-test.run=" + only.strip("*"))
    suite = ElementTree.Element("testsuite")
    output = ""
    with subprocess.Popen(
        command, cwd=binary.parent, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as process:
        for line in process.stdout or []:
            print(line, end="", flush=True)
            output += line
            if verdict := _VERDICT.match(line):
                case = ElementTree.SubElement(suite, "testcase", name=verdict[2])
                if verdict[1] in _NOTES:
                    ElementTree.SubElement(case, _NOTES[verdict[1]]).text = output
                output = ""
    if report := os.environ.get("XML_OUTPUT_FILE"):
        ElementTree.ElementTree(suite).write(report)
    return int(process.returncode != 0 or len(suite) == 0)


if __name__ == "__main__":
    sys.exit(main())
