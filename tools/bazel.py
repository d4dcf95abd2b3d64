"""Asks Bazel about the workspace."""

import subprocess
import sys
from xml.etree import ElementTree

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


def timeouts(labels: list[str]) -> dict[str, str]:
    """Returns each test's timeout, such as "moderate", which by default follows from its size."""
    listing = output("query", "--output=xml", "--xml:default_values", f"set({' '.join(labels)})")
    return {
        rule.attrib["name"]: attribute.attrib["value"]
        for rule in ElementTree.fromstring(listing).iter("rule")
        for attribute in rule.findall("string[@name='timeout']")
    }


def tagged(tags: list[str], patterns: list[str]) -> list[str]:
    """Returns the targets that have one of the tags. A pattern that starts with - subtracts."""
    scope = "set()" + "".join(f" - {p[1:]}" if p.startswith("-") else f" + {p}" for p in patterns)
    return output("query", rf'attr(tags, "[\[ ]({"|".join(tags)})[,\]]", {scope})').split()
