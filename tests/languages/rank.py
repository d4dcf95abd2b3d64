"""The Python counterpart of rank.c. Usage: rank.py cpu|cuda FOLDER"""

import sys
from pathlib import Path

import allfold


def main(device: str, folder: str) -> None:
    with allfold.Communicator.from_env(device="cpu" if device == "cpu" else None) as comm:
        if not comm.device.startswith(device):
            sys.exit("Python rank: there is no GPU")
        data = Path(folder, f"input-{comm.rank}.bin").read_bytes()
        with allfold.Buffer(comm.device, len(data)) as buffer:
            buffer.write(data)
            comm.all_reduce(buffer.view("float32"))
            comm.wait()
            Path(folder, f"output-{comm.rank}.bin").write_bytes(buffer.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
