"""Symmetric buffers on the CPU, and the arenas beneath PyTorch's memory pools."""

import ctypes
import random
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, communicators, poisoned, random_array, reduced, run_ranks

import allfold
from allfold import Buffer, Communicator, _allfold

COUNT = 50_000
CPU = -1


def test_calls_on_arrays_of_a_buffer_go_direct_after_it_is_closed() -> None:
    inputs = [random_array(rank, COUNT, "f4") for rank in range(3)]

    def body(comm: Communicator) -> np.ndarray:
        with Buffer.symmetric(comm, 8 * COUNT) as buffer:
            x, out = np.frombuffer(buffer.memoryview(), "f4").reshape(2, COUNT)
        x[:], out[:] = inputs[comm.rank], poisoned(COUNT, "f4")
        comm.all_reduce(x, out=out)
        assert comm.direct_calls == 1
        with pytest.raises(allfold.InvalidStateError, match="closed"):
            buffer.memoryview()
        return out

    for out in run_ranks(3, body):
        assert_same(out, reduced(inputs))


def test_an_empty_buffer_and_impossible_sizes() -> None:
    with communicators(1) as [comm]:
        assert len(Buffer.symmetric(comm, 0).memoryview()) == 0
        with pytest.raises(allfold.OutOfMemoryError, match=str(2**60)):
            Buffer.symmetric(comm, 2**60)
        with pytest.raises(allfold.InvalidArgumentError, match="size"):
            Buffer.symmetric(comm, -1)
        with pytest.raises(TypeError, match="Communicator"):
            Buffer.symmetric("cpu", 8)  # type: ignore[arg-type]


def is_mapped(address: int) -> bool:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return any(line.startswith(f"{address:x}-") and "memfd:allfold" in line for line in lines)


def test_an_arena_hands_out_separate_segments_and_goes_with_the_last() -> None:
    size, unit, pointer = 1 << 20, 4096, ctypes.c_void_p
    with communicators(1) as [comm], Buffer.symmetric(comm, size) as buffer:
        base, (arena, *functions) = buffer.address, _allfold.open_arena(buffer._handle, CPU)
    take = ctypes.CFUNCTYPE(pointer, ctypes.c_size_t, ctypes.c_int, pointer)(functions[0])
    give_back = ctypes.CFUNCTYPE(None, pointer, ctypes.c_size_t, ctypes.c_int, pointer)(
        functions[1]
    )
    assert take(size + 1, CPU, None) is None and take(unit, 0, None) is None

    generator, owners = random.Random(0), bytearray(size // unit)
    held: dict[int, int] = {}
    for _ in range(2000):
        if held and generator.random() < 0.45:
            first = generator.choice(list(held))
            units = held.pop(first)
            give_back(base + first * unit, units * unit, CPU, None)
            owners[first : first + units] = bytes(units)
            continue
        units = generator.randint(1, 40)
        first = owners.find(bytes(units))
        assert take(units * unit, CPU, None) == (None if first < 0 else base + first * unit)
        if first >= 0:
            held[first], owners[first : first + units] = units, b"\1" * units

    _allfold.close_arena(arena)
    assert held and take(1, CPU, None) is None
    for first, units in held.items():
        assert is_mapped(base)
        give_back(base + first * unit, units * unit, CPU, None)
    assert not is_mapped(base)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
