"""Names that are late, wrong or no identity, translated addresses, and a stop while joining."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pytest
from machines import (
    FORK,
    OPTIONS,
    PATIENCE,
    address,
    check_sum,
    forwarding,
    hide,
    in_processes,
    on_machines,
    set_hosts,
)

import allfold
from allfold import Communicator, UniqueId

NAME, PORT = "job-0.job.test", 7000
WAYS = ["address", "id", "launcher"]


def joiner(way: str, host: str, world_size: int) -> Callable[..., Communicator]:
    unique_id = UniqueId.new(f"{host}:{PORT}")

    def join(rank: int, **options: Any) -> Communicator:
        options = OPTIONS | options
        if way == "address":
            return Communicator.from_address(host, PORT, rank, world_size, **options)
        if way == "id":
            return Communicator(unique_id, rank, world_size, **options)
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(PORT - 1))
        return Communicator.from_env(**options)

    return join


def check_groups_and_survivors(comm: Communicator) -> None:
    """Both meet apart from the address at which the ranks joined."""
    rank, size = comm.rank, comm.world_size
    for members in ([0, size - 1], list(range(1, size))):
        if (group := comm.group(members)) is not None:
            check_sum(group, members.index(rank), len(members), seed=1)
    with contextlib.suppress(allfold.AbortedError):
        comm.barrier()
    comm.abort("enough")
    check_sum(comm.survivors(), rank, size, seed=2)


@pytest.mark.parametrize(
    ("way", "at_first"), [("address", ""), ("id", address(9)), ("launcher", address(1))]
)
def test_a_name_may_be_unknown_or_stale_at_first(way: str, at_first: str) -> None:
    join = joiner(way, NAME, 2)

    def body(rank: int) -> None:
        set_hosts(f"{at_first} {NAME}" if at_first else "")
        threading.Timer(0.3 + 0.3 * rank, set_hosts, [f"{address(0)} {NAME}"]).start()
        with join(rank) as comm:
            check_sum(comm, rank, 2)

    on_machines(2, body)


def test_a_name_that_never_serves_is_the_error_and_is_logged_before() -> None:
    def body(index: int) -> None:
        lines: list[str] = []
        set_hosts(f"{address(9)} {NAME}" if index == 2 else "")
        cause = "rank 0's machine" if index == 2 else f'cannot resolve the host "{NAME}"'
        with pytest.raises(allfold.NetworkError, match=cause):
            joiner("address", NAME, 2)(index % 2, timeout=2.5, logger=lambda _, x: lines.append(x))
        assert len(lines) == 1 and cause in lines[0]

    on_machines(3, body)


def test_what_cannot_become_right_is_refused_at_once() -> None:
    def body(_: int) -> None:
        for host in ("192.0.2.300", "a..b", "user@head", "1:2:3", "head\x1bc"):
            for rank in (0, 1):
                with pytest.raises(allfold.NetworkError, match="well-formed") as error:
                    Communicator.from_address(host, PORT, rank, 2, device="cpu", timeout="1h")
                assert str(error.value).isprintable()
        with pytest.raises(allfold.NetworkError, match="listen_address"):
            Communicator.from_address(address(9), PORT, 0, 2, device="cpu", timeout="1h")

    on_machines(1, body)


def test_a_silent_name_server_holds_up_neither_the_timeout_nor_ctrl_c() -> None:
    def body(rank: int) -> None:
        join = joiner("address", NAME, 2)
        with socket.socket(type=socket.SOCK_DGRAM) as server:
            server.bind(("127.0.0.1", 53))
            with pytest.raises(allfold.NetworkError, match="gave no answer"):
                join(rank, timeout=0.1)
            assert b"job-0" in server.recv(512)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                join(rank, timeout="1h")

    on_machines(2, body, sources="dns")


@pytest.mark.parametrize("loopback", ["127.0.1.1", "127.0.0.1"])
def test_rank_0_may_have_its_own_name_on_loopback(loopback: str) -> None:
    ids = FORK.SimpleQueue()

    def body(rank: int) -> None:
        set_hosts(f"{address(0) if rank else loopback} node0")
        with joiner("launcher", "node0", 2)(rank) as comm:
            check_sum(comm, rank, 2)
            check_groups_and_survivors(comm)
        if rank == 0:
            ids.put(unique_id := UniqueId.new("node0"))
        with Communicator(ids.get() if rank else unique_id, rank, 2, **OPTIONS) as comm:
            check_sum(comm, rank, 2)

    on_machines(2, body)


@pytest.mark.parametrize("host", ["localhost", "127.0.1.1", "alias"])
def test_other_loopback_addresses_stay_private(host: str) -> None:
    def body(_: int) -> None:
        set_hosts("127.0.0.1 alias")
        with pytest.raises(allfold.TimeoutError, match=r"joining at 127\..*loopback"):
            joiner("address", host, 2)(0, timeout=0.05)

    on_machines(1, body)


@pytest.mark.parametrize("names", ["alike", "different"])
def test_a_host_name_is_no_identity_even_without_a_boot_id(names: str) -> None:
    def body(rank: int) -> None:
        socket.sethostname("same" if names == "alike" else f"node{rank}")
        hide("/proc/sys/kernel/random")
        with joiner("address", address(0), 2)(rank) as comm:
            check_sum(comm, rank, 2)

    on_machines(2, body)


@pytest.mark.parametrize("way", WAYS)
def test_rank_0_may_be_behind_a_forwarded_port(way: str) -> None:
    """Machine 3 is the service, and passes on one port and no other."""
    join, done = joiner(way, address(3), 3), FORK.Barrier(4)

    def body(rank: int) -> None:
        if rank == 3:
            with forwarding((address(3), PORT), (address(0), PORT + 5)):
                done.wait(PATIENCE)
            return
        os.environ["ALLFOLD_LISTEN_ADDRESS"] = f" 0.0.0.0:{PORT + 5} "
        with join(rank) as comm:
            check_sum(comm, rank, 3)
            check_groups_and_survivors(comm)
            done.wait(PATIENCE)

    on_machines(4, body)


def test_the_port_after_pytorchs_may_be_taken() -> None:
    def body(rank: int) -> None:
        join = joiner("launcher", address(0), 2)
        with socket.create_server(("", PORT)):
            if rank == 0:
                with pytest.raises(allfold.NetworkError, match="join_port"):
                    join(rank, timeout=0.05)
            with join(rank, join_port=PORT + 9) as comm:
                check_sum(comm, rank, 2)

    on_machines(2, body)


def test_time_in_which_the_job_was_stopped_does_not_count() -> None:
    """Ranks 0 and 1 are waiting for rank 2 when they are stopped for longer than their timeout."""
    unique_id, pids, timeout = UniqueId.new(), FORK.SimpleQueue(), 3.0

    def body(rank: int) -> None:
        if rank < 2:
            pids.put(os.getpid())
        else:
            waiting = [pids.get(), pids.get()]
            for number, pause in ((signal.SIGSTOP, timeout + 2.5), (signal.SIGCONT, 0.2)):
                time.sleep(0.2)
                for pid in waiting:
                    os.kill(pid, number)
                time.sleep(pause)
        with Communicator(unique_id, rank, 3, device="cpu", timeout=timeout) as comm:
            check_sum(comm, rank, 3)

    in_processes(3, body)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
