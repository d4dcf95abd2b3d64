"""Asks Bazel about the workspace."""

import subprocess
import sys

from tools.sources import ROOT


def output(*arguments: str) -> str:
    """Returns what a Bazel command prints, or exits with its error."""
    done = subprocess.run(
        ["bazel", *arguments], cwd=ROOT, capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return done.stdout


def split_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Splits arguments into flags (--name=value) and target patterns, by default //..."""
    flags = [argument for argument in arguments if argument.startswith("--")]
    patterns = [argument for argument in arguments if argument not in flags]
    if not patterns or patterns[0].startswith("-"):
        patterns.insert(0, "//...")
    return flags, patterns


def tagged(tags: list[str], patterns: list[str]) -> list[str]:
    """Returns the targets that have one of the tags. A pattern that starts with - subtracts."""
    scope = "set()" + "".join(f" - {p[1:]}" if p.startswith("-") else f" + {p}" for p in patterns)
    return output("query", rf'attr(tags, "[\[ ]({"|".join(tags)})[,\]]", {scope})').split()
