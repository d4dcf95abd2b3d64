"""Devices, operators, collectives and routes, by name."""

import operator
import re
from typing import Any, Literal

from allfold import _allfold as c
from allfold._errors import InvalidArgumentError

Op = Literal["sum", "prod", "max", "min", "avg", "band", "bor", "bxor"]
CPU: int = c.ALLFOLD_DEVICE_CPU


class Constants(dict[str, int]):
    """The values of one C enum, by their names in lower case."""

    def __init__(self, kind: str) -> None:
        prefix = f"ALLFOLD_{kind.upper()}_"
        names = [name for name in dir(c) if name.startswith(prefix)]
        super().__init__({name.removeprefix(prefix).lower(): getattr(c, name) for name in names})
        self._kind = kind

    def __missing__(self, name: str) -> int:
        raise InvalidArgumentError(f"{self._kind} cannot be {name!r}; it takes {', '.join(self)}")


OPS = Constants("op")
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
