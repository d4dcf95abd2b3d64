"""One of two ranks that check allfold with PyTorch. It prints a line for each check that passes.

Usage: torch_ranks.py DEVICE CHECK...
"""

import datetime
import faulthandler
import sys
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from support import OnlyDlpack
from torch import Tensor
from torch.testing import assert_close

import allfold
import allfold.torch as at
from allfold import Communicator

DEVICE = torch.device(sys.argv[1])


def both(seed: int, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The inputs of both ranks."""
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def same(actual: Tensor, expected: Tensor) -> None:
    assert_close(actual, expected, rtol=0, atol=0)


def every_op(comm: Communicator, x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    at.barrier(comm)
    peer, rows = 1 - comm.rank, x.shape[0]
    if comm.rank:
        at.send(comm, x.T, peer)
    counts = [1, rows - 1][:: -1 if comm.rank else 1]
    return (
        x.T if comm.rank else at.receive(comm, x.T, peer),
        at.send_receive(comm, x, peer, x, peer),
        at.all_gatherv(comm, x[comm.rank :], [rows, rows - 1]),
        at.alltoallv(comm, x, counts, counts),
        at.all_reduce(comm, x.T, "max"),
        at.all_gather(comm, x),
        at.reduce_scatter(comm, x),
        at.broadcast(comm, x, 1),
        at.scatter(comm, x, 1),
        at.alltoall(comm, x),
        at.alltoall_transpose(comm, x),
        *at.all_reduce_rms_norm(comm, x, residual, weight, 0.5),
    )


def check_every_op(comm: Communicator, call: Callable[..., tuple[Tensor, ...]], rows: int) -> None:
    xs, residual, weight = both(rows, rows, 40), both(1, rows, 40)[0], both(2, 40)[0]
    x, total = xs[comm.rank].clone(), xs[0] + xs[1]
    results = call(comm, x, residual, weight)
    message, swapped, ragged, uneven, *results = results
    same(message, xs[1].T)
    same(swapped, xs[1 - comm.rank])
    same(ragged, torch.cat([xs[0], xs[1, 1:]]))
    same(uneven, torch.cat([xs[0, 1:], xs[1, -1:]] if comm.rank else [xs[0, :1], xs[1, :-1]]))
    largest, joined, part, copy, share, shares, turned, normed, summed = results
    same(largest, xs.amax(0).T)
    same(joined, xs.flatten(0, 1))
    same(part, total.chunk(2)[comm.rank])
    same(copy, xs[1])
    same(share, xs[1].chunk(2)[comm.rank])
    same(shares, torch.cat([each.chunk(2)[comm.rank] for each in xs]))
    same(turned, torch.hstack([each.chunk(2)[comm.rank] for each in xs]))
    same(summed, total + residual)
    assert_close(normed, torch.rms_norm(total + residual, (40,), weight, 0.5))
    same(x, xs[comm.rank])


def tensors(comm: Communicator) -> None:
    for dtype in (torch.bfloat16, torch.float16, torch.int64):
        xs = both(0, 3, 7, dtype=dtype)
        for wrap in (lambda x: x, OnlyDlpack):
            x = xs.clone()[comm.rank]  # One of them starts inside its storage.
            comm.all_reduce(wrap(x))
            same(x, xs[0] + xs[1])
    for dtype in (torch.bool, torch.int16, torch.float8_e4m3fn, torch.complex64):
        xs = both(0, 3, 7, dtype=dtype)
        joined = comm.all_gather(xs[comm.rank])
        assert joined.dtype == dtype
        same(joined.view(torch.uint8), xs.flatten(0, 1).view(torch.uint8))
    for dtype in (torch.bool, torch.int16, torch.float8_e4m3fn, torch.float8_e5m2):
        xs = both(0, 3, 7, dtype=dtype)
        total = comm.reduce(xs[comm.rank].clone(), root=1)
        if comm.rank == 1:
            same(total.float(), xs.float().sum(0).to(dtype).float())
    xs = both(0)
    same(comm.all_reduce(torch.nn.Parameter(xs[comm.rank].clone())), xs.sum())
    assert comm.all_gather(xs.new_empty(0, 3)).shape == (0, 3)
    square, freed = both(0, 2), both(0, 2)[1]
    freed.untyped_storage().resize_(0)
    for message, x in (
        ("not contiguous", square[:, 0]),
        ("not contiguous", square.cpu().to_sparse().to(DEVICE)),
        ("resized to 0", freed),
        ("x is on", square.to("meta" if DEVICE.type == "cpu" else "cpu")),
    ):
        with pytest.raises(allfold.InvalidArgumentError, match=message):
            comm.broadcast(x)


def layouts(comm: Communicator) -> None:
    """Rank 1's tensors are copied, on a stream of its own and in a graph."""
    xs, side = both(0, 2, 3, 4, 5), torch.cuda.Stream()
    x = torch.zeros_like(xs[0])
    if comm.rank:
        x = torch._neg_view(x.to(memory_format=torch.channels_last))
        with pytest.raises(allfold.InvalidArgumentError, match="the current one"):
            comm.all_reduce(x, stream=side)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # A copy on any other stream would come too soon.
        comm.all_reduce(x.copy_(xs[comm.rank]), stream=side)
        assert comm.wait()
    same(x.resolve_neg(), xs.sum(0))
    graph = torch.cuda.CUDAGraph()
    with comm.capture(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        comm.all_reduce(x)
    graph.replay()
    assert comm.wait()
    same(x.resolve_neg(), xs.sum(0) * 2)
    comm.clear_captures()
    with pytest.raises(allfold.InvalidArgumentError, match="x is on cpu"):
        comm.all_reduce(torch.ones(4).pin_memory())


def requests(comm: Communicator) -> None:
    """A dropped send whose tensor is a temporary, and a receive that is copied back."""
    xs, peer, side = both(0, 600, 700), 1 - comm.rank, torch.cuda.Stream()
    x, out = xs[comm.rank].clone(), torch.zeros(700, 600, device=DEVICE).T

    def swap() -> Tensor:
        comm.isend(x * 2, peer)
        request = comm.ireceive(out, peer)
        other = torch.zeros_like(x)  # It would get the temporary's memory, if that were free.
        request.join()
        return out + other

    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)
        result = swap()
        assert comm.wait()
    same(result, xs[peer] * 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = swap()
    x.neg_()
    graph.replay()
    assert comm.wait()
    same(result, xs[peer] * -2)


def check_norms(comm: Communicator, wrap: Callable[..., Any]) -> None:
    """The FP8 has the bits of PyTorch's own conversion, in the steps of the engines' kernels."""

    def norms(x: Tensor, residual: Tensor, weight: Tensor, scale: Tensor) -> tuple[Any, ...]:
        return (
            at.all_reduce_rms_norm(comm, x, None, weight, 0.5, weight_offset=1),
            at.all_reduce_rms_norm_fp8(comm, x, None, weight, 0.5, weight_offset=1),
            at.all_reduce_rms_norm_fp8(comm, x, residual, weight, 0.5, scale=scale),
        )

    def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(x.float(), weight.shape, weight, 0.5).to(x.dtype)

    def check_codes(codes: Tensor, exact: Tensor) -> None:
        same(codes.float().cpu(), exact.clamp(-448, 448).to(torch.float8_e4m3fn).float())

    xs, (residual, _) = (both(seed, 2, 3, 1032, dtype=torch.bfloat16) for seed in (0, 1))
    weight, scale, total = both(2, 1032)[0], torch.tensor(0.007, device=DEVICE), xs[0] + xs[1]
    plain, per_row, static = wrap(norms)(xs[comm.rank], residual, weight, scale)
    assert_close(plain[0], rms_norm(total, 1 + weight))
    same(plain[1], total)
    same(torch.stack(per_row[:2]), torch.stack(plain))
    # On a GPU, PyTorch divides by a number through its reciprocal.
    normed = plain[0].float().cpu()
    same(per_row[3].cpu(), normed.abs().amax(-1, keepdim=True) / 448)
    check_codes(per_row[2], normed / per_row[3].cpu())
    assert_close(static[0], rms_norm(total + residual, weight))
    same(static[1], total + residual)
    check_codes(static[2], static[0].float().cpu() * (1 / scale.cpu()))
    same(static[3], scale)


def eager(comm: Communicator) -> None:
    check_every_op(comm, every_op, 4)
    check_norms(comm, lambda function: function)


def subgroup(comm: Communicator) -> None:
    group = dist.new_group([1], backend="gloo")
    if comm.rank == 0:
        with pytest.raises(allfold.InvalidArgumentError, match="not a member"):
            at.from_process_group(group)
    else:
        with at.from_process_group(group, device="cpu") as alone:
            assert (alone.rank, alone.world_size) == (0, 1)
    with pytest.raises(allfold.InvalidArgumentError):  # On both, though only rank 0 sees why.
        at.from_process_group(address="127.0.0.1:port")


def compiled(comm: Communicator) -> None:
    function = torch.compile(every_op, fullgraph=True, dynamic=True)
    for rows in (4, 6):
        check_every_op(comm, function, rows)
    check_norms(comm, torch.compile(fullgraph=True))


def order(comm: Communicator) -> None:
    """No call depends on another, one result is unused, and two calls look alike."""

    def calls(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        first = at.all_reduce(comm, a)
        at.all_gather(comm, b)
        at.barrier(comm)
        second, third = at.all_reduce(comm, c), at.all_reduce(comm, c)
        return at.broadcast(comm, b), third, second, first

    # The eager rank makes the calls as written, and a call out of turn is a MismatchError.
    function = torch.compile(calls, fullgraph=True) if comm.rank == 0 else calls
    inputs = both(0, 100_000), both(1, 5), both(2, 9)
    results = function(*(xs[comm.rank] for xs in inputs))
    a, b, c = inputs
    for actual, expected in zip(results, (b[0], c.sum(0), c.sum(0), a.sum(0)), strict=True):
        same(actual, expected)


def current_stream(comm: Communicator) -> None:
    xs, x, side = both(0, 1000), torch.zeros(1000, device=DEVICE), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # A call on any other stream would run before the copy.
        x.copy_(xs[comm.rank])
        comm.all_reduce(x)
        assert comm.wait() and side.query()
    same(x, xs.sum(0))


def goes_direct(comm: Communicator, x: Tensor) -> bool:
    route = comm.route("all_reduce", len(x), x.dtype)
    return route.algorithm == "chunked" and "host memory" not in route.reason


def captured(comm: Communicator) -> None:
    """A small call, a large one and one of PyTorch's own NCCL, in one graph."""
    small, large = (torch.zeros(size, device=DEVICE) for size in (1024, 6 << 20))

    def step() -> tuple[Tensor, ...]:
        theirs = small * 2
        dist.all_reduce(theirs)
        return at.all_reduce(comm, theirs), comm.all_reduce(large + 1)

    step()
    graph, before = torch.cuda.CUDAGraph(), comm.direct_calls
    with comm.capture(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        results = step()
    for seed in range(3):
        if seed == 2:
            comm.clear_captures()
        smalls, larges = both(seed, len(small)), both(seed, len(large))
        small.copy_(smalls[comm.rank])
        large.copy_(larges[comm.rank])
        graph.replay()
        comm.wait()
        same(results[0], smalls.sum(0) * 4)
        same(results[1], (larges + 1).sum(0))
    expandable = any(part["is_expandable"] for part in torch.cuda.memory_snapshot())
    chunked = goes_direct(comm, large)
    print(f"expandable {expandable}, chunked {chunked}, direct {comm.direct_calls - before}")
    assert (comm.direct_calls > before) == chunked


def pool(comm: Communicator) -> None:
    """Its tensors go direct, eagerly and in a graph with no scope, and outlive it."""
    if DEVICE.type == "cpu":
        with pytest.raises(allfold.InvalidArgumentError, match="frombuffer"):
            at.memory_pool(comm, 1 << 30)
        return
    xs, before = both(0, 6 << 20), comm.direct_calls
    memory = at.memory_pool(comm, 128 << 20)
    with torch.cuda.use_mem_pool(memory):
        others = [torch.empty(5 << 20, device=DEVICE) for _ in range(comm.rank)]
        x = xs[comm.rank].clone()
        y = at.all_reduce(comm, x)
    comm.wait()
    same(y, xs.sum(0))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory.id, capture_error_mode="thread_local"):
        y = comm.all_reduce(x * 2)
    graph.replay()
    comm.wait()
    same(y, xs.sum(0) * 2)
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.use_mem_pool(memory):
        torch.empty(128 << 20, device=DEVICE)
    del graph, memory, others, y
    torch.cuda.empty_cache()
    comm.all_reduce(x)
    comm.wait()
    same(x, xs.sum(0))
    assert comm.direct_calls == before + (3 if goes_direct(comm, x) else 0)
    del x
    torch.cuda.empty_cache()


def symmetric(comm: Communicator) -> None:
    xs, before = both(0, 100_000), comm.direct_calls
    buffer = allfold.Buffer.symmetric(comm, xs[0].nbytes)
    x = torch.frombuffer(buffer.memoryview(), dtype=xs.dtype).copy_(xs[comm.rank])
    same(comm.all_reduce(x), xs.sum(0))
    assert comm.direct_calls == before + 1


def main() -> None:
    faulthandler.enable()
    on_gpu = DEVICE.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        print("this PyTorch has no CUDA")
        return
    if on_gpu:
        faulthandler.dump_traceback_later(50)
        torch.cuda.set_device(DEVICE)
    seconds = 120 if on_gpu else 200  # A rank may be compiling.
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(0, seconds))
    options = {"host_id": "one", "native_max_size": "64M"} if on_gpu else {"device": "cpu"}
    with at.from_process_group(timeout=seconds, **options) as comm, torch.no_grad():
        assert (comm.rank, comm.device) == (dist.get_rank(), str(DEVICE))
        for name in sys.argv[2:]:
            globals()[name](comm)
            comm.wait()
            print("passed", name)
        assert {backend for backend, _ in comm.counters()} == {"cuda" if on_gpu else "host"}
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
