"""Memory that belongs to no framework: raw addresses and the library's own buffers."""

import builtins
import ctypes
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from allfold import _allfold as c
from allfold._dtypes import dtype_of
from allfold._errors import InvalidArgumentError
from allfold._handle import Resource
from allfold._names import CPU, device_name, device_number
from allfold._operand import FlatOperand, Operand, wrong_device
from allfold._protocols import read_buffer
from allfold._streams import stream_or_current

if TYPE_CHECKING:
    from allfold._communicator import Communicator


class View:
    """A contiguous array at a raw address. Make it once, and pass it wherever an array goes.

    The caller vouches that the memory is there, on the communicator's device.
    """

    __slots__ = ("_buffer", "_operand")

    def __init__(self, address: int, shape: int | Sequence[int], dtype: Any) -> None:
        address = operator.index(address)
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
        if address < 0 or any(length < 0 for length in lengths):
            raise InvalidArgumentError(f"address {address} and shape {lengths} cannot be negative")
        kind = Operand if isinstance(shape, Sequence) else FlatOperand
        self._operand = kind(address, lengths, math.prod(lengths), dtype_of(dtype), True, None)
        self._buffer: Buffer | None = None

    @property
    def address(self) -> int:
        return self._operand.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self._operand.shape

    @property
    def dtype(self) -> str:
        return self._operand.dtype.name

    def __repr__(self) -> str:
        return f"View({self.address:#x}, {self.shape}, {self.dtype!r})"


class Buffer(Resource):
    """`size` bytes on the CPU or a GPU, not initialised. As an array, it is uint8."""

    def __init__(self, device: Any, size: int) -> None:
        self._device = device_number(device)
        self._handle = c.allfold_buffer_new(self._device, size)

    @classmethod
    def symmetric(cls, comm: "Communicator", size: int) -> "Buffer":
        """A buffer that the ranks of `comm` map, which spares large calls a copy. Collective."""
        if not hasattr(comm, "world_size"):
            raise TypeError(f"comm must be a Communicator, not {type(comm).__name__}")
        buffer = cls.__new__(cls)
        buffer._device = comm._device
        buffer._handle = c.allfold_buffer_new_symmetric(comm._handle, size)
        return buffer

    @property
    def address(self) -> int:
        return c.allfold_buffer_get_data(self._handle)

    @property
    def size(self) -> int:
        return c.allfold_buffer_get_size(self._handle)

    @property
    def device(self) -> str:
        return device_name(self._device)

    def view(self, dtype: Any, shape: int | Sequence[int] | None = None, offset: int = 0) -> View:
        """The buffer as an array that starts `offset` bytes in, and by default runs to the end."""
        element_size = dtype_of(dtype).size
        if shape is None:
            self._check_range(offset, 0)
            shape, rest = divmod(self.size - offset, element_size)
            if rest:
                raise InvalidArgumentError(f"{self.size - offset} bytes do not divide into {dtype}")
        view = View(self.address + offset, shape, dtype)
        self._check_range(offset, view._operand.count * element_size)
        view._buffer = self
        return view

    def memoryview(self) -> builtins.memoryview:
        """The bytes on the CPU, for `frombuffer` of NumPy or PyTorch. It keeps them allocated."""
        if self._device != CPU:
            raise InvalidArgumentError(f"the buffer is on {self.device}; use read and write")
        array: Any = (ctypes.c_uint8 * self.size).from_address(self.address)
        array.owner = self._handle
        return memoryview(array).cast("B") if self.size else memoryview(bytearray())

    def write(self, data: Any, offset: int = 0, *, stream: Any = None) -> None:
        """Copies a bytes-like object or a NumPy array in, after the work on `stream`, and waits."""
        source = read_buffer(data, "data", CPU, None)
        size, value = source.count * source.dtype.size, stream_or_current(stream, self._device)
        c.allfold_buffer_write(self._handle, offset, source.address, size, value)

    def read(self, size: int | None = None, offset: int = 0, *, stream: Any = None) -> bytearray:
        """Copies bytes out, by default to the end, after the work on `stream`, and waits."""
        size = max(self.size - offset, 0) if size is None else size
        self._check_range(offset, size)
        data, value = bytearray(size), stream_or_current(stream, self._device)
        c.allfold_buffer_read(self._handle, offset, size, value, c.buffer_address(data))
        return data

    def _check_range(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise InvalidArgumentError(
                f"{size} bytes at offset {offset} do not fit a buffer of size {self.size}"
            )


def read_view(view: View, name: str, device: int, stream: int | None) -> Operand:
    known, buffer = view._operand, view._buffer
    if buffer is None:
        return known
    if buffer._device != device:
        raise wrong_device(name, buffer.device, device)
    # The operand holds the handle, so that closing the buffer cannot free it under a call.
    kind = type(known)
    operand = kind(known.address, known.shape, known.count, known.dtype, True, buffer._handle)
    c.allfold_buffer_get_size(operand.owner)  # Refuses one that is closed or inherited.
    return operand


def read_whole_buffer(buffer: Buffer, name: str, device: int, stream: int | None) -> Operand:
    return read_view(buffer.view("uint8"), name, device, stream)
