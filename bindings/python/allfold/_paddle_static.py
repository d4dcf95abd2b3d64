"""Makes a communicator's methods work under `paddle.jit.to_static`.

By default Paddle breaks its graph at a method, which then runs as ever. In a full graph the method
gets symbolic values, and adds an operator that calls it with the real ones. Paddle runs operators
in any order that their inputs allow, so each also takes the result of the one before it.
"""

import functools
import inspect
import logging
import os
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode

from allfold._errors import InvalidArgumentError

Shape = list[int]

_PREFIX = "allfold_"
_LOG = logging.getLogger("allfold")


def _times(length: int, ranks: int) -> int:
    return length if length < 0 else length * ranks  # A negative one is not known yet.


def _share(length: int, ranks: int) -> int:
    return length if length < 0 else length // ranks


# The shape of each method's results, from that of x and the number of ranks.
_SHAPES: dict[str, Callable[[Shape, int], Shape]] = {
    "all_reduce": lambda shape, n: shape,
    "all_reduce_rms_norm": lambda shape, n: shape,
    "broadcast": lambda shape, n: shape,
    "alltoall": lambda shape, n: shape,
    "all_gather": lambda shape, n: [_times(shape[0], n) if shape else n, *shape[1:]],
    "reduce_scatter": lambda shape, n: [_share(shape[0], n), *shape[1:]],
    "scatter": lambda shape, n: [_share(shape[0], n), *shape[1:]],
    "alltoall_transpose": lambda shape, n: [_share(shape[0], n), _times(shape[1], n)],
}
_DIMENSIONS = {"reduce_scatter": 1, "scatter": 1, "alltoall_transpose": 2}
# Where a method writes by default, if not to a new tensor.
_IN_PLACE = {"all_reduce": ["x"], "broadcast": ["x"], "all_reduce_rms_norm": ["x", "residual"]}


def _makes_calls(operator: Any) -> bool:
    inner = (each for block in operator.blocks() for each in block.ops)
    return _PREFIX in operator.name() or any(map(_makes_calls, inner))


def _previous_result() -> Any:
    """A result of the last operator so far that is a call, or is a branch or loop around one."""
    block, enclosing = paddle.pir.get_current_insertion_point().block(), None
    while True:
        for operator in reversed(block.ops):
            if (enclosing is None or operator.id() != enclosing.id()) and _makes_calls(operator):
                if not operator.num_results():
                    raise InvalidArgumentError("a branch or loop that makes calls needs a result")
                return operator.result(0)
        if (enclosing := block.parent_op).name() == "builtin.module":
            return None
        block = enclosing.get_parent_block()


def _add_operator(method: Callable[..., Any], given: dict[str, Any]) -> Any:
    name, comm = method.__name__, given.pop("self")
    fused = name == "all_reduce_rms_norm"
    fp8 = any(given.get(key) is not None for key in ("quantized_out", "scale", "scales_out"))
    if fused and (fp8 or given["residual"] is None):
        raise InvalidArgumentError("in a static graph the norm needs a residual, and makes no FP8")
    input_names = ["x", "residual", "weight"] if fused else ["x"]
    output_names = ["out", "residual_out"] if fused else ["out"]
    inputs = {key: given.pop(key) for key in input_names}
    targets = [given.pop(key, None) for key in output_names]
    if given.get("stream") is not None:
        raise InvalidArgumentError("a static graph chooses its own stream")

    x, dimensions = inputs["x"], len(inputs["x"].shape)
    if dimensions < _DIMENSIONS.get(name, 0):
        raise InvalidArgumentError(f"x has shape {tuple(x.shape)}, with too few dimensions")

    # An exception in either of these would end the process.
    def run(after: Any, x: Any, residual: Any, weight: Any, call: str) -> Any:
        fresh = {key: paddle.empty_like(x) for key in output_names if name in _IN_PLACE}
        try:
            return method(comm, *(x, residual, weight)[: len(inputs)], **fresh, **given)
        except (Exception, KeyboardInterrupt) as error:
            comm.abort(error)
            _LOG.error("%s failed in a static graph: %r", name, error)
            shape = _SHAPES[name](list(x.shape), comm.world_size)
            filler = float("nan") if x.is_floating_point() else 0
            spoilt = tuple(paddle.full(shape, filler, x.dtype) for _ in output_names)
            return spoilt if fused else spoilt[0]

    def describe(after: Any, x: Any, residual: Any, weight: Any, call: str) -> Any:
        shape = _SHAPES[name](list(x.shape), comm.world_size)
        metas = tuple(paddle.static.MetaTensor(shape=shape, dtype=x.dtype) for _ in output_names)
        return metas if fused else metas[0]

    operator = paddle.static.register_op(
        run,
        name=_PREFIX + name,
        infer_meta=describe,
        input_names=["after", *input_names],
        output_names=output_names,
    )
    # Paddle tells operators apart by their constants.
    call = f"{comm._key} {sorted(given.items())}"
    after = x if (previous := _previous_result()) is None else previous
    made = operator(after, x, inputs.get("residual"), inputs.get("weight"), call)
    results = list(made) if fused else [made]
    for index, target in enumerate(targets):
        results[index].stop_gradient = True
        if target is None and name in _IN_PLACE:
            target = inputs[_IN_PLACE[name][index]]  # noqa: PLW2901
        if target is not None:
            value = results[index]
            if target.shape != value.shape:
                value = value.reshape(paddle.shape(target))
            paddle.assign(value, target)
            results[index] = target
    return tuple(results) if fused else results[0]


def _for_graphs(method: Callable[..., Any]) -> Callable[..., Any]:
    signature, name = inspect.signature(method), method.__name__

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not paddle.in_dynamic_mode():
            given = dict(signature.bind(*arguments, **keywords).arguments)
            if name in _SHAPES and isinstance(given["x"], paddle.pir.Value):
                return _add_operator(method, given)
            if name == "barrier" and in_to_static_mode():
                raise InvalidArgumentError("a static graph cannot hold a barrier")
        return method(*arguments, **keywords)

    return call


@functools.cache
def adapt(kind: Any) -> None:
    """Does so for the class of communicators, once."""
    if not hasattr(paddle.static, "register_op"):  # Before Paddle 3.3.
        return
    for name in *_SHAPES, "barrier":
        setattr(kind, name, _for_graphs(getattr(kind, name)))
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_"):
            paddle.jit.not_to_static(method)
            paddle.jit.marker.force_dynamic(method)
    paddle.framework.core.eval_frame_skip_file_prefix((os.path.dirname(__file__) + os.sep,))
