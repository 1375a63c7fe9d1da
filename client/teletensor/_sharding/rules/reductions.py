"""Reductions and running totals. Along a split dimension, only partial results cross."""

import itertools
import math
from collections.abc import Callable
from typing import cast as typed

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import cast, constant, ints, op
from teletensor._array.rules.promotion import widened
from teletensor._array.rules.shapes import read_axes, read_axis
from teletensor._array.rules.sizes import iota, reshaped, with_axis
from teletensor._array.slicing import along
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import Tensor
from teletensor._sharding.calls import Call, rule
from teletensor._sharding.fallback import once
from teletensor._sharding.labels import Alignment, all_but, by_labels
from teletensor._sharding.parts import built, from_parts, parts_of, spec_of, tiling_of
from teletensor._sharding.regions import Region, bounds_of
from teletensor._sharding.resharding import brought, concatenated, retiled
from teletensor._sharding.tilings import Tiling
from teletensor._wire import dtypes

_COMBINE = {
    "Sum": "AddV2",
    "Prod": "Mul",
    "Max": "Maximum",
    "Min": "Minimum",
    "All": "LogicalAnd",
    "Any": "LogicalOr",
}


def reduced(kernel: str, x: Tensor, dims: list[int], *, keep: bool) -> Tensor:
    """Queues the reduction `kernel` along `dims`."""
    shape = [1 if dim in dims else n for dim, n in enumerate(x.shape) if keep or dim not in dims]
    return op(kernel, x, ints(dims), shape=tuple(shape), keep_dims=keep)


@rule("Sum Prod Max Min All Any Mean", static=(1,))
def _reduce(call: Call) -> Tensor | list[Tensor]:
    x, keep = call.inputs[0], call.attr("keep_dims", False)
    dims = list(read_axes(call.op, call.ints(1), x.ndim))
    if call.op == "Mean" and any(spec_of(x)[dim] for dim in dims):
        wide = cast(x, dtypes.int64) if x.dtype._kind in ("int", "uint") else widened(x)
        total = reduced("Sum", wide, dims, keep=keep)
        count = constant(math.prod(x.shape[dim] for dim in dims), total.dtype)
        divide = "RealDiv" if x.dtype._kind in ("float", "complex") else "TruncateDiv"
        return cast(op(divide, total, count, shape=total.shape), x.dtype)
    kept = [dim for dim in range(x.ndim) if keep or dim not in dims]
    term = [None if dim in dims else dim for dim in kept]
    shape = [1 if dim in dims else x.shape[dim] for dim in kept]
    alignment = Alignment(call, [(x, range(x.ndim)), (call.inputs[1], None)])
    return alignment.run([(term, shape)], combine=_COMBINE.get(call.op, ""))


def _per_block(
    x: Tensor, dim: int, dtype: dtypes.DType, make: Callable[[Tensor, Region], Tensor]
) -> Tensor:
    """Makes one row of each block of `x` along `dim`, and gives every device all those rows."""
    tiling, parts = typed(Tiling, tiling_of(x)), parts_of(x)
    bounds = tiling.bounds[dim]
    counts = [int(start < stop) for start, stop in itertools.pairwise(bounds)]
    rows = tiling.with_dim(dim, tiling.spec[dim], bounds_of(counts))
    made = built(rows, dtype, lambda rank, _: make(parts[rank], tiling.regions[rank]))
    return retiled(made, rows.with_dim(dim, ()))


@rule("ArgMax ArgMin", static=(1,))
def _index_of_extreme(call: Call) -> Tensor | list[Tensor]:
    x, axis = call.inputs
    dim = read_axis(call.op, call.ints(1)[0], x.ndim)
    shape = x.shape[:dim] + x.shape[dim + 1 :]
    if not x.shape[dim]:
        return once(call)  # The kernel has the error.
    if not spec_of(x)[dim]:
        term = all_but(x.ndim, [dim])
        return by_labels(call, [term], (term[:dim] + term[dim + 1 :], shape))
    extreme = call.op.removeprefix("Arg")
    if x.dtype is dtypes.bool:
        extreme = {"Max": "Any", "Min": "All"}[extreme]

    def position(part: Tensor, region: Region) -> Tensor:
        (own,) = call.run(
            [part, constant(dim, axis.dtype)], part.shape[:dim] + part.shape[dim + 1 :]
        )
        return with_axis(own, dim) + region[dim][0]

    values = _per_block(x, dim, x.dtype, lambda part, _: reduced(extreme, part, [dim], keep=True))
    positions = _per_block(x, dim, call.dtype, position)
    # Of equal blocks the first wins, as of equal elements.
    winner = with_axis(op(call.op, values, ints(dim), shape=shape), dim)
    count = values.shape[dim]
    numbers = reshaped(iota(count), [count, *[1] * (x.ndim - dim - 1)])
    return reduced("Sum", select(numbers == winner, positions, 0), [dim], keep=False)


@rule("Cumsum Cumprod", static=(1,))
def _running(call: Call) -> Tensor | list[Tensor]:
    """Each block is scanned, and then takes in the total of those before it."""
    x, axis = call.inputs
    dim, term = read_axis(call.op, call.ints(1)[0], x.ndim), range(x.ndim)
    if not spec_of(x)[dim] or not x.size:
        return by_labels(call, [term], (term, x.shape))
    tiling, parts = typed(Tiling, tiling_of(x)), parts_of(x)
    if call.op == "Cumprod" and x.dtype._kind != "int" and not call.attr("exclusive"):
        return _block_after_block(call, x, dim)
    kernel = "Sum" if call.op == "Cumsum" else "Prod"
    totals = parts_of(
        _per_block(x, dim, x.dtype, lambda part, _: reduced(kernel, part, [dim], keep=True))
    )
    starts = sorted({region[dim][0] for region in tiling.holders})

    def block(rank: int, region: Region) -> Tensor:
        (own,) = call.run([parts[rank], constant(dim, axis.dtype)], parts[rank].shape)
        index = starts.index(region[dim][0])
        others = along(totals[rank], dim, *((index + 1,) if call.attr("reverse") else (0, index)))
        if not others.size:
            return own
        return op(_COMBINE[kernel], own, reduced(kernel, others, [dim], keep=True), shape=own.shape)

    return built(tiling, x.dtype, block)


def _block_after_block(call: Call, x: Tensor, dim: int) -> Tensor:
    """Scans each block from where the one before ended.

    A block's own product could overflow, and a zero before it would then give NaN.
    """
    tiling, parts, is_reverse = typed(Tiling, tiling_of(x)), parts_of(x), call.attr("reverse")
    grid, axis = tiling._grid, constant(dim, call.inputs[1].dtype)
    for group in grid._groups(tiling.spec[dim]):
        last = None
        for rank in (each for each in group[:: -1 if is_reverse else 1] if parts[each].size):
            device, own = grid._components[rank], parts[rank]
            with DeviceScope(device):
                if last is not None:
                    pair = [brought(last, device), own]
                    own = concatenated(pair[::-1] if is_reverse else pair, dim)
                (own,) = call.run([own, axis], own.shape)
                if last is not None:
                    own = along(own, dim, 0, -1) if is_reverse else along(own, dim, 1)
                parts[rank] = own
                last = along(own, dim, 0, 1) if is_reverse else along(own, dim, -1)
    return from_parts(tiling, parts)
