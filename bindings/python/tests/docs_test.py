"""Runs the Python blocks of a page, in order, as one program on two ranks.

Usage: docs_test.py PAGE cpu|gpu. After the first block, `gpu` runs those that start with
"# On a GPU", and `cpu` the others.
"""

import importlib.util
import re
import sys
from pathlib import Path

from support import run_processes

import allfold

SKIPPED = 77


def main(page: str, device: str) -> int:
    blocks = re.findall(r"^```python\n(.*?)^```", Path(page).read_text(), re.DOTALL | re.MULTILINE)
    chosen = [block for block in blocks[1:] if block.startswith("# On a GPU") == (device == "gpu")]
    assert chosen
    program = "".join([blocks[0], *chosen])
    uses_torch = "import torch" in program
    if uses_torch and importlib.util.find_spec("torch") is None:
        return SKIPPED
    if device == "cpu":
        run_processes(2, ["-c", program], environment=lambda _: {"CUDA_VISIBLE_DEVICES": ""})
        return 0
    # A build of PyTorch for the CPU has no such library.
    library = "libc10_cuda.so"
    if allfold.device_count() == 0 or (uses_torch and not has_torch_library(library)):
        return SKIPPED
    run_processes(2, ["-c", program], environment=lambda _: {"ALLFOLD_TIMEOUT": "120"})
    return 0


def has_torch_library(name: str) -> bool:
    return Path(importlib.util.find_spec("torch").origin).with_name("lib").joinpath(name).exists()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
