"""Buffers, streams and graphs with no framework. The two ranks are threads on one GPU."""

import gc
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest
from support import (
    assert_same,
    communicators,
    in_threads,
    poisoned,
    random_array,
    reduced,
    skip_without_gpu,
)

import allfold

COUNT = 1 << 21


class Rank:
    def __init__(self, comm: allfold.Communicator) -> None:
        self.comm, self.stream = comm, allfold.Stream(0)
        self.input, self.output = allfold.Buffer(0, 4 * COUNT), allfold.Buffer(0, 4 * COUNT)

    def views(self, *shape: int) -> tuple[allfold.View, allfold.View]:
        return self.input.view("float32", shape), self.output.view("float32", shape)

    def result(self, *shape: int) -> np.ndarray:
        assert self.comm.wait(stream=self.stream, timeout=10)
        data = self.output.read(4 * int(np.prod(shape)), stream=self.stream)
        return np.frombuffer(data, "f4").reshape(shape)


@pytest.fixture
def ranks() -> Iterator[list[Rank]]:
    skip_without_gpu()
    with communicators(2, device="cuda", timeout=5, native_max_size="64M") as comms:
        yield [Rank(comm) for comm in comms]
    gc.collect()  # Freeing device memory amid the next test's calls would wait for them.


def can_go_direct(comm: allfold.Communicator) -> bool:
    return "host memory" not in comm.route("all_reduce", COUNT, "float32").reason


def fill(ranks: list[Rank], seed: int, *shape: int) -> list[np.ndarray]:
    inputs = [random_array(2 * seed + index, shape, "f4") for index in range(2)]
    for rank, x in zip(ranks, inputs, strict=True):
        rank.input.write(x, stream=rank.stream)
        rank.output.write(b"\xa5" * min(2 * x.nbytes, 4 * COUNT), stream=rank.stream)
    return inputs


def test_every_collective(ranks: list[Rank]) -> None:
    inputs = fill(ranks, 0, 4, 24)
    halves, total = [np.split(x, 2) for x in inputs], reduced(inputs)
    for name, expected in (
        ("all_reduce", lambda _: total),
        ("broadcast", lambda _: inputs[0]),
        ("all_gather", lambda _: np.concatenate(inputs)),
        ("reduce_scatter", lambda index: np.split(total, 2)[index]),
        ("scatter", lambda index: halves[0][index]),
        ("reduce", lambda _: total),
        ("alltoall", lambda index: np.concatenate([each[index] for each in halves])),
        ("gather", lambda _: np.concatenate(inputs)),
        ("alltoall_transpose", lambda index: np.hstack([each[index] for each in halves])),
    ):
        shape = expected(0).shape
        fill(ranks, 0, 4, 24)
        for rank in ranks:
            x, out = rank.views(4, 24)[0], rank.views(*shape)[1]
            getattr(rank.comm, name)(x, out, stream=rank.stream)
            rank.comm.barrier(stream=rank.stream)
        for index, rank in enumerate(ranks):
            ignored = index != 0 and name in ("reduce", "gather")
            assert_same(rank.result(*shape), poisoned(shape, "f4") if ignored else expected(index))
    residual = random_array(9, (4, 24), "f4")
    for rank in ranks:
        rank.output.write(residual, stream=rank.stream)
    for rank in ranks:
        weight = rank.input.view("float32", 24, offset=4096)
        rank.comm.all_reduce_rms_norm(*rank.views(4, 24), weight, 1e-6, stream=rank.stream)
    for rank in ranks:
        assert_same(rank.result(4, 24), total + residual)


@pytest.mark.parametrize("count", [1000, COUNT])
def test_a_graph_across_a_restart(ranks: list[Rank], count: int) -> None:
    def capture(index: int) -> allfold.Graph:
        rank = ranks[index]
        with rank.comm.capture(), rank.stream.capture() as graph:
            rank.comm.all_reduce(*rank.views(count), stream=rank.stream)
        return graph

    graphs = in_threads(2, capture)
    for rank in ranks:
        rank.stream.wait()
    for seed in range(3):
        if seed == 2:
            assert (ranks[0].comm.direct_calls > 0) == (
                count == COUNT and can_go_direct(ranks[0].comm)
            )
            in_threads(2, lambda index: ranks[index].comm.shutdown())
            in_threads(2, lambda index: ranks[index].comm.restart())
        inputs = fill(ranks, seed, count)
        if seed == 2:
            for rank in ranks:
                rank.input.close()  # The graph keeps it.
        for graph in graphs:
            graph.launch()
        for rank in ranks:
            assert_same(rank.result(count), reduced(inputs))
    graphs[0].close()
    with pytest.raises(allfold.InvalidStateError, match="the graph is closed"):
        graphs[0].launch()


