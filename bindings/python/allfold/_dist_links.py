"""A process group's communicators: two on the CPU, and those on a GPU that it has needed so far."""

import os
import threading
from typing import Any

import torch
import torch.distributed as dist

from allfold._communicator import Communicator
from allfold._dist_lanes import CpuLane, GpuLane
from allfold._dist_messages import CpuMessages, GpuMessages
from allfold._errors import (
    AbortedError,
    Error,
    InvalidArgumentError,
    InvalidStateError,
    UnsupportedError,
)
from allfold._joining import join, timeout_of, variable
from allfold._store import StoreGather

# A rank may have two such lanes for each peer, and all their kernels must fit the GPU together.
_MESSAGE_LANE = {"max_blocks": 8, "workspace_size": "8MiB"}
_FOREIGN_BACKEND = {"cpu": "nccl", "cuda": "ucx"}


class Links:
    """Making it is collective. `where` starts its errors, and `first` is rank 0's global rank."""

    def __init__(
        self,
        where: str,
        store: dist.Store,
        rank: int,
        size: int,
        first: int,
        options: dict[str, Any],
    ) -> None:
        self.where, self.options = where, options
        self._store, self._rank, self._size, self._first = store, rank, size, first
        self._process = os.getpid()
        self._mutex = threading.RLock()
        self._closed = False
        self.gpu_lanes: list[GpuLane] = []
        self.gpu: GpuLane | None = None
        self.cpu: CpuLane | None = None
        self.gpu_messages = GpuMessages(where, rank, self._message_lane)
        try:
            comm = self._join("cpu", rank, size, torch.device("cpu"), options, first == 0)
        except UnsupportedError as error:  # Several machines, with no UCX. GPUs may still do.
            if not torch.cuda.is_available():
                raise
            self._no_cpu = str(error)
        else:
            # A message could not start while a collective of its own communicator was waiting.
            twin = comm.group(range(size))
            assert twin is not None
            self.cpu, self._cpu_messages = CpuLane(where, comm), CpuMessages(where, twin)

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidStateError("the process group has been destroyed")
        if self._process != os.getpid():
            raise InvalidStateError("a forked child cannot use its parent's process group")

    def _watch(self) -> None:
        self._check_open()
        if self.cpu is not None:
            self.cpu.comm.check()  # It knows at once if the awaited rank has died.

    def _join(
        self,
        name: str,
        rank: int,
        size: int,
        device: torch.device,
        options: dict[str, Any],
        owns_address: bool,
    ) -> Communicator:
        options = options | {"device": device}
        backend = str(options.get("backend") or variable("BACKEND"))
        if backend.strip().lower() == _FOREIGN_BACKEND[device.type]:
            options["backend"] = "auto"
        store = dist.PrefixStore(name, self._store)
        gather = StoreGather(store, rank, size, timeout_of(options), self._watch)
        return join(gather, rank, size, None, options, owns_address)

    def _new_lane(
        self, name: str, rank: int, size: int, device: torch.device, messages: bool
    ) -> GpuLane:
        def connect() -> Communicator:
            options = self.options | _MESSAGE_LANE if messages else self.options
            return self._join(name, rank, size, device, options, self._first == 0 and not messages)

        with self._mutex:
            self._check_open()
            self.gpu_lanes.append(lane := GpuLane(self.where, device, connect))
        return lane

    def _message_lane(self, name: str, sending: bool, device: torch.device) -> GpuLane:
        return self._new_lane(name, 0 if sending else 1, 2, device, True)

    def cpu_lane(self) -> CpuLane:
        if self.cpu is None:
            raise UnsupportedError(f"this group cannot serve CPU tensors: {self._no_cpu}")
        return self.cpu

    def messages_on_cpu(self) -> CpuMessages:
        self.cpu_lane()
        return self._cpu_messages

    def gpu_lane(self, device: torch.device) -> GpuLane:
        """That of the collectives, which is on the GPU of the first CUDA tensor."""
        if self.gpu is None:
            with self._mutex:
                self.gpu = self.gpu or self._new_lane("cuda", self._rank, self._size, device, False)
        if device != self.gpu.device:
            raise InvalidArgumentError(
                f"a tensor is on {device}, but this rank's GPU in this group is {self.gpu.device}"
            )
        return self.gpu

    def abort(self, reason: str) -> None:
        self._abort_all(reason)
        self.close()

    def _abort_all(self, reason: str) -> None:
        self._closed = True
        if self.cpu is not None:
            self.cpu.comm.abort(reason)
            self._cpu_messages.comm.abort(reason)
        for lane in self.gpu_lanes:
            if lane.comm is not None:
                lane.comm.abort(reason)

    def close(self) -> None:
        """Lets the collectives finish, and releases everything."""
        if self._process != os.getpid():
            return
        if self.cpu is not None and not self._closed:
            # A peer aborts its communicators in turn, and would blame this rank for leaving one.
            try:
                self.cpu.comm.check()
            except AbortedError as error:
                self._abort_all(str(error))
            except Error:
                pass  # It has reached the caller, or no longer matters.
        if self.cpu is not None:
            self._cpu_messages.close()  # First, as a peer that waits for one holds up the rest.
        if self.gpu is not None:
            self.gpu.jobs.close()  # It may have yet to join.
        with self._mutex:
            self._closed = True
        if self.cpu is not None:
            self.cpu.jobs.close()
        for lane in self.gpu_lanes:
            lane.close(everything=lane is self.gpu)
        if self.cpu is not None:
            self.cpu.comm.close()
