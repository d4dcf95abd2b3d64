"""Two ranks of vLLM's own GroupCoordinator and communicator, under the plug-in.

Usage: vllm_ranks.py cpu | cuda | cuda-on-cpu
"""

import contextlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import harness
import pytest
import stand_ins
import torch
import torch.distributed as dist
from harness import DEVICE, MODE, Step, both, calls, same, variables, warns
from torch import Tensor

import allfold

_COMMUNICATORS = "vllm.distributed.device_communicators"
_CLASS = (
    "cpu_communicator:CpuCommunicator" if MODE == "cpu" else "cuda_communicator:CudaCommunicator"
)


def own_class() -> Any:
    return pkgutil.resolve_name(f"{_COMMUNICATORS}.{_CLASS}")


def prepare() -> None:
    # PyTorch's symmetric memory refuses ranks that share a GPU.
    os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = "0"
    if MODE == "cpu":
        os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    import vllm.platforms
    from vllm import plugins

    if MODE == "cuda-on-cpu":
        os.environ["VLLM_DISABLE_PYNCCL"] = "1"
        vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"

    def load() -> None:
        plugins.plugins_loaded = False
        plugins.load_general_plugins()

    from allfold import _vllm

    initialize = own_class().__init__
    with variables(ALLFOLD_ENGINES=""):
        load()
    with (
        mock.patch.object(own_class(), "all_reduce", lambda self, input_, op: None),
        warns("vllm", "all_reduce takes (self, input_, op)"),
    ):
        load()
    assert own_class().__init__ is initialize
    _vllm.install.cache_clear()
    load()
    load()
    assert own_class().__init__.__wrapped__ is initialize
    pkgutil.resolve_name("vllm.v1.worker.ubatching")
    print("vLLM", vllm.__version__, "on PyTorch", torch.__version__)


def new_group(name: str = "tp") -> Any:
    from vllm.distributed import parallel_state

    class OnDevice(parallel_state.GroupCoordinator):
        if MODE == "cuda-on-cpu":
            device = property(lambda self: DEVICE, lambda self, _: None)

    return OnDevice([[0, 1]], 0, harness.BACKEND, True, group_name=name)


@contextlib.contextmanager
def served() -> Iterator[tuple[Any, allfold.Communicator]]:
    group = new_group()
    assert isinstance(group.device_communicator, own_class())
    comm = group.device_communicator.allfold.comm
    yield group, comm
    comm.check()
    harness.show_routes(comm)
    group.destroy()
    assert comm.closed


def is_left_alone(name: str = "tp") -> None:
    group, xs = new_group(name), both(0, 4, 64)
    assert type(group.device_communicator) is own_class()
    same(group.all_reduce(xs[dist.get_rank()].clone()), xs[0] + xs[1])
    group.destroy()


def sums() -> None:
    with served() as (group, comm):
        harness.sums(group, comm)
        harness.large_sum(group, comm, on_allfold=DEVICE.type == "cpu")
        harness.compiles(group, comm)


def gathers() -> None:
    with served() as (group, comm):
        compiled = torch.compile(group.all_gather, backend="aot_eager", fullgraph=True)
        for xs in both(0, 3, 5, 7), both(1, 4, 1), both(2, 6, 4).mT:
            x = xs[dist.get_rank()]
            for dim in range(-x.dim(), x.dim()):
                with calls(comm, 2):
                    joined, at_root = group.all_gather(x, dim), group.gather(x, 1, dim)
                same(joined, torch.cat(list(xs), dim))
                assert joined.is_contiguous()
                assert at_root.equal(joined) if dist.get_rank() == 1 else at_root is None
        with calls(comm, 1):
            same(compiled(x), torch.cat(list(xs), -1))


def custom_all_reduce() -> None:
    with served() as (group, comm):
        communicator = group.device_communicator
        harness.sums(group, comm, communicator.ca_comm.custom_all_reduce)
        with communicator.ca_comm.capture():
            harness.sums(group, comm)
        # What models ask of it. vLLM's own object is disabled for want of its kernels.
        assert not communicator.ca_comm.fully_connected
        assert not communicator.ca_comm.mnnvl_lamport_ag_multicast_ptr
        assert communicator.custom_all_gather(both(0, 8, 8)[0]) is None
        assert communicator.custom_reduce_scatter(both(0, 8, 8)[0]) is None


def fused_norms() -> None:
    from vllm.distributed import parallel_state

    own = (package := stand_ins.flashinfer()).comm
    sys.modules.update({"flashinfer": package, "flashinfer.comm": own})
    with mock.patch.object(torch.ops, "_C", mock.Mock()):  # The passes name vLLM's kernels.
        fusion: Any = importlib.import_module("vllm.compilation.passes.fusion.allreduce_rms_fusion")
    del sys.modules["flashinfer"], sys.modules["flashinfer.comm"]
    fusion.get_fi_ar_workspace = fusion.get_fi_ar_quant_workspace = mock.Mock()
    plain, fp8, fp4 = own.AllReduceFusionPattern

    def fuse(inputs: list[Tensor], pattern: int, **more: Any) -> None:
        fusion.call_trtllm_fused_allreduce_norm(
            *inputs, 0.5, 2, True, True, 1 << 20, pattern, **more
        )

    with served() as (group, comm), mock.patch.object(parallel_state, "_TP", group):
        inputs, normed, total = harness.norm_case(3)
        with calls(comm, 1):
            fuse(inputs, plain)
        torch.testing.assert_close(inputs[0], normed)
        same(inputs[1], total)

        inputs, normed, total = harness.norm_case(5, offset=1)
        out, scale = torch.zeros_like(normed), torch.tensor([2.0**-7], device=DEVICE)
        codes, residual = torch.zeros_like(out, dtype=torch.float8_e4m3fn), inputs[1].clone()
        with calls(comm, 1):
            fuse(inputs, fp8, norm_out=out, quant_out=codes, scale_factor=scale, weight_bias=1.0)
        torch.testing.assert_close(out, normed)
        same(codes.float(), (out.float() / scale).clamp(-448, 448).to(codes.dtype).float())
        same(torch.stack(inputs[:2]), torch.stack([total, residual]))

        own.allreduce_fusion.assert_not_called()
        group.device_communicator.allfold.max_size = normed.nbytes
        with calls(comm, 0):
            fuse(inputs, fp4, quant_out=codes, scale_factor=scale, scale_out=codes)
            fuse(harness.norm_case(6)[0], plain)
        assert own.allreduce_fusion.call_count == 2


