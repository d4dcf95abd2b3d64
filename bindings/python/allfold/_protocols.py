"""Reads arrays through DLPack, the buffer protocol and __cuda_array_interface__."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from allfold import _allfold as c
from allfold._errors import InvalidArgumentError
from allfold._names import CPU, DType, device_name, dtype_named
from allfold._operand import OpaqueOperand, Operand, not_contiguous, wrong_device

_DLPACK_HOST = (1, 3)  # Pageable and pinned.
_DLPACK_CUDA = (2, 13)  # Plain and managed.
_DLPACK_LEGACY_STREAM = 1
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_DLPACK_FLOAT8 = dict(
    enumerate(
        ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 7
    )
)
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex", "b": "bool"}
_FORMAT_KINDS = {
    **dict.fromkeys("bhilqn", "int"),
    **dict.fromkeys("BHILQN", "uint"),
    **dict.fromkeys("efd", "float"),
    **dict.fromkeys(("Zf", "Zd"), "complex"),
    "?": "bool",
}
_NATIVE_ORDER = "@=|" + ("<" if sys.byteorder == "little" else ">!")


def _dtype(kind: str | None, size: int, other_name: str) -> DType:
    name = other_name if kind is None else kind if kind == "bool" else f"{kind}{size * 8}"
    return dtype_named(name, size)


def _check_strides(
    name: str, shape: Sequence[int], strides: Sequence[int] | None, expected: int
) -> None:
    if strides is None or 0 in shape:
        return
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            raise not_contiguous(name)
        expected *= length


def read_dlpack(array: Any, name: str, device: int, stream: int | None) -> Operand:
    kind, number = array.__dlpack_device__()
    if kind not in _DLPACK_HOST + _DLPACK_CUDA:
        raise wrong_device(name, f"a device of DLPack type {int(kind)}", device)
    if (where := CPU if kind in _DLPACK_HOST else number) != device:
        raise wrong_device(name, device_name(where), device)
    # The producer makes this stream wait for its own work.
    order = {} if device == CPU else {"stream": int(stream or _DLPACK_LEGACY_STREAM)}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **order)
    except TypeError:
        capsule = array.__dlpack__(**order)
    address, shape, strides, code, bits, lanes, writable = c.read_dlpack(capsule)
    size, spare_bits = divmod(bits * lanes, 8)
    if spare_bits:
        raise InvalidArgumentError(f"the elements of {name} are not whole bytes; view it as uint8")
    _check_strides(name, shape, strides, 1)
    other_name = f"float8_{_DLPACK_FLOAT8[code]}" if code in _DLPACK_FLOAT8 else f"dlpack{code}"
    dtype = _dtype(_DLPACK_KINDS.get(code) if lanes == 1 else None, size, other_name)
    operand = Operand if device == CPU else OpaqueOperand
    return operand(address, shape, math.prod(shape), dtype, writable, (array, capsule))


def read_cuda_interface(array: Any, name: str, device: int, stream: int | None) -> Operand:
    if device == CPU:  # The library checks which GPU it is.
        raise wrong_device(name, "a GPU", device)
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise InvalidArgumentError(f"{name} has a mask")
    typestr, shape = interface["typestr"], tuple(interface["shape"])
    kind = _TYPESTR_KINDS.get(typestr[1]) if typestr[0] in _NATIVE_ORDER else None
    dtype = _dtype(kind, int(typestr[2:].partition("[")[0]), typestr)
    _check_strides(name, shape, interface.get("strides"), dtype.size)
    address, readonly = interface["data"]
    own_stream = interface.get("stream") or 0
    return Operand(address or 0, shape, math.prod(shape), dtype, not readonly, array, own_stream)


def read_buffer(array: Any, name: str, device: int, stream: int | None) -> Operand:
    try:
        view = memoryview(array)  # While it lives, the exporter cannot resize or unmap.
    except TypeError:
        raise TypeError(
            f"{name} must be an array or an allfold.View, not {type(array).__name__}"
        ) from None
    if device != CPU:
        raise wrong_device(name, "cpu", device)
    if not view.c_contiguous:
        raise not_contiguous(name)
    if "O" in "".join(view.format.split(":")[::2]):  # The odd parts name fields.
        raise InvalidArgumentError(f"{name} holds Python objects")
    kind = _FORMAT_KINDS.get(view.format.lstrip(_NATIVE_ORDER))
    dtype, shape = _dtype(kind, view.itemsize, view.format), view.shape or ()
    return Operand(c.buffer_address(view), shape, math.prod(shape), dtype, not view.readonly, view)


def read_any(array: Any, name: str, device: int, stream: int | None) -> Operand:
    if hasattr(array, "__dlpack__"):
        return read_dlpack(array, name, device, stream)
    if hasattr(array, "__cuda_array_interface__"):
        return read_cuda_interface(array, name, device, stream)
    return read_buffer(array, name, device, stream)
