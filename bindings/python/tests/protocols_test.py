"""The states of NumPy's arrays, and what DLPack and the CUDA array interface can describe.

There is no GPU here, so for device memory the tests stop at what the library would be given.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytest
from places import PLACES
from support import assert_same, communicators

import allfold
from allfold import _allfold, _protocols


@pytest.fixture
def comms() -> Iterator[list[allfold.Communicator]]:
    with communicators(2) as comms:
        yield comms


def unaligned(x: np.ndarray) -> np.ndarray:
    return np.frombuffer(bytearray(b"_" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "make",
    [
        np.asfortranarray,
        np.ma.array,
        lambda x: np.ma.array(np.asfortranarray(x), mask=np.zeros(x.shape, bool)),
        lambda x: x.view(np.matrix) if x.ndim == 2 else x,
        lambda x: x.view(np.dtype(x.dtype, metadata={"unit": "m"})),
    ],
)
def test_usable_arrays(comms: list[allfold.Communicator], make: Callable[..., Any]) -> None:
    for place in PLACES:
        place.check(comms, make, np.asarray)


@pytest.mark.parametrize(
    ("message", "make"),
    [
        ("masked elements", lambda x: np.ma.array(x, mask=np.arange(x.size) == x.size - 1)),
        ("masked elements", lambda x: np.ma.array(x.view([("a", "f4")]), mask=True)),
        ("not contiguous", lambda x: np.broadcast_to(x[:1], x.shape)),
        ("not contiguous", lambda x: x[::-1]),
        ("not contiguous", lambda x: np.lib.stride_tricks.as_strided(x, strides=(2,) * x.ndim)),
    ],
)
def test_refused_arrays(
    comms: list[allfold.Communicator], message: str, make: Callable[..., Any]
) -> None:
    for place in PLACES:
        place.check_refused(comms[0], make, message)


@pytest.mark.parametrize("order", "CF")
def test_read_only_arrays(comms: list[allfold.Communicator], order: str) -> None:
    def make(x: np.ndarray) -> np.ndarray:
        x = np.array(x, order=order)
        x.flags.writeable = False
        return x

    for place in PLACES:
        if place.written:
            place.check_refused(comms[0], make, "read-only")
        else:
            place.check(comms, make, np.asarray)


def test_unaligned_arrays() -> None:
    with communicators(1) as (comm,):
        with pytest.raises(allfold.InvalidArgumentError, match="not aligned"):
            comm.all_reduce(unaligned(np.arange(4.0)))
        x = np.arange(4, dtype="c8")
        assert_same(comm.all_gather(unaligned(x)), x)


class _Managed(ctypes.Structure):
    """A DLManagedTensorVersioned."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("major", "minor")),
        *((name, ctypes.c_uint64) for name in ("context", "deleter", "flags", "data")),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *((name, ctypes.c_uint8) for name in ("code", "bits")),
        ("lanes", ctypes.c_uint16),
        *((name, ctypes.c_uint64) for name in ("shape", "strides", "byte_offset")),
    )


class Dlpack:
    """Describes the first `length` elements of `x` with any fields."""

    def __init__(
        self, x: np.ndarray, length: int = 4, name: bytes = b"dltensor_versioned", **fields: int
    ) -> None:
        self._held = x, name, (shape := ctypes.c_int64(length))
        usual = {"major": 1, "device_type": 1, "ndim": 1, "code": 2, "bits": 32, "lanes": 1}
        usual |= {"data": x.ctypes.data, "shape": ctypes.addressof(shape)}
        self._managed = _Managed(**usual | fields)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._managed.device_type, self._managed.device_id

    def __dlpack__(self, **options: Any) -> Any:
        self.stream = options.get("stream")
        new = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        return new(("PyCapsule_New", ctypes.pythonapi))(
            ctypes.addressof(self._managed), self._held[1], None
        )


READ_ONLY, COPIED, PADDED = 1, 2, 4
MANAGED = 13


