"""A Communicator's messages, and the collectives with a count for each rank."""

import array
import itertools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from allfold import _allfold as c
from allfold._arrays import FRAMEWORKS, in_place_output, read_output
from allfold._collectives import Array, Collectives, shaped_code
from allfold._dtypes import DType, at_odd_address
from allfold._errors import InvalidArgumentError
from allfold._operand import Operand, StagedOperand
from allfold._requests import Ledger, Request, Transfer
from allfold._streams import OwnStream, stream_or_current, stream_value

Pairs = Iterable[tuple[Any, int]]

_MESSAGE = struct.Struct("QQii")  # allfold_message
_MOST = 2**64 - 1  # The library refuses such a count or address, and names the cause.


def _count_and_code(operand: Operand) -> tuple[int, int]:
    dtype = at_odd_address(operand.dtype) if operand.address & 1 else operand.dtype
    return operand.count * dtype.units, shaped_code(operand, dtype)


def _rows(source: Operand) -> int:
    if not source.shape:
        raise InvalidArgumentError("x has no dimension to count along")
    return source.shape[0]


def _row_type(source: Operand, target: Operand) -> tuple[DType, int]:
    """The type on the wire, and its code with the shape of a row: all that ranks have in common."""
    dtype = at_odd_address(source.dtype) if (source.address | target.address) & 1 else source.dtype
    return dtype, shaped_code(source, dtype, (1, *source.shape[1:]))


def _in_elements(rows: list[int], source: Operand, dtype: DType) -> bytes:
    width = math.prod(source.shape[1:]) * dtype.units
    return array.array("Q", [min(count * width, _MOST) for count in rows]).tobytes()


def _overlap(one: Operand, other: Operand) -> bool:
    ends = (each.address + each.count * each.dtype.size for each in (one, other))
    return max(one.address, other.address) < min(ends)


class _Batch:
    """The arrays of several messages, and the C API's description of them."""

    def __init__(self, comm: "Messages", stream: Any) -> None:
        self._comm = comm
        self._stream = None if stream is None else stream_value(stream)
        self.sources: list[Operand] = []
        self.targets: list[Operand] = []
        self.received: list[Any] = []
        self.sends, self.receives = b"", b""

    @property
    def stream(self) -> int:
        """The one named, else the first array's."""
        return stream_or_current(None, self._comm._device) if self._stream is None else self._stream

    def add_send(self, x: Any, peer: int, name: str) -> None:
        self.sources.append(self._read(x, name))
        self.sends += self._describe(self.sources[-1], peer)

    def add_receive(self, out: Any, peer: int, name: str) -> None:
        given, device = self._read(out, name), self._comm._device
        out, target = in_place_output(out, name, given, None, name, device, self.stream)
        self.targets.append(target)
        self.received.append(out)
        self.receives += self._describe(target, peer)

    def add(self, sends: Pairs, receives: Pairs) -> "_Batch":
        for kind, pairs, add in (
            ("sends", sends, self.add_send),
            ("receives", receives, self.add_receive),
        ):
            for index, pair in enumerate(pairs):
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise TypeError(f"{kind}[{index}] must be a pair of an array and a rank")
                add(pair[0], pair[1], f"{kind}[{index}]")
        # The library sees only the copy of a staged array, so it cannot tell this itself.
        if any(type(operand) is StagedOperand for operand in self.sources + self.targets):
            pairings = itertools.chain(
                itertools.product(self.targets, self.sources),
                itertools.combinations(self.targets, 2),
            )
            if any(_overlap(one.original, other.original) for one, other in pairings):
                raise InvalidArgumentError("an output overlaps an input or another output")
        return self

    def _read(self, x: Any, name: str) -> Operand:
        operand = FRAMEWORKS[type(x)].read(x, name, self._comm._device, self._stream)
        if self._stream is None:
            self._stream = operand.stream
        return operand

    def _describe(self, operand: Operand, peer: int) -> bytes:
        try:
            peer = operator.index(peer)
        except TypeError:
            raise TypeError(f"peer must be an integer, not {peer!r}") from None
        if not -(2**31) <= peer < 2**31:
            raise InvalidArgumentError(f"peer is {peer}, which is out of range")
        count, code = _count_and_code(operand)
        return _MESSAGE.pack(min(operand.address, _MOST), min(count, _MOST), code, peer)


