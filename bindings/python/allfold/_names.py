"""Devices, operators, collectives and element types, by name."""

import functools
import operator
import re
from dataclasses import dataclass
from typing import Any, Literal

from allfold import _allfold as c
from allfold._errors import InvalidArgumentError

Op = Literal["sum", "prod", "max", "min", "avg"]
CPU: int = c.ALLFOLD_DEVICE_CPU


class Constants(dict[str, int]):
    """The values of one C enum, by their names in lower case."""

    def __init__(self, kind: str) -> None:
        prefix = f"ALLFOLD_{kind.upper()}_"
        names = [name for name in dir(c) if name.startswith(prefix)]
        super().__init__({name.removeprefix(prefix).lower(): getattr(c, name) for name in names})
        self._kind = kind

    def __missing__(self, name: str) -> int:
        raise InvalidArgumentError(f"{self._kind} cannot be {name!r}; it takes {', '.join(self)}")


OPS = Constants("op")
COLLECTIVES = Constants("collective")
BACKENDS = Constants("backend")
ALGORITHMS = Constants("algorithm")
_CODES = Constants("dtype")


def device_number(device: Any) -> int:
    """Takes "cpu", "cuda:0", an ordinal, or an object such as torch.device that prints as one."""
    if hasattr(device, "__index__") and device >= 0:
        return operator.index(device)
    if str(device) == "cpu":
        return CPU
    if match := re.fullmatch(r"cuda:([0-9]+)", str(device)):
        return int(match[1])
    raise InvalidArgumentError(f'device cannot be {device!r}; it takes "cpu", 0 or "cuda:0"')


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


@dataclass(frozen=True, slots=True)
class DType:
    """An element type. The library sees each element as `units` elements of type `code`."""

    name: str
    size: int
    code: int
    units: int
    reducible: bool


@functools.cache
def dtype_named(name: str, size: int) -> DType:
    """A type that the library lacks travels as bytes."""
    if name in _CODES:
        return DType(name, size, _CODES[name], 1, True)
    return DType(name, size, _CODES["uint8"], size, False)


_SIZES = {name: c.allfold_dtype_get_size(code) for name, code in _CODES.items()}
_SIZES |= {"bool": 1, "int16": 2, "uint16": 2, "complex64": 8, "complex128": 16}


@functools.cache
def dtype_of(dtype: Any) -> DType:
    """Takes a name, or a type of NumPy, CuPy, JAX or PyTorch."""
    if getattr(dtype, "hasobject", False) is True:
        raise InvalidArgumentError("an array of Python objects cannot be sent to another rank")
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    size = getattr(dtype, "itemsize", None)
    if not isinstance(size, int):
        size = 1 if name.startswith("float8_") else _SIZES.get(name)
    if size is None:
        raise InvalidArgumentError(f"dtype cannot be {dtype!r}; it takes {', '.join(_SIZES)}")
    return dtype_named(name, size)


def not_reducible(dtype: DType) -> InvalidArgumentError:
    return InvalidArgumentError(f"{dtype.name} cannot be reduced; {', '.join(_CODES)} can")
