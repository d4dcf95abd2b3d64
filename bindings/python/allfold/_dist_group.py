"""The process group of the torch.distributed back end "allfold".

It is Python, so that one wheel suits every PyTorch. torch.distributed calls its methods directly.
C++, as in DistributedDataParallel and the functional collectives, reaches them by their names.
"""

import atexit
import multiprocessing.util
import sys
import warnings
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from allfold import _dist_collectives as calls
from allfold import _dist_gaps
from allfold._communicator import Communicator
from allfold._dist_checks import (
    alike,
    check_rank,
    check_rows,
    collective,
    for_each_rank,
    one,
    plain,
    reduction,
    wholes_and_parts,
)
from allfold._dist_lanes import Call
from allfold._dist_links import Links
from allfold._dist_work import Several, Work, backend_error, seconds_of
from allfold._errors import Error, InvalidArgumentError, UnsupportedError
from allfold._joining import variable
from allfold._names import OPS
from allfold._tensors import hide_from_the_compiler

NAME = "allfold"

Tensors = Sequence[Tensor]

_DONE = Work(NAME, [], None)  # What a call that was not asynchronous returns.
_GROUPS: weakref.WeakSet["ProcessGroup"] = weakref.WeakSet()


class ProcessGroup(dist.ProcessGroup):
    """Making one is collective. `ranks` are its members' global ranks."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: list[int],
        name: str,
        timeout: timedelta,
        options: dict[str, Any],
    ) -> None:
        super().__init__(rank, len(ranks))
        self._store, self._name, self.options = store, name, options
        self._rank, self._size, self._ranks = rank, len(ranks), ranks
        self._coalesced: list[Work] | None = None
        if timeout != dist.default_pg_timeout or not variable("TIMEOUT"):
            options = {"timeout": seconds_of(timeout) or seconds_of(timedelta.max)} | options
        where = NAME
        if dist.is_initialized():
            members = str(ranks) if len(ranks) <= 16 else f"{ranks[0]}, ..., {ranks[-1]}"
            where = f"{NAME}, in the group of global ranks {members}"
        try:
            self._links = Links(where, store, rank, self._size, ranks[0], options)
        except Error as error:
            raise backend_error(where, error) from error
        _GROUPS.add(self)

    def _run(
        self, call: Call, arguments: tuple[Any, ...], opts: Any, outputs: Any, inputs: Tensors = ()
    ) -> Work:
        """`outputs` and `inputs` are all the call's tensors, and the former its results."""
        links, tensors = self._links, [*outputs, *inputs]
        if not tensors or tensors[0].is_meta:
            return Work(links.where, outputs, None)
        first = tensors[0]
        if len(tensors) > 1 and any(x.device != first.device for x in tensors):
            raise InvalidArgumentError("the tensors of one call are on different devices")
        if first.is_cpu:
            return self._run_on_cpu(call, arguments, opts, outputs)
        if not first.is_cuda:
            raise UnsupportedError(f"a tensor is on {first.device}, not on the CPU or a CUDA GPU")
        lane = links.gpu_lane(first.device)
        if opts.asyncOp and not first.is_sparse:
            return self._started(lane.start(call, arguments, outputs, list(inputs)))
        lane.call(call, arguments)
        if not opts.asyncOp:
            return _DONE
        torch.cuda.current_stream(lane.device).synchronize()  # Any stream may use the result.
        return Work(links.where, outputs, None)

    def _run_on_cpu(self, call: Call, arguments: tuple[Any, ...], opts: Any, outputs: Any) -> Work:
        lane, seconds = self._links.cpu_lane(), seconds_of(opts.timeout)
        if opts.asyncOp:
            return self._started(lane.start(call, arguments, outputs, seconds))
        if seconds is None:
            lane.call(call, arguments)
        else:
            lane.start(call, arguments, outputs, seconds).wait()
        return _DONE

    def _started(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        if c10d._allow_inflight_collective_as_graph_input():
            for x in work._tensors:
                c10d._register_work(x, work)
        return work

    @collective(c10d.AllreduceOptions, [1], "op", "timeout")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        x = one(tensors)
        if x.is_sparse:
            if reduction(opts.reduceOp, [x]) != (OPS["sum"], None):
                raise InvalidArgumentError("sparse tensors can only be summed")
            return self._run(calls.sum_sparse, (x,), opts, [x])
        tensors = [plain(x)]
        return self._run(
            calls.all_reduce, (tensors, reduction(opts.reduceOp, tensors)), opts, tensors
        )

    @collective(c10d.AllreduceCoalescedOptions, [1])
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        tensors = [plain(x) for x in tensors]
        return self._run(
            calls.all_reduce, (tensors, reduction(opts.reduceOp, tensors)), opts, tensors
        )

    @collective(c10d.ReduceOptions, [1], "root", "op", "timeout")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        x, root = plain(one(tensors)), check_rank(opts.rootRank, self._size)
        return self._run(calls.reduce, (x, reduction(opts.reduceOp, [x]), root), opts, [x])

    @collective(c10d.BroadcastOptions, [1], "root", "timeout")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        x, root = plain(one(tensors)), check_rank(opts.rootRank, self._size)
        return self._run(calls.broadcast, (x, root), opts, [x])

    def _gather_lists(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        inputs = [plain(x) for x in inputs]
        found = [for_each_rank(outs, self._size, x) for outs, x in zip(lists, inputs, strict=True)]
        for outs, x in zip(found, inputs, strict=True):
            alike([outs[self._rank]], x, x.numel())
        outputs = [out for outs in found for out in outs]
        return self._run(calls.all_gather_lists, (found, inputs), opts, outputs, inputs)

    @collective(c10d.AllgatherOptions, [2, 1], "timeout")
    def allgather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._gather_lists([one(lists)], [one(inputs)], opts)

    @collective(c10d.AllgatherOptions, [2, 1])
    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        if len(by_rank) != self._size or any(len(outs) != len(inputs) for outs in by_rank):
            raise InvalidArgumentError(
                f"the outputs must be {self._size} lists, of {len(inputs)} tensors each"
            )
        return self._gather_lists(list(zip(*by_rank, strict=True)), inputs, opts)

    @collective(c10d.AllgatherOptions, [1, 1])
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        outputs, inputs = wholes_and_parts(outputs, inputs, self._size)
        return self._run(calls.all_gather, (outputs, inputs), opts, outputs, inputs)

    @collective(c10d.AllgatherOptions, [0, 0])
    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        outputs, inputs = wholes_and_parts([out], [x], self._size)
        return self._run(calls.all_gather, (outputs, inputs), opts, outputs, inputs)

    @collective(c10d.GatherOptions, [2, 1], "root", "timeout")
    def gather(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        x, root = plain(one(inputs)), check_rank(opts.rootRank, self._size)
        outs = for_each_rank(one(lists), self._size, x, x.numel()) if root == self._rank else []
        return self._run(calls.gather_list, (outs, x, root), opts, outs, [x])

    @collective(c10d.GatherOptions, [0, 0])
    def gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        x, root = plain(x), check_rank(opts.rootRank, self._size)
        outs = alike([out], x, self._size * x.numel()) if root == self._rank else []
        return self._run(calls.gather, (outs[0] if outs else None, x, root), opts, outs, [x])

    @collective(c10d.ScatterOptions, [1, 2], "root", "timeout")
    def scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        out, root = plain(one(outputs)), check_rank(opts.rootRank, self._size)
        parts = []
        if root == self._rank:
            parts = for_each_rank(one(lists), self._size, out, out.numel())
        return self._run(calls.scatter, (out, parts, root), opts, [out], parts)

    @collective(c10d.ReduceScatterOptions, [1, 2], "op", "timeout")
    def reduce_scatter(self, outputs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        out = plain(one(outputs))
        parts = for_each_rank(one(lists), self._size, out)
        alike([out], out, parts[self._rank].numel())
        how = reduction(opts.reduceOp, [out])
        return self._run(calls.reduce_scatter_list, (out, parts, how), opts, [out], parts)

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        inputs, outputs = wholes_and_parts(inputs, outputs, self._size)
        how = reduction(opts.reduceOp, outputs)
        return self._run(calls.reduce_scatter, (outputs, inputs, how), opts, outputs, inputs)

    @collective(c10d.ReduceScatterOptions, [1, 1])
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    @collective(c10d.ReduceScatterOptions, [0, 0])
    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        return self._reduce_scatter([out], [x], opts)

    @collective(c10d.AllToAllOptions, [0, 0, 0, 0], "timeout")
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], rows: list[int], opts: Any
    ) -> Work:
        x, ranks, counts = plain(x), self._size, None
        (out,) = alike([out], x, None if rows or out_rows else x.numel())
        check_rows(x, rows, ranks)
        check_rows(out, out_rows, ranks)
        if rows or out_rows:
            counts = calls.counts_of(x, rows, ranks), calls.counts_of(out, out_rows, ranks)
        return self._run(calls.alltoall, (out, x, counts), opts, [out], [x])

    @collective(c10d.AllToAllOptions, [1, 1])
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        if not inputs:
            raise InvalidArgumentError(f"a list has no tensors for {self._size} ranks")
        outs, parts = (for_each_rank(each, self._size, inputs[0]) for each in (outputs, inputs))
        return self._run(calls.alltoall_list, (outs, parts), opts, outs, parts)

    # The names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @collective(c10d.BarrierOptions, [], "timeout")
    def barrier(self, opts: Any) -> Work:
        """If the group uses a GPU, also waits for the current stream and for its collectives."""
        links = self._links
        if links.cpu is None and links.gpu is None:
            links.gpu_lane(torch.device("cuda", torch.cuda.current_device()))
        gpu, lanes = links.gpu, list(links.gpu_lanes)
        if lanes and torch.cuda.is_current_stream_capturing():
            links.gpu_lane(lanes[0].device).call(calls.barrier, ())
            return _DONE
        if gpu is not None and links.cpu is None:
            gpu.call(calls.barrier, ())
        devices = {lane.device for lane in lanes}
        events = [torch.cuda.current_stream(device).record_event() for device in devices]
        if gpu is not None:
            events.append(gpu.jobs.call(gpu.stream.record_event))

        def settle() -> None:
            for event in events:
                event.synchronize()
            for lane in lanes:
                lane.check()

        def meet(comm: Communicator, stream: int) -> None:
            settle()
            calls.barrier(comm, stream)

        if links.cpu is None:
            settle()
            return _DONE
        return self._run_on_cpu(meet, (), opts, [])

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier(timeout).wait()

    def _message(self, tensors: Tensors, peer: int, tag: int, sending: bool) -> Work:
        links = self._links
        try:
            x, peer = plain(one(tensors)), check_rank(peer, self._size)
            if x.is_meta:
                return _DONE
            if not (x.is_cuda or x.is_cpu):
                raise UnsupportedError(f"a tensor is on {x.device}, not on the CPU or a CUDA GPU")
            messages = links.gpu_messages if x.is_cuda else links.messages_on_cpu()
            return self._started((messages.send if sending else messages.receive)(x, peer, tag))
        except Error as error:
            raise backend_error(links.where, error) from error

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._message(tensors, dstRank, tag, True)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._message(tensors, srcRank, tag, False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        if self._size != 2:
            problem = "only a group of two ranks can receive from any source; pass src"
            raise backend_error(self._links.where, UnsupportedError(problem))
        return self._message(tensors, 1 - self._rank, tag, False)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Several(self._links.where, works)

    def abort(self) -> None:
        self._links.abort("its process group was aborted")

    def shutdown(self) -> None:
        self._links.close()

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("an allfold process group keeps the timeout it was made with", stacklevel=2)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def group_name(self) -> str:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        if self not in dist.distributed_c10d._world.pg_map:
            return []  # While it is being made, or PyTorch 2.16 looks for C++ back ends to record.
        cpu = [] if self._links.cpu is None else [torch.device("cpu")]
        return [*cpu, torch.device("cuda")]

    # PyTorch expects a group to have a back end for each device. This one is its own.

    supports_splitting = True
    supports_coalescing = False  # Its messages need no batch to go on side by side.
    supports_shrinking = supports_time_estimate = False

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    get_backend = _get_backend

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def _set_sequence_number_for_group(self) -> None:
        """allfold compares the calls themselves."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Follows the making of a group that has a `device_id`."""
        self.bound_device_id = device
        try:
            if device.type == "cuda":
                self._links.gpu_lane(device).call(lambda comm, stream: None, ())
        except Error as error:
            raise backend_error(self._links.where, error) from error

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        if self._rank not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        group = ProcessGroup(
            dist.PrefixStore(f"{name}/", self._store),
            ranks.index(self._rank),
            [self._ranks[rank] for rank in ranks],
            name,
            timeout or dist.default_pg_timeout,
            opts if isinstance(opts, dict) else self.options,
        )
        group._set_group_desc(group_desc or "undefined")
        if self.bound_device_id is not None:
            group.eager_connect_single_device(self.bound_device_id)
        return group


hide_from_the_compiler(ProcessGroup.allreduce)  # All the collectives share its code.
hide_from_the_compiler(ProcessGroup._message)


def _new_group(settings: Any, options: Any) -> ProcessGroup:
    if torch.__version__ < "2.8":
        problem = f"the back end needs PyTorch 2.8 or later, not {torch.__version__}"
        raise backend_error(NAME, UnsupportedError(problem))
    _dist_gaps.fill(ProcessGroup)
    if multiprocessing.parent_process() is not None:  # One that was forked skips atexit.
        multiprocessing.util.Finalize(None, _release_all, exitpriority=0)
    if not isinstance(options, dict):  # Such as the options of NCCL.
        world = dist.group.WORLD
        options = world.options if isinstance(world, ProcessGroup) else {}
    ranks = list(settings.global_ranks_in_group or range(settings.group_size))
    return ProcessGroup(
        settings.store, settings.group_rank, ranks, settings.group_id, settings.timeout, options
    )


def register() -> None:
    """Makes the name known to torch.distributed. It is also the wheel's entry point."""
    if NAME.upper() not in dist.Backend._plugins:
        dist.Backend.register_backend(NAME, _new_group, extended_api=True, devices=["cpu", "cuda"])


@atexit.register
def _release_all() -> None:
    # Their threads must not outlive the interpreter. After an exception, peers may never come.
    for group in list(_GROUPS):
        if hasattr(sys, "last_value"):
            group._links.abort(f"it ended with {sys.last_value!r}")
        else:
            group.shutdown()
