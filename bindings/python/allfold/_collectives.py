"""The collectives of a Communicator. This is the hot path, so it makes few Python calls."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, overload

from allfold import _allfold as c
from allfold._arrays import FRAMEWORKS, in_place_output, read_input, read_output
from allfold._dtypes import BYTE, DType, at_odd_address, code_with_shape, not_reducible
from allfold._errors import InvalidArgumentError
from allfold._handle import Resource
from allfold._names import OPS, SUM, AnyOp
from allfold._norm import NORM, check_apart, read_fp8, read_weight
from allfold._operand import Operand, StagedOperand, read_only, refuse_operator
from allfold._streams import OwnStream, stream_or_current, stream_value

Array = TypeVar("Array")


def shaped_code(source: Operand, dtype: DType, shape: tuple[int, ...] | None = None) -> int:
    """For a call in which a rank with another shape would misplace values."""
    if not source.shaped or (dtype.code == BYTE and not dtype.reducible):
        return dtype.code
    return code_with_shape(dtype.code, shape or source.shape)


class Collectives(Resource):
    _device: int
    _rank: int
    _world_size: int

    def _begin(self, x: Any, stream: Any, name: str = "x") -> tuple[Operand, int]:
        value = stream if stream is None or type(stream) is int else stream_value(stream)
        source = FRAMEWORKS[type(x)].read(x, name, self._device, value)
        return source, source.stream if value is None else value

    def _run(
        self,
        function: Callable[..., None],
        arguments: tuple[Any, ...],
        stream: Any,
        value: int,
        *operands: Operand,
    ) -> None:
        """Makes a call. If the caller names no stream, this orders it with the arrays' own."""
        waits = False
        if stream is None:
            for operand in operands:
                if operand.opaque:
                    waits = True
                    if operand.stream:
                        c.allfold_comm_wait(self._handle, operand.stream, -1)
        function(self._handle, *arguments)
        if waits:
            c.allfold_comm_wait(self._handle, value, -1)
        elif type(value) is OwnStream and value.captured is not None:
            value.captured += operands

    def _rows_per_rank(self, source: Operand) -> int:
        if not source.shape or source.shape[0] % self._world_size:
            raise InvalidArgumentError(
                f"x has shape {tuple(source.shape)}, but its first dimension must be a multiple "
                f"of the world size, {self._world_size}"
            )
        return source.shape[0] // self._world_size

    @overload
    def all_reduce(
        self, x: Array, out: None = None, *, op: AnyOp = "sum", stream: Any = None
    ) -> Array: ...
    @overload
    def all_reduce(self, x: Any, out: Array, *, op: AnyOp = "sum", stream: Any = None) -> Array: ...
    def all_reduce(self, x: Any, out: Any = None, *, op: AnyOp = "sum", stream: Any = None) -> Any:
        """Reduces the ranks' `x` into `out`, by default `x` itself, and returns that."""
        # The commonest call does itself what the others leave to `_begin` and `read_output`.
        value = stream if stream is None or type(stream) is int else stream_value(stream)
        source = FRAMEWORKS[type(x)].read(x, "x", self._device, value)
        dtype, value = source.dtype, source.stream if value is None else value
        if not dtype.reducible:
            raise not_reducible(dtype)
        if out is not None:
            target = FRAMEWORKS[type(out)].read(out, "out", self._device, value)
            if not (target.dtype is dtype and target.shape == source.shape and target.writable):
                out, target = read_output(x, out, "out", self._device, value, source, source.shape)
        elif source.writable:
            out, target = x, source
        else:
            out, target = in_place_output(x, "x", source, None, "out", self._device, value)
        if source.opaque or target.opaque or type(value) is OwnStream:
            arguments = source.address, source.count, dtype.code, OPS[op], value, target.address
            self._run(c.allfold_comm_all_reduce, arguments, stream, value, source, target)
        else:
            c.allfold_comm_all_reduce(
                self._handle,
                source.address,
                source.count,
                dtype.code,
                OPS[op],
                value,
                target.address,
            )
        target.deliver(out is x and OPS[op] == SUM)
        return out

    def all_reduce_rms_norm(
        self,
        x: Array,
        residual: Array | None,
        weight: Any,
        epsilon: float,
        *,
        weight_offset: float = 0.0,
        out: Array | None = None,
        residual_out: Array | None = None,
        quantized_out: Any = None,
        scale: Any = None,
        scales_out: Any = None,
        stream: Any = None,
    ) -> tuple[Array, Array | Any]:
        """Sums the ranks' `x`, adds `residual`, and applies RMSNorm to the last dimension.

        Returns the normalised rows and the new residual, by default in `x` and `residual`. With no
        residual, the second is the sum if `residual_out` is given, and else None.

        The rows are multiplied by `weight_offset + weight`, and `weight` may be float32.
        `quantized_out` also gets them as FP8 E4M3: over the static `scale`, or each over a scale of
        its own, which `scales_out` gets.
        """
        source, value = self._begin(x, stream)
        device, shape = self._device, source.shape
        if not source.dtype.reducible:
            raise not_reducible(source.dtype)
        if not shape:
            raise InvalidArgumentError("x has no dimension to normalise")
        factors = read_weight(weight, device, value, source)
        normed, target = in_place_output(x, "x", source, out, "out", device, value)
        summed = addend = sum_target = None
        if residual is not None:
            addend = read_input(residual, "residual", device, value, source, shape)
            summed, sum_target = in_place_output(
                residual, "residual", addend, residual_out, "residual_out", device, value
            )
        elif residual_out is not None:
            summed, sum_target = read_output(
                x, residual_out, "residual_out", device, value, source, shape
            )
        rows, code = source.count // (shape[-1] or 1), source.dtype.code
        plain = quantized_out is None and scale is None and scales_out is None

        # The commonest form spares itself the struct and the lists.
        if addend and sum_target and plain and factors.dtype is source.dtype and not weight_offset:
            if type(target) is StagedOperand or type(sum_target) is StagedOperand:
                check_apart({"out": target, "residual_out": sum_target})
            arguments: tuple[Any, ...] = (
                source.address,
                addend.address,
                factors.address,
                rows,
                shape[-1],
                code,
                float(epsilon),
                value,
                target.address,
                sum_target.address,
            )
            function = c.allfold_comm_all_reduce_rms_norm
            self._run(
                function, arguments, stream, value, source, addend, factors, target, sum_target
            )
            target.deliver()
            sum_target.deliver()
            return normed, summed

        sources = [source, factors, addend] if addend else [source, factors]
        targets = {"out": target, "residual_out": sum_target} if sum_target else {"out": target}
        fp8 = c.ALLFOLD_QUANTIZATION_NONE, 0, 0
        if not plain:
            kind, codes, scales = read_fp8(quantized_out, scale, scales_out, device, value, source)
            fp8, targets["quantized_out"] = (kind, codes.address, scales.address), codes
            if scales_out is None:
                sources.append(scales)
            else:
                targets["scales_out"] = scales
        if StagedOperand in map(type, targets.values()):
            check_apart(targets)
        numbers = factors.dtype.code, float(weight_offset), float(epsilon)
        arguments = (
            source.address,
            addend.address if addend else 0,
            NORM.pack(NORM.size, factors.address, *numbers, *fp8),
            rows,
            shape[-1],
            code,
            value,
            target.address,
            sum_target.address if sum_target else 0,
        )
        operands = *sources, *targets.values()
        self._run(c.allfold_comm_all_reduce_norm, arguments, stream, value, *operands)
        for written in targets.values():
            written.deliver()
        return normed, summed

    def all_gather(self, x: Array, out: Any = None, *, stream: Any = None) -> Array:
        """Joins the ranks' [M, ...] into [n * M, ...]. `out` may also be [n, M, ...]."""
        source, value = self._begin(x, stream)
        ranks, shape, dtype = self._world_size, source.shape, source.dtype
        joined = (ranks * math.prod(shape[:1]), *shape[1:])
        out, target = read_output(
            x, out, "out", self._device, value, source, joined, (ranks, *shape)
        )
        if (source.address | target.address) & 1:
            dtype = at_odd_address(dtype)
        count = source.count * dtype.units
        arguments = source.address, count, shaped_code(source, dtype), value, target.address
        self._run(c.allfold_comm_all_gather, arguments, stream, value, source, target)
        target.deliver()
        return out

    def reduce_scatter(
        self, x: Array, out: Any = None, *, op: AnyOp = "sum", stream: Any = None
    ) -> Array:
        """Reduces the ranks' [n * M, ...], and returns this rank's part, [M, ...]."""
        source, value = self._begin(x, stream)
        rows, rest, dtype = self._rows_per_rank(source), source.shape[1:], source.dtype
        if not dtype.reducible:
            raise not_reducible(dtype)
        shapes = [(rows, *rest), rest] if rows == 1 else [(rows, *rest)]
        out, target = read_output(x, out, "out", self._device, value, source, *shapes)
        arguments = (
            source.address,
            target.count,
            shaped_code(source, dtype),
            OPS[op],
            value,
            target.address,
        )
        self._run(c.allfold_comm_reduce_scatter, arguments, stream, value, source, target)
        target.deliver()
        return out

    def broadcast(self, x: Array, out: Any = None, *, root: int = 0, stream: Any = None) -> Array:
        """Copies the `x` of `root` into every rank's `out`, by default `x`, and returns that."""
        source, value = self._begin(x, stream)
        out, target = in_place_output(x, "x", source, out, "out", self._device, value)
        dtype = source.dtype
        if (source.address | target.address) & 1:
            dtype = at_odd_address(dtype)
        count = source.count * dtype.units
        arguments = source.address, count, dtype.code, root, value, target.address
        self._run(c.allfold_comm_broadcast, arguments, stream, value, source, target)
        target.deliver()
        return out

    def reduce(
        self, x: Array, out: Any = None, *, op: AnyOp = "sum", root: int = 0, stream: Any = None
    ) -> Array | None:
        """Reduces the ranks' `x` into the `out` of `root`, by default `x`, and returns that.

        The other ranks write nothing, ignore `out` and return None.
        """
        source, value = self._begin(x, stream)
        if not source.dtype.reducible:
            raise not_reducible(source.dtype)
        arguments = source.address, source.count, source.dtype.code, OPS[op], root, value
        if root != self._rank:
            refuse_operator(out, "out")  # Otherwise only the root would.
            self._run(c.allfold_comm_reduce, (*arguments, 0), stream, value, source)
            return None
        out, target = in_place_output(x, "x", source, out, "out", self._device, value)
        self._run(
            c.allfold_comm_reduce, (*arguments, target.address), stream, value, source, target
        )
        target.deliver(out is x and OPS[op] == SUM)
        return out

    def gather(
        self, x: Array, out: Any = None, *, root: int = 0, stream: Any = None
    ) -> Array | None:
        """As `all_gather`, for `root` alone. The other ranks ignore `out` and return None."""
        source, value = self._begin(x, stream)
        ranks, shape, dtype = self._world_size, source.shape, source.dtype
        operands, address = [source], 0
        if root == self._rank:
            joined = (ranks * math.prod(shape[:1]), *shape[1:])
            out, target = read_output(
                x, out, "out", self._device, value, source, joined, (ranks, *shape)
            )
            operands, address = [source, target], target.address
        if (source.address | address) & 1:
            dtype = at_odd_address(dtype)
        count = source.count * dtype.units
        arguments = source.address, count, shaped_code(source, dtype), root, value, address
        self._run(c.allfold_comm_gather, arguments, stream, value, *operands)
        if root != self._rank:
            return None
        target.deliver()
        return out

    @overload
    def scatter(
        self, x: Array, out: None = None, *, root: int = 0, stream: Any = None
    ) -> Array: ...
    @overload
    def scatter(self, x: Any, out: Array, *, root: int = 0, stream: Any = None) -> Array: ...
    def scatter(self, x: Any, out: Any = None, *, root: int = 0, stream: Any = None) -> Any:
        """Splits the [n * M, ...] of `root`, and returns this rank's part, [M, ...].

        On the other ranks `x` only says what array to make. With `out` it is ignored.
        """
        if root == self._rank or (out is None and x is not None):
            source, value = self._begin(x, stream)
            rows, rest = self._rows_per_rank(source), source.shape[1:]
            shapes = [(rows, *rest), rest] if rows == 1 else [(rows, *rest)]
            out, target = read_output(x, out, "out", self._device, value, source, *shapes)
        elif out is None:
            raise InvalidArgumentError("pass out, or an x of the root's type and shape")
        else:
            target, value = self._begin(out, stream, "out")
            if not target.writable:
                raise read_only("out")
            source = target
        dtype = source.dtype
        if (source.address | target.address) & 1:
            dtype = at_odd_address(dtype)
        code = shaped_code(target, dtype) if source.shaped else dtype.code
        arguments = source.address, target.count * dtype.units, code, root, value, target.address
        self._run(c.allfold_comm_scatter, arguments, stream, value, source, target)
        target.deliver()
        return out

    def alltoall(self, x: Array, out: Any = None, *, stream: Any = None) -> Array:
        """Sends part r of [n * M, ...] to rank r, and returns the parts received, in rank order."""
        source, value = self._begin(x, stream)
        self._rows_per_rank(source)
        out, target = read_output(x, out, "out", self._device, value, source, source.shape)
        dtype = source.dtype
        if (source.address | target.address) & 1:
            dtype = at_odd_address(dtype)
        count = source.count // self._world_size * dtype.units
        arguments = source.address, count, shaped_code(source, dtype), value, target.address
        self._run(c.allfold_comm_alltoall, arguments, stream, value, source, target)
        target.deliver()
        return out

    def alltoall_transpose(self, x: Array, out: Any = None, *, stream: Any = None) -> Array:
        """Turns [M, P] into [M / n, n * P]: this rank's share of the rows, from every rank.

        `out` may also be [M, P], and then gets the same elements in the same order.
        """
        source, value = self._begin(x, stream)
        if len(source.shape) != 2:
            raise InvalidArgumentError(f"x has shape {tuple(source.shape)}, but must be a matrix")
        (rows, columns), dtype = source.shape, source.dtype
        shape = (self._rows_per_rank(source), self._world_size * columns)
        out, target = read_output(x, out, "out", self._device, value, source, shape, source.shape)
        if (source.address | target.address) & 1:
            dtype = at_odd_address(dtype)
        columns *= dtype.units
        arguments = source.address, rows, columns, dtype.code, value, target.address
        self._run(c.allfold_comm_alltoall_transpose, arguments, stream, value, source, target)
        target.deliver()
        return out

    def barrier(self, *, stream: Any = None) -> None:
        """Completes when every rank has reached it: on a GPU, in stream order."""
        value = stream_or_current(stream, self._device)
        c.allfold_comm_barrier(self._handle, value)
