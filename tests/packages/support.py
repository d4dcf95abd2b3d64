"""What the tests of the packages share."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import check_sum

RANKS = Path("tests/languages").absolute()
# What a user has: nothing of Bazel's or of this repository's, and for these tests no GPU.
USER = {"PATH": "/usr/local/bin:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}


def run(*command: str | Path, cwd: Path | None = None, **variables: str | Path) -> str:
    """Returns what a command prints when a user runs it with these further variables."""
    env = USER | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0, done.stdout
    return done.stdout


def need(*tools: str) -> None:
    for tool in tools:
        if not shutil.which(tool, path=USER["PATH"]):
            pytest.skip(f"{tool} is not installed")


def blocks(page: str, language: str) -> list[str]:
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, Path(page).read_text(), re.DOTALL | re.MULTILINE)


def block(page: str, language: str, word: str = "") -> str:
    """Returns the page's one block in this language that holds the word."""
    (text,) = (text for text in blocks(page, language) if word in text)
    return text


def assert_two_ranks_summed(output: str) -> None:
    """Checks the output of the programs in docs/c.md."""
    assert sorted(re.findall(r"^rank .*", output, re.MULTILINE)) == ["rank 0: 2 1", "rank 1: 2 1"]


def pip_install(folder: Path, *arguments: str | Path, **variables: str | Path) -> Path:
    """Installs into a new virtual environment, and returns its bin folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", f"--python={folder}", "install", "--no-index"]
    run(*pip, "--no-cache-dir", *arguments, **variables)
    return folder / "bin"


def check_python_package(programs: Path) -> None:
    rank = shutil.copy(RANKS / "rank.py", programs.parent)
    check_sum(programs / "allfold", [[programs / "python", rank]] * 3, USER)


def pinned(*programs: str, folder: Path) -> str:
    """Returns a user's PATH with these of the pinned programs on it."""
    folder.mkdir()
    for program in programs:
        (folder / program).symlink_to(os.path.realpath(shutil.which(program)))
    return f"{folder}:{USER['PATH']}"
