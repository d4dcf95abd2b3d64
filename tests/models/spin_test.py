"""Searches a Promela model with Spin, once for each set of parameters that spin.bzl passes."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = Path(os.environ["SPIN_MODEL"])
MEMORY_MB = 8192
DEPTH = int(os.environ["SPIN_DEPTH"])
# Spin reports an index out of range as a violated assertion, but that is a fault of the model.
VIOLATION = re.compile(
    r"^pan:\d+: (assertion violated (?!- invalid array index)|invalid end state).*", re.MULTILINE
)

pytestmark = pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed")


def run(folder: Path, *command: str | Path) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def definitions(parameters: str) -> list[str]:
    for name in (word.partition("=")[0] for word in parameters.split()):
        assert re.search(rf"\b{name}\b", MODEL.read_text()), f"{MODEL.name} does not use {name}"
    return [f"-D{word}" for word in parameters.split()]


def search(folder: Path, parameters: str, optimisation: str) -> str:
    """Returns the verifier's report. It stops at the first error, and -b makes the depth one."""
    shutil.copy(MODEL, folder)
    run(folder, "spin", *definitions(parameters), "-a", MODEL.name)
    flags = ["-DSAFETY", "-DNOFAIR", f"-DMEMLIM={MEMORY_MB}"]
    run(folder, "gcc", "-w", optimisation, *flags, "pan.c", "-o", "pan")
    return run(folder, "./pan", "-b", "-n", "-w22", f"-m{DEPTH}")


def cases(variable: str) -> pytest.MarkDecorator:
    sets = json.loads(os.environ[variable])
    return pytest.mark.parametrize("parameters", sets, ids=["-".join(s.split()) for s in sets])


@cases("SPIN_VERIFY")
def test_holds(parameters: str, tmp_path: Path) -> None:
    report = search(tmp_path, parameters, "-O1")
    if violation := VIOLATION.search(report):
        replay = ["spin", *definitions(parameters), "-t", "-p", MODEL.name]
        pytest.fail(f"{violation[0]}\n{run(tmp_path, *replay)}", pytrace=False)
    assert re.search(r"errors: 0$", report, re.MULTILINE), report
    assert "Search not completed" not in report, report
    assert re.search(r"invalid end states\s+\+", report), report  # A never claim turns this off.
    print(parameters, *re.findall(r"\d\S* states, stored|elapsed time.*", report), sep="; ")


if json.loads(os.environ["SPIN_BUGS"]):

    @cases("SPIN_BUGS")
    def test_finds(parameters: str, tmp_path: Path) -> None:
        # Such a search ends early, so compiling is most of its time.
        report = search(tmp_path, parameters, "-O0")
        violation = VIOLATION.search(report)
        assert violation, report
        print(parameters, violation[0], sep="; ")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-rP"]))
