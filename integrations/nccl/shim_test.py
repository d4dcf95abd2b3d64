"""Programs under `allfold nccl`: on the stand-ins if STAND_INS is set, and otherwise on a GPU.

The programs check their own results, and the tests where their calls went and what they were told.
"""

import importlib.util
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pytest
from jobs import HERE, STAND_IN_NCCL, STAND_INS, Job, Rank, find_nccl, shares_a_gpu

DETERMINISTIC = {"ALLFOLD_DETERMINISTIC": " ON "}
MANY_STREAMS = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}
HOSTS = {r: {"NCCL_HOSTID": f"host{r}", "ALLFOLD_HOST_ID": f"host{r}"} for r in range(3)}


def scenario(*arguments: str, **options: Any) -> Job:
    return Job([sys.executable, "-S", str(HERE / "scenarios.py"), *arguments], **options)


def torch(*arguments: str, **env: str) -> Job:
    command = [sys.executable, str(HERE / "torch_program.py"), *arguments]
    env["ALLFOLD_NATIVE_MAX_SIZE"] = ""
    return Job(command, 3, env, dies="kill" in arguments, needs=["gpu", "torch"])


def runs(**jobs: Job) -> Any:
    """Gives a test the ranks of each of these jobs, but those that are not for this set-up."""
    wrong = {"gpu"} if STAND_INS else {"stand-ins"}
    if not shares_a_gpu():
        wrong.add("one process")
    jobs = {name: job for name, job in jobs.items() if not wrong.intersection(job.needs)}
    if not jobs:
        return lambda test: None
    return pytest.mark.parametrize("job", jobs.values(), ids=jobs.keys())


@pytest.fixture(scope="module")
def started(request: pytest.FixtureRequest) -> Iterator[dict[int, Future[list[Rank]]]]:
    if find_nccl() is None:
        pytest.skip("there is no GPU, or no NCCL")
    jobs = [item.callspec.params["job"] for item in request.session.items]
    with ThreadPoolExecutor(4) as pool:
        yield {id(job): pool.submit(job.run) for job in jobs}


@pytest.fixture
def ranks(job: Job, started: dict[int, Future[list[Rank]]]) -> list[Rank]:
    if "torch" in job.needs and importlib.util.find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    ranks = started[id(job)].result()
    for number, rank in enumerate(ranks):
        print(f"--- rank {number}, status {rank.status} after {rank.seconds:.0f} s")
        print(rank.output[-6000:])
    if job.dies:
        assert ranks.pop(1).status == -signal.SIGKILL
    else:
        assert [rank.status for rank in ranks] == [0] * job.ranks
    return ranks


# The slowest come first.
@runs(
    lazy=torch(),
    eager=torch("eager"),
    nonblocking=torch("eager", TORCH_NCCL_USE_COMM_NONBLOCKING="1"),
)
def test_pytorch_with_subgroups_sends_and_a_graph(ranks: list[Rank]) -> None:
    for number, rank in enumerate(ranks):
        assert rank.output.count("passed ") == 3
        assert str(find_nccl()[1]) in rank.output
        assert rank.calls["AllReduce on allfold"] >= 11
        assert rank.calls["AllReduce on NCCL"] == 1  # The pre-multiplied sum.
        assert rank.calls["AllGather on allfold"] == rank.calls["ReduceScatter on allfold"] == 1
        assert rank.calls["Send on NCCL"] >= 1
        assert (" of 2: ncclAllReduce on allfold (cuda): 2 calls" in rank.output) == (number != 1)


@runs(kill=torch("kill"))
def test_pytorch_ends_with_the_name_of_a_killed_rank(ranks: list[Rank]) -> None:
    for rank in ranks:
        assert rank.status not in (0, -signal.SIGKILL, -signal.SIGUSR1)
        assert "allfold: rank 1 " in rank.output


@runs(ctypes=scenario("uneven_inits"))
def test_ranks_may_group_their_inits_differently(ranks: list[Rank]) -> None:
    assert all(rank.calls == {"AllReduce on allfold": 2} for rank in ranks)


@runs(c=Job([str(HERE / "one_thread")], 1, needs=["one process"]))
def test_a_linked_program_with_init_all(ranks: list[Rank]) -> None:
    assert ranks[0].output.startswith(f"NCCL {find_nccl()[0]}\n")
    assert "passed eager\npassed graph\n" in ranks[0].output
    assert ranks[0].calls == {"AllReduce on allfold": 3 * 4, "Broadcast on NCCL": 3 * 4}


@runs(ctypes=scenario("one_thread", "40" if STAND_INS else "3000", ranks=1, needs=["one process"]))
def test_one_thread_drives_two_ranks(ranks: list[Rank]) -> None:
    assert ranks[0].calls == {"AllReduce on allfold": 2 + 2 * (40 if STAND_INS else 3000)}


@runs(ctypes=scenario("collectives", ranks=3))
def test_where_each_call_goes(ranks: list[Rank]) -> None:
    for number, rank in enumerate(ranks):
        assert rank.calls == {
            "AllReduce on allfold": 2,
            "AllReduce on NCCL": 4 if number == 0 else 2,
            "ReduceScatter on allfold": 1,
            "ReduceScatter on NCCL": 1,
            "AllGather on allfold": 1,
            "AllGather on NCCL": 1,
            "Reduce on NCCL": 1,
            "Broadcast on NCCL": 1,
        }
        assert f"communicator 0, rank {number} of 3: ncclReduce on NCCL: 1 call, 384 bytes\n" in (
            rank.output
        )
        assert not STAND_INS or "option timeout=168h" in rank.output


