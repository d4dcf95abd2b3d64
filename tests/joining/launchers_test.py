"""Jobs under launchers that are told apart by their processes, as well as by their variables."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import pytest
from machines import FORK, OPTIONS, PATIENCE, check_sum, in_processes

from allfold import Communicator


def named(name: str, body: Callable[[], Any]) -> Any:
    """Runs `body` in a process whose program seems to have this name."""

    def run(_: int) -> Any:
        ctypes.CDLL(None).prctl(15, name.encode())
        return body()

    return in_processes(1, run)[0]


def hydra(rank: int, size: int) -> dict[str, str]:
    names = {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": size}
    return {name: str(value) for name, value in names.items()}


def slurm(rank: int, size: int, job: int) -> dict[str, str]:
    names = {"PROCID": rank, "STEP_NUM_TASKS": size, "STEP_NUM_NODES": 1, "JOB_ID": job}
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def join(variables: dict[str, str], rank: int, size: int, seed: int = 0) -> None:
    os.environ.update(variables)
    with Communicator.from_env(**OPTIONS) as comm:
        check_sum(comm, rank, size, seed)


@pytest.mark.parametrize("starter", ["hydra_pmi_proxy", "another"])
@pytest.mark.parametrize("size", [1, 2])
def test_two_jobs_with_the_same_variables_do_not_mix(starter: str, size: int) -> None:
    """The first to come are rank 0 of one job and the last rank of the other."""
    step, turn = slurm(0, 1, os.getpid()), FORK.Barrier(2 * size)

    def job(index: int) -> None:
        def rank(number: int) -> None:
            turn.wait(PATIENCE)
            time.sleep(0 if number == index * (size - 1) else 0.3)
            join(step | hydra(number, size), number, size, seed=index)

        named(starter, lambda: in_processes(size, rank))

    in_processes(2, job)


def test_a_script_may_stand_between_the_launcher_and_each_rank() -> None:
    program = "import allfold; allfold.Communicator.from_env(device='cpu', timeout=60).barrier()"
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", program]
    ranks = [subprocess.Popen(command, env=os.environ | hydra(rank, 2)) for rank in range(2)]
    assert [rank.wait() for rank in ranks] == [0, 0]


def test_mpiexec_inside_a_step_wins() -> None:
    step = slurm(1, 3, os.getpid())

    def ranks() -> None:
        in_processes(2, lambda rank: join(step | hydra(rank, 2), rank, 2))

    named("slurmstepd", lambda: named("hydra_pmi_proxy", ranks))


def test_a_step_inside_mpiexec_wins() -> None:
    job = os.getpid()

    def ranks() -> None:
        in_processes(2, lambda rank: join(hydra(0, 1) | slurm(rank, 2, job), rank, 2))

    named("hydra_pmi_proxy", lambda: named("slurmstepd", ranks))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
