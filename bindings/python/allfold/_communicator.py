"""A communicator's life: joining, groups, failure, shutdown, registration and statistics."""

import array
import atexit
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from allfold import _allfold as c
from allfold._arrays import prepare_frameworks
from allfold._config import Logger, Sink, new_config
from allfold._dtypes import BYTE, dtype_of
from allfold._errors import InvalidArgumentError, InvalidStateError
from allfold._messages import Messages
from allfold._names import ALGORITHMS, BACKENDS, COLLECTIVES, device_name
from allfold._operand import Operand
from allfold._requests import Ledger, milliseconds
from allfold._streams import stream_or_current
from allfold._unique_id import UniqueId

_Self = TypeVar("_Self", bound="Communicator")
_KEYS = itertools.count()
_REASON_SIZE = 4096  # More than the library passes on.


def _reason_text(reason: object) -> bytes:
    try:
        text = "" if reason is None else str(reason)
    except BaseException:  # Nothing may keep the peers waiting.
        text = f"an unprintable {type(reason).__name__}"
    return str.encode(text, errors="backslashreplace")[:_REASON_SIZE].replace(b"\0", b"\\x00")


class Route(NamedTuple):
    """The way that a call would take, and why."""

    backend: str
    algorithm: str
    reason: str


class Counters(NamedTuple):
    """How many calls took one route, and their input bytes."""

    calls: int
    bytes: int


