"""What PyTorch does to a module that holds a communicator. Its peer is a thread that uses NumPy."""

import contextlib
import copy
import io
import os
import pickle
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import communicators

import allfold

torch = pytest.importorskip("torch")
Tensor = torch.Tensor
at = pytest.importorskip("allfold.torch")
proxy_tensor = pytest.importorskip("torch.fx.experimental.proxy_tensor")


@pytest.fixture
def comm() -> Iterator[allfold.Communicator]:
    """Rank 0 of 2. The other adds 10 to every sum of 2 x 4 elements."""

    def serve(peer: allfold.Communicator) -> None:
        with contextlib.suppress(allfold.Error):
            while True:
                peer.all_reduce(np.full((2, 4), 10, "f4"))

    with ThreadPoolExecutor() as pool, communicators(2, timeout=250) as comms:
        pool.submit(serve, comms[1])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of graph breaks, and that the JIT is deprecated.
            yield comms[0]
    torch._dynamo.reset()


class WithFunction(torch.nn.Module):
    def __init__(self, comm: allfold.Communicator) -> None:
        super().__init__()
        self.comm, self.scale = comm, torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, x: Tensor) -> Tensor:
        return at.all_reduce(self.comm, x * self.scale) + x


class WithMethod(WithFunction):
    def forward(self, x: Tensor) -> Tensor:
        y = x * self.scale
        self.comm.all_reduce(y)
        return y + x


def check(model: Any) -> None:
    for seed in range(2):
        x = torch.randint(100, (2, 4), generator=torch.Generator().manual_seed(seed)).float()
        assert model(x).equal(3 * x + 10)


def make_fx(model: Any, example: tuple[Tensor]) -> Any:
    return proxy_tensor.make_fx(model)(*example)


def make_fx_before_dispatch(model: Any, example: tuple[Tensor]) -> Any:
    return proxy_tensor.make_fx(model, pre_dispatch=True)(*example)


def export(model: Any, example: tuple[Tensor]) -> Any:
    return torch.export.export(model, example).module()


def jit_trace(model: Any, example: tuple[Tensor]) -> Any:
    return torch.jit.trace(model, example, check_trace=False)


def test_a_module_is_not_copied_but_its_state_is(comm: allfold.Communicator) -> None:
    model = WithFunction(comm)
    for duplicate in copy.deepcopy, pickle.dumps, lambda model: torch.save(model, io.BytesIO()):
        with pytest.raises(TypeError, match="a Communicator cannot be copied"):
            duplicate(model)
    check(copy.deepcopy(model, {id(comm): comm}))
    torch.save(model.state_dict(), file := io.BytesIO())
    other = WithFunction(comm).to("meta")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    check(other)


@pytest.mark.parametrize("trace", [make_fx, make_fx_before_dispatch, export, jit_trace])
def test_a_trace_has_the_functions_and_refuses_the_methods(
    comm: allfold.Communicator, trace: Any
) -> None:
    example = (torch.ones(2, 4),)
    check(trace(WithFunction(comm), example))
    with pytest.raises(allfold.InvalidArgumentError, match=r"use allfold\.torch's functions"):
        trace(WithMethod(comm), example)


def test_a_symbolic_trace(comm: allfold.Communicator) -> None:
    check(torch.fx.symbolic_trace(WithFunction(comm)))
    with pytest.raises(allfold.InvalidArgumentError, match=r"use allfold\.torch's functions"):
        torch.fx.symbolic_trace(WithMethod(comm))


def test_a_saved_program(comm: allfold.Communicator) -> None:
    program = torch.export.export(WithFunction(comm), (torch.ones(2, 4),))
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    check(loaded)
    with pytest.raises(allfold.InvalidArgumentError, match="made for 4 ranks"):
        torch.ops.allfold.all_gather(torch.ones(2), 4, comm._key)
    comm.close()
    with pytest.raises(allfold.InvalidStateError, match="closed"):
        check(loaded)


def test_methods_in_compiled_code(comm: allfold.Communicator) -> None:
    def staged(x: Tensor) -> Tensor:
        out = torch.empty(4, 2).T
        comm.all_reduce(torch._neg_view(-2 * x), out)
        return comm.all_reduce(x, torch.empty(2, 4)) - 10 + out

    for model in WithMethod(comm), staged:
        check(torch.compile(model, backend="aot_eager"))
    torch._dynamo.reset()
    with pytest.raises(Exception, match=r"use allfold\.torch's functions"):
        check(torch.compile(WithMethod(comm), backend="eager", fullgraph=True))


def test_a_derivative_is_an_error(comm: allfold.Communicator) -> None:
    model, x = WithFunction(comm), torch.ones(2, 4)
    for each in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        check(each)
        with pytest.raises(allfold.UnsupportedError, match="no gradient"):
            each(x).sum().backward()
    with pytest.raises(allfold.UnsupportedError, match="no gradient"):
        torch.func.jvp(model, (x,), (x,))


def test_the_compiler_s_caches(
    comm: allfold.Communicator, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    from torch._dynamo.utils import counters

    def hits() -> tuple[int, int]:
        return counters["inductor"]["fxgraph_cache_hit"], counters["aot_autograd"][
            "autograd_cache_hit"
        ]

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x = torch.ones(2, 4)
    with communicators(1) as (other,):
        # The graph has no arithmetic, so no C++ is compiled.
        for target, expected, found in (comm, 11, 0), (comm, 11, 1), (other, 1, 0):
            torch._dynamo.reset()
            counters.clear()
            assert torch.compile(at.all_reduce, fullgraph=True)(target, x).eq(expected).all()
            assert hits() == (found, found)
        assert torch.compile(at.all_reduce, fullgraph=True)(comm, x).eq(11).all()


def test_a_forked_child_is_refused(comm: allfold.Communicator) -> None:
    model = WithFunction(comm)
    if (child := os.fork()) == 0:
        try:
            model(torch.ones(2, 4))
        except allfold.InvalidStateError as error:
            os._exit("forked" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check(model)


def test_the_manual_gives_each_rank_its_own_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    block = re.search(r"```python\n(.*?)```", Path("docs/pytorch.md").read_text(), re.DOTALL)[1]
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for rank in range(4):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        exec(block[: block.index("dist.init_process_group")], {})
    assert chosen == [0, 1, 2, 3]
