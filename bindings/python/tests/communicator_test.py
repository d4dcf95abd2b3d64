"""Joining, groups, restart, errors, logs and closing, with ranks as threads."""

import copy
import datetime
import gc
import logging
import os
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from support import communicators, free_port, in_threads, run_ranks

import allfold


def total(comm: allfold.Communicator, value: int) -> int:
    return int(comm.all_reduce(np.array(value)))


def test_unique_id() -> None:
    uid = allfold.UniqueId.new()
    copies = {allfold.UniqueId(bytes(uid)), allfold.UniqueId.fromhex(uid.hex())}
    assert copies == {pickle.loads(pickle.dumps(uid))} == {uid}
    assert uid != allfold.UniqueId.new("127.0.0.1")
    with pytest.raises(allfold.InvalidArgumentError, match="128 bytes, not 3"):
        allfold.UniqueId(b"abc")
    with pytest.raises(allfold.InvalidArgumentError, match="not a unique ID"):
        allfold.UniqueId.fromhex("xy")
    with pytest.raises(TypeError):
        allfold.UniqueId(128)


def test_joining_by_address() -> None:
    port, options = free_port(), {"device": "cpu", "token": "t", "deterministic": True}

    def body(rank: int) -> tuple[Any, ...]:
        with allfold.Communicator.from_address("127.0.0.1", port, rank, 2, **options) as comm:
            return comm.rank, comm.world_size, comm.device, total(comm, rank + 3)

    assert in_threads(2, body) == [(0, 2, "cpu", 7), (1, 2, "cpu", 7)]
    with pytest.raises(allfold.InvalidArgumentError, match="port is 65536"):
        allfold.Communicator.from_address("127.0.0.1", 65536, 0, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeuot": 1}, 'no option "timeuot"'),
        ({"timeout": -1.0}, "timeout cannot be"),
        ({"token": "a\0b"}, "null character"),
        ({"device": -1}, "device cannot be -1"),
    ],
)
def test_bad_options(options: dict[str, Any], message: str) -> None:
    with pytest.raises(allfold.InvalidArgumentError, match=message):
        allfold.Communicator(allfold.UniqueId.new(), 0, 1, **options)


