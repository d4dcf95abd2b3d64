"""Groups, their options, bad arguments, timeouts and ends."""

import contextlib
import multiprocessing
import os
import threading
import time
from datetime import timedelta
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from common import RANKS, TIMEOUT, Rank, same
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import allfold

SHORT = timedelta(seconds=0.2)


def reduces(rank: Rank, group: Any, members: list[int]) -> None:
    dist.all_reduce(x := rank.data(0, 5), group=group)
    same(x, rank.all_data(0, 5)[members].sum(0))


def fails(match: str) -> Any:
    return pytest.raises(dist.DistBackendError, match=match)


def check_subgroups(rank: Rank) -> None:
    for local in True, False:  # PyTorch names a local group by how many its members have.
        for members in [[0, 2]] if local else [[1, 2], [1], [0, 1, 2]]:
            if rank.number in members:
                group = dist.new_group(members, use_local_synchronization=local)
                assert dist.get_backend(group) == group.name() == "allfold"
                reduces(rank, group, members)
                dist.broadcast(x := rank.data(1, 5), members[-1], group)
                same(x, rank.data(1, 5, of=members[-1]))
                dist.destroy_process_group(group)
                with fails("destroyed|closed"):
                    group.allreduce(x).wait()
            else:  # It counts groups even on ranks that are not in them.
                dist.new_group(members, use_local_synchronization=local)
    reduces(rank, None, [0, 1, 2])


def check_options_and_a_second_start(rank: Rank) -> None:
    store = dist.FileStore(f"{rank.folder}/again", RANKS)
    settings = {"store": store, "rank": rank.number, "world_size": RANKS, "timeout": TIMEOUT}
    device = {"device_id": rank.device} if rank.on_gpu else {}
    for algorithm in "one_shot", "two_shot":
        dist.destroy_process_group()
        dist.init_process_group(
            "allfold", pg_options={"algorithm": algorithm}, **settings, **device
        )
        mesh = init_device_mesh(rank.device.type, (1, RANKS))
        links = mesh.get_group(1)._links
        assert (links.gpu is not None) == rank.on_gpu
        reduces(rank, mesh.get_group(1), [0, 1, 2])
        assert [used for _, used in (links.gpu or links.cpu).comm.counters()] == [algorithm]
        if rank.on_gpu:
            pairs = dist.split_group(split_ranks=[[0, 2]]), dist.new_group([0, 2])
            for pair in pairs if rank.number != 1 else ():
                reduces(rank, pair, [0, 2])
        dist.barrier()
    dist.destroy_process_group()
    assert not [thread for thread in threading.enumerate() if thread.name == "allfold"]
    dist.init_process_group("gloo", **settings)
    reduces(rank, dist.new_group(backend="allfold"), [0, 1, 2])


def check_bad_arguments(rank: Rank) -> None:
    x, freed = rank.data(0, 6), rank.data(0, 6)
    freed.untyped_storage().resize_(0)
    for match, call in {
        "has 5 elements, but needs 18": lambda: dist.all_gather_into_tensor(x[:5], x),
        "has 6 elements, but needs 12": lambda: dist.reduce_scatter_tensor(x[:4], x),
        "a list has 2 tensors for 3 ranks": lambda: dist.all_gather([x, x], x),
        "torch.float32 on .* another torch.int64": lambda: dist.all_gather_into_tensor(
            x.long(), x[:2]
        ),
        "5 rows do not divide equally": lambda: dist.all_to_all_single(x[:5], x[:5]),
        "do not share 6 rows": lambda: dist.all_to_all_single(x, x, [1, 2, 3], [1, 2, 4]),
        "rank 3 is out of range": lambda: dist.broadcast(x, 3),
        "rank 7 is out of range": lambda: dist.isend(x, 7),
        "storage was resized to 0": lambda: dist.all_reduce(freed),
        "float32": lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
        "complex tensors have no MAX": lambda: dist.reduce(x + 1j, 0, dist.ReduceOp.MAX),
        "can only be summed": lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX),
    }.items():
        with fails(match):
            call()
    dist.all_reduce(x.to("meta"))
    reduces(rank, None, [0, 1, 2])


def check_mismatch(rank: Rank) -> None:
    groups = [dist.new_group() for _ in range(2)]
    with fails("rank 1") as caught:
        dist.all_reduce(rank.data(0, 6 if rank.number == 1 else 5), group=groups[0])
        dist.barrier(groups[0])  # A GPU's failure comes late.
    assert isinstance(caught.value.__cause__, allfold.MismatchError)

    # The failure has to reach C++ through a future.
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=groups[1])
    loss = model(torch.ones(2)).sum()
    with pytest.raises(RuntimeError, match="rank 1"):
        dist.broadcast(torch.ones(1), 0, groups[1]) if rank.number == 1 else loss.backward()


