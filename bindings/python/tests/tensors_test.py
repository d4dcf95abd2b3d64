"""Every state that a tensor can be in, as every argument of every call.

Rank 0 passes the tensor under test. Rank 1 is a thread that passes plain NumPy arrays.
"""

import contextlib
import mmap
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from places import PLACES, Place
from support import OnlyDlpack, assert_same, communicators, run_ranks

import allfold

torch = pytest.importorskip("torch")
Tensor = torch.Tensor
at = pytest.importorskip("allfold.torch")
forward_ad = torch.autograd.forward_ad


@pytest.fixture
def comms() -> Iterator[list[allfold.Communicator]]:
    with communicators(2) as comms, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of PyTorch's prototypes.
        yield comms


@pytest.fixture
def alone() -> Iterator[allfold.Communicator]:
    with communicators(1) as (comm,):
        yield comm


class Tagged(Tensor):
    pass


class Doubled(Tensor):
    """Has memory of its own, which holds half of each value."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            if function is torch.ops.aten.copy_.default:
                return args[0].copy_(args[1] / 2 if type(args[0]) is cls else args[1] * 2)
            plain = [each * 2 if type(each) is cls else each for each in args]
            return function(*plain, **kwargs or {})


def pending(x: Tensor) -> Tensor:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(torch.stack([x, x]))[1]


def inference(x: Tensor) -> Tensor:
    with torch.inference_mode():
        return x.clone()


def reversed_order(x: Tensor) -> Tensor:
    order = tuple(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


USABLE: dict[str, Callable[[Tensor], Tensor]] = {
    "inside its storage": lambda x: torch.stack([x, x])[1],
    "negated": lambda x: torch._neg_view(-x),
    "parameter": torch.nn.Parameter,
    "with a history": lambda x: x.requires_grad_() * 1,
    "plain subclass": lambda x: x.as_subclass(Tagged),
    "dispatching subclass": lambda x: Tensor._make_subclass(Doubled, x / 2),
    "pending": pending,
    "inference": inference,
    "copy on write": lambda x: x._lazy_clone(),
    "shared": lambda x: x.share_memory_(),
    "borrowed": lambda x: torch.from_numpy(x.numpy()),
    "permuted": reversed_order,
    "permuted parameter": lambda x: torch.nn.Parameter(reversed_order(x)),
    "permuted inference": lambda x: inference(reversed_order(x)),
    "permuted and negated": lambda x: torch._neg_view(reversed_order(-x)),
}


def values_of(x: Any) -> np.ndarray:
    with torch.no_grad():
        return x if isinstance(x, np.ndarray) else torch.empty(x.shape).copy_(x).numpy()


@pytest.mark.parametrize("state", USABLE)
def test_usable_states(comms: list[allfold.Communicator], state: str) -> None:
    for place in PLACES:
        place.check(comms, lambda x: USABLE[state](torch.tensor(x)), values_of, torch.tensor)


def resized(x: Tensor, size: int) -> Tensor:
    view = torch.stack([x, x])[1]
    view.untyped_storage().resize_(size)
    return view


def two_tensors(x: Tensor) -> Tensor:
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(torch.stack([x, x]), torch.stack([x, x]))[1]


def fake(x: Tensor) -> Tensor:
    return torch._subclasses.FakeTensorMode().from_tensor(x)


REFUSED: list[tuple[str, Callable[[Tensor], Tensor]]] = [
    ("zero tensor", lambda x: torch._efficientzerotensor((2, *x.shape))[1]),
    ("TwoTensor with no memory", two_tensors),
    ("MaskedTensor with no memory", lambda x: torch.masked.masked_tensor(x, x > 0)),
    ("FakeTensor with no values", fake),
    ("is on meta", lambda x: x.to("meta")),
    ("inside a transform", torch._to_functional_tensor),
    ("layout is torch.sparse_coo", lambda x: x.to_sparse()),
    ("layout is torch.sparse_csr", lambda x: x.reshape(2, -1).to_sparse_csr()),
    ("nested", lambda x: torch.nested.nested_tensor([x, x])),
    ("nested", lambda x: torch.nested.nested_tensor([x, x], layout=torch.jagged)),
    ("quantised", lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)),
    ("not initialised", lambda x: torch.nn.parameter.UninitializedParameter()),
    ("not contiguous", lambda x: x[:1].expand(x.shape) if len(x) > 1 else x[:, :1].expand(x.shape)),
    ("not contiguous", lambda x: torch.stack([x, x], -1)[..., 0]),
    ("not contiguous", lambda x: torch.zeros(200).as_strided(x.shape, (2,) * x.dim())),
    ("resized to 0", lambda x: resized(x, 0)),
    ("resized to", lambda x: resized(x, 2 * x.nbytes - 1)),
]
if torch.backends.mkldnn.is_available():
    REFUSED.append(("layout is torch._mkldnn", lambda x: x.to_mkldnn()))


@pytest.mark.parametrize(("message", "make"), REFUSED, ids=[message for message, _ in REFUSED])
def test_refused_states(
    comms: list[allfold.Communicator], message: str, make: Callable[[Tensor], Tensor]
) -> None:
    for place in PLACES:
        place.check_refused(comms[0], lambda x: make(torch.tensor(x)), message)


def test_read_only_memory(comms: list[allfold.Communicator], tmp_path: Any) -> None:
    def mapped(x: np.ndarray) -> Tensor:
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        path.write_bytes(x.tobytes())
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        return torch.frombuffer(memory, dtype=torch.float32).view(x.shape)

    for place in PLACES:
        if place.written:
            place.check_refused(comms[0], mapped, "read-only")
            place.check_refused(comms[0], lambda x: OnlyDlpack(mapped(x)), "read-only")
        else:
            place.check(comms, mapped, values_of)


def test_transforms_and_dual_tensors(comms: list[allfold.Communicator]) -> None:
    def refused(x: Tensor, message: str = "inside a transform") -> Tensor:
        for place in PLACES:
            place.check_refused(comms[0], lambda _: x, message)
        return x.sum()

    torch.vmap(refused)(torch.ones(3, 4))
    torch.func.grad(refused)(torch.ones(4))
    torch.func.functionalize(refused)(torch.ones(4))
    with forward_ad.dual_level():
        refused(forward_ad.make_dual(torch.ones(4), torch.ones(4)), "dual tensor")
        PLACES[0].check(comms, torch.tensor, values_of)


def test_a_dtensor_is_refused(alone: allfold.Communicator) -> None:
    import torch.distributed as dist
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(torch.arange(4.0), DeviceMesh("cpu", [0]), [Shard(0)])
        with pytest.raises(allfold.InvalidArgumentError, match=r"DTensor with no memory.*to_local"):
            alone.all_reduce(x)
        assert alone.all_gather(x.to_local()).tolist() == [0, 1, 2, 3]
    finally:
        dist.destroy_process_group()


def test_each_rank_has_a_layout_of_its_own() -> None:
    inputs = torch.randn(3, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    layouts = [torch.clone, reversed_order, lambda x: x.to(memory_format=torch.channels_last)]

    def body(comm: allfold.Communicator) -> None:
        x = layouts[comm.rank](inputs[comm.rank])
        out, strides = layouts[comm.rank - 1](torch.full_like(inputs[0], torch.nan)), x.stride()
        assert comm.broadcast(x, out, root=2).equal(inputs[2])
        assert comm.all_reduce(x) is x
        assert x.equal(inputs[0] + inputs[1] + inputs[2]) and x.stride() == strides

    run_ranks(3, body)


def test_lazy_conjugates(alone: allfold.Communicator) -> None:
    x = torch.tensor([1 + 2j, 3 - 4j])
    assert alone.all_gather(x.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert alone.broadcast(x, torch.zeros_like(x).conj()).tolist() == x.tolist()
    assert alone.all_reduce(x[0].conj().imag, torch.zeros(())).item() == -2


def test_a_write_leaves_a_lazy_clone_alone(alone: allfold.Communicator) -> None:
    x = torch.zeros(4)
    assert alone.broadcast(torch.ones(4), x._lazy_clone()).eq(1).all() and x.eq(0).all()


def test_staged_outputs_must_not_overlap(alone: allfold.Communicator) -> None:
    x = torch.ones(4, 4)
    with pytest.raises(allfold.InvalidArgumentError, match="overlap"):
        alone.all_reduce_rms_norm(x.T, x, torch.ones(4), 0)


def test_a_permuted_tensor_can_be_registered(alone: allfold.Communicator) -> None:
    x = torch.ones(4, 2).T
    alone.register_buffer(x)
    alone.unregister_buffer(x.T)
    assert not alone._registered


@pytest.mark.parametrize("state", ["inside its storage", "permuted", "pending"])
def test_autograd_hears_of_writes_only(comms: list[allfold.Communicator], state: str) -> None:
    def backward_fails(place: Place) -> bool:
        products = []

        def saved(values: np.ndarray) -> Tensor:
            x = USABLE[state](torch.tensor(values))
            plain = getattr(x, "elem", x)
            products.append((torch.ones(x.shape, requires_grad=True) * plain).sum())
            return x

        place.check(comms, saved, values_of)
        with contextlib.suppress(RuntimeError):
            products[0].backward()
            return False
        return True

    assert [backward_fails(place) for place in PLACES] == [place.written for place in PLACES]


def test_a_refused_call_is_no_write(alone: allfold.Communicator) -> None:
    x = torch.ones(4)
    with pytest.raises(allfold.InvalidArgumentError):
        alone.broadcast(x, root=1)
    assert x._version == 0


def test_a_write_into_a_history_fails_its_backward_pass(alone: allfold.Communicator) -> None:
    leaf = torch.ones(2, 4, requires_grad=True)
    for write in (
        lambda y: alone.broadcast(torch.ones(4), y[0]),
        lambda y: alone.all_reduce(y, op="max"),
    ):
        write(y := leaf * 2)
        with pytest.raises(allfold.UnsupportedError, match="no gradient"):
            y.sum().backward()
    alone.broadcast(leaf)
    alone.all_reduce(leaf * 2).sum().backward()
    assert leaf.grad.eq(2).all()


@pytest.mark.parametrize("state", [name for name in USABLE if "dispatching" not in name])
def test_the_functions_take_usable_states(comms: list[allfold.Communicator], state: str) -> None:
    inputs = np.arange(48, dtype="f4").reshape(2, 4, 6)
    with ThreadPoolExecutor() as pool:
        peer = pool.submit(comms[1].all_reduce, inputs[1].copy())
        total = at.all_reduce(comms[0], USABLE[state](torch.tensor(inputs[0])))
    assert_same(values_of(total), inputs.sum(0))
    assert_same(peer.result(), inputs.sum(0))


def test_the_functions_take_any_strides_but_need_the_memory(alone: allfold.Communicator) -> None:
    x = torch.arange(8.0)
    assert at.all_reduce(alone, x[::2]).equal(x[::2])
    assert at.all_gather(alone, x.expand(2, 8)).equal(x.expand(2, 8))
    assert at.broadcast(alone, torch._efficientzerotensor(3)).tolist() == [0, 0, 0]
    strided = x[::2]
    x.untyped_storage().resize_(0)
    for message, bad in ("resized", strided), ("resized", x), ("sparse", torch.ones(2).to_sparse()):
        with pytest.raises(allfold.InvalidArgumentError, match=message):
            at.all_reduce(alone, bad)


@pytest.mark.parametrize(
    ("name", "type_string"),
    [("bool", "?"), ("int16", "i2"), ("complex64", "c8"), ("float8_e4m3fn", None)],
)
def test_a_type_has_one_name_everywhere(name: str, type_string: str | None) -> None:
    x = torch.tensor([[1, 0, 1], [0, 0, 1]]).to(getattr(torch, name))
    last = x.numpy() if type_string else allfold.View(x.data_ptr(), x.shape, name)

    def body(comm: allfold.Communicator) -> None:
        out = x.new_zeros(6, 3)
        comm.all_gather((x, OnlyDlpack(x), last)[comm.rank], out)
        assert out.view(torch.uint8).equal(x.view(torch.uint8).repeat(3, 1))

    run_ranks(3, body)


@pytest.mark.parametrize("name", ["bool", "int16", "uint16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_types_are_summed_wide_and_cast_once(name: str) -> None:
    dtype, generator = getattr(torch, name), torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        inputs = (torch.randn(3, 500, generator=generator) * 8).to(dtype)
    else:
        inputs = torch.randint(2 if name == "bool" else 2**16, (3, 500), generator=generator)
        inputs = inputs.to(dtype)
    wide = inputs.to(torch.float32 if dtype.is_floating_point else torch.int64)
    expected = (wide[0] + wide[1] + wide[2]).to(dtype).view(torch.uint8)

    def body(comm: allfold.Communicator) -> None:
        x, out = inputs[comm.rank], torch.full_like(expected, 0xA5)
        view = allfold.View(x.data_ptr(), x.shape, name)
        comm.all_reduce((x, OnlyDlpack(x), view)[comm.rank], out.view(dtype))
        assert out.equal(expected)
        joined = comm.all_gather(x.view(torch.uint8) if comm.rank else x)
        assert joined.view(torch.uint8).equal(inputs.view(torch.uint8).flatten())

    run_ranks(3, body)


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_other_float8_formats_only_move(alone: allfold.Communicator, name: str) -> None:
    x = torch.arange(8.0).to(getattr(torch, name))
    assert alone.alltoall(x).float().equal(x.float())
    with pytest.raises(allfold.InvalidArgumentError, match=f"{name} cannot be reduced"):
        alone.all_reduce(x)


def test_only_the_root_s_version_changes() -> None:
    def body(comm: allfold.Communicator) -> None:
        x, out = torch.ones(4), torch.ones(8)
        comm.reduce(x, root=1)
        comm.gather(x, out, root=1)
        assert x._version == out._version == comm.rank

    run_ranks(2, body)


def test_two_kinds_of_float8_do_not_match() -> None:
    def body(comm: allfold.Communicator) -> None:
        with pytest.raises(allfold.MismatchError):
            comm.all_gather(torch.ones(8).to((torch.float8_e4m3fn, torch.float8_e5m2)[comm.rank]))

    run_ranks(2, body)
