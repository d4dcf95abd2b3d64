"""Requests, and what keeps their arrays in place for as long as the library may use them.

Freeing a request blocks on the CPU and starts it on a GPU, so the garbage collector must not choose
the moment. A communicator's Ledger holds each one until it is done. The communicator's handle holds
the ledger, and lets go only once the communicator has been freed and uses no array any more.
"""

import collections
import contextlib
import math
import threading
from typing import Any, NoReturn

from allfold import _allfold as c
from allfold._errors import Error, InvalidArgumentError
from allfold._handle import Resource
from allfold._names import CPU
from allfold._operand import Operand, StagedOperand, check_staging_stream
from allfold._streams import stream_or_current


def milliseconds(timeout: float | None) -> int:
    """The C API's form of a timeout in seconds."""
    if timeout is not None and not timeout >= 0:
        raise InvalidArgumentError(f"timeout cannot be {timeout}")
    return -1 if timeout is None or timeout > 1e15 else math.ceil(timeout * 1000)


class Transfer:
    """A request's handle and memory. It does not refer to its communicator."""

    def __init__(self, sends: list[Operand], receives: list[Operand], stream: int) -> None:
        self.handles: list[Any] = []  # The extension adds the one, where Ctrl-C cannot lose it.
        self.operands = sends + receives
        self.staged = [operand for operand in receives if type(operand) is StagedOperand]
        self.stream = stream
        self.batch = 0
        self.lock = threading.RLock()

    def deliver(self, comm: Resource, device: int) -> None:
        """Copies staged outputs back, once. The framework's current stream follows the request."""
        if not self.staged:
            return
        with self.lock:
            for operand in self.staged:
                operand.deliver()
            # The copies' memory goes back to the request's stream, for reuse in that one's order.
            current = stream_or_current(None, device)
            if self.staged and device != CPU and current != self.stream:
                c.allfold_comm_wait(comm._handle, current, -1)
            self.staged = []


class Ledger:
    """The transfers of one communicator that may still be using their arrays."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.pending: set[Transfer] = set()
        self.dropped: collections.deque[Transfer] = (
            collections.deque()
        )  # Of those, with no Request.
        # On a GPU, the batch that the library is holding. Testing a member would start it early.
        self.held_batch = 0

    def note_start(self, transfer: Transfer | None = None) -> None:
        """Follows a call that starts `transfer`, or else a blocking send or receive."""
        if transfer is None or transfer.batch == self.held_batch:
            self.held_batch += 1

    def held_on(self, stream: int) -> list[Transfer]:
        """Those that need no keeping once a call on `stream` has started the held batch.

        Their arrays are then as safe as a blocking call's. A captured one is never seen to end.
        """
        return [
            each
            for each in (list(self.pending) if self.device != CPU else ())
            if (each.batch, each.stream) == (self.held_batch, stream)
            and each.handles
            and not each.staged
        ]

    def release(self, transfer: Transfer) -> None:
        self.pending.discard(transfer)
        transfer.operands = []

    def wait(self, comm: Resource, transfer: Transfer, timeout: int) -> bool:
        done = c.allfold_request_wait((comm._handle, transfer.handles[0]), timeout)
        self.note_start(transfer)
        if done:
            transfer.deliver(comm, self.device)
            self.release(transfer)
        return done

    def collect(self, comm: Resource, start: bool = False) -> None:
        """Releases dropped transfers that are done, up to the first that is not, which goes last.

        With `start` it tests them all, which starts any that are held.
        """
        for _ in range(len(self.dropped)):
            try:
                transfer = self.dropped.popleft()
            except IndexError:  # Another thread has it.
                return
            if start or self.device == CPU or transfer.batch != self.held_batch:
                with contextlib.suppress(Error):  # The communicator's own calls report it.
                    self.wait(comm, transfer, 0)
            if transfer in self.pending:
                self.dropped.append(transfer)
                if not start:
                    return

    def join_all(self, comm_handle: Any) -> None:
        """Before a close on a GPU: makes it as safe to free the arrays as after a blocking call."""
        for transfer in list(self.pending) if self.device != CPU else ():
            for handle in transfer.handles:
                with contextlib.suppress(Error):
                    c.allfold_request_join((comm_handle, handle), transfer.stream)


class Request:
    """Messages that are on their way. Leave their arrays alone until it is done or joined.

    On the CPU they start at once. On a GPU a rank's requests are held until one is waited for,
    tested or joined, or the rank next sends or receives without a request. So make none there whose
    peer waits for a later call of this rank.

    Dropping it neither blocks nor cancels it. Closing its communicator fails it.
    """

    def __init__(
        self, comm: Resource, ledger: Ledger, transfer: Transfer, received: list[Any], waits: bool
    ) -> None:
        self._comm, self._ledger, self._transfer = comm, ledger, transfer
        self._received = received
        self._waits = waits  # An array's framework does not follow any stream that it could join.

    @property
    def received(self) -> list[Any]:
        """The arrays that the receives fill: those given, but for JAX, whose arrays are new."""
        return self._received

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until the messages are done, or returns False after `timeout` seconds."""
        done = self._ledger.wait(self._comm, self._transfer, milliseconds(timeout))
        self._ledger.collect(self._comm)
        return done

    def test(self) -> bool:
        """Whether the messages are done."""
        return self.wait(0)

    def join(self, stream: Any = None) -> None:
        """Makes later work on `stream` follow the messages. On the CPU it blocks until then.

        The default stream is the current one of PyTorch or CuPy.
        """
        comm, ledger, transfer = self._comm, self._ledger, self._transfer
        value = stream_or_current(stream, ledger.device)
        if transfer.staged and ledger.device != CPU:
            check_staging_stream("an output", stream_or_current(None, ledger.device), value)
        held = ledger.held_on(value) if transfer.batch == ledger.held_batch else []
        c.allfold_request_join((comm._handle, transfer.handles[0]), value)
        ledger.note_start(transfer)
        for each in held:
            ledger.release(each)
        if self._waits and stream is None:
            ledger.wait(comm, transfer, -1)
        transfer.deliver(comm, ledger.device)
        if ledger.device == CPU or value == transfer.stream:
            ledger.release(transfer)
        ledger.collect(comm)

    def __del__(self) -> None:
        if self._transfer in self._ledger.pending:
            self._ledger.dropped.append(self._transfer)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Request cannot be copied or pickled")