@runs(
    graph=scenario("graph"),
    odd_buffers=scenario("odd_buffers"),
    streams=scenario("streams"),
    groups=scenario("groups"),
    uneven_groups=scenario("uneven_groups", env=MANY_STREAMS),
    uneven_groups_nonblocking=scenario("uneven_groups", "nonblocking", env=MANY_STREAMS),
    children=scenario("children", ranks=3),
    children_nonblocking=scenario("children", "nonblocking", ranks=3),
    closing=scenario("closing"),
    by_path=scenario("simple", env={"OPEN_NCCL_AS": str((find_nccl() or (0, ""))[1])}),
    by_link=scenario("simple", env={"OPEN_NCCL_AS": "./libnccl.so"}, needs=["stand-ins"]),
)
def test_right_results_on_allfold(job: Job, ranks: list[Rank]) -> None:
    for number, rank in enumerate(ranks):
        assert rank.calls["AllReduce on allfold"] >= 2
        # One call of `groups` is there for NCCL to refuse.
        assert rank.calls.get("AllReduce on NCCL", 0) == ("groups" in job.command and number == 0)


@runs(alone=scenario("simple", ranks=1, env=DETERMINISTIC, needs=["stand-ins"]))
def test_one_rank_stays_on_nccl_in_silence(ranks: list[Rank]) -> None:
    assert ranks[0].calls == {"AllReduce on NCCL": 2}
    assert "stays on NCCL" not in ranks[0].output


@runs(
    mismatch=scenario("simple", own={1: {"ALLFOLD_MAX_BLOCKS": "3"}}),
    bad_value=scenario("simple", own={1: {"ALLFOLD_TIMEOUT": "soon"}}, needs=["stand-ins"]),
    no_address=scenario("simple", own={0: {"ALLFOLD_ADDRESS": "a:b"}}, needs=["stand-ins"]),
    one_fails=scenario("simple", own={1: {"STAND_IN_FAIL_JOIN": "1"}}, needs=["stand-ins"]),
    hosts=scenario("simple", own=HOSTS, needs=["gpu"]),
)
def test_all_ranks_stand_aside_and_one_says_why(job: Job, ranks: list[Rank]) -> None:
    assert all(rank.calls == {"AllReduce on NCCL": 2} for rank in ranks)
    lines = [line for rank in ranks for line in rank.output.splitlines() if "stays on" in line]
    causes = ("max_blocks", "soon", "a:b", "NULL", "machines")
    assert len(lines) == 1 and any(cause in lines[0] for cause in causes)


@runs(
    native=scenario("deterministic", ranks=3, env=DETERMINISTIC),
    hosts=scenario("deterministic", ranks=3, env=DETERMINISTIC, own=HOSTS, needs=["gpu"]),
)
def test_deterministic_mode_reduces_on_allfold_or_not_at_all(job: Job, ranks: list[Rank]) -> None:
    for rank in ranks:
        assert [call for call in rank.calls if "on NCCL" in call] == ["Broadcast on NCCL"]
        assert rank.output.count("communicator 1") == 0  # allfold's own NCCL is not the shim's.
        assert rank.calls["Reduce on allfold (nccl)" if job.own else "Reduce on allfold"] == 2
        assert "error 5: allfold: ncclAllReduce cannot run on allfold" in rank.output
        assert "pre-multiplied sum" in rank.output


@runs(
    one_rank=scenario("refused", own={1: DETERMINISTIC}, needs=["stand-ins"]),
    slip=scenario("refused", env={"ALLFOLD_DETERMINISTIC": "ture"}, needs=["stand-ins"]),
)
def test_deterministic_mode_never_falls_back(ranks: list[Rank]) -> None:
    for rank in ranks:
        assert rank.calls == {"Broadcast on NCCL": 1}
        assert "deterministic" in rank.output.split("DETERMINISTIC demands: ")[-1].lower()


@runs(
    abort=scenario("killed", ranks=3, dies=True),
    shrink=scenario("killed", "shrink", ranks=3, dies=True, needs=["stand-ins"]),
)
def test_a_killed_rank_is_named(ranks: list[Rank]) -> None:
    for rank in ranks:
        assert rank.status == 0
        assert "state: NCCL error 6: allfold: rank 1 " in rank.output
        assert "call: NCCL error 6: allfold: rank 1 " in rank.output
        assert ": failed: rank 1 " in rank.output


@runs(
    abort=scenario("stuck", "CommAbort"),
    revoke=scenario("stuck", "CommRevoke", needs=["stand-ins"]),
)
def test_an_abort_ends_the_kernels(ranks: list[Rank]) -> None:
    assert "NCCL error 6: allfold: rank 0 aborted" in ranks[1].output


@runs(late=scenario("stuck", "timeout", own={0: {"ALLFOLD_TIMEOUT": "3s"}}, needs=["stand-ins"]))
def test_a_timeout_that_is_set_holds(ranks: list[Rank]) -> None:
    assert all("rank 1" in rank.output.split("NCCL error 6: ")[1] for rank in ranks)


@runs(init=scenario("aborted_init", ranks=1, needs=["stand-ins"]))
def test_an_init_can_be_aborted(ranks: list[Rank]) -> None:
    assert ranks[0].calls == {}


@runs(**{way: scenario("early_leaver", way) for way in ("exit", "_exit", "abort")})
def test_leaving_fails_only_those_who_go_on_calling(ranks: list[Rank]) -> None:
    assert ranks[1].calls == {"AllReduce on allfold": 1}
    assert "NCCL error 6: allfold: rank 1 " in ranks[0].output


@runs(copy=scenario("second_copy", str(STAND_IN_NCCL), ranks=1, needs=["stand-ins"]))
def test_lookups_keep_their_meaning(ranks: list[Rank]) -> None:
    assert ranks[0].output.count("a second copy of NCCL") == 1


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, *sys.argv[1:]]))
