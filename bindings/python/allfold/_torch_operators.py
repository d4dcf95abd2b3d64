"""Registers the collectives as PyTorch operators, `torch.ops.allfold`.

A graph holds an operator's arguments and outlives the process, in the compiler's cache or a file.
So it names a communicator by its key, and a result's shape depends on `ranks` and not on that.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op, with_effects
from torch.autograd import forward_ad

import allfold
from allfold._communicator import Communicator, find
from allfold._errors import InvalidArgumentError
from allfold._tensors import check_tensor, refuse_gradient

_LIBRARY = torch.library.Library("allfold", "DEF")

# PyTorch caches no graph that has an ordered effect unless it is told that it may. These effects
# are plain operators with plain arguments, which its key covers. The value becomes part of the key.
if torch.__version__ >= "2.8":
    torch._inductor.config.unsafe_marked_cacheable_functions = {
        **torch._inductor.config.unsafe_marked_cacheable_functions,
        f"{with_effects.__module__}.{with_effects.__name__}": f"allfold {allfold.__version__}",
    }


def _define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"allfold::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.allfold, name).default


def _define_collective(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # The compiler may neither drop an ordered effect nor move it past another. Without this, ranks
    # whose graphs differ could make their calls in different orders.
    _register_effectful_op(_define(schema, run, fake), _EffectType.ORDERED)


def _find(key: int, ranks: int) -> Communicator:
    if (comm := find(key)).world_size != ranks:
        raise InvalidArgumentError(
            f"the graph was made for {ranks} ranks, but its communicator has {comm.world_size}"
        )
    return comm


def _packed(x: Tensor, name: str = "x") -> Tensor:
    if x.layout is torch.strided and x.is_contiguous():
        return x
    check_tensor(x, name)
    return x.contiguous()


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _run_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    epsilon: float,
    key: int,
    weight_offset: float = 0.0,
    **fp8: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return find(key).all_reduce_rms_norm(
        _packed(x),
        None if residual is None else _packed(residual, "residual"),
        _packed(weight, "weight"),
        epsilon,
        weight_offset=weight_offset,
        out=_like(x),
        residual_out=_like(x),
        **fp8,
    )


def _fp8_results(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator cannot return its input, so for a static scale the scales are empty."""
    return (
        x.new_empty(x.shape, dtype=torch.float8_e4m3fn),
        x.new_empty((*x.shape[:-1], 1) if scale is None else 0, dtype=torch.float32),
    )


