"""PyTorch: a communicator from a process group, and collectives that torch.compile can trace.

Unlike the methods of a Communicator, these functions return new tensors and leave their inputs
alone. They are for inference, and have no gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from allfold._communicator import Communicator, find
from allfold._names import Op
from allfold._torch_join import from_process_group, from_store

__all__ = [
    "all_gather",
    "all_reduce",
    "all_reduce_rms_norm",
    "alltoall_transpose",
    "barrier",
    "broadcast",
    "from_process_group",
    "from_store",
    "reduce_scatter",
]


def all_reduce(comm: Communicator, x: Tensor, op: Op = "sum") -> Tensor:
    """The reduction of the ranks' `x`."""
    return torch.ops.allfold.all_reduce.default(x, op, comm._key)


def all_reduce_rms_norm(
    comm: Communicator, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm(total) * weight` and `total`, which is `all_reduce(x) + residual`."""
    return torch.ops.allfold.all_reduce_rms_norm.default(x, residual, weight, epsilon, comm._key)


def all_gather(comm: Communicator, x: Tensor) -> Tensor:
    """The ranks' [M, ...], joined into [n * M, ...]."""
    return torch.ops.allfold.all_gather.default(x, comm.world_size, comm._key)


def reduce_scatter(comm: Communicator, x: Tensor, op: Op = "sum") -> Tensor:
    """This rank's part, [M, ...], of the reduction of the ranks' [n * M, ...]."""
    return torch.ops.allfold.reduce_scatter.default(x, op, comm.world_size, comm._key)


def broadcast(comm: Communicator, x: Tensor, root: int = 0) -> Tensor:
    """A copy of the `x` of `root`."""
    return torch.ops.allfold.broadcast.default(x, root, comm._key)


def alltoall_transpose(comm: Communicator, x: Tensor) -> Tensor:
    """Turns [M, P] into [M / n, n * P]: this rank's share of the rows, from every rank."""
    return torch.ops.allfold.alltoall_transpose.default(x, comm.world_size, comm._key)


def barrier(comm: Communicator) -> None:
    """Completes when every rank has reached it: on a GPU, in stream order."""
    torch.ops.allfold.barrier.default(comm._key)


_LIBRARY = torch.library.Library("allfold", "DEF")


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"allfold::{name}", fake, lib=_LIBRARY)
    # The compiler may neither drop an ordered effect nor move it past another. Without this, ranks
    # whose graphs differ could make their calls in different orders.
    _register_effectful_op(getattr(torch.ops.allfold, name).default, _EffectType.ORDERED)


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _run_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, key: int
) -> tuple[Tensor, Tensor]:
    inputs = x.contiguous(), residual.contiguous(), weight.contiguous()
    return find(key).all_reduce_rms_norm(*inputs, epsilon, out=_like(x), residual_out=_like(x))


# A shape depends on `ranks` and not on the communicator, which may be another in a cached graph.
_define(
    "all_reduce(Tensor x, str op, int key) -> Tensor",
    lambda x, op, key: find(key).all_reduce(x.contiguous(), _like(x), op=op),
    lambda x, op, key: _like(x),
)
_define(
    "all_reduce_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon, int key)"
    " -> (Tensor, Tensor)",
    _run_rms_norm,
    lambda x, residual, weight, epsilon, key: (_like(x), _like(x)),
)
_define(
    "all_gather(Tensor x, int ranks, int key) -> Tensor",
    lambda x, ranks, key: find(key).all_gather(x.contiguous()),
    lambda x, ranks, key: x.new_empty((ranks * (x.shape[0] if x.dim() else 1), *x.shape[1:])),
)
_define(
    "reduce_scatter(Tensor x, str op, int ranks, int key) -> Tensor",
    lambda x, op, ranks, key: find(key).reduce_scatter(x.contiguous(), op=op),
    lambda x, op, ranks, key: x.new_empty((x.shape[0] // ranks, *x.shape[1:])),
)
_define(
    "broadcast(Tensor x, int root, int key) -> Tensor",
    lambda x, root, key: find(key).broadcast(x.contiguous(), _like(x), root=root),
    lambda x, root, key: _like(x),
)
_define(
    "alltoall_transpose(Tensor x, int ranks, int key) -> Tensor",
    lambda x, ranks, key: find(key).alltoall_transpose(x.contiguous()),
    lambda x, ranks, key: x.new_empty((x.shape[0] // ranks, ranks * x.shape[1])),
)
_define("barrier(int key) -> ()", lambda key: find(key).barrier(), lambda key: None)
