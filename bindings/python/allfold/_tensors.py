"""Reads PyTorch's tensors, and does what autograd expects of a write.

A tensor's memory is used as it is only if it is all there and is the tensor's values in row-major
order. Any other dense tensor goes through a copy that PyTorch makes, and the rest are refused.
Only a process that has loaded PyTorch imports this module.
"""

import sys
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from allfold import _allfold as c
from allfold._collectives import Collectives
from allfold._dtypes import dtype_of
from allfold._errors import InvalidArgumentError, UnsupportedError
from allfold._messages import Messages
from allfold._names import CPU
from allfold._operand import (
    Operand,
    StagedOperand,
    check_dense,
    check_staging_stream,
    refuse_trace,
    wrong_device,
)
from allfold._requests import Request
from allfold._streams import torch_stream_getter

_current_stream = torch_stream_getter(torch)
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def _increment_each_version(tensors: tuple[Any, ...]) -> None:
    for x in tensors:
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)


# The private function costs half as much, and has taken several tensors since 2.5.
_increment_versions = (
    torch._C._increment_version if torch.__version__ >= "2.5" else _increment_each_version
)


def hide_from_the_compiler(method: Any) -> None:
    """Does what `torch.compiler.disable` does, without its import and its cost in each call."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        method._torchdynamo_disable = True
        method._torchdynamo_disable_msg = "to compile a collective, use allfold.torch's functions"
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))


# It would trace each function under a method, for seconds, and see through their caches.
for _name, _method in {**vars(Collectives), **vars(Messages), **vars(Request)}.items():
    if not _name.startswith("_") and callable(_method):
        hide_from_the_compiler(_method)


def refuse_gradient(*_: object) -> NoReturn:
    raise UnsupportedError("allfold is for inference: its collectives have no gradient")


class _Tensor(Operand):
    __slots__ = ("storage",)
    storage: Any  # Holds the memory, even if the tensor is given other memory.
    __init__ = object.__init__  # Setting the fields directly is faster.

    @property
    def writable(self) -> bool:  # type: ignore[override]
        # PyTorch forgets whether memory that it has borrowed is read-only. Asking takes long.
        storage = self.storage
        if storage.resizable() or hasattr(storage, "_allfold_writable"):
            return True
        if self.count and self.owner.is_cpu:
            if not c.is_writable(self.address):
                return False
            storage._allfold_writable = True
        return True

    def deliver(self, sum_in_place: bool = False) -> None:
        x = self.owner
        _increment_versions((x,))
        # The tensor's history now lacks a step. Only a sum's derivative is that of no step.
        if x.requires_grad and not sum_in_place and torch.is_grad_enabled():
            base = x if x._base is None else x._base
            if base.grad_fn is not None:
                base.register_hook(refuse_gradient)


def read_tensor(x: Any, name: str, device: int, stream: int | None) -> Operand:
    """The hot path. DLPack would cost several microseconds, and refuses parameters."""
    try:
        dtype, count, address = dtype_of(x.dtype), x.numel(), x.data_ptr()
        storage, start = x.untyped_storage(), x.storage_offset() * dtype.size
        if (
            (x.is_cpu if device == CPU else x.is_cuda and x.get_device() == device)
            and type(count) is int  # The JIT's tracer makes it a tensor.
            and address != start
            and start + count * dtype.size <= storage.nbytes()
            and x.is_contiguous()
            and not x.is_neg()
            and (dtype.reducible or not (x.is_conj() or x.is_quantized))
            and forward_ad._current_level < 0
            and not _count_dispatch_modes()
            and not _python_dispatch._is_in_torch_dispatch_mode  # Also those before dispatch.
        ):
            operand = _Tensor()
            operand.address, operand.shape, operand.count = address, x.shape, count
            operand.dtype, operand.owner, operand.storage = dtype, x, storage
            operand.stream = 0 if device == CPU or stream is not None else _current_stream(device)
            return operand
    except (AttributeError, RuntimeError, ValueError):  # An old PyTorch, no storage or no shape.
        pass
    return read_unusual_tensor(x, name, device, stream)


def overrides_dispatch(kind: Any) -> bool:
    """Whether a class of tensors decides for itself what their values are."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def check_tensor(x: Any, name: str) -> None:
    """Refuses a tensor that PyTorch could not copy from memory into a plain one."""
    if problem := _problem(x):
        raise InvalidArgumentError(f"{name} {problem}")


def _problem(x: Any) -> str | None:
    if isinstance(x, torch.nn.parameter.UninitializedTensorMixin):
        return "is not initialised yet"
    if x.is_nested:
        return "is a nested tensor; pass its values"
    if x.layout != torch.strided:
        return f"is not contiguous: its layout is {x.layout}; pass to_dense() or its values"
    if x.is_quantized:
        return "is quantised; pass dequantize() or int_repr()"
    if torch._C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x):
        return "is inside a transform such as vmap or functionalize; use allfold.torch's functions"
    if forward_ad.unpack_dual(x).tangent is not None:
        return "is a dual tensor, but allfold's collectives have no derivative"
    storage = x.untyped_storage()
    if storage.device.type == "meta":
        return f"is a {type(x).__name__} with no values; to trace, use allfold.torch's functions"
    if x.numel() == 0:
        return None
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    size = (x.storage_offset() + last + 1) * x.element_size()
    if size > storage.nbytes():
        return f"needs {size} bytes, but its storage was resized to {storage.nbytes()}"
    if x.data_ptr() == x.storage_offset() * x.element_size():
        kind = "zero tensor" if x._is_zerotensor() else type(x).__name__
        return f"is a {kind} with no memory of its own; pass a plain tensor, such as to_local()"
    return None


def is_being_traced() -> bool:
    """By the JIT, or by a proxy mode at either of the two places where PyTorch keeps one."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    modes = torch._C._get_dispatch_mode(proxy), torch._ops._get_dispatch_mode_pre_dispatch(proxy)
    return torch.jit.is_tracing() or modes != (None, None)


def read_unusual_tensor(x: Any, name: str, device: int, stream: int | None) -> Operand:
    """Takes any tensor, and makes every check in turn."""
    if is_being_traced():
        refuse_trace(x, name, device, stream)
    if not (x.is_cpu if device == CPU else x.is_cuda and x.get_device() == device):
        raise wrong_device(name, x.device, device)
    own_stream = 0 if device == CPU else _current_stream(device)
    stream = None if device == CPU else stream
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if issubclass(type(x), getattr(collectives, "AsyncCollectiveTensor", ())):
        check_staging_stream(name, own_stream, stream)  # It is this stream that waits.
        return read_unusual_tensor(x.trigger_wait(), name, device, stream)
    check_tensor(x, name)
    check_dense(name, x.shape, x.stride(), 1)
    original = _Tensor()
    original.address, original.shape, original.count = x.data_ptr(), x.shape, x.numel()
    original.dtype, original.owner, original.storage = dtype_of(x.dtype), x, x.untyped_storage()
    original.stream = own_stream
    if x.is_contiguous() and not (x.is_neg() or x.is_conj() or overrides_dispatch(type(x))):
        return original
    check_staging_stream(name, own_stream, stream)
    copy = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    check_tensor(copy, name)  # A mode may have made it.
    with torch.no_grad():
        copy.copy_(x)

    def copy_back() -> None:
        with torch.inference_mode() if x.is_inference() else torch.no_grad():
            x.copy_(copy)

    return StagedOperand(original, copy.data_ptr(), copy, copy_back)
