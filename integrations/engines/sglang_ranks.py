"""Two ranks of SGLang's own GroupCoordinator, under the plug-in.

Usage: sglang_ranks.py cpu | cuda | cuda-on-cpu
"""

import contextlib
import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import harness
import stand_ins
import torch
import torch.distributed as dist
from harness import DEVICE, MODE, Step, both, same, variables, warns
from torch import Tensor

import allfold


def prepare() -> None:
    stand_ins.install_image_processors()
    from sglang.srt import plugins
    from sglang.srt.distributed import parallel_state
    from sglang.srt.distributed.device_communicators import custom_all_reduce as custom

    from allfold import _sglang

    def load() -> None:
        plugins._plugins_loaded = False
        plugins.load_plugins()

    for hook in _sglang._HOOKS:  # SGLang's loader would cut an import's failure short.
        pkgutil.resolve_name(hook)
    dispatch = custom.dispatch_custom_allreduce
    with variables(ALLFOLD_ENGINES=""):
        load()
    with (
        mock.patch.object(custom, "dispatch_custom_allreduce", lambda: None),
        warns("sglang", "dispatch_custom_allreduce takes ()"),
    ):
        load()
    assert not plugins.HookRegistry._hooks
    _sglang.install.cache_clear()
    load()
    load()
    assert custom.dispatch_custom_allreduce.__wrapped__ is dispatch
    if MODE == "cuda-on-cpu":
        parallel_state._group_coordinator_device = lambda _: DEVICE
        _sglang._DEVICE_TYPE = "cpu"
        stand_ins.hide_the_cpu()
    print("SGLang", importlib.metadata.version("sglang"), "on PyTorch", torch.__version__)


def new_group(custom_all_reduce: bool = True) -> Any:
    from sglang.srt.distributed import parallel_state

    parallel_state.set_custom_all_reduce(custom_all_reduce)
    return parallel_state.init_model_parallel_group(
        [[0, 1]], 0, harness.BACKEND, use_pynccl=DEVICE.type == "cuda", group_name="tp"
    )


@contextlib.contextmanager
def served(**keywords: Any) -> Iterator[tuple[Any, allfold.Communicator]]:
    group = new_group(**keywords)
    comm = group.ca_comm.comm
    yield group, comm
    comm.check()
    harness.show_routes(comm)
    group.destroy()


def is_left_alone(**keywords: Any) -> Any:
    group, xs = new_group(**keywords), both(0, 4, 64)
    own = group.ca_comm
    assert not type(own).__module__.startswith("allfold")
    same(group.all_reduce(xs[dist.get_rank()].clone()), xs[0] + xs[1])
    group.destroy()
    return own


def sums() -> None:
    with served() as (group, comm):
        harness.sums(group, comm)
        harness.large_sum(group, comm, on_allfold=DEVICE.type == "cpu")
        harness.compiles(group, comm)


def fused_norms() -> None:
    from sglang.srt.layers import flashinfer_comm_fusion as fusion

    own = stand_ins.flashinfer().comm
    groups: dict[bool, Any] = {}
    managers = {True: mock.Mock(), False: mock.Mock()}
    # These need FlashInfer, or a server's arguments.
    with (
        mock.patch.multiple(
            fusion,
            _flashinfer_comm=own,
            is_flashinfer_available=lambda: True,
            ensure_workspace_initialized=lambda **_: True,
            _get_workspace_manager=managers.get,
            resolve_fusion_world_size=lambda use_attn_tp_group: 2,
            resolve_fusion_group=lambda use_attn_tp_group: (2, 0, groups[use_attn_tp_group]),
        ),
        served() as (group, comm),
    ):
        groups.update({False: group, True: mock.Mock(ca_comm=None)})
        inputs, normed, total = harness.norm_case(3)
        before = [each.clone() for each in inputs]
        with harness.calls(comm, 1):
            results = fusion.flashinfer_allreduce_residual_rmsnorm(
                *inputs, 0.5, use_attn_tp_group=False
            )
        torch.testing.assert_close(results[0], normed)
        same(results[1], total)
        assert all(map(torch.equal, inputs, before))
        own.allreduce_fusion.assert_not_called()
        with harness.calls(comm, 0):
            fusion.flashinfer_allreduce_residual_rmsnorm(*inputs, 0.5, use_attn_tp_group=True)
        own.allreduce_fusion.assert_called_once()


def graphs() -> None:
    with served() as (group, comm):
        for step in Step(group, comm), Step(group, comm, 3 << 20):
            step.check()


def deterministic() -> None:
    with variables(SGLANG_ENABLE_DETERMINISTIC_INFERENCE="1"):
        with served(custom_all_reduce=False) as (group, comm):
            harness.large_sum(group, comm, on_allfold=True)
            Step(group, comm, harness.LARGE).check()
            xs, part = both(0, 6, 32), both(1, 3, 32)[0]
            with harness.calls(comm, 1):
                group.reduce_scatter_tensor(part, xs[dist.get_rank()])
            same(part, (xs[0] + xs[1]).chunk(2)[dist.get_rank()])
        apart = variables(ALLFOLD_HOST_ID=f"host{dist.get_rank()}", ALLFOLD_BACKEND="native")
        with apart, warns("sglang", "machine"):
            assert is_left_alone(custom_all_reduce=False) is None


def standing_aside() -> None:
    with warns("sglang", "disable_custom_all_reduce"):
        assert is_left_alone(custom_all_reduce=False) is None
    with (
        variables(ALLFOLD_HOST_ID=f"host{dist.get_rank()}", ALLFOLD_BACKEND="native"),
        variables(SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2="0"),  # That one compiles its kernels.
        warns("sglang", "on cpu" if MODE == "cpu" else "machine"),
    ):
        is_left_alone()


def lost_rank() -> None:
    from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer

    # The rest of a streamer belongs to a scheduler that has a model.
    streamer = object.__new__(SchedulerOutputStreamer)
    streamer.defer_outputs = streamer.is_generation = False

    def deliver(run: Callable[[], Tensor]) -> None:
        run().tolist()
        with mock.patch.object(SchedulerOutputStreamer, "_stream_output_embedding") as send:
            streamer.stream_output([], False)
        send.assert_called_once_with([])

    group = new_group()
    harness.lose_rank_1(Step(group, group.ca_comm.comm), deliver)


CHECKS = [sums, fused_norms, graphs, deterministic, standing_aside, lost_rank]

if __name__ == "__main__":
    harness.main(prepare, [standing_aside] if MODE == "cpu" else CHECKS)
