"""The arguments of the fused norm that the other collectives have nothing like."""

import itertools
import struct
from typing import Any

from allfold import _allfold as c
from allfold._arrays import FRAMEWORKS
from allfold._errors import InvalidArgumentError
from allfold._operand import Operand, read_only

NORM = struct.Struct("NPiffiPP")  # allfold_norm


def read_weight(weight: Any, device: int, stream: int, source: Operand) -> Operand:
    operand = FRAMEWORKS[type(weight)].read(weight, "weight", device, stream)
    dtype, shape = operand.dtype, (source.shape[-1],)
    if dtype is not source.dtype and dtype != source.dtype and dtype.name != "float32":
        raise InvalidArgumentError(
            f"weight is {dtype.name}, but x is {source.dtype.name}; it must be that or float32"
        )
    if operand.shape != shape:
        raise InvalidArgumentError(f"weight has shape {tuple(operand.shape)}, not {shape}")
    return operand


def read_fp8(
    quantized_out: Any, scale: Any, scales_out: Any, device: int, stream: int, source: Operand
) -> tuple[int, Operand, Operand]:
    """Returns the kind of quantization, its output and its scales."""
    if quantized_out is None or (scale is None) == (scales_out is None):
        raise InvalidArgumentError(
            "for FP8, pass quantized_out and either scale, which is static, or scales_out, which "
            "gets each row's"
        )

    def read(array: Any, name: str, *dtypes: str) -> Operand:
        if isinstance(array, int | float):
            raise InvalidArgumentError(f"{name} is a number, but must be an array on x's device")
        operand = FRAMEWORKS[type(array)].read(array, name, device, stream)
        if operand.dtype.name not in dtypes:
            raise InvalidArgumentError(f"{name} is {operand.dtype.name}, not {' or '.join(dtypes)}")
        if name != "scale" and not operand.writable:
            raise read_only(name)
        return operand

    # NumPy has no FP8 of its own.
    codes = read(quantized_out, "quantized_out", "float8_e4m3fn", "uint8")
    if codes.shape != source.shape:
        raise InvalidArgumentError(
            f"quantized_out has shape {tuple(codes.shape)}, not {tuple(source.shape)}"
        )
    if scales_out is None:
        scales = read(scale, "scale", "float32")
        if scales.count != 1:
            raise InvalidArgumentError(f"scale has {scales.count} elements, but must have one")
        return c.ALLFOLD_QUANTIZATION_FP8_STATIC, codes, scales
    scales, rows = (
        read(scales_out, "scales_out", "float32"),
        source.count // (source.shape[-1] or 1),
    )
    if scales.count != rows:
        raise InvalidArgumentError(f"scales_out has {scales.count} elements, but x has {rows} rows")
    return c.ALLFOLD_QUANTIZATION_FP8_PER_ROW, codes, scales


def check_apart(targets: dict[str, Operand]) -> None:
    """The library sees only the copy of a staged array, so it cannot tell this itself."""
    for (name, one), (other_name, other) in itertools.combinations(targets.items(), 2):
        distance = other.original.address - one.original.address
        if -other.count * other.dtype.size < distance < one.count * one.dtype.size:
            raise InvalidArgumentError(f"{name} and {other_name} overlap")
