"""Ranks whose standard descriptors are closed, or lead to a pipe that nobody reads."""

import contextlib
import errno
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import pytest
from machines import OPTIONS, check_sum, in_processes

import allfold
from allfold import Communicator, UniqueId


def live(unique_id: UniqueId, rank: int, between: Callable[[], None] = lambda: None) -> None:
    """Does all that opens descriptors, with every line logged."""
    sys.stderr = sys.stdout = None
    between()
    with Communicator(unique_id, rank, 2, log="debug", **OPTIONS) as comm:
        check_sum(comm, rank, 2)
        between()
        with comm.group([0, 1]) as group:
            check_sum(group, rank, 2, seed=1)
            comm.barrier()
        comm.shutdown()
        between()
        comm.restart()
        check_sum(comm, rank, 2, seed=2)
        with contextlib.suppress(allfold.AbortedError):
            comm.barrier()
        comm.abort("enough")
        between()
        with comm.survivors() as survivors:
            check_sum(survivors, rank, 2, seed=3)


@pytest.mark.parametrize("address", [None, "localhost"])
@pytest.mark.parametrize("closed", [(2,), (0,), (0, 1, 2)])
def test_closed_descriptors_act_closed_throughout(closed: tuple[int], address: str | None) -> None:
    unique_id = UniqueId.new(address)

    def body(rank: int) -> None:
        outcomes, stop = set(), threading.Event()

        def write() -> None:
            for fd in closed:
                try:
                    outcomes.add(f"wrote {os.write(fd, b'12345678')} bytes to {fd}")
                except OSError as error:
                    outcomes.add(errno.errorcode[error.errno])

        def keep_writing() -> None:
            while not stop.is_set():
                write()
                time.sleep(0)

        def close() -> None:
            if writer.ident is not None:
                write()
            for fd in closed:
                with contextlib.suppress(OSError):
                    os.close(fd)
            if writer.ident is None:
                writer.start()

        writer = threading.Thread(target=keep_writing, daemon=True)
        live(unique_id, rank, close)
        stop.set()
        writer.join()
        assert outcomes == {"EBADF"}

    in_processes(2, body)


def test_a_placeholder_can_be_replaced_and_is_not_inherited() -> None:
    def body(_: int) -> None:
        reader, writer = os.pipe()
        os.close(2)
        with Communicator(UniqueId.new(), 0, 1, log="debug", **OPTIONS) as comm:
            assert subprocess.run(["sh", "-c", "test -e /proc/self/fd/2"], check=False).returncode
            os.dup2(writer, 2)
            comm.barrier()
        assert b"barrier" in os.read(reader, 4096)

    in_processes(1, body)


def test_logging_to_a_pipe_without_a_reader_raises_no_signal() -> None:
    unique_id = UniqueId.new()

    def body(rank: int) -> None:
        reader, writer = os.pipe()
        os.dup2(writer, 2)
        os.close(reader)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if rank == 1:  # A signal that the application has pending is its own.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
            signal.raise_signal(signal.SIGPIPE)
        live(unique_id, rank)
        assert (signal.SIGPIPE in signal.sigpending()) == (rank == 1)
        assert (signal.SIGPIPE in signal.pthread_sigmask(signal.SIG_BLOCK, [])) == (rank == 1)

    in_processes(2, body)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