def graphs_and_sleep() -> None:
    from vllm.distributed import parallel_state

    with served() as (destroyed, _):  # vLLM suspends each group that something still refers to.
        pass
    with served() as (group, comm):
        steps = [Step(group, comm), Step(group, comm, 3 << 20)]
        for step in steps:
            step.check()
        parallel_state.suspend_device_comms()
        assert comm.is_shut_down
        parallel_state.resume_device_comms()
        while steps:
            steps.pop().check()
    assert destroyed.device_communicator.allfold.comm.closed


def batch_invariant() -> None:
    with variables(VLLM_BATCH_INVARIANT="1"), served() as (group, comm):
        assert group.device_communicator.allfold.max_size is None
        harness.large_sum(group, comm, on_allfold=True)
        Step(group, comm, harness.LARGE).check()
    # The library refuses ranks that differ in these options.
    with (
        variables(VLLM_BATCH_INVARIANT=str(dist.get_rank())),
        pytest.raises(allfold.MismatchError, match=r"backend|deterministic"),
    ):
        new_group()


def size_limit() -> None:
    with variables(ALLFOLD_NATIVE_MAX_SIZE=" 9 MB"), served() as (group, comm):
        assert group.device_communicator.allfold.max_size == 9 << 20
        harness.large_sum(group, comm, on_allfold=True)


def standing_aside() -> None:
    from vllm.distributed import parallel_state

    is_left_alone("pp")
    with variables(ALLFOLD_HOST_ID=f"host{dist.get_rank()}", ALLFOLD_BACKEND="native"):  # noqa: SIM117
        with warns("vllm", "machine"):
            is_left_alone()
    without_plug_in = mock.patch.object(own_class(), "__init__", own_class().__init__.__wrapped__)
    with harness.short_roll_call():  # noqa: SIM117
        with without_plug_in if dist.get_rank() == 1 else warns("vllm", "rank 1 of the group"):
            is_left_alone()
    if MODE != "cpu":
        parallel_state.set_custom_all_reduce(False)
        with warns("vllm", "disable_custom_all_reduce"):
            is_left_alone()
        parallel_state.set_custom_all_reduce(True)
    with (
        variables(ALLFOLD_TIMEOUT="soon"),
        pytest.raises(allfold.InvalidArgumentError, match="soon"),
    ):
        new_group()


def defaults() -> None:
    from vllm import config
    from vllm.platforms import current_platform

    for deterministic, chosen in ("1", {}), ("1", {"fuse_allreduce_rms": True}), ("", {}):
        compilation = config.CompilationConfig(pass_config=chosen)
        # The whole of a VllmConfig needs the engine's kernels.
        whole = object.__new__(config.VllmConfig)
        whole.compilation_config, whole.additional_config = compilation, {"mine": 1}
        whole.parallel_config = config.ParallelConfig()
        before = compilation.pass_config.fuse_allreduce_rms
        with variables(ALLFOLD_DETERMINISTIC=deterministic):
            current_platform.apply_config_platform_defaults(whole)
        if MODE == "cpu":
            assert whole.additional_config == {"mine": 1, "allfold": True}
        else:
            assert compilation.pass_config.fuse_allreduce_rms is (
                bool(chosen) if deterministic else before
            )


def lost_rank() -> None:
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    class Output(AsyncModelRunnerOutput):
        def __init__(self, y: Tensor) -> None:
            self._y = y

        def get_output(self) -> Any:
            return self._y.tolist()

        def get_kv_connector_output(self) -> str:
            return "transfers"

    # A worker is the user's to choose.
    wrapper = WorkerWrapperBase()
    wrapper.mm_receiver_cache = None
    wrapper.worker = SimpleNamespace(execute_model=str, sample_tokens=lambda run: Output(run()))

    def deliver(run: Callable[[], Tensor]) -> None:
        output = wrapper.sample_tokens(run)
        assert isinstance(output, AsyncModelRunnerOutput)
        assert output.get_kv_connector_output() == "transfers"
        assert output.get_output() == step.expected(1).tolist()
        assert wrapper.execute_model(3) == "3"

    group = new_group()
    step = Step(group, group.device_communicator.allfold.comm)
    harness.lose_rank_1(step, deliver)
    if MODE != "cpu":
        with pytest.raises(allfold.PeerLostError):
            wrapper.execute_model(3)
        with pytest.raises(allfold.PeerLostError):
            wrapper.sample_tokens(lambda: torch.zeros(1)).get_output()


CHECKS = {
    "cpu": [sums, gathers],
    "cuda": [sums, graphs_and_sleep, custom_all_reduce, size_limit, fused_norms],
    "cuda-on-cpu": [sums, custom_all_reduce, graphs_and_sleep, fused_norms],
}

if __name__ == "__main__":
    harness.main(prepare, [*CHECKS[MODE], defaults, batch_invariant, standing_aside, lost_rank])