def test_counts_by_rank(ranks: list[Rank]) -> None:
    inputs = fill(ranks, 0, 4, 24)
    for rank, rows in zip(ranks, (4, 1), strict=True):
        x, out = rank.views(rows, 24)[0], rank.views(5, 24)[1]
        rank.comm.all_gatherv(x, [4, 1], out, stream=rank.stream)
    for rank in ranks:
        assert_same(rank.result(5, 24), np.concatenate([inputs[0], inputs[1][:1]]))
    for rank, counts in zip(ranks, ([1, 3], [3, 1]), strict=True):
        x, out = rank.views(4, 24)
        rank.comm.alltoallv(x, counts, counts, out, stream=rank.stream)
    assert_same(ranks[0].result(4, 24), np.concatenate([inputs[0][:1], inputs[1][:3]]))
    assert_same(ranks[1].result(4, 24), np.concatenate([inputs[0][1:], inputs[1][3:]]))


@pytest.mark.parametrize("form", ["in turn", "batch", "wait", "join", "graph", "dropped", "close"])
def test_two_ranks_swap(ranks: list[Rank], form: str) -> None:
    def swap(index: int) -> None:
        rank, peer = ranks[index], 1 - index
        (x, out), comm, on = rank.views(COUNT), rank.comm, {"stream": rank.stream}
        if form == "in turn":
            for sends in (index == 0, index == 1):
                comm.send(x, peer, **on) if sends else comm.receive(out, peer, **on)
        elif form == "batch":
            comm.send_receive([(x, peer)], [(out, peer)], **on)
        else:
            comm.isend(x, peer, **on)  # Were it started alone, both ranks would wait for ever.
            request = comm.ireceive(out, peer, **on)
            if form == "wait":
                assert request.wait(timeout=10) and request.test()
            elif form in ("join", "graph"):
                request.join(rank.stream)

    inputs = fill(ranks, 0, COUNT)
    if form == "graph":
        graphs = []
        for index, rank in enumerate(ranks):
            with rank.stream.capture() as graph:
                swap(index)
            graphs.append(graph)
        for rank in ranks:
            rank.stream.wait()
        for graph in graphs:
            graph.launch()
    else:
        in_threads(2, swap)
    if form == "dropped":
        in_threads(2, lambda index: ranks[index].comm.wait(stream=ranks[index].stream))
        for rank in ranks:
            rank.comm.barrier(stream=rank.stream)  # It follows the messages.
    in_threads(2, lambda i: ranks[i].comm.close() if form == "close" else ranks[i].result(1))
    for rank, x in zip(ranks, inputs[::-1], strict=True):
        assert rank.output.read(stream=rank.stream) == x.tobytes()


def test_wait_times_grow_while_a_kernel_waits(ranks: list[Rank]) -> None:
    first, second = ranks
    request = first.comm.ireceive(first.views(8)[1], 1, stream=first.stream)
    assert not request.wait(timeout=0.3)
    assert first.comm.wait_times()[1] > 0.1
    second.comm.send(second.views(8)[0], 0, stream=second.stream)
    assert request.wait(timeout=10) and second.comm.wait(stream=second.stream)


def test_an_exception_ends_a_capture(ranks: list[Rank]) -> None:
    rank = ranks[0]
    with pytest.raises(KeyError), rank.comm.capture(), rank.stream.capture() as graph:
        raise KeyError
    assert graph.closed
    rank.stream.wait()  # It would refuse a stream that is still being captured.


def test_the_cuda_array_interface_and_registration(ranks: list[Rank]) -> None:
    class Foreign:
        def __init__(self, buffer: allfold.Buffer, stream: allfold.Stream, **fields: Any) -> None:
            self.__cuda_array_interface__ = {
                "version": 3,
                "shape": (COUNT,),
                "typestr": "<f4",
                "data": (buffer.address, False),
                "stream": stream.handle,
            } | fields

    inputs = fill(ranks, 0, COUNT)
    for name in ("input", "output"):
        in_threads(2, lambda i, name=name: ranks[i].comm.register_buffer(getattr(ranks[i], name)))
    for rank in ranks:
        rank.comm.all_reduce(Foreign(rank.input, rank.stream), Foreign(rank.output, rank.stream))
    for rank in ranks:
        assert_same(rank.result(COUNT), reduced(inputs))
        assert (rank.comm.direct_calls > 0) == can_go_direct(rank.comm)
    inputs, others = fill(ranks, 1, COUNT), [allfold.Stream(0) for _ in ranks]

    def reduce_across_streams(index: int) -> bool:
        rank = ranks[index]
        rank.comm.all_reduce(Foreign(rank.input, rank.stream), Foreign(rank.output, others[index]))
        return rank.comm.wait(stream=rank.stream, timeout=0)

    assert in_threads(2, reduce_across_streams) == [True, True]
    assert_same(ranks[1].result(COUNT), reduced(inputs))
    first = ranks[0]
    for message, x in (
        ("not contiguous", Foreign(first.input, first.stream, strides=(8,))),
        ("read-only", Foreign(first.input, first.stream, data=(first.input.address, True))),
        ("x is on cpu, but must be on cuda:0", inputs[0]),
    ):
        with pytest.raises(allfold.InvalidArgumentError, match=message):
            first.comm.all_reduce(x)


def test_an_abort_ends_a_wait(ranks: list[Rank]) -> None:
    first, second = ranks
    first.comm.barrier(stream=first.stream)
    assert not first.comm.wait(stream=first.stream, timeout=0.05)
    second.comm.abort("enough")
    with pytest.raises(allfold.AbortedError, match="enough"):
        first.comm.wait(stream=first.stream)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
