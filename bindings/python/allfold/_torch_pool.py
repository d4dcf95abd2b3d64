"""A PyTorch memory pool over a symmetric buffer."""

import functools
import os
import weakref
from typing import Any

import torch

from allfold import _allfold as c
from allfold._communicator import Communicator
from allfold._errors import InvalidArgumentError
from allfold._memory import Buffer

_SMALLEST_SEGMENT = 2 << 20


@functools.cache  # PyTorch keeps no reference to an allocator, and its segments outlive a pool.
def _allocator(take: int, give_back: int) -> Any:
    extension: Any = torch._C
    return extension._cuda_customAllocator(take, give_back)


def _close(arena: int, process: int) -> None:
    if os.getpid() == process:
        c.close_arena(arena)


def memory_pool(comm: Communicator, size: int) -> "torch.cuda.MemPool":
    """A pool of `size` bytes, on whose tensors large calls need no staging copy. Collective.

    Allocating from it involves no other rank. It is freed with the last of its tensors and graphs.
    """
    if comm.device == "cpu":
        raise InvalidArgumentError(
            "PyTorch has pools only for GPUs; on the CPU, pass the memoryview() of a"
            " Buffer.symmetric to torch.frombuffer"
        )
    if size < _SMALLEST_SEGMENT:
        raise InvalidArgumentError(
            f"size is {size} bytes, but PyTorch takes at least 2 MiB at once"
        )
    with Buffer.symmetric(comm, size) as buffer:
        arena, take, give_back = c.open_arena(buffer._handle, comm._device)
    try:
        with torch.cuda.device(comm.device):
            pool = torch.cuda.MemPool(_allocator(take, give_back))
    except BaseException:
        c.close_arena(arena)
        raise
    weakref.finalize(pool, _close, arena, os.getpid())
    return pool
