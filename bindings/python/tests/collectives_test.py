"""Each collective against NumPy."""

import sys

import numpy as np
import pytest
from support import assert_same, poisoned, random_array, reduced, run_ranks

import allfold

REDUCIBLE = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
MOVED_AS_BYTES = ["c8", "c16", ">f4", "M8[s]", "S3", "i1,f4"]


@pytest.mark.parametrize("dtype", REDUCIBLE)
def test_reductions(dtype: str) -> None:
    inputs = [random_array(rank, (6, 35), dtype) for rank in range(3)]
    ops = ["sum", "prod", "max", "min"] + ["avg"] * (dtype != "?")
    ops += ["band", "bor", "bxor"] * (dtype[0] != "f")

    def body(comm: allfold.Communicator) -> None:
        for op in ops:
            x, out, expected = (
                inputs[comm.rank].copy(),
                poisoned((6, 35), dtype),
                reduced(inputs, op),
            )
            assert comm.all_reduce(x, out, op=op) is out
            assert_same(out, expected)
            assert_same(x, inputs[comm.rank])
            assert_same(comm.reduce_scatter(x, op=op), np.split(expected, 3)[comm.rank])
            out = poisoned((6, 35), dtype)
            assert comm.reduce(x, out, op=op, root=1) is (out if comm.rank == 1 else None)
            assert_same(out, expected if comm.rank == 1 else poisoned((6, 35), dtype))
            assert comm.all_reduce(x, op=op) is x
            assert_same(x, expected)

    run_ranks(3, body)


@pytest.mark.parametrize("dtype", ["?", "i2", "f2", "i8", *MOVED_AS_BYTES])
def test_moves(dtype: str) -> None:
    inputs = [random_array(rank, (6, 5), dtype) for rank in range(3)]

    def body(comm: allfold.Communicator) -> None:
        x = inputs[comm.rank].copy()
        assert_same(comm.all_gather(x), np.concatenate(inputs, dtype=dtype))
        assert_same(comm.all_gather(x, poisoned((3, 6, 5), dtype)), np.stack(inputs, dtype=dtype))
        shares = [np.split(each, 3)[comm.rank] for each in inputs]
        assert_same(comm.alltoall_transpose(x), np.hstack(shares, dtype=dtype))
        assert_same(comm.alltoall(x, poisoned((6, 5), dtype)), np.concatenate(shares, dtype=dtype))
        assert_same(comm.scatter(x, root=1), np.split(inputs[1], 3)[comm.rank])
        part = comm.scatter(x if comm.rank == 2 else None, poisoned((2, 5), dtype), root=2)
        assert_same(part, np.split(inputs[2], 3)[comm.rank])
        stacked, untouched = poisoned((3, 6, 5), dtype), poisoned((3, 6, 5), dtype)
        assert comm.gather(x, stacked, root=1) is (stacked if comm.rank == 1 else None)
        assert_same(stacked, np.stack(inputs, dtype=dtype) if comm.rank == 1 else untouched)
        assert_same(comm.broadcast(x, poisoned((6, 5), dtype), root=2), inputs[2])
        assert comm.broadcast(x, root=1) is x
        assert_same(x, inputs[1])

    run_ranks(3, body)


def test_in_place_on_a_rank_s_own_part() -> None:
    inputs = [random_array(rank, (2, 7), "f4") for rank in range(2)]

    def body(comm: allfold.Communicator) -> None:
        x = inputs[comm.rank].copy()
        comm.reduce_scatter(x, x[comm.rank])
        assert_same(comm.all_gather(x[comm.rank], x), reduced(inputs))
        x = inputs[comm.rank].copy()
        assert_same(comm.scatter(x, x[comm.rank], root=1), inputs[1][comm.rank])
        x[1 - comm.rank] = np.nan
        if comm.gather(x[comm.rank], x) is not None:
            assert_same(x, inputs[1])

    run_ranks(2, body)


def test_only_the_root_s_array_is_written() -> None:
    inputs = [random_array(rank, (5, 4), "f4") for rank in range(2)]

    def body(comm: allfold.Communicator) -> None:
        x = np.asfortranarray(inputs[comm.rank])
        x.flags.writeable = comm.rank == 1
        assert comm.reduce(x, root=1) is (x if comm.rank == 1 else None)
        assert_same(x, reduced(inputs) if comm.rank == 1 else inputs[0])
        out = np.asfortranarray(poisoned((2, 4), "f4"))
        comm.scatter(inputs[1][:4] if comm.rank == 1 else "ignored", out, root=1)
        assert_same(out, np.split(inputs[1][:4], 2)[comm.rank])

    run_ranks(2, body)


@pytest.mark.parametrize("dtype", ["i2", "u2"])
def test_16_bit_integers_move_at_odd_addresses(dtype: str) -> None:
    inputs = [random_array(rank, (2, 3), dtype) for rank in range(2)]

    def odd(x: np.ndarray) -> np.ndarray:
        return np.frombuffer(bytearray(b"." + x.tobytes()), dtype, offset=1).reshape(x.shape)

    def body(comm: allfold.Communicator) -> None:
        x, shares = inputs[comm.rank], [each[comm.rank, None] for each in inputs]
        for name, expected in (
            ("all_gather", np.concatenate(inputs)),
            ("gather", np.concatenate(inputs)),
            ("broadcast", inputs[0]),
            ("scatter", shares[0]),
            ("alltoall", np.concatenate(shares)),
            ("alltoall_transpose", np.hstack(shares)),
        ):
            for source, target in (odd, np.copy), (np.copy, odd), (np.copy, np.copy):
                given = source(x) if comm.rank == 0 else x
                out = getattr(comm, name)(given, target(poisoned(expected.shape, dtype)))
                if comm.rank == 0 or name != "gather":
                    assert_same(out, expected)

    run_ranks(2, body)


