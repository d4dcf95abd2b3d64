"""Turns keyword arguments into a configuration, and log lines into Python's."""

import datetime
import itertools
import logging
import os
import weakref
from collections.abc import Callable
from typing import Any

from allfold import _allfold as c
from allfold._errors import UnsupportedError, make_error
from allfold._names import device_number

Logger = logging.Logger | Callable[[int, str], object]

_LEVELS = {
    c.ALLFOLD_LOG_LEVEL_ERROR: logging.ERROR,
    c.ALLFOLD_LOG_LEVEL_WARN: logging.WARNING,
    c.ALLFOLD_LOG_LEVEL_INFO: logging.INFO,
}


class Sink:
    """Where a communicator's log goes. The library knows only its key."""

    _keys = itertools.count(1)

    def __init__(self, logger: Logger) -> None:
        self.write: Any = getattr(logger, "log", logger)
        if not callable(self.write):
            raise TypeError(f"logger must be a logging.Logger or a callable, not {logger!r}")
        self.key = next(self._keys)
        _SINKS[self.key] = self


_SINKS: weakref.WeakValueDictionary[int, Sink] = weakref.WeakValueDictionary()


def _write_log(key: int, level: int, message: str) -> None:
    if sink := _SINKS.get(key):
        sink.write(_LEVELS.get(level, logging.DEBUG), message)


def _text(value: object) -> str:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    return os.fsdecode(value) if isinstance(value, bytes) else str(value)


def new_config(device: Any, sink: Sink | None, options: dict[str, Any]) -> Any:
    config = c.allfold_config_new()
    c.allfold_config_set_interrupt_callback(config)
    if str(device) == "cuda" and c.allfold_device_count() == 0:
        raise UnsupportedError('device is "cuda", but this process can use no GPU')
    if str(device) in ("auto", "cuda"):
        c.allfold_config_set_option(config, "device", "auto")  # Overrides ALLFOLD_DEVICE.
    elif device is not None:
        c.allfold_config_set_device(config, device_number(device))
    if sink is not None:
        c.allfold_config_set_log_callback(config, sink.key)
    for name, value in options.items():
        if value is not None:
            c.allfold_config_set_option(config, name, _text(value))
    return config


c.set_hooks(make_error, _write_log)
