"""Lets an engine's Python files be imported without its compiled modules and most of its needs.

An engine's module gets an empty stand-in for what it imports at its top, cannot do without, and is
not there. The engine's own Python never has one. Most stand-ins are in no list of modules, so
whoever asks if a package is installed hears the truth.

There is a stand-in for the GPU too, which only the engines see.
"""

import ast
import builtins
import enum
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

ENGINES = ("sglang", "vllm")
MISSING: set[str] = set()

_COMPILED = re.compile(r"vllm\.(\w+\.)*_(\w+_)?C(_\w+)?")
_LOADED_LAZILY = ("llguidance", "xgrammar")  # By vLLM, with no import statement.
_ON_CPU_TOO = ("all_reduce", "allreduce_residual_rmsnorm")  # Of the engines' operators.
_GPU = {
    "current_device": 0,
    "device_count": 1,
    "get_device_capability": (9, 0),
    "get_device_name": "NVIDIA H100",
    "get_device_properties": SimpleNamespace(
        name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30
    ),
    "is_available": True,
}
_import = builtins.__import__


class _Empty(type):
    """Serves as a module, a base class, a decorator or a type in an annotation."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _empty(f"{cls.__name__}.{name}")

    def __call__(cls, *arguments: Any, **_: Any) -> Any:
        return arguments[0] if len(arguments) == 1 and callable(arguments[0]) else cls

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __get_pydantic_core_schema__(cls, *_: Any) -> dict[str, str]:
        return {"type": "any"}


def _empty(name: str) -> Any:
    return _Empty(name, (), {"__init_subclass__": lambda *_, **__: None})


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _is_optional(frame: FrameType) -> bool:
    tree = ast.parse(Path(frame.f_code.co_filename).read_bytes())
    return any(
        node.lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.With)
    )


def _import_or_stand_in(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    package = name.partition(".")[0]
    try:
        return _import(name, globals, locals, fromlist, level)
    except ImportError:
        frame = sys._getframe(1)
        if (
            frame.f_code.co_name != "<module>"
            or _package(frame) not in ENGINES
            or level
            or (package in ENGINES and not _COMPILED.fullmatch(name))
            or _is_optional(frame)
        ):
            raise
    MISSING.add(name if package in sys.modules else package)
    return sys.modules[package] if package in sys.modules and not fromlist else _empty(name)


def install() -> None:
    builtins.__import__ = _import_or_stand_in
    for name in _LOADED_LAZILY:
        sys.modules[name] = _empty(name)


def install_image_processors() -> None:
    """SGLang registers its own as it loads, which transformers refuses without torchvision."""
    if not importlib.util.find_spec("torchvision"):
        from transformers.utils import DummyObject

        own = DummyObject.__getattribute__
        DummyObject.__getattribute__ = lambda cls, name: (
            _empty(name) if name == "register" else own(cls, name)
        )


def _tell_engines(answer: object, own: Callable[..., object]) -> Callable[..., object]:
    return lambda *a, **k: answer if _package(sys._getframe(1)) in ENGINES else own(*a, **k)


def install_gpu() -> None:
    """The engines then import what they do on an H100, and their all-reduces take CPU tensors."""
    import torch._dynamo  # It asks for the version of CUDA as it loads.

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM then keeps Triton without a driver.
    torch.version.cuda = torch.version.cuda or "13.0"
    for name, answer in _GPU.items():
        setattr(torch.cuda, name, _tell_engines(answer, getattr(torch.cuda, name)))
    impl = torch.library.Library.impl

    def also_on_cpu(
        library: Any, name: Any, function: Any, dispatch_key: str = "", **more: Any
    ) -> None:
        impl(library, name, function, dispatch_key, **more)
        if library.ns in ENGINES and dispatch_key == "CUDA" and name.endswith(_ON_CPU_TOO):
            impl(library, name, function, "CPU")

    torch.library.Library.impl = also_on_cpu


def flashinfer() -> Any:
    """A package with FlashInfer's names for its fusions, which only records the calls."""
    package: Any = ModuleType("flashinfer")
    package.__spec__ = importlib.machinery.ModuleSpec("flashinfer", None)
    names = [f"kARResidualRMSNorm{end}" for end in ("", "FP8Quant", "FP4Quant")]
    package.comm = mock.Mock(AllReduceFusionPattern=enum.IntEnum("Pattern", names))
    return package


def hide_the_cpu() -> None:
    """Makes a tensor's `is_cpu` false, but for allfold."""

    def is_cpu(_: torch.Tensor) -> bool:
        return _package(sys._getframe(1)) == "allfold"

    torch.Tensor.is_cpu = property(is_cpu)
