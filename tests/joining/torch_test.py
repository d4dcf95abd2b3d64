"""Joining through PyTorch's process groups and stores, whatever the machines' names say."""

import os
import socket
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from machines import (
    FORK,
    OPTIONS,
    PATIENCE,
    address,
    check_sum,
    forwarding,
    in_processes,
    ip,
    on_machines,
    set_hosts,
)

import allfold

dist = pytest.importorskip("torch.distributed")
at = pytest.importorskip("allfold.torch")


def test_a_process_group_needs_no_usable_name(tmp_path: Path) -> None:
    def body(rank: int) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        # Every machine has this address, as with Docker's bridge, and it is listed first.
        ip("address add 198.51.100.1/24 dev lo")
        for name, hosts in (
            (f"node{rank}", ""),
            (f"node{rank}", f"127.0.1.1 node{rank}"),
            (f"node{rank}", f"{address(9)} node0"),
            ("twin", f"{address(rank)} twin"),
        ):
            socket.sethostname(name)
            set_hosts(hosts)
            with at.from_process_group(**OPTIONS) as comm:
                check_sum(comm, rank, 2)
        dist.barrier()

    on_machines(2, body)


def test_each_rank_may_reach_rank_0_on_another_network(tmp_path: Path) -> None:
    def body(rank: int) -> None:
        if rank == 2:
            ip("address flush dev eth0")
        if rank != 1:
            ip(f"address add 198.51.100.{rank + 1}/24 dev eth0")
        with at.from_store(dist.FileStore(f"{tmp_path}/store"), rank, 3, **OPTIONS) as comm:
            check_sum(comm, rank, 3)

    on_machines(3, body)


def test_a_rank_that_is_cut_off_is_named_and_an_address_helps(tmp_path: Path) -> None:
    """Machine 2 is on both networks, and passes on one port."""
    done = FORK.Barrier(3)

    def body(rank: int) -> None:
        if rank == 1:
            ip("address flush dev eth0")
        if rank != 0:
            ip(f"address add 198.51.100.{rank + 1}/24 dev eth0")
        if rank == 2:
            with forwarding(("198.51.100.3", 80), (address(0), 7000)):
                done.wait(PATIENCE)
            return
        store = dist.FileStore(f"{tmp_path}/store")
        with pytest.raises(allfold.NetworkError, match=f"{address(0)}.*address=") as error:
            at.from_store(store, rank, 2, **OPTIONS)
        assert error.value.rank == 1
        places = {"address": "198.51.100.3:80", "listen_address": f"{address(0)}:7000"}
        with at.from_store(store, rank, 2, **places, **OPTIONS) as comm:
            check_sum(comm, rank, 2)
            done.wait(PATIENCE)

    on_machines(3, body)


def test_the_launchers_store_serves_when_the_next_port_is_taken() -> None:
    def body(rank: int) -> None:
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", ALLFOLD_LISTEN_ADDRESS=address(0))
        os.environ.update(MASTER_ADDR=address(0), MASTER_PORT="7000")
        with socket.create_server(("", 7001)):
            store, *place = next(dist.rendezvous("env://"))
            with at.from_store(store, *place, **OPTIONS) as comm:
                check_sum(comm, rank, 2)

    on_machines(2, body)


def test_no_socket_takes_the_place_of_a_closed_standard_error(tmp_path: Path) -> None:
    def body(rank: int) -> None:
        numbers = []

        class Noted(socket.socket):
            def __init__(self, *arguments: Any, **keywords: Any) -> None:
                super().__init__(*arguments, **keywords)
                numbers.append(self.fileno())

        os.close(2)
        store = dist.FileStore(f"{tmp_path}/store")
        with mock.patch("socket.socket", Noted), at.from_store(store, rank, 2, **OPTIONS) as comm:
            check_sum(comm, rank, 2)
        assert min(numbers) > 2

    in_processes(2, body)


def test_a_store_serves_again_after_joins_that_failed(tmp_path: Path) -> None:
    turn = FORK.Barrier(3)

    def body(rank: int) -> None:
        store = dist.FileStore(f"{tmp_path}/store")
        for present, missing in (([0], 1), ([2], 0)):
            if rank in present:
                with pytest.raises(allfold.TimeoutError) as error:
                    at.from_store(store, rank, 3, device="cpu", timeout="50 ms")
                assert error.value.rank == missing
            turn.wait(PATIENCE)
        with pytest.raises(allfold.InvalidArgumentError, match="host:port"):
            at.from_store(store, rank, 3, address="127.0.0.1:port", **OPTIONS)
        with pytest.raises(allfold.InvalidArgumentError, match="out of range"):
            at.from_store(store, 3, 3)
        for seed in range(3):
            with at.from_store(store, rank, 3, **OPTIONS) as comm:
                check_sum(comm, rank, 3, seed)

    in_processes(3, body)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
