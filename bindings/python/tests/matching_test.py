"""Which differences between the ranks' arrays are a mismatch, and which are not."""

import ctypes
import sys
from typing import Any

import numpy as np
import pytest
from support import OnlyDlpack, poisoned, random_array, run_ranks

import allfold

MOVES = ["all_gather", "broadcast", "gather", "scatter", "alltoall", "alltoall_transpose"]
RECORD = np.dtype([("a", "i1"), ("b", "f4")], align=True)


def assert_mismatch(collective: str, *arrays: np.ndarray) -> None:
    def body(comm: allfold.Communicator) -> None:
        with pytest.raises(allfold.MismatchError):
            getattr(comm, collective)(arrays[comm.rank])
            comm.barrier()  # A root need not hear from its peers.

    run_ranks(len(arrays), body)


@pytest.mark.parametrize("collective", MOVES)
@pytest.mark.parametrize(
    "types",
    [
        ("i2", "u2"),
        ("i2", "f2"),
        ("<i4", ">i4"),
        (">i4", ">f4"),
        ("?", "i1"),
        ("c8", "f8"),
        ("M8[s]", "M8[ms]"),
        ("M8[s]", "m8[s]"),
        ("S4", "U1"),
        ("i2,i2", "i2,u2"),
        ("u1", "?", "S1"),
    ],
)
def test_types_that_differ(collective: str, types: tuple[str, ...]) -> None:
    assert_mismatch(collective, *(np.zeros((6, 4), each) for each in types))


@pytest.mark.parametrize(
    "collective",
    ["all_gather", "reduce_scatter", "gather", "scatter", "alltoall", "alltoall_transpose"],
)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_shapes_that_differ(collective: str, dtype: str) -> None:
    assert_mismatch(collective, np.zeros((4, 8), dtype), np.zeros((8, 4), dtype))


@pytest.mark.parametrize("shapes", [((32,), (4, 8)), ((2, 4, 4), (2, 2, 8)), ((2, 16), (2, 4, 4))])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_more_shapes_that_differ(shapes: tuple[tuple[int, ...], ...], dtype: str) -> None:
    assert_mismatch("all_gather", *(np.zeros(shape, dtype) for shape in shapes))


def flat_view(x: np.ndarray) -> allfold.View:
    return allfold.View(x.ctypes.data, x.size, x.dtype)


class Record(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int8), ("b", ctypes.c_float))


ALIKE = [
    *((dtype, memoryview) for dtype in ("?", "i2", ">i4", ">f8", "c8", "g", "S3", "U2", RECORD)),
    *((dtype, OnlyDlpack) for dtype in ("?", "u2", "c16")),
    *((dtype, lambda x: x.view("u1")) for dtype in ("?", "i2", "u2", "f4", RECORD)),
    *((dtype, lambda x: x.reshape(-1).view("u1")) for dtype in ("u1", "i8")),
    ("f4", lambda x: memoryview(x).cast("B")),
    ("f4", flat_view),
    ("f4", lambda x: x[None, :, None]),
    ("i2", lambda x: x[..., None]),
    ("i2", np.ctypeslib.as_ctypes),
    (RECORD, lambda x: x.view(np.recarray)),
    (RECORD, lambda x: (Record * 3 * len(x)).from_buffer(x)),
]


@pytest.mark.parametrize(("dtype", "disguise"), ALIKE)
def test_the_same_values_in_another_form(dtype: Any, disguise: Any) -> None:
    size = np.dtype(dtype).itemsize
    inputs = [random_array(rank, (4, 3 * size), "u1").view(dtype) for rank in range(2)]

    def body(comm: allfold.Communicator) -> None:
        form, out = disguise if comm.rank else np.asarray, poisoned((8, 3), dtype)
        x, target = form(inputs[comm.rank]), form(out)
        if isinstance(x, np.ndarray) and len(x) == 1:
            target = out.reshape(2, *x.shape)
        comm.all_gather(x, target)
        assert out.view("u1").tobytes() == b"".join(each.view("u1").tobytes() for each in inputs)
        comm.broadcast(x, form(out[:4]), root=1)
        assert out[:4].view("u1").tobytes() == inputs[1].view("u1").tobytes()

    run_ranks(2, body)


@pytest.mark.parametrize("dtype", ["?", "i2", "u2"])
def test_the_rooted_calls_and_alltoall_match_plain_bytes(dtype: str) -> None:
    inputs = [random_array(rank, (4, 3), dtype) for rank in range(2)]

    def body(comm: allfold.Communicator) -> None:
        x = inputs[1].reshape(-1).view("u1") if comm.rank else inputs[0]
        shares = [np.split(each, 2)[comm.rank].tobytes() for each in inputs]
        assert comm.alltoall(x).tobytes() == b"".join(shares)
        for root in range(2):
            assert comm.scatter(x, root=root).tobytes() == shares[root]
            joined = comm.gather(x, root=root)
            assert comm.rank != root or joined.tobytes() == np.concatenate(inputs).tobytes()

    run_ranks(2, body)


def test_all_reduce_and_broadcast_ignore_shape() -> None:
    def body(comm: allfold.Communicator) -> None:
        x = np.arange(32.0).reshape((4, 8) if comm.rank else (8, 4))
        assert comm.all_reduce(x * (comm.rank + 1)).tolist() == (3 * x).tolist()
        assert comm.broadcast(x + comm.rank, root=1).tolist() == (x + 1).tolist()

    run_ranks(2, body)


def test_scalars_and_empty_arrays_have_no_shape_to_differ_in() -> None:
    def body(comm: allfold.Communicator) -> None:
        assert comm.all_gather(np.full((1,) * comm.rank, comm.rank)).tolist() == [0, 1]
        assert comm.all_gather(np.zeros((0, 3 + comm.rank))).shape == (0, 3 + comm.rank)
        for name in ("all_reduce", "reduce", "gather", "scatter", "alltoall"):
            assert comm.route(name, 4, "int16").backend == "host"

    run_ranks(2, body)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
