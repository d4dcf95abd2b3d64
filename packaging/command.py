"""Starts the `allfold` program, which the wheel installs beside this file."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and the program and the ranks that it starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = str(Path(__file__).with_name("allfold"))
    os.execv(program, [program, *sys.argv[1:]])


if __name__ == "__main__":
    main()
