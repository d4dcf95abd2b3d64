"""Devices, operators, collectives and routes, by name."""

import operator
import re
from typing import Any, Literal, Protocol

from allfold import _allfold as c
from allfold._errors import InvalidArgumentError


class _ReduceOp(Protocol):
    """A value of `torch.distributed.ReduceOp`."""

    def __index__(self) -> int: ...


Op = Literal["sum", "prod", "max", "min", "avg", "band", "bor", "bxor"]
AnyOp = Op | _ReduceOp
CPU: int = c.ALLFOLD_DEVICE_CPU


class Constants(dict[Any, int]):
    """The values of one C enum, by their names in lower case."""

    def __init__(self, kind: str) -> None:
        prefix = f"ALLFOLD_{kind.upper()}_"
        names = [name for name in dir(c) if name.startswith(prefix)]
        super().__init__({name.removeprefix(prefix).lower(): getattr(c, name) for name in names})
        self._kind = kind

    def __missing__(self, name: str) -> int:
        raise InvalidArgumentError(f"{self._kind} cannot be {name!r}; it takes {', '.join(self)}")


def is_reduce_op(value: object) -> bool:
    """Whether it is one of `torch.distributed.ReduceOp`'s values."""
    return type(value).__name__ in ("ReduceOp", "RedOpType")


def op_name(op: Any) -> str:
    """The name here of one of `torch.distributed.ReduceOp`'s values."""
    if not is_reduce_op(op):
        raise InvalidArgumentError(f"op cannot be {op!r}; it takes {', '.join(OPS)}")
    name = getattr(op, "op", op).name.lower()
    return "prod" if name == "product" else name


class _Ops(Constants):
    def __missing__(self, name: Any) -> int:
        return self[op_name(name)] if is_reduce_op(name) else super().__missing__(name)


OPS = _Ops("op")
SUM = OPS["sum"]
COLLECTIVES = Constants("collective")
BACKENDS = Constants("backend")
ALGORITHMS = Constants("algorithm")


def device_number(device: Any) -> int:
    """Takes "cpu", "cuda:0", an ordinal, or an object such as torch.device that prints as one."""
    if hasattr(device, "__index__") and device >= 0:
        return operator.index(device)
    if str(device) == "cpu":
        return CPU
    if match := re.fullmatch(r"cuda:([0-9]+)", str(device)):
        return int(match[1])
    raise InvalidArgumentError(f'device cannot be {device!r}; it takes "cpu", 0 or "cuda:0"')


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"
