"""allfold run: the ranks' environment, their signals, and that none is left behind."""

import os
import re
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

CLI = os.environ["CLI"]


@contextmanager
def ranks(count: int, script: str) -> Iterator[subprocess.Popen[str]]:
    """Starts the ranks, and yields once each has printed a line."""
    with subprocess.Popen(
        [CLI, "run", "-n", str(count), "--", "bash", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            assert launcher.stdout
            for _ in range(count):
                assert launcher.stdout.readline() == "ready\n"
            yield launcher
        finally:
            launcher.kill()


def finish(launcher: subprocess.Popen[str]) -> tuple[int, str, str]:
    """Closes the input. The pipes end only when every process that inherited them has gone."""
    out, err = launcher.communicate(timeout=60)
    return launcher.returncode, out, err


def run(count: int, *command: str) -> subprocess.CompletedProcess[str]:
    line = [CLI, "run", "-n", str(count), "--", *command]
    return subprocess.run(line, capture_output=True, text=True, timeout=60, check=False)


def test_each_rank_gets_its_environment() -> None:
    result = run(
        3,
        "bash",
        "-c",
        "echo $ALLFOLD_RANK $ALLFOLD_LOCAL_RANK $RANK $LOCAL_RANK $ALLFOLD_WORLD_SIZE $WORLD_SIZE"
        " $LOCAL_WORLD_SIZE $MASTER_ADDR $MASTER_PORT $ALLFOLD_ID",
    )
    assert result.returncode == 0
    rows = sorted(line.split() for line in result.stdout.splitlines())
    port, unique_id = rows[0][-2:]
    assert rows == [[rank] * 4 + ["3"] * 3 + ["127.0.0.1", port, unique_id] for rank in "012"]
    assert 0 < int(port) < 65536
    assert re.fullmatch("[0-9a-f]{256}", unique_id)


def test_arguments_arrive_untouched() -> None:
    words = ["-n", "5", "--", "--help", "perf", "", "a b", "[x,y]"]
    assert run(1, "printf", r"%s\n", *words).stdout.splitlines() == words


@pytest.mark.parametrize(
    ("end", "status", "message"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by signal 9 (Killed)")],
)
def test_a_failure_stops_the_others(end: str, status: int, message: str) -> None:
    script = f"""
        trap 'echo stopped; exit 1' TERM
        sleep 600 & setsid sleep 600 &
        echo ready
        if ((RANK == 1)); then read -r; {end}; fi
        wait"""
    with ranks(3, script) as launcher:
        assert finish(launcher) == (status, "stopped\n" * 2, f"allfold: rank 1 {message}\n")


def test_ranks_and_descendants_that_ignore_term_are_killed() -> None:
    script = """
        trap '' TERM
        sleep 600 & setsid sleep 600 &
        echo ready
        if ((RANK == 0)); then read -r; exit 3; fi
        wait"""
    with ranks(2, script) as launcher:
        assert finish(launcher)[0] == 3


def test_an_early_success_does_not_stop_the_others() -> None:
    result = run(2, "bash", "-c", "if ((RANK == 1)); then sleep 0.3; echo late; fi")
    assert (result.returncode, result.stdout) == (0, "late\n")


@pytest.mark.parametrize("name", ["TERM", "HUP", "USR1"])
def test_signals_are_forwarded(name: str) -> None:
    script = f"""
        import signal, os
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIG{name}])
        os.write(1, b"ready\\n")
        os.write(1, b"%d\\n" % signal.sigwait([signal.SIG{name}]))"""
    number = signal.Signals[f"SIG{name}"]
    with ranks(2, f"exec {sys.executable} -c 'if True:{script}'") as launcher:
        launcher.send_signal(number)
        assert finish(launcher) == (0, f"{number.value}\n" * 2, "")


def test_ranks_and_their_children_die_with_the_launcher() -> None:
    with ranks(2, "sleep 600 & echo ready; wait") as launcher:
        launcher.kill()
        assert finish(launcher)[0] == -signal.SIGKILL


def test_a_rank_can_read_the_terminal() -> None:
    child, terminal = os.forkpty()
    if child == 0:
        os.execv(CLI, [CLI, "run", "-n", "1", "--", "bash", "-c", "read -r n; echo got $n"])
    try:
        os.write(terminal, b"42\n")
        seen = b""
        while b"got 42" not in seen:
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 100)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(terminal)


def test_closed_standard_descriptors_change_nothing(tmp_path: Path) -> None:
    """The report of rank 1's failure goes nowhere, and rank 0 still gets its time to clean up."""
    script = """
        if [[ $RANK == 0 ]]; then
          trap 'sleep 0.2; touch cleaned; exit' TERM
          touch ready
          while :; do sleep 0.05; done
        fi
        until [[ -e ready ]]; do sleep 0.05; done
        exit 7
    """
    command = [os.path.abspath(CLI), "run", "-n", "2", "--", "bash", "-c", script]
    for closing in ("0<&- 2>&-", "0<&- 1>&- 2>&-"):
        closed = ["bash", "-c", f'exec "$@" {closing}', "bash", *command]
        assert subprocess.run(closed, cwd=tmp_path, timeout=60, check=False).returncode == 7
        (tmp_path / "cleaned").unlink()
        (tmp_path / "ready").unlink()


def test_a_command_that_cannot_run_gets_one_line(tmp_path: Path) -> None:
    missing = run(4, "no-such-program")
    assert missing.returncode == 127
    assert missing.stderr == "allfold: cannot run 'no-such-program': No such file or directory\n"
    assert run(4, str(tmp_path)).returncode == 126


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
