"""What a call needs to know of an array."""

from typing import Any

from allfold._errors import InvalidArgumentError
from allfold._names import DType, device_name


class Operand:
    """Contiguous elements on the communicator's device."""

    __slots__ = ("address", "count", "dtype", "owner", "shape", "stream", "writable")
    opaque = False

    def __init__(
        self,
        address: int,
        shape: tuple[int, ...],
        count: int,
        dtype: DType,
        writable: bool,
        owner: Any,
        stream: int = 0,
    ) -> None:
        self.address = address
        self.shape = shape
        self.count = count
        self.dtype = dtype
        self.writable = writable
        self.owner = owner  # Keeps the memory in place.
        self.stream = stream  # Where the array's framework queues its work.


class OpaqueOperand(Operand):
    """An array on a GPU whose framework does not tell its stream."""

    __slots__ = ()
    opaque = True


def wrong_device(name: str, where: object, device: int) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is on {where}, but must be on {device_name(device)}")


def not_contiguous(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is not contiguous in row-major order")


def read_only(name: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{name} is read-only, so it cannot hold the result")
