"""Runs the fused all-reduces and norms that vLLM and SGLang hand to FlashInfer.

Each engine decides for itself where to fuse, and then calls `flashinfer.comm.allreduce_fusion` from
inside an operator of its own. Only that call is replaced, so compiled graphs stay as they are.
"""

import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from allfold._engine_group import EngineGroup

_DTYPES = {torch.bfloat16, torch.float16, torch.float32}
_MAX_HIDDEN_SIZE = 32768
# What says only how FlashInfer is to run, or how it would lay out FP4.
_IGNORED = {
    "launch_with_pdl",
    "trigger_completion_at_end",
    "use_oneshot",
    "fp32_acc",
    "layout_code",
}
_PLAIN = {"input", "residual_in", "rms_gamma", "rms_eps", "norm_out", "residual_out"}
_OPERANDS = {
    "kARResidualRMSNorm": _PLAIN,
    "kARResidualRMSNormFP8Quant": _PLAIN | {"quant_out", "scale_factor"},
}


class _FlashInfer:
    """Stands for `flashinfer.comm` in one of an engine's modules."""

    def __init__(self, own: Any, group_of: Callable[[Any], object]) -> None:
        self._own, self._group_of = own, group_of
        patterns = own.AllReduceFusionPattern
        self._operands = {getattr(patterns, name): names for name, names in _OPERANDS.items()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def allreduce_fusion(self, *arguments: Any, **keywords: Any) -> Any:
        given = {key: value for key, value in keywords.items() if value is not None}
        workspace, offset = given.pop("workspace", None), given.pop("weight_bias", 0.0)
        operands = self._operands.get(given.pop("pattern", None))
        if not arguments and given.keys() - _IGNORED == operands:
            group = self._group_of(workspace)
            if isinstance(group, EngineGroup) and _takes(group, given):
                return _run(group, given, offset)
        return self._own.allreduce_fusion(*arguments, **keywords)


def _takes(group: EngineGroup, given: dict[str, Any]) -> bool:
    """It looks only at what all ranks have in common."""
    x, weight, scale = given["input"], given["rms_gamma"], given.get("scale_factor")
    return (
        group.should_custom_ar(x)
        and x.dtype in _DTYPES
        and x.shape[-1] <= _MAX_HIDDEN_SIZE
        and given["residual_in"].dtype == x.dtype
        and weight.dtype in (x.dtype, torch.float32)
        and (scale is None or (isinstance(scale, Tensor) and scale.numel() == 1))
    )


def _run(group: EngineGroup, given: dict[str, Any], offset: float) -> Tensor:
    x, quantized = given["input"], given.get("quant_out")
    normed, _ = group.comm.all_reduce_rms_norm(
        x,
        given["residual_in"],
        given["rms_gamma"],
        given["rms_eps"],
        weight_offset=offset,
        out=given["norm_out"],
        residual_out=given["residual_out"],
        quantized_out=None if quantized is None else quantized.view(x.shape),
        scale=given.get("scale_factor"),
    )
    return normed if quantized is None else quantized


def leave(logger: logging.Logger, reason: object) -> None:
    logger.warning("in this version of the engine, fused norms stay with FlashInfer: %s", reason)


def take_over(name: str, group_of: Callable[[Any], object], logger: logging.Logger) -> None:
    """Replaces `name`, "module:global". `group_of` finds the group of FlashInfer's workspace."""
    module, _, attribute = name.partition(":")
    try:
        own = pkgutil.resolve_name(name)
        if own is not None and not isinstance(own, _FlashInfer):
            setattr(pkgutil.resolve_name(module), attribute, _FlashInfer(own, group_of))
    except (AttributeError, ImportError) as error:
        leave(logger, error)
