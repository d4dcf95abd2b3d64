"""Runs the scheduler, and kills or stops the workers that it says it has started."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import pytest


class Scheduler:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        self.workers: dict[int, int] = {}

    def request(self, line: str) -> tuple[str, str]:
        """Returns the answer, and what was logged before it."""
        print(line, file=self.process.stdin, flush=True)
        log = ""
        for output in self.process.stdout:
            if output.startswith(("result:", "error:")):
                return output.strip(), log
            if started := re.match(r"started worker (\d+) as process (\d+)", output):
                self.workers[int(started[1])] = int(started[2])
            log += output
        raise AssertionError(f"the scheduler ended:\n{log}")


@contextmanager
def running(deadline: str) -> Iterator[Scheduler]:
    command = [sys.argv[1], "-workers=3", f"-deadline={deadline}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as process:
        scheduler = Scheduler(process)
        assert scheduler.request("1 2 -0.5")[0] == "result: [6 12 -3]"
        yield scheduler
    assert process.returncode == 0
    assert not any(os.path.exists(f"/proc/{pid}") for pid in scheduler.workers.values())


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_worker_is_named_and_replaced(victim: int) -> None:
    with running("60s") as scheduler:
        before = dict(scheduler.workers)
        os.kill(before[victim], signal.SIGKILL)
        answer, log = scheduler.request("10")
        assert re.search(rf"worker 1 reports: allfold: .*rank {victim}\b", log), log
        assert answer == "result: [60]"
        assert [rank for rank in before if before[rank] != scheduler.workers[rank]] == [victim]
        assert scheduler.request("7") == ("result: [42]", "")


def test_a_stopped_worker_misses_the_deadline() -> None:
    with running("1s") as scheduler:
        stopped = scheduler.workers[1]
        os.kill(stopped, signal.SIGSTOP)
        answer, log = scheduler.request("10")
        assert "deadline exceeded" in log
        assert "worker 1 missed the deadline" in log
        assert answer == "result: [60]"
        assert scheduler.workers[1] != stopped


def test_a_bad_request_is_refused() -> None:
    with running("60s") as scheduler:
        assert re.match('error: .*"two"', scheduler.request("1 two")[0])
        assert scheduler.request("2") == ("result: [12]", "")


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
