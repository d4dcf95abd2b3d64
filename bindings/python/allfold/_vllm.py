"""The plug-in for vLLM, which takes over the tensor-parallel group's all-reduce.

vLLM builds its own communicator as ever. Only if all ranks then join does that object become one of
a subclass from here. A platform plug-in would be the usual way to name a subclass, but vLLM allows
only one, ignores it under VLLM_TARGET_DEVICE=cpu, and asserts the exact class in elastic groups.
"""

import contextlib
import functools
import logging
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from allfold import _engine_norms
from allfold._engine_group import EngineGroup, check_groups, join
from allfold._engines import Hooks, has_hooks, is_on, stand_aside

_LOGGER = logging.getLogger("vllm.allfold")
_COMMUNICATORS = "vllm.distributed.device_communicators"
_CPU = f"{_COMMUNICATORS}.cpu_communicator:CpuCommunicator"
_CUDA = f"{_COMMUNICATORS}.cuda_communicator:CudaCommunicator"
_FLASHINFER = "vllm.compilation.passes.fusion.allreduce_rms_fusion:flashinfer_comm"
_WORKER = "vllm.v1.worker.worker_base:WorkerWrapperBase"
_PENDING_OUTPUT = "vllm.v1.outputs:AsyncModelRunnerOutput"

_HOOKS: Hooks = {
    "vllm.envs:VLLM_BATCH_INVARIANT": None,
    "vllm.platforms:current_platform.apply_config_platform_defaults": "vllm_config",
}
_CPU_HOOKS: Hooks = {
    f"{_CPU}.all_reduce": "self, input_",
    f"{_CPU}.all_gather": "self, input_, dim",
    f"{_CPU}.gather": "self, input_, dst, dim",
    f"{_CPU}.destroy": "self",
    "vllm.distributed.parallel_state:all_reduce": "tensor, group_name",
    "vllm.distributed.parallel_state:all_gather": "tensor, dim, world_size, group_name",
}
_CUDA_HOOKS: Hooks = {
    f"{_CUDA}.all_reduce": "self, input_",
    f"{_CUDA}.destroy": "self",
    f"{_CUDA}.suspend": "self",
    f"{_CUDA}.resume": "self",
    f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce.capture": "self",
    "vllm.config:PassConfig.fuse_allreduce_rms": None,
    "vllm.distributed.parallel_state:get_tp_group": "",
    f"{_WORKER}.execute_model": None,
    "vllm.v1.worker.worker_base:WorkerBase.sample_tokens": None,
    f"{_PENDING_OUTPUT}.get_output": "self",
    f"{_PENDING_OUTPUT}.register": None,
}