@pytest.mark.parametrize("shape", [(), (0,), (4, 0)])
def test_empty_and_scalar_arrays(shape: tuple[int, ...]) -> None:
    inputs = [random_array(rank, shape, "f4") for rank in range(2)]

    def body(comm: allfold.Communicator) -> None:
        x = inputs[comm.rank].copy()
        assert_same(comm.all_gather(x), np.concatenate(np.atleast_1d(*inputs)))
        assert_same(comm.all_reduce(x), reduced(inputs))
        assert_same(comm.broadcast(x), reduced(inputs))
        if len(shape) == 2:
            assert comm.alltoall_transpose(x).shape == comm.reduce_scatter(x).shape == (2, 0)
            assert (comm.scatter(x).shape, comm.alltoall(x).shape) == ((2, 0), (4, 0))
        comm.barrier()

    run_ranks(2, body)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 2e-3), ("f4", 1e-5)])
def test_fused_norm(dtype: str, tolerance: float) -> None:
    *inputs, residual = (random_array(seed, (2, 3, 1032), dtype) for seed in range(3))
    weight = random_array(9, 1032, dtype)
    total = reduced(inputs) + residual
    wide = total.astype("f8")
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.25) * weight

    def body(comm: allfold.Communicator) -> None:
        x, own = inputs[comm.rank].copy(), residual.copy()
        out, residual_out = poisoned(x.shape, dtype), poisoned(x.shape, dtype)
        comm.all_reduce_rms_norm(x, own, weight, 0.25, out=out, residual_out=residual_out)
        assert_same(residual_out, total)
        assert_same(own, residual)
        np.testing.assert_allclose(out, expected, rtol=tolerance, atol=1e-6)
        normed, summed = comm.all_reduce_rms_norm(x, own, weight, 0.25)
        assert normed is x and summed is own
        assert_same(x, out)
        assert_same(own, total)

    run_ranks(2, body)


def test_fused_norm_with_gemmas_weight_no_residual_and_fp8() -> None:
    inputs = [random_array(seed, (2, 3, 1032), "float16") for seed in range(2)]
    weight = random_array(9, 1032, "float32")
    wide = reduced(inputs).astype("f8")
    expected = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 0.25) * (1 + weight.astype("f8"))

    def check_codes(codes: np.ndarray, exact: np.ndarray) -> None:
        exponent, fraction = codes.astype(int) >> 3 & 15, codes & 7
        size = np.where(exponent, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9)
        values = np.where(codes >> 7, -size, size)
        np.testing.assert_allclose(values, exact.clip(-448, 448), rtol=1 / 16, atol=2**-10)

    def body(comm: allfold.Communicator) -> None:
        def norm(**more: object) -> tuple[np.ndarray, np.ndarray]:
            x = inputs[comm.rank].copy()
            return comm.all_reduce_rms_norm(x, None, weight, 0.25, weight_offset=1, **more)

        normed, summed = norm()
        assert summed is None
        np.testing.assert_allclose(normed, expected, rtol=5e-4, atol=1e-7)
        codes, scales = poisoned(wide.shape, "uint8"), poisoned((6, 1), "float32")
        total = poisoned(wide.shape, "float16")
        again, summed = norm(residual_out=total, quantized_out=codes, scales_out=scales)
        assert summed is total
        assert_same(total, reduced(inputs))
        assert_same(again, normed)
        assert_same(scales.reshape(2, 3), abs(normed).max(-1).astype("f4") / np.float32(448))
        check_codes(codes, normed / scales.reshape(2, 3, 1))
        norm(quantized_out=codes, scale=np.full(1, 2**-8, "f4"))
        check_codes(codes, normed.astype("f4") * 256)

        for text, wrong in {
            "either scale": {"quantized_out": codes},
            "pass quantized_out": {"scales_out": scales},
            "scale is a number": {"quantized_out": codes, "scale": 0.5},
            "scale has 6 elements": {"quantized_out": codes, "scale": scales},
            "x has 6 rows": {"quantized_out": codes, "scales_out": scales[1:]},
            "scales_out is int32": {"quantized_out": codes, "scales_out": scales.view("i4")},
            "quantized_out is float16": {"quantized_out": total, "scales_out": scales},
            "quantized_out has shape": {"quantized_out": codes[1:], "scales_out": scales},
        }.items():
            with pytest.raises(allfold.InvalidArgumentError, match=text):
                norm(**wrong)
        with pytest.raises(allfold.InvalidArgumentError, match="weight is float64"):
            comm.all_reduce_rms_norm(total, None, weight.astype("f8"), 0.25)
        for offset in (1e39, float("nan")):
            with pytest.raises(allfold.InvalidArgumentError, match="weight_offset must be finite"):
                comm.all_reduce_rms_norm(total, None, weight, 0.25, weight_offset=offset)
        with pytest.raises(allfold.MismatchError, match="a weight offset"):
            comm.all_reduce_rms_norm(total, None, weight, 0.25, weight_offset=comm.rank)

    run_ranks(2, body)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
