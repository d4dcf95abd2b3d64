"""One communicator of survivors, on machines with several addresses and across a cut cable."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import pytest
from machines import FORK, OPTIONS, PATIENCE, address, check_sum, in_processes, ip, on_machines

import allfold
from allfold import Communicator

PORT = 7000
PRIVATE = "198.51.100.1"  # Machine 0's second address, to which the other has no route.
# Where rank 0 listens, and what rank 1 dials on the same machine.
WAYS = [("0.0.0.0", "127.0.0.1"), ("::", "::1"), ("::", "127.0.0.1"), ("0.0.0.0", PRIVATE)]


def on_two_machines(way: tuple[str, str], body: Any) -> list[Any]:
    """Calls `body` with the communicator of each of four ranks, two on each machine."""

    def rank_of(rank: int) -> Any:
        host = (*way, address(0), address(0))[rank]
        with Communicator.from_address(host, PORT, rank, 4, **OPTIONS) as comm:
            return body(comm)

    def machine(index: int) -> list[Any]:
        if index == 0:
            ip(f"address add {PRIVATE}/24 dev eth0")
        return in_processes(2, lambda local: rank_of(2 * index + local))

    return [result for results in on_machines(2, machine) for result in results]


def survivors(comm: Communicator, **options: Any) -> Communicator:
    comm.abort("to regroup")
    return comm.survivors(**options)


def members(comm: Communicator) -> list[int]:
    check_sum(comm, comm.rank, comm.world_size)
    return [comm.parent_rank(rank) for rank in range(comm.world_size)]


@pytest.mark.parametrize("way", WAYS)
def test_a_neighbour_of_rank_0_is_reached_in_groups_and_in_each_generation(
    way: tuple[str, str],
) -> None:
    def body(comm: Communicator) -> list[list[int]]:
        group = comm.group([1, 2, 3])
        if group is None:
            return []
        # With so long a timeout, a rank must be seen to have gone.
        with survivors(comm, timeout="1h") as second, survivors(group, timeout="1h") as regrouped:
            found = [members(second), members(regrouped)]
            if comm.rank == 2:
                return found
            with survivors(second) as third:
                return [*found, members(third)]

    everyone = [[1, 2, 3], [0, 1, 2]]
    assert on_two_machines(way, body) == [[], [*everyone, [0, 2]], everyone, [*everyone, [0, 2]]]


def test_a_stopped_neighbour_of_rank_0_is_told_when_the_others_have_ended() -> None:
    pid = FORK.Value("i", 0)
    ended = FORK.Barrier(2)

    def body(comm: Communicator) -> Any:
        if comm.rank == 1:
            pid.value = os.getpid()
        comm.barrier()
        if comm.rank == 0:
            return None
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(allfold.TimeoutError, match="left out"):
                survivors(comm)
            return None
        with survivors(comm, timeout=2) as rest:
            found = members(rest)
        if ended.wait(PATIENCE) == 0:
            os.kill(pid.value, signal.SIGCONT)
        return found

    assert on_two_machines(WAYS[0], body) == [None, None, [2, 3], [2, 3]]


@pytest.mark.parametrize("firewall", ["refuses for a while", "lets one direction through"])
def test_a_firewall_between_two_ranks_does_not_split_them(firewall: str) -> None:
    lasts = firewall == "lets one direction through"
    ports = Path("/proc/sys/net/ipv4/ip_local_port_range")
    in_step = FORK.Barrier(3)

    def body(rank: int) -> Any:
        if rank == 1:
            ports.write_text("40000 40200")  # Its private port, but not those that it dials from.
        if rank == 2 and lasts:
            ip(f"rule add to {address(1)} ipproto tcp dport 40000-40200 unreachable")
        elif rank == 2:
            ip(f"address add {address(1)}/32 dev lo")
        with Communicator.from_address(address(0), PORT, rank, 3, **OPTIONS) as comm:
            ports.write_text("50000 51000")
            time.sleep(1)  # Neighbours link in the background.
            if rank == 2 and not lasts:
                ip(f"address delete {address(1)}/32 dev lo")
            in_step.wait(PATIENCE)
            if rank == 0:
                comm.close()
            if rank == 2 and lasts:
                with survivors(comm, timeout=0.1) as rest:
                    assert members(rest) == [2]
            in_step.wait(PATIENCE)
            if rank == 1 and lasts:
                with pytest.raises(allfold.TimeoutError, match="left out"):
                    survivors(comm)
            elif rank != 0 and not lasts:
                time.sleep(0.3 if rank == 1 else 0)
                with survivors(comm) as rest:
                    assert members(rest) == [1, 2]

    on_machines(3, body)


@pytest.mark.parametrize("given", ["nowhere", "at the join", "to survivors"])
def test_with_a_quorum_only_the_larger_side_of_a_partition_goes_on(given: str) -> None:
    in_step = FORK.Barrier(3)

    def body(rank: int) -> Any:
        options = OPTIONS | {"quorum": given == "at the join"}
        with Communicator.from_address(address(0), PORT, rank, 3, **options) as comm:
            in_step.wait(PATIENCE)
            if rank == 0:
                ip("link set eth0 down")
            in_step.wait(PATIENCE)
            extra = {"quorum": "ON"} if given == "to survivors" else {}
            try:
                with survivors(comm, timeout=2, **extra) as rest:
                    return members(rest)
            except allfold.PeerLostError as error:
                assert error.rank is None and "only 1 of 3" in str(error)
                return "no quorum"

    assert on_machines(3, body) == [[0] if given == "nowhere" else "no quorum", [1, 2], [1, 2]]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