def _run_rms_norm_fp8(scale: Tensor | None, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    quantized, scales = _fp8_results(x, scale)
    fp8 = {"scales_out": scales} if scale is None else {"scale": scale}
    return *_run_rms_norm(x, *rest, quantized_out=quantized, **fp8), quantized, scales


def _run_send_receive(x: Tensor, destination: int, like: Tensor, source: int, key: int) -> Tensor:
    return find(key).send_receive([(_packed(x), destination)], [(_like(like), source)])[0]


_define_collective(
    "all_reduce(Tensor x, str op, int key) -> Tensor",
    lambda x, op, key: find(key).all_reduce(_packed(x), _like(x), op=op),
    lambda x, op, key: _like(x),
)
_define_collective(
    "all_reduce_rms_norm(Tensor x, Tensor? residual, Tensor weight, float epsilon, int key,"
    " float weight_offset=0.) -> (Tensor, Tensor)",
    _run_rms_norm,
    lambda x, residual, weight, epsilon, key, weight_offset=0.0: (_like(x), _like(x)),
)
_define_collective(
    "all_reduce_rms_norm_fp8(Tensor? scale, Tensor x, Tensor? residual, Tensor weight,"
    " float epsilon, int key, float weight_offset) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_rms_norm_fp8,
    lambda scale, x, *_: (_like(x), _like(x), *_fp8_results(x, scale)),
)
_define_collective(
    "all_gather(Tensor x, int ranks, int key) -> Tensor",
    lambda x, ranks, key: _find(key, ranks).all_gather(_packed(x)),
    lambda x, ranks, key: x.new_empty((ranks * (x.shape[0] if x.dim() else 1), *x.shape[1:])),
)
_define_collective(
    "reduce_scatter(Tensor x, str op, int ranks, int key) -> Tensor",
    lambda x, op, ranks, key: _find(key, ranks).reduce_scatter(_packed(x), op=op),
    lambda x, op, ranks, key: x.new_empty((x.shape[0] // ranks, *x.shape[1:])),
)
_define_collective(
    "broadcast(Tensor x, int root, int key) -> Tensor",
    lambda x, root, key: find(key).broadcast(_packed(x), _like(x), root=root),
    lambda x, root, key: _like(x),
)
_define_collective(
    "scatter(Tensor x, int root, int ranks, int key) -> Tensor",
    lambda x, root, ranks, key: _find(key, ranks).scatter(_packed(x), root=root),
    lambda x, root, ranks, key: x.new_empty((x.shape[0] // ranks, *x.shape[1:])),
)
_define_collective(
    "alltoall(Tensor x, int key) -> Tensor",
    lambda x, key: find(key).alltoall(_packed(x), _like(x)),
    lambda x, key: _like(x),
)
_define_collective(
    "alltoall_transpose(Tensor x, int ranks, int key) -> Tensor",
    lambda x, ranks, key: _find(key, ranks).alltoall_transpose(_packed(x)),
    lambda x, ranks, key: x.new_empty((x.shape[0] // ranks, ranks * x.shape[1])),
)
_define_collective(
    "all_gatherv(Tensor x, SymInt[] counts, int key) -> Tensor",
    lambda x, counts, key: find(key).all_gatherv(_packed(x), counts),
    lambda x, counts, key: x.new_empty((sum(counts), *x.shape[1:])),
)
_define_collective(
    "alltoallv(Tensor x, SymInt[] input_counts, SymInt[] output_counts, int key) -> Tensor",
    lambda x, sent, expected, key: find(key).alltoallv(_packed(x), sent, expected),
    lambda x, sent, expected, key: x.new_empty((sum(expected), *x.shape[1:])),
)
_define_collective(
    "send(Tensor x, int peer, int key) -> ()",
    lambda x, peer, key: find(key).send(_packed(x), peer),
    lambda x, peer, key: None,
)
_define_collective(
    "receive(Tensor like, int peer, int key) -> Tensor",
    lambda like, peer, key: find(key).receive(_like(like), peer),
    lambda like, peer, key: _like(like),
)
_define_collective(
    "send_receive(Tensor x, int destination, Tensor like, int source, int key) -> Tensor",
    _run_send_receive,
    lambda x, destination, like, source, key: _like(like),
)
_define_collective("barrier(int key) -> ()", lambda key: find(key).barrier(), lambda key: None)

# The compiler traces a backward pass that may never run, so the refusal has to wait until it does.
_refuse_gradient = _define("_refuse_gradient(Tensor x) -> Tensor", refuse_gradient, _like)
_no_gradient = _define(
    "_no_gradient(Tensor result, Tensor x) -> Tensor",
    lambda result, x: result.clone(),
    lambda result, x: torch.empty_like(result),
)
torch.library.register_autograd(
    _no_gradient,
    lambda context, gradient: (gradient, _refuse_gradient(gradient).sum().expand(context.shape)),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[1].shape),
    lib=_LIBRARY,
)


def without_gradient(result: Tensor, *inputs: Tensor) -> Tensor:
    """Makes an error of a derivative through an operator, which PyTorch would take for zero."""
    if not isinstance(result, Tensor):  # A proxy of torch.fx.
        return result
    if forward_ad._current_level >= 0:
        for x in inputs:
            if forward_ad.unpack_dual(x).tangent is not None:
                refuse_gradient()
    if not result.requires_grad:
        return result
    if not torch.compiler.is_dynamo_compiling():
        result.register_hook(refuse_gradient)
        return result
    result = result.detach()
    for x in inputs:
        if x.requires_grad:
            result = _no_gradient(result, x)
    return result
