"""The plug-in for SGLang, which supplies the custom all-reduce of each group that asks for one."""

import functools
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from allfold import _engine_norms
from allfold._engine_group import check_groups, join
from allfold._engines import Hooks, has_hooks, stand_aside

_LOGGER = logging.getLogger("sglang.allfold")
_DEVICE_TYPE = "cuda"
_REGISTRY = "sglang.srt.plugins.hook_registry"
_CUSTOM = "sglang.srt.distributed.device_communicators.custom_all_reduce"
_DISPATCH = f"{_CUSTOM}:dispatch_custom_allreduce"
_FUSION = "sglang.srt.layers.flashinfer_comm_fusion"
_SET_CUSTOM = "sglang.srt.distributed.parallel_state:set_custom_all_reduce"
_IS_DETERMINISTIC = "sglang.srt.environ:envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get"
_STREAM_OUTPUT = (
    "sglang.srt.managers.scheduler_components.output_streamer:SchedulerOutputStreamer.stream_output"
)

_HOOKS: Hooks = {
    f"{_REGISTRY}:HookRegistry.register": None,
    f"{_REGISTRY}:HookType.AROUND": None,
    _DISPATCH: "group, device",
    _SET_CUSTOM: "enable",
    _IS_DETERMINISTIC: None,
    _STREAM_OUTPUT: None,
    # SGLang calls the same methods on whatever stands for this class.
    f"{_CUSTOM}:CustomAllreduce.should_custom_ar": "self, inp",
    f"{_CUSTOM}:CustomAllreduce.custom_all_reduce": "self, input",
    f"{_CUSTOM}:CustomAllreduce.capture": "self",
}


def _is_deterministic() -> bool:
    return bool(pkgutil.resolve_name(_IS_DETERMINISTIC)())


def _take_over_norms() -> None:
    """SGLang has a workspace for the attention's group, and one for the experts'."""
    try:
        manager = pkgutil.resolve_name(f"{_FUSION}:_get_workspace_manager")
        resolve = pkgutil.resolve_name(f"{_FUSION}:resolve_fusion_group")
    except (AttributeError, ImportError) as error:
        _engine_norms.leave(_LOGGER, error)
        return

    def group_of(workspace: Any) -> object:
        for attention in True, False:
            if manager(attention).workspace is workspace:
                return resolve(use_attn_tp_group=attention)[2].ca_comm
        return None

    _engine_norms.take_over(f"{_FUSION}:_flashinfer_comm", group_of, _LOGGER)


def _dispatch(own: Callable[..., Any], group: Any, device: torch.device) -> Callable[..., Any]:
    """Returns what SGLang calls to make the group's `ca_comm`."""
    deterministic, joined = _is_deterministic(), None
    if device.type != _DEVICE_TYPE:
        stand_aside(_LOGGER, f"SGLang asks for no custom all-reduce on {device}")
    elif group.name() != "gloo":
        stand_aside(_LOGGER, f"the ranks of a {group.name()} group may come and go")
    else:
        joined = join(group, device, deterministic, _LOGGER)
    if joined:
        _take_over_norms()
    # SGLang's own is not batch-invariant. With None it uses NCCL, as without the plug-in.
    if joined or deterministic:
        return lambda **_: joined
    return own(group=group, device=device)


def _set_custom_all_reduce(own: Callable[[bool], None], enable: bool) -> None:
    """SGLang's deterministic mode turns the custom all-reduce off, which allfold's need not be."""
    if not (enable := enable or _is_deterministic()):
        stand_aside(_LOGGER, "disable_custom_all_reduce is set")
    own(enable)


def _stream_output(own: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    check_groups()
    return own(*arguments, **keywords)


@functools.cache
def install() -> None:
    if torch.version.hip:
        stand_aside(_LOGGER, "it runs on NVIDIA's GPUs, and this PyTorch is for AMD's")
    elif has_hooks(_LOGGER, _HOOKS):
        registry = pkgutil.resolve_name(_REGISTRY)
        hooks: dict[str, Callable[..., Any]] = {
            _DISPATCH: _dispatch,
            _SET_CUSTOM: _set_custom_all_reduce,
            _STREAM_OUTPUT: _stream_output,
        }
        for name, hook in hooks.items():
            registry.HookRegistry.register(name.replace(":", "."), hook, registry.HookType.AROUND)