class Messages(Collectives):
    _ledger: Ledger

    def _counts(self, counts: Any, name: str) -> list[int]:
        try:
            rows = list(
                map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts)
            )
        except TypeError:
            raise TypeError(f"{name} must be a sequence of integers, not {counts!r}") from None
        if len(rows) != self._world_size or min(rows) < 0:
            raise InvalidArgumentError(
                f"{name} is {rows}, but must have a count of 0 or more for each of "
                f"{self._world_size} ranks"
            )
        return rows

    def _run_messages(
        self,
        function: Callable[..., None],
        arguments: tuple[Any, ...],
        stream: Any,
        value: int,
        *operands: Operand,
    ) -> None:
        """As `_run`, for a call that also starts the requests that are held."""
        ledger = self._ledger
        held = ledger.held_on(value) if ledger.pending else ()
        self._run(function, arguments, stream, value, *operands)
        ledger.note_start()
        for transfer in held:
            ledger.release(transfer)
        if ledger.dropped:
            ledger.collect(self)

    def _start(self, batch: _Batch, stream: Any) -> Request:
        ledger, value = self._ledger, batch.stream
        transfer = Transfer(batch.sources, batch.targets, value)
        opaque = [operand for operand in transfer.operands if operand.opaque and stream is None]
        for operand in opaque:
            if operand.stream:
                c.allfold_comm_wait(self._handle, operand.stream, -1)
        ledger.collect(self)
        transfer.batch = ledger.held_batch
        try:
            ledger.pending.add(transfer)
            c.allfold_request_new(
                self._handle, batch.sends, batch.receives, value, transfer.handles
            )
        finally:
            if not transfer.handles:
                ledger.release(transfer)
        if type(value) is OwnStream and value.captured is not None:
            value.captured += transfer.operands
        request = Request(self, ledger, transfer, batch.received, bool(opaque))
        for target in batch.targets:
            target.original.deliver()  # Its old values are lost from now on.
        return request

    def all_gatherv(
        self, x: Array, counts: Sequence[int], out: Any = None, *, stream: Any = None
    ) -> Array:
        """Joins the [counts[r], ...] of each rank r into [sum(counts), ...]."""
        source, value = self._begin(x, stream)
        rows = self._counts(counts, "counts")
        if _rows(source) != rows[self._rank]:
            raise InvalidArgumentError(
                f"x has shape {tuple(source.shape)}, but counts[{self._rank}] is {rows[self._rank]}"
            )
        joined = (sum(rows), *source.shape[1:])
        out, target = read_output(x, out, "out", self._device, value, source, joined)
        dtype, code = _row_type(source, target)
        arguments = source.address, _in_elements(rows, source, dtype), code, value, target.address
        self._run(c.allfold_comm_all_gatherv, arguments, stream, value, source, target)
        target.deliver()
        return out

    def alltoallv(
        self,
        x: Array,
        input_counts: Sequence[int],
        output_counts: Sequence[int],
        out: Any = None,
        *,
        stream: Any = None,
    ) -> Array:
        """Sends the next `input_counts[r]` rows of `x` to each rank r.

        Returns the `output_counts[s]` rows from each rank s, in rank order.
        """
        source, value = self._begin(x, stream)
        sent = self._counts(input_counts, "input_counts")
        expected = self._counts(output_counts, "output_counts")
        if _rows(source) != sum(sent):
            raise InvalidArgumentError(
                f"x has shape {tuple(source.shape)}, but input_counts add up to {sum(sent)}"
            )
        joined = (sum(expected), *source.shape[1:])
        out, target = read_output(x, out, "out", self._device, value, source, joined)
        dtype, code = _row_type(source, target)
        counts = _in_elements(sent, source, dtype), _in_elements(expected, source, dtype)
        arguments = source.address, *counts, code, value, target.address
        self._run(c.allfold_comm_alltoallv, arguments, stream, value, source, target)
        target.deliver()
        return out

    def send(self, x: Any, peer: int, *, stream: Any = None) -> None:
        """Sends `x` to `peer`, and may wait for its receive. A ring needs a batch or requests."""
        source, value = self._begin(x, stream)
        arguments = source.address, *_count_and_code(source), peer, value
        self._run_messages(c.allfold_comm_send, arguments, stream, value, source)

    def receive(self, out: Array, peer: int, *, stream: Any = None) -> Array:
        """Puts the next message from `peer` into `out`, and returns that."""
        given, value = self._begin(out, stream, "out")
        out, target = in_place_output(out, "out", given, None, "out", self._device, value)
        arguments = *_count_and_code(target), peer, value, target.address
        self._run_messages(c.allfold_comm_receive, arguments, stream, value, target)
        target.deliver()
        return out

    def send_receive(
        self, sends: Pairs = (), receives: Pairs = (), *, stream: Any = None
    ) -> list[Any]:
        """Sends and receives pairs of an array and a rank, all at once. Returns those received."""
        batch = _Batch(self, stream).add(sends, receives)
        value, operands = batch.stream, batch.sources + batch.targets
        arguments = batch.sends, batch.receives, value
        self._run_messages(c.allfold_comm_send_receive, arguments, stream, value, *operands)
        for target in batch.targets:
            target.deliver()
        return batch.received

    def isend(self, x: Any, peer: int, *, stream: Any = None) -> Request:
        """A `send` that returns at once. `Request` says when it starts."""
        batch = _Batch(self, stream)
        batch.add_send(x, peer, "x")
        return self._start(batch, stream)

    def ireceive(self, out: Any, peer: int, *, stream: Any = None) -> Request:
        """A `receive` that returns at once. `Request` says when it starts."""
        batch = _Batch(self, stream)
        batch.add_receive(out, peer, "out")
        return self._start(batch, stream)

    def isend_receive(
        self, sends: Pairs = (), receives: Pairs = (), *, stream: Any = None
    ) -> Request:
        """A `send_receive` that returns at once. `Request` says when it starts."""
        return self._start(_Batch(self, stream).add(sends, receives), stream)
