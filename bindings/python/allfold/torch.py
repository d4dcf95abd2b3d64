"""PyTorch: a communicator from a process group, and collectives that torch.compile can trace.

Importing it also registers the torch.distributed back end "allfold".

Unlike the methods of a Communicator, these functions return new tensors and leave their inputs
alone. They are for inference, and have no gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from allfold import _dist_group
from allfold._communicator import Communicator
from allfold._names import AnyOp, op_name
from allfold._torch_join import from_process_group, from_store
from allfold._torch_operators import without_gradient
from allfold._torch_pool import memory_pool

__all__ = [
    "all_gather",
    "all_gatherv",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_reduce_rms_norm_fp8",
    "alltoall",
    "alltoall_transpose",
    "alltoallv",
    "barrier",
    "broadcast",
    "from_process_group",
    "from_store",
    "memory_pool",
    "receive",
    "reduce_scatter",
    "scatter",
    "send",
    "send_receive",
]

_dist_group.register()


def _name(op: AnyOp) -> str:
    return op if isinstance(op, str) else op_name(op)


def all_reduce(comm: Communicator, x: Tensor, op: AnyOp = "sum") -> Tensor:
    """The reduction of the ranks' `x`."""
    return without_gradient(torch.ops.allfold.all_reduce.default(x, _name(op), comm._key), x)


def all_reduce_rms_norm(
    comm: Communicator,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    *,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(total) * (weight_offset + weight)` and `total`.

    That is `all_reduce(x)`, plus `residual` if there is one. `weight` may be float32.
    """
    operator = torch.ops.allfold.all_reduce_rms_norm.default
    normed, total = operator(x, residual, weight, epsilon, comm._key, weight_offset)
    inputs = (x, weight) if residual is None else (x, residual, weight)
    return without_gradient(normed, *inputs), without_gradient(total, *inputs)


def all_reduce_rms_norm_fp8(
    comm: Communicator,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    *,
    weight_offset: float = 0.0,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `all_reduce_rms_norm`, then its rows as `float8_e4m3fn`, and their scales.

    Those are the static `scale`, or without it each row's own, as float32 [..., 1].
    """
    operator = torch.ops.allfold.all_reduce_rms_norm_fp8.default
    normed, total, quantized, scales = operator(
        scale, x, residual, weight, epsilon, comm._key, weight_offset
    )
    inputs = (x, weight) if residual is None else (x, residual, weight)
    return (
        without_gradient(normed, *inputs),
        without_gradient(total, *inputs),
        without_gradient(quantized, *inputs),
        without_gradient(scales, *inputs) if scale is None else scale,
    )


def all_gather(comm: Communicator, x: Tensor) -> Tensor:
    """The ranks' [M, ...], joined into [n * M, ...]."""
    return without_gradient(torch.ops.allfold.all_gather.default(x, comm.world_size, comm._key), x)


def reduce_scatter(comm: Communicator, x: Tensor, op: AnyOp = "sum") -> Tensor:
    """This rank's part, [M, ...], of the reduction of the ranks' [n * M, ...]."""
    return without_gradient(
        torch.ops.allfold.reduce_scatter.default(x, _name(op), comm.world_size, comm._key), x
    )


def broadcast(comm: Communicator, x: Tensor, root: int = 0) -> Tensor:
    """A copy of the `x` of `root`."""
    return without_gradient(torch.ops.allfold.broadcast.default(x, root, comm._key), x)


def scatter(comm: Communicator, x: Tensor, root: int = 0) -> Tensor:
    """This rank's part, [M, ...], of the root's [n * M, ...]. Every `x` has that type and shape."""
    return without_gradient(
        torch.ops.allfold.scatter.default(x, root, comm.world_size, comm._key), x
    )


def alltoall(comm: Communicator, x: Tensor) -> Tensor:
    """This rank's part of every rank's [n * M, ...], joined in rank order."""
    return without_gradient(torch.ops.allfold.alltoall.default(x, comm._key), x)


def alltoall_transpose(comm: Communicator, x: Tensor) -> Tensor:
    """Turns [M, P] into [M / n, n * P]: this rank's share of the rows, from every rank."""
    return without_gradient(
        torch.ops.allfold.alltoall_transpose.default(x, comm.world_size, comm._key), x
    )


def all_gatherv(comm: Communicator, x: Tensor, counts: Sequence[int]) -> Tensor:
    """The [counts[r], ...] of each rank r, joined into [sum(counts), ...]."""
    return without_gradient(torch.ops.allfold.all_gatherv.default(x, counts, comm._key), x)


def alltoallv(
    comm: Communicator, x: Tensor, input_counts: Sequence[int], output_counts: Sequence[int]
) -> Tensor:
    """Sends rank r `input_counts[r]` rows, and joins the `output_counts[s]` from each rank s."""
    return without_gradient(
        torch.ops.allfold.alltoallv.default(x, input_counts, output_counts, comm._key), x
    )


def send(comm: Communicator, x: Tensor, peer: int) -> None:
    """Sends `x` to `peer`, and may wait for its receive. A ring needs `send_receive`."""
    torch.ops.allfold.send.default(x, peer, comm._key)


def receive(comm: Communicator, like: Tensor, peer: int) -> Tensor:
    """The next message from `peer`, which has the type and shape of `like`."""
    return torch.ops.allfold.receive.default(like.detach(), peer, comm._key)


def send_receive(
    comm: Communicator, x: Tensor, destination: int, like: Tensor, source: int
) -> Tensor:
    """A `send` and a `receive`, of which neither waits for the other."""
    operator = torch.ops.allfold.send_receive.default
    return without_gradient(operator(x, destination, like.detach(), source, comm._key), x)


def barrier(comm: Communicator) -> None:
    """Completes when every rank has reached it: on a GPU, in stream order."""
    torch.ops.allfold.barrier.default(comm._key)