@pytest.mark.parametrize(
    ("fields", "start", "size"),
    [
        ({"minor": 99}, 0, 16),
        ({"flags": READ_ONLY}, 0, 16),
        ({"flags": COPIED}, 0, 16),
        ({"device_type": 3}, 0, 16),
        ({"byte_offset": 8}, 8, 16),
        ({"lanes": 4}, 0, 64),
        ({"code": 17, "bits": 4, "lanes": 2}, 0, 4),
        ({"code": 17, "bits": 4, "flags": PADDED}, 0, 4),
    ],
)
def test_dlpack_inputs(fields: dict[str, int], start: int, size: int) -> None:
    memory, out = np.arange(64, dtype="u1"), np.zeros(100, "u1")
    target = Dlpack(out, **fields | {"flags": fields.get("flags", 0) & PADDED, "byte_offset": 0})
    with communicators(1) as (comm,):
        comm.all_gather(Dlpack(memory, **fields), target)
    assert out.tobytes() == memory[start : start + size].tobytes().ljust(100, b"\0")


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("uses DLPack 2", {"major": 2}),
        ("read-only", {"flags": READ_ONLY}),
        ("read-only", {"flags": COPIED}),
        ("float32_x4 cannot be reduced", {"lanes": 4}),
        ("not whole bytes", {"code": 0, "bits": 4}),
        ("not whole bytes", {"lanes": 0}),
        ("not whole bytes", {"code": 17, "bits": 4, "lanes": 2, "flags": PADDED}),
        ("cannot have shape", {"length": -4}),
        ("no shape", {"shape": 0}),
        ("NULL", {"data": 0}),
        ("not an unused DLPack capsule", {"name": b"used_dltensor"}),
        ("is on cuda:1, but must be on cpu", {"device_type": 2, "device_id": 1}),
        ("is on a GPU, but must be on cpu", {"device_type": MANAGED}),
        ("DLPack type 10", {"device_type": 10}),
    ],
)
def test_dlpack_refusals(comms: list[Any], message: str, fields: dict[str, Any]) -> None:
    with pytest.raises(allfold.Error, match=message):
        comms[0].all_reduce(Dlpack(np.zeros(64, "u1"), **fields))
    comms[0].check()


@pytest.mark.parametrize("number", [0, 1, 3])
def test_managed_memory_suits_every_gpu(number: int) -> None:
    x = np.zeros(4, "f4")
    array = Dlpack(x, device_type=MANAGED, device_id=number)
    assert _protocols.read_any(array, "x", 3, 0).address == x.ctypes.data
    assert array.stream == 1
    with pytest.raises(allfold.InvalidArgumentError, match="must be on cuda:2"):
        _protocols.read_any(Dlpack(x, device_type=2, device_id=number), "x", 2, 0)


class Interface:
    def __init__(self, **fields: Any) -> None:
        usual = {"version": 3, "shape": (2, 4), "typestr": "<f4", "data": (4096, False)}
        self.__cuda_array_interface__ = usual | fields


class Recorder:
    """A communicator on GPU 1, whose calls into the library are only listed."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        self.calls: list[tuple[Any, ...]] = []
        for name in ("all_reduce", "broadcast", "wait"):
            record = lambda _, *rest, name=name: self.calls.append((name, *rest))  # noqa: E731
            monkeypatch.setattr(_allfold, f"allfold_comm_{name}", record)
        self.comm = allfold.Communicator.__new__(allfold.Communicator)
        self.comm._device = 1


@pytest.fixture
def gpu(monkeypatch: pytest.MonkeyPatch) -> Recorder:
    return Recorder(monkeypatch)


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("has a mask", {"mask": Interface(typestr="|b1")}),
        ("read-only", {"data": (4096, True)}),
        ("not contiguous", {"strides": (4, 8)}),
        ("not contiguous", {"strides": (0, 4)}),
        ("cannot have shape", {"strides": (4,)}),
        ("cannot have shape", {"shape": (-2, -4)}),
        ("Python objects", {"typestr": "|O"}),
        ("Python objects", {"typestr": "|O8"}),
        ("not a type string", {"typestr": "float32"}),
        (">f4 cannot be reduced", {"typestr": ">f4"}),
    ],
)
def test_interface_refusals(gpu: Recorder, message: str, fields: dict[str, Any]) -> None:
    with pytest.raises(allfold.InvalidArgumentError, match=message):
        gpu.comm.all_reduce(Interface(**fields))
    assert not gpu.calls


@pytest.mark.parametrize("dtype", ["?", "<i2", ">f4", "<c8", "<M8[ns]", "S3", "<U3", "V2"])
def test_the_interface_s_types_are_numpy_s(gpu: Recorder, dtype: str) -> None:
    kind = np.dtype(dtype)
    gpu.comm.broadcast(Interface(typestr=kind.str, strides=(4 * kind.itemsize, kind.itemsize)))
    gpu.comm.broadcast(allfold.View(4096, (2, 4), kind))
    own = {"?": _allfold.ALLFOLD_DTYPE_BOOL, "<i2": _allfold.ALLFOLD_DTYPE_INT16}
    assert gpu.calls[0] == gpu.calls[1]
    if dtype in own:
        assert gpu.calls[0][2:4] == (8, own[dtype])
    else:
        assert gpu.calls[0][2] == 8 * kind.itemsize


def test_the_interface_s_streams(gpu: Recorder) -> None:
    def streams(x: int | None, out: int | None, **named: int) -> list[tuple[str, int]]:
        gpu.calls.clear()
        gpu.comm.all_reduce(Interface(stream=x), Interface(stream=out), **named)
        return [(call[0], call[-2]) for call in gpu.calls]

    assert streams(50, 50) == streams(50, None) == [("all_reduce", 50)]
    assert streams(None, 1) == [("all_reduce", 0)]
    assert streams(50, 60) == [("wait", 60), ("all_reduce", 50), ("wait", 50)]
    assert streams(50, 60, stream=70) == [("all_reduce", 70)]


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
