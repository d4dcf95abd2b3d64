"""One of an engine's groups of ranks on allfold, as the custom all-reduce that both engines expect.

Either every rank of a group gets one or none does, and which calls it takes depends only on what
the ranks have in common.
"""

import contextlib
import json
import logging
import re
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from allfold._communicator import Communicator
from allfold._engines import is_on, stand_aside, variable
from allfold._errors import InvalidStateError, NetworkError, UnsupportedError
from allfold._torch_join import from_store

# Ranks arrive straight from a collective of the engine's, so one that is this late is not coming.
_ROLL_CALL_SECONDS = 60.0
_TIMEOUT = "30m"  # One rank may compile for that long while the others wait for it.
_MAX_SIZE = 8 << 20  # The default of native_max_size on NVLink.
_DTYPES = {torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32, torch.int64}


class EngineGroup:
    """The engines fix the names of the public members, but for `comm` and `check`."""

    disabled = False

    def __init__(self, comm: Communicator, max_size: int | None, logger: logging.Logger) -> None:
        self.comm, self.max_size, self._logger = comm, max_size, logger
        self._device = torch.device(comm.device)
        _GROUPS.append(weakref.ref(self))

    def should_custom_ar(self, x: Tensor) -> bool:
        return (
            x.dtype in _DTYPES
            and x.device == self._device
            and (size := x.nbytes) > 0
            and (self.max_size is None or size <= self.max_size)
        )

    def custom_all_reduce(self, x: Tensor) -> Tensor | None:
        return self.sum(x) if self.should_custom_ar(x) else None

    def sum(self, x: Tensor) -> Tensor:
        """A new tensor, with the strides that the engines' operators promise to the compiler."""
        return self.comm.all_reduce(x.contiguous(), torch.empty_like(x))

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Opens no capture scope, since an engine frees its graphs' memory without a word.

        vLLM does so at each start, after measuring it. Peers would still have that memory mapped.
        """
        yield
        self.check()

    def check(self) -> None:
        if not self.comm.closed:
            self.comm.check()

    def suspend(self) -> None:
        try:
            if not self.comm.closed:  # vLLM suspends destroyed groups too.
                self.comm.shutdown()
        except InvalidStateError as error:  # On every rank, if a graph holds a call to NCCL.
            self._logger.warning("allfold keeps its memory while the engine sleeps: %s", error)

    def resume(self) -> None:
        if not self.comm.closed:
            self.comm.restart()

    def close(self) -> None:
        if not self.comm.closed:
            for route, (calls, size) in self.comm.counters().items():
                self._logger.info("allfold made %d calls of %d bytes on %s %s", calls, size, *route)
            self.comm.close()


_GROUPS: list[weakref.ref[EngineGroup]] = []


def check_groups() -> None:
    """Raises the failure of any group. Call it once a step has ended, before its results leave.

    A replayed graph runs no Python, and after a failure it goes on with NaN for each sum.
    """
    for reference in _GROUPS:
        if (group := reference()) is not None:
            group.check()


def _absent_ranks(store: Any, rank: int, world_size: int) -> list[int]:
    """The ranks that run without the plug-in. The first answer binds all, even a latecomer."""
    turn = store.add(f"turns/{rank}", 1)  # A store may outlive a group of the same name.
    store.set(f"{turn}/{rank}", "here")
    absent, deadline = list(range(world_size)), time.monotonic() + _ROLL_CALL_SECONDS
    while absent := [peer for peer in absent if not store.check([f"{turn}/{peer}"])]:
        if time.monotonic() > deadline or store.check([f"{turn}/absent"]):
            break
        time.sleep(0.01)
    return json.loads(store.compare_set(f"{turn}/absent", "", json.dumps(absent)))


def _native_max_size() -> int:
    """The library has accepted the variable by now, and found it the same on all ranks."""
    if (text := variable("ALLFOLD_NATIVE_MAX_SIZE")) in ("", "auto"):
        return _MAX_SIZE
    number, unit = re.findall(r"^(.*?)\s*([kmgt]?)i?b?$", text)[0]
    return int(float(number) * 1024 ** ["", "k", "m", "g", "t"].index(unit))


def join(
    group: dist.ProcessGroup, device: torch.device, deterministic: bool, logger: logging.Logger
) -> EngineGroup | None:
    """Collective. It uses the group's store alone, so a rank without the plug-in is not upset."""
    rank, world_size = group.rank(), group.size()
    store = dist.PrefixStore("allfold-engine", group.get_group_store())
    if absent := _absent_ranks(store, rank, world_size):
        stand_aside(
            logger,
            f"rank {absent[0]} of the group runs without the plug-in; every rank needs allfold, "
            "ALLFOLD_ENGINES and the same version of the engine",
        )
        return None
    deterministic = deterministic or is_on("ALLFOLD_DETERMINISTIC")
    # The engine has NCCL for the large calls, so allfold need not start a second communicator.
    small_only = (
        device.type == "cuda"
        and not deterministic
        and variable("ALLFOLD_BACKEND") in ("", "native")
    )
    try:
        comm = from_store(
            store,
            rank,
            world_size,
            device=str(device),
            logger=logger,
            backend="native" if small_only else None,
            deterministic=deterministic,
            timeout=variable("ALLFOLD_TIMEOUT") or _TIMEOUT,
        )
    except (NetworkError, UnsupportedError) as error:
        stand_aside(logger, error)
        return None
    max_size = _native_max_size() if small_only else None
    sizes = "of every size" if max_size is None else f"of up to {max_size} bytes"
    logger.info("allfold serves all-reduces %s for %d ranks on %s", sizes, world_size, comm.device)
    return EngineGroup(comm, max_size, logger)