def check_timeouts(rank: Rank) -> None:
    x, go = rank.data(0, 5), torch.zeros(1)
    reduces(rank, None, [0, 1, 2])
    signals = dist.new_group(timeout=TIMEOUT)
    if rank.number == 0:
        work = dist.all_reduce(x, async_op=True)
        with fails("a wait timed out after 0.2 s"):
            work.wait(SHORT)
    dist.all_reduce(go, group=signals)
    work.wait() if rank.number == 0 else dist.all_reduce(x)
    same(x, rank.all_data(0, 5).sum(0))

    group = dist.new_group(timeout=TIMEOUT)
    if rank.number != 2:
        with fails("timed out after 0.2 s waiting for rank .*2"):
            group.barrier(SHORT).wait()
    dist.barrier(signals)

    # Its join has this timeout too, and that may fail instead on a busy machine.
    try:
        group = dist.new_group([1, 2], timeout=timedelta(seconds=1))
        if rank.number == 1:
            dist.all_reduce(go, group=group)
            raise AssertionError("rank 2 never came")
    except dist.DistBackendError as error:
        assert isinstance(error.__cause__, allfold.TimeoutError)
        assert "in the group of global ranks [1, 2]" in str(error)


def check_abort(rank: Rank) -> None:
    if rank.number == 1:
        reduces(rank, None, [0, 1, 2])
        dist.barrier()
        work = dist.irecv(rank.poisoned(3), 0)
        abort = allfold.Communicator.abort

        def slowly(comm: allfold.Communicator, reason: str) -> None:
            abort(comm, reason)
            time.sleep(0.1)  # The peers leave before the next communicator is aborted.

        with mock.patch.object(allfold.Communicator, "abort", slowly):
            dist.distributed_c10d._abort_process_group()
        with fails("abort|destroyed|closed"):
            work.wait()
    else:
        with fails("rank 1 .*its process group was aborted"):
            reduces(rank, None, [0, 1, 2])
            dist.barrier()
            dist.all_reduce(rank.data(0, 5))
            dist.barrier()
        dist.destroy_process_group()


def check_cpu_collectives_finish_and_receives_end_at_destroy(rank: Rank) -> None:
    x = rank.data(0, 5).cpu()
    idle = dist.new_group(timeout=TIMEOUT)
    work = dist.irecv(torch.zeros(1), (rank.number + 1) % RANKS, idle)
    dist.all_reduce(x, async_op=True)
    dist.destroy_process_group()
    same(x, rank.all_data(0, 5).sum(0))
    with pytest.raises(dist.DistBackendError):
        work.wait()


def check_destroy_finishes_what_a_late_rank_needs(rank: Rank) -> None:
    x, message, pair = rank.data(0, 5), rank.data(1, 5), dist.new_group([0, 1])
    exchange = {0: lambda x: dist.send(x, 1, pair), 1: lambda x: dist.recv(x, 0, pair)}
    if rank.number != 2:
        exchange[rank.number](rank.data(2, 5))
    dist.barrier()
    if rank.number == 0:
        time.sleep(0.3)
    work = dist.all_reduce(x, async_op=True)  # On a GPU the ranks have yet to join.
    if rank.number != 2:
        exchange[rank.number](message)
    unanswered = dist.irecv(rank.poisoned(5), 0, pair) if rank.number == 1 else None
    dist.destroy_process_group()
    same(x, rank.all_data(0, 5).sum(0))
    same(message, rank.data(1, 5, of=2 if rank.number == 2 else 0))
    assert work.wait()
    if unanswered is not None:
        with fails("destroyed|closed|abort|rank 0"):
            unanswered.wait()


def check_a_wrong_message_is_reported(rank: Rank) -> None:
    pair = dist.new_group([0, 1])
    if rank.number == 0:
        with contextlib.suppress(dist.DistBackendError):  # A sender may or may not hear of it.
            dist.send(rank.data(0, 6, dtype=torch.int32), 1, pair)
    elif rank.number == 1:
        with pytest.raises(dist.DistBackendError) as caught:
            dist.recv(rank.poisoned(5, dtype=torch.int32), 0, pair)
            dist.barrier(pair)  # A GPU's failure comes late.
        assert isinstance(caught.value.__cause__, allfold.MismatchError)


def check_cpu_ranks_that_are_forked_and_never_destroy_their_group(rank: Rank) -> None:
    def program(number: int) -> None:
        store = dist.FileStore(f"{rank.folder}/forked", 2)
        dist.init_process_group("allfold", store=store, rank=number, world_size=2, timeout=TIMEOUT)
        if number == 0:
            dist.send(torch.ones(3), 1)
        else:
            sender_gone.wait(TIMEOUT.total_seconds())
            dist.recv(out := torch.zeros(3), 0)
            assert out.tolist() == [1, 1, 1]

    dist.destroy_process_group()
    if rank.number == 0:
        context = multiprocessing.get_context("fork")
        sender_gone = context.Event()
        children = [context.Process(target=program, args=(number,)) for number in range(2)]
        for child in children:
            child.start()
        children[0].join()
        sender_gone.set()
        children[1].join()
        assert [child.exitcode for child in children] == [0, 0]


def check_a_rank_dies(rank: Rank) -> None:
    """This must be the last check."""
    if rank.number == 2:
        dist.barrier()
        os.write(1, b"passed a_rank_dies on rank 2\n")
        os._exit(0)
    with fails("rank 2"):
        dist.barrier()
        dist.all_reduce(rank.data(0, 5))  # On a GPU the ranks have yet to join.
    dist.destroy_process_group()