def test_cuda_never_means_the_cpu(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("ALLFOLD_DEVICE", "cpu")
    if allfold.device_count():
        assert run_ranks(1, lambda comm: comm.device, device="cuda") == ["cuda:0"]
    else:
        with pytest.raises(allfold.UnsupportedError, match="no GPU"):
            allfold.Communicator(allfold.UniqueId.new(), 0, 1, device="cuda")


def test_groups() -> None:
    def body(comm: allfold.Communicator) -> None:
        pair = comm.group([0, 2], timeout=datetime.timedelta(seconds=20))
        assert (pair is None) == (comm.rank == 1)
        if pair:
            assert total(pair, comm.rank + 1) == 4
            assert pair.parent_rank(1) == 2
            assert [comm.translate_rank(rank, pair) for rank in range(3)] == [0, None, 1]
        comm.shutdown_groups()
        assert not comm.is_shut_down and (pair is None or pair.is_shut_down)
        comm.restart_groups()
        assert pair is None or total(pair, 5) == 10
        with pytest.raises(allfold.InvalidArgumentError, match="out of range"):
            comm.group([2**40])

    run_ranks(3, body)


def test_restart() -> None:
    def body(comm: allfold.Communicator) -> None:
        comm.shutdown()
        with pytest.raises(allfold.InvalidStateError, match="shut down"):
            comm.barrier()
        comm.restart()
        assert total(comm, 2) == 4

    run_ranks(2, body)


def test_an_exception_cancels_a_capture_scope_without_waiting() -> None:
    with communicators(2) as comms:
        for _ in range(2):  # Scopes do not nest, so the second shows that the first is closed.
            with pytest.raises(KeyError), comms[0].capture():
                raise KeyError

    def body(comm: allfold.Communicator) -> None:
        with comm.capture(), pytest.raises(allfold.InvalidStateError, match="scope is open"):
            comm.clear_captures()
        comm.clear_captures()

    run_ranks(2, body)


def test_routes_and_counters() -> None:
    def body(comm: allfold.Communicator) -> None:
        route = comm.route("all_reduce", 10, np.float32)
        assert route.backend == "host" and route.reason
        for _ in range(3):
            comm.all_reduce(np.zeros(10, "f4"))
        assert comm.counters() == {(route.backend, route.algorithm): allfold.Counters(3, 120)}
        assert comm.direct_calls == 0
        assert comm.wait(timeout=0) is True

    run_ranks(2, body)


def test_a_timeout_names_the_rank_and_pickles() -> None:
    def body(comm: allfold.Communicator) -> Any:
        return comm.group([0, 1], timeout=2.0)

    first, _late = run_ranks(2, body)
    with pytest.raises(TimeoutError) as caught:
        first.barrier()
    error = pickle.loads(pickle.dumps(caught.value))
    assert type(error) is allfold.TimeoutError
    assert (error.code, error.rank, str(error)) == (4, 1, str(caught.value))
    with pytest.raises(allfold.TimeoutError):
        first.check()


def test_mismatch() -> None:
    def body(comm: allfold.Communicator) -> None:
        with pytest.raises(allfold.MismatchError):
            comm.all_reduce(np.zeros(4 + comm.rank))

    run_ranks(2, body)


def test_abort_and_survivors() -> None:
    def body(comm: allfold.Communicator) -> None:
        if comm.rank == 1:
            comm.abort("é" * 600)  # The library cuts the reason short.
            return
        with pytest.raises(allfold.AbortedError, match="éé") as caught:
            comm.barrier()
        assert caught.value.rank == 1
        with comm.survivors() as rest:
            assert total(rest, comm.rank + 1) == 4

    run_ranks(3, body)


class Unprintable:
    def __str__(self) -> str:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("reason", "heard"),
    [
        (None, "rank 0 aborted the communicator"),
        ("nul\0tail", "tail"),
        ("caf\udce9 \ud83d tail", "tail"),
        ("%s%n%(a)s{0}", "%s%n%(a)s{0}"),
        ("€" * 1_000_000, "€€"),
        ("a" + "€" * 2000, "€€"),  # Wherever the two are cut, one is cut inside a character.
        (b"\xff tail", "tail"),
        (KeyError(7), ": 7"),
        (Unprintable(), "unprintable Unprintable"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_reason_aborts(caplog: pytest.LogCaptureFixture, reason: object, heard: str) -> None:
    with caplog.at_level(logging.DEBUG), communicators(2, logger=logging.getLogger("tp")) as comms:
        comms[0].abort(reason)
        with pytest.raises(allfold.AbortedError) as caught:
            comms[1].barrier()
    comms[0].abort(reason)
    assert heard in str(caught.value) and str(caught.value).isprintable()
    assert any(heard in message for message in caplog.messages)


def test_closing_under_a_blocked_call() -> None:
    with communicators(2) as comms, ThreadPoolExecutor() as pool:
        buffer = allfold.Buffer("cpu", 1 << 26)
        blocked = pool.submit(comms[0].all_reduce, buffer.view("float32"))
        time.sleep(0.3)  # This thread runs on only if the other has given up the GIL.
        assert not blocked.done()
        buffer.close()
        comms[0].close()
        assert isinstance(blocked.exception(), allfold.AbortedError | allfold.InvalidStateError)
        with pytest.raises(allfold.Error):
            comms[1].barrier()


@pytest.mark.parametrize("end", ["close", "abort"])
def test_ending_calls_that_queue_behind_each_other(end: str) -> None:
    with communicators(2) as comms, ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(call) for call in (comms[0].barrier, comms[0].barrier)]
        time.sleep(0.2)
        calls.append(pool.submit(comms[0].group, [0]))
        time.sleep(0.1)
        getattr(comms[0], end)()
        for call in calls:
            assert isinstance(call.exception(), allfold.AbortedError | allfold.InvalidStateError)


def test_closing_amid_calls() -> None:
    def call_until_closed(comm: allfold.Communicator) -> None:
        with pytest.raises(allfold.InvalidStateError, match="the communicator is closed"):
            while True:
                comm.all_reduce(np.zeros(1000))

    for _ in range(5):
        with communicators(1) as (comm,):
            threading.Timer(0.02, comm.close).start()
            in_threads(3, lambda _, comm=comm: call_until_closed(comm))
            assert comm.closed


def test_the_garbage_collector_frees_a_communicator() -> None:
    def join() -> None:
        uid = allfold.UniqueId.new()
        for comm in in_threads(2, lambda rank: allfold.Communicator(uid, rank, 2, device="cpu")):
            comm.cycle = comm
            with pytest.raises(TypeError, match="cannot be copied"):
                copy.copy(comm)

    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    join()
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before


def test_logging(caplog: pytest.LogCaptureFixture) -> None:
    with caplog.at_level(logging.DEBUG):
        run_ranks(1, lambda comm: comm.barrier(), logger=logging.getLogger("tp"), log="debug")
    assert any(
        (name, level) == ("tp", logging.DEBUG) and "barrier" in message
        for name, level, message in caplog.record_tuples
    )


def test_a_group_keeps_its_parent_s_logger() -> None:
    lines = []
    (group,) = run_ranks(1, lambda comm: comm.group([0]), logger=lambda *line: lines.append(line))
    gc.collect()
    group.shutdown()
    assert lines[-1] == (logging.INFO, "rank 0: shut down")


def test_a_logger_that_raises_does_not_fail_the_call(monkeypatch: pytest.MonkeyPatch) -> None:
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    assert run_ranks(1, lambda comm: total(comm, 3), logger=lambda *_: 1 / 0, log="debug") == [3]
    assert {report.exc_type for report in reported} == {ZeroDivisionError}


def test_the_machine() -> None:
    assert "NCCL" in allfold.report()
    with pytest.raises(allfold.Error, match=r"CUDA|device"):
        allfold.Stream(allfold.device_count())


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