class _CustomAllReduce:
    """Stands for vLLM's `ca_comm`, and leaves it the other collectives that some models ask for."""

    disabled = False

    def __init__(self, group: EngineGroup, own: Any) -> None:
        self.comm, self._group, self._own = group.comm, group, own
        self.should_custom_ar = group.should_custom_ar
        self.custom_all_reduce = group.custom_all_reduce
        self.fully_connected = not own.disabled and getattr(own, "fully_connected", False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        with self._own.capture(), self._group.capture():
            yield


def _on_cuda(base: Any) -> Any:
    get_tp_group = pkgutil.resolve_name("vllm.distributed.parallel_state:get_tp_group")

    def fusing_group(_workspace: Any) -> object:
        return getattr(get_tp_group().device_communicator, "allfold", None)

    class AllfoldCudaCommunicator(base):
        def attach(self, group: EngineGroup) -> None:
            self.allfold = group
            self.ca_comm: Any = _CustomAllReduce(group, self.ca_comm)
            _engine_norms.take_over(_FLASHINFER, fusing_group, _LOGGER)

        def all_reduce(self, input_: Tensor) -> Tensor:
            # vLLM would offer the call to FlashInfer and NCCL's symmetric memory before `ca_comm`.
            output = self.allfold.custom_all_reduce(input_)
            return super().all_reduce(input_) if output is None else output

        def suspend(self) -> None:
            self.allfold.suspend()
            super().suspend()

        def resume(self) -> None:
            super().resume()
            self.allfold.resume()

        def destroy(self) -> None:
            self.allfold.close()
            super().destroy()

    return AllfoldCudaCommunicator


def _on_cpu(base: Any) -> Any:
    class AllfoldCpuCommunicator(base):
        """It gathers too, since vLLM's shared memory would wait for a lost rank for ever.

        The compiler traces into these methods, and gets vLLM's operators, which call them again.
        """

        def attach(self, group: EngineGroup) -> None:
            self.allfold = group

        def all_reduce(self, input_: Tensor) -> Tensor:
            if torch.compiler.is_compiling():
                return torch.ops.vllm.all_reduce(input_, self.unique_name)
            output = self.allfold.custom_all_reduce(input_)
            return super().all_reduce(input_.clone()) if output is None else output

        def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
            dim %= input_.dim()
            if torch.compiler.is_compiling():
                return torch.ops.vllm.all_gather(input_, dim, self.world_size, self.unique_name)
            parts = input_.new_empty((self.world_size, *input_.shape))
            return _side_by_side(self.allfold.comm.all_gather(input_.contiguous(), parts), dim)

        def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
            parts = input_.new_empty((self.world_size, *input_.shape))
            parts = self.allfold.comm.gather(input_.contiguous(), parts, root=dst)
            return None if parts is None else _side_by_side(parts, dim % input_.dim())

        def destroy(self) -> None:
            self.allfold.close()
            super().destroy()

    return AllfoldCpuCommunicator


def _side_by_side(parts: Tensor, dim: int) -> Tensor:
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()


def _join(communicator: Any, fields: list[str]) -> EngineGroup | None:
    for field in "unique_name", "world_size", "cpu_group", "device", *fields:
        if not hasattr(communicator, field):
            stand_aside(_LOGGER, f"this version's {type(communicator).__name__} has no {field}")
            return None
    if communicator.unique_name.partition(":")[0] != "tp" or communicator.world_size == 1:
        return None
    if "ca_comm" in fields and communicator.ca_comm is None:
        stand_aside(_LOGGER, "disable_custom_all_reduce is set")
        return None
    invariant = pkgutil.resolve_name("vllm.envs:VLLM_BATCH_INVARIANT")
    return join(communicator.cpu_group, communicator.device, bool(invariant), _LOGGER)


def _take_over(name: str, derive: Callable[[Any], Any], fields: list[str]) -> None:
    base = pkgutil.resolve_name(name)
    subclass, initialize = derive(base), base.__init__

    @functools.wraps(initialize)
    def initialize_and_join(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(self, *arguments, **keywords)
        if type(self) is not base:
            stand_aside(_LOGGER, f"the communicator is a {type(self).__name__}, not vLLM's own")
        elif group := _join(self, fields):
            self.__class__ = subclass
            self.attach(group)

    base.__init__ = initialize_and_join


class _CheckedOutput:
    """Stands for the output of a step that is still running."""

    def __init__(self, output: Any) -> None:
        self._output = output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._output, name)

    def get_output(self) -> Any:
        output = self._output.get_output()
        check_groups()
        return output


def _check_outputs() -> None:
    """Makes a worker raise allfold's failure in place of a step's tokens."""
    worker, pending = pkgutil.resolve_name(_WORKER), pkgutil.resolve_name(_PENDING_OUTPUT)

    def checked(output: Any) -> Any:
        if isinstance(output, pending):
            return _CheckedOutput(output)
        check_groups()
        return output

    pending.register(_CheckedOutput)
    execute_model = worker.execute_model
    worker.execute_model = lambda self, *a, **k: checked(execute_model(self, *a, **k))
    worker.sample_tokens = lambda self, *a, **k: checked(self.worker.sample_tokens(*a, **k))


def _add_defaults(platform: Any, apply: Callable[[Any], None]) -> None:
    own = platform.apply_config_platform_defaults

    def apply_both(vllm_config: Any) -> None:
        own(vllm_config)
        apply(vllm_config)

    platform.apply_config_platform_defaults = apply_both


def _leave_all_reduces_unfused(config: Any) -> None:
    """FlashInfer would keep some of the fused ones, and its sums depend on the batch."""
    passes = config.compilation_config.pass_config
    chosen = isinstance(passes.fuse_allreduce_rms, bool)  # What means "unset" varies by version.
    served = not config.parallel_config.disable_custom_all_reduce
    if served and is_on("ALLFOLD_DETERMINISTIC") and not chosen:
        passes.fuse_allreduce_rms = False


def _compile_apart(config: Any) -> None:
    """Changes the cache's key, as a graph from without the plug-in calls vLLM's shared memory."""
    if isinstance(config.additional_config, dict):
        config.additional_config = config.additional_config | {"allfold": True}


@functools.cache
def install() -> None:
    if not has_hooks(_LOGGER, _HOOKS):
        return
    platform = pkgutil.resolve_name("vllm.platforms:current_platform")
    if platform.is_cuda():
        if has_hooks(_LOGGER, _CUDA_HOOKS):
            _take_over(_CUDA, _on_cuda, ["ca_comm"])
            _add_defaults(platform, _leave_all_reduces_unfused)
            _check_outputs()
    elif platform.is_cpu():
        if has_hooks(_LOGGER, _CPU_HOOKS):
            _take_over(_CPU, _on_cpu, [])
            _add_defaults(platform, _compile_apart)
    else:
        stand_aside(_LOGGER, f"{type(platform).__name__} is neither NVIDIA's GPUs nor the CPU")
