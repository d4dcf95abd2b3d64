"""A private MPS daemon, under which processes that share a GPU run their kernels side by side.

A client that dies while its kernel runs can wedge the server, so none may be killed.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator

_CONTROL = "nvidia-cuda-mps-control"


def installed() -> bool:
    return shutil.which(_CONTROL) is not None


@contextlib.contextmanager
def private() -> Iterator[dict[str, str]]:
    """Gives the variables that make a process its client."""
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        env = os.environ | variables
        subprocess.run([_CONTROL, "-d"], env=env, check=True, timeout=15)
        try:
            yield variables
        finally:
            subprocess.run([_CONTROL], input=b"quit\n", env=env, check=False, timeout=30)