class Communicator(Messages):
    """One rank's end of a set of ranks. Any thread may use it.

    Each way of making one takes these keywords:
      device: "cpu", "cuda", 0 or "cuda:0". By default a GPU, if any. A group has its parent's.
      logger: A `logging.Logger`, or a function of the level and the message.
      options: Those of docs/configuration.md, such as `timeout=30.0` and `deterministic=True`.
    """

    def __init__(
        self,
        unique_id: UniqueId | bytes,
        rank: int,
        world_size: int,
        *,
        device: Any = None,
        logger: Logger | None = None,
        **options: Any,
    ) -> None:
        """Joins the `world_size` ranks that hold `unique_id`, and blocks until all have."""
        raw = bytes(unique_id if isinstance(unique_id, UniqueId) else UniqueId(unique_id))
        self._join(c.allfold_comm_new, (raw, rank, world_size), device, logger, options)

    @classmethod
    def from_address(
        cls: type[_Self],
        host: str,
        port: int,
        rank: int,
        world_size: int,
        *,
        device: Any = None,
        logger: Logger | None = None,
        **options: Any,
    ) -> _Self:
        """Joins at `host` and `port`, where rank 0 listens."""
        arguments = (host, port, rank, world_size)
        comm = cls.__new__(cls)
        return comm._join(c.allfold_comm_new_from_address, arguments, device, logger, options)

    @classmethod
    def from_env(
        cls: type[_Self], *, device: Any = None, logger: Logger | None = None, **options: Any
    ) -> _Self:
        """Joins the ranks that `allfold run`, torchrun, mpirun or srun started."""
        return cls.__new__(cls)._join(c.allfold_comm_new_from_env, (), device, logger, options)

    def group(
        self: _Self, ranks: Iterable[int], *, logger: Logger | None = None, **options: Any
    ) -> _Self | None:
        """Makes a communicator of `ranks`. Every rank calls it, and the others get None."""
        try:
            members = array.array("i", list(ranks)).tobytes()
        except OverflowError:
            raise InvalidArgumentError("ranks has a number that is out of range") from None
        group = self._child(c.allfold_comm_new_group, (members,), logger, options)
        return None if group.closed else group

    def survivors(self: _Self, *, logger: Logger | None = None, **options: Any) -> _Self:
        """After a failure, makes a communicator of the ranks that are alive and call this."""
        return self._child(c.allfold_comm_new_from_survivors, (), logger, options)

    def _child(
        self: _Self,
        new: Callable[..., Any],
        arguments: tuple[Any, ...],
        logger: Logger | None,
        options: dict[str, Any],
    ) -> _Self:
        if logger is None and self._sink is not None:
            logger = self._sink.write
        child = type(self).__new__(type(self))
        # An exception's traceback must not hold the handle, so it is in no variable.
        return child._join(lambda *rest: new(self._handle, *rest), arguments, None, logger, options)

    def _join(
        self: _Self,
        new: Callable[..., Any],
        arguments: tuple[Any, ...],
        device: Any,
        logger: Logger | None,
        options: dict[str, Any],
    ) -> _Self:
        prepare_frameworks(Communicator)
        self._sink = None if logger is None else Sink(logger)
        self._handle = new(*arguments, new_config(device, self._sink, options))
        if self._handle is not None:
            self._rank: int = c.allfold_comm_get_rank(self._handle)
            self._world_size = c.allfold_comm_get_world_size(self._handle)
            self._device = c.allfold_comm_get_device(self._handle)
            self._registered: list[Operand] = []
            self._ledger = Ledger(self._device)
            c.keep(self._handle, self._ledger)
            self._key = next(_KEYS)
            _COMMUNICATORS[self._key] = self
        return self

    def close(self) -> None:
        """Releases this rank's end, and needs no peer. A call blocked in another thread is aborted.

        It may give data that is on its way a moment to leave. On the CPU, requests that are not
        done fail.
        """
        handle, self._handle = self._handle, None
        if handle is not None:
            c.interrupt_calls(handle)
            self._ledger.join_all(handle)
            self._ledger = Ledger(self._device)
            del handle
            self._registered = []
            c.flush_log()

    def __del__(self) -> None:
        if hasattr(self, "_ledger"):
            self._ledger.join_all(self._handle)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world_size

    @property
    def device(self) -> str:
        """Either "cpu" or a name such as "cuda:0"."""
        return device_name(self._device)

    def __repr__(self) -> str:
        if self.closed:
            return "<Communicator, closed>"
        return f"<Communicator, rank {self.rank} of {self.world_size} on {self.device}>"

    def parent_rank(self, rank: int) -> int:
        """The number that `rank` had in the communicator from which this one was made."""
        return c.allfold_comm_get_parent_rank(self._handle, rank)

    def translate_rank(self, rank: int, other: "Communicator") -> int | None:
        """The number in `other` of the member that is `rank` here, or None if it is not there."""
        number = c.allfold_comm_translate_rank(self._handle, rank, other._handle)
        return None if number == c.ALLFOLD_RANK_NONE else number

    def check(self) -> None:
        """Raises the communicator's failure, if it has had one."""
        c.allfold_comm_check(self._handle)

    def wait(self, *, stream: Any = None, timeout: float | None = None) -> bool:
        """Waits until `stream` is idle, or returns False after `timeout` seconds.

        It raises the communicator's failure, so True means that the results are good.
        """
        limit, value = milliseconds(timeout), stream_or_current(stream, self._device)
        if self._ledger.dropped:
            self._ledger.collect(self, start=True)
        return c.allfold_comm_wait(self._handle, value, limit)

    def abort(self, reason: object = None) -> None:
        """Fails the communicator on every rank, which releases their blocked calls.

        The start of `str(reason)` becomes part of their error. It never raises.
        """
        text = _reason_text(reason)
        with contextlib.suppress(InvalidStateError):  # Closed: there is nothing left to fail.
            c.abort(self._handle, text)

    def shutdown(self) -> None:
        """Releases the workspace and the registrations until `restart`. Collective."""
        self._ledger.collect(self, start=True)
        c.allfold_comm_shutdown(self._handle)
        self._registered = []

    def restart(self) -> None:
        """Undoes a shutdown. Collective."""
        c.allfold_comm_restart(self._handle)

    def shutdown_groups(self) -> None:
        """Shuts down each group made from this communicator, at any depth. Collective."""
        c.allfold_comm_shutdown_groups(self._handle)
        for comm in list(_COMMUNICATORS.values()):
            with contextlib.suppress(InvalidStateError):
                if comm.is_shut_down:
                    comm._registered = []

    def restart_groups(self) -> None:
        """Restarts each group made from this communicator, at any depth. Collective."""
        c.allfold_comm_restart_groups(self._handle)

    @property
    def is_shut_down(self) -> bool:
        return c.allfold_comm_is_shut_down(self._handle)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Goes around the capture of CUDA graphs, and registers their buffers. Collective.

        An exception cancels the scope without waiting for the other ranks.
        """
        c.allfold_comm_begin_capture_scope(self._handle)
        try:
            yield
        except BaseException:
            with contextlib.suppress(InvalidStateError):
                c.allfold_comm_cancel_capture_scope(self._handle)
            raise
        c.allfold_comm_end_capture_scope(self._handle)

    def clear_captures(self) -> None:
        """Undoes the registrations of `capture`, before their memory is freed. Collective."""
        c.allfold_comm_clear_captures(self._handle)

    def register_buffer(self, x: Any) -> None:
        """Spares large calls on `x` a staging copy, and keeps `x` alive. Collective."""
        operand = self._begin(x, None)[0].original
        size = operand.count * operand.dtype.size
        c.allfold_comm_register_buffer(self._handle, operand.address, size)
        self._registered.append(operand)

    def unregister_buffer(self, x: Any) -> None:
        """Undoes one `register_buffer`. Collective."""
        address = self._begin(x, None)[0].original.address
        c.allfold_comm_unregister_buffer(self._handle, address)
        for operand in [each for each in self._registered if each.address == address][:1]:
            self._registered.remove(operand)

    def route(self, collective: str, count: int, dtype: Any) -> Route:
        """The route of a method such as "all_reduce", where `count` is as in the C API."""
        kind = dtype_of(dtype)
        code = kind.code if kind.reducible else BYTE
        backend, algorithm, reason = c.allfold_comm_get_route(
            self._handle, COLLECTIVES[collective], count * kind.units, code
        )
        return Route(
            c.allfold_backend_get_name(backend), c.allfold_algorithm_get_name(algorithm), reason
        )

    def counters(self) -> dict[tuple[str, str], Counters]:
        """This rank's traffic, by the back end and algorithm of each route that it has used."""
        found = {}
        for backend, algorithm in itertools.product(BACKENDS, ALGORITHMS):
            calls, size = c.allfold_comm_get_counters(
                self._handle, BACKENDS[backend], ALGORITHMS[algorithm]
            )
            if calls:
                found[backend, algorithm] = Counters(calls, size)
        return found

    def wait_times(self) -> list[float]:
        """How many seconds this rank has waited for each rank, in all. They grow during a wait."""
        peers = range(self._world_size)
        return [c.allfold_comm_get_wait_time(self._handle, peer) / 1e9 for peer in peers]

    @property
    def direct_calls(self) -> int:
        """How many finished calls and replays ran on registered or symmetric buffers."""
        return c.allfold_comm_get_direct_calls(self._handle)


# By key, since a PyTorch operator takes only plain values.
_COMMUNICATORS: weakref.WeakValueDictionary[int, Communicator] = weakref.WeakValueDictionary()


def find(key: int) -> Communicator:
    if (comm := _COMMUNICATORS.get(key)) is None:
        raise InvalidStateError("the communicator is closed")
    return comm


@atexit.register
def _close_all() -> None:
    # A rank that exits without closing looks dead to peers that are finishing their last call.
    for comm in list(_COMMUNICATORS.values()):
        comm.close()
