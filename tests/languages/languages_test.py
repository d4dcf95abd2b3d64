"""One communicator whose ranks are a C, a Python, a Go and a Java process."""

import os
import sys
from pathlib import Path

import pytest
from ranks import check_sum

import allfold


def test_four_languages_get_the_references_bits() -> None:
    device, here = os.environ["DEVICE"], Path("tests/languages").absolute()
    if device == "cuda" and allfold.device_count() == 0:
        pytest.skip("there is no GPU")
    jars = f"{Path('bindings/java/allfold.jar').absolute()}:{here}/java/classes.jar"
    programs = [
        [here / "c_rank"],
        [sys.executable, here / "rank.py"],
        [here / "go/rank"],
        ["java", "-cp", jars, "Rank"],
    ]
    env = os.environ | {"PYTHONPATH": str(Path("bindings/python/site").absolute())}
    check_sum(Path("cli/allfold").absolute(), programs, env, device)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
