"""Rules for slices, gathers and scatters."""

from typing import Any

from teletensor._array import elementwise as xp
from teletensor._array.pieces import joined
from teletensor._array.positions import checked_indices
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import axis_operand, cast, known_shape, op
from teletensor._array.rules.shapes import is_partly_unknown
from teletensor._array.rules.sizes import expanded, iota, moved, reshaped, scalar, sizes, static
from teletensor._array.slicing import sliced
from teletensor._core.tensor import Tensor
from teletensor._transforms.calls import Call, NoRuleError, rule
from teletensor._wire import dtypes


def _whole_first_axis(call: Call) -> dict[str, Any]:
    """Returns a strided slice's masks, for a key that has `:` put before it."""
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    return {
        f"{kind}_mask": call.attr(f"{kind}_mask", 0) << 1 | (kind in ("begin", "end"))
        for kind in kinds
    }


def _bounds(call: Call) -> list[Tensor]:
    return [call.prefixed(1, 0), call.prefixed(2, 0), call.prefixed(3, 1)]


@rule("StridedSlice")
def _strided_slice(call: Call) -> list[Tensor]:
    if any(call.batched[1:]):
        return [_slice_by_gathers(call)]
    return call.run(call.inputs[0], *_bounds(call), **_whole_first_axis(call))


def _slice_by_gathers(call: Call) -> Tensor:
    """Takes a slice of known shape that starts elsewhere for each example, as `x[i]` does."""
    (shape,), steps = call.shapes, call.value(3).tolist()
    if call.attr("ellipsis_mask") or shape is None or is_partly_unknown(shape):
        raise NoRuleError
    x, is_batched = call.inputs[0], call.batched[0]
    begins, extents, axis = cast(call.for_all(1), dtypes.int64), iter(shape), 0
    for place, step in enumerate(steps):
        is_new, is_index, is_open = (
            call.attr(f"{kind}_mask", 0) >> place & 1
            for kind in ("new_axis", "shrink_axis", "begin")
        )
        extent = 1 if is_index else next(extents)
        if is_new:
            continue
        size, start = sizes(x)[axis + is_batched], sliced(begins, (..., place, None))
        if is_index:
            start = checked_indices(start, axis, size)
        elif is_open:
            start = start * 0 + (0 if step > 0 else size - 1)
        else:
            start = xp.clip(select(start < 0, start + size, start), 0, size - 1)
        x = _gather(x, is_batched, start + iota(extent) * step, axis)
        is_batched, axis = True, axis + 1
    return reshaped(x, [call.size, *shape])


@rule("StridedSliceGrad")
def _strided_slice_gradient(call: Call) -> list[Tensor]:
    shape = call.prefixed(0, call.size)
    return call.run(shape, *_bounds(call), call.inputs[4], **_whole_first_axis(call))


@rule("TensorStridedSliceUpdate")
def _strided_write(call: Call) -> list[Tensor]:
    bounds = _bounds(call)
    return call.run(call.for_all(0), *bounds, call.for_all(4), **_whole_first_axis(call))


@rule("Slice")
def _slice(call: Call) -> list[Tensor]:
    return call.run(call.inputs[0], call.prefixed(1, 0), call.prefixed(2, -1))


def _gather(x: Tensor, is_batched: bool, indices: Tensor, axis: int, own_batch: int = 0) -> Tensor:
    """Gathers along an example's `axis` with batched indices, whose first `own_batch` are x's."""
    outer, inner = static(sizes(x)), static(sizes(indices))
    if not is_batched:
        shape = (*outer[:axis], *inner, *outer[axis + 1 :])
        return moved(op("GatherV2", x, indices, axis_operand(axis), shape=shape), axis, 0)
    shape = (*outer[: axis + 1], *inner[own_batch + 1 :], *outer[axis + 2 :])
    along = axis_operand(axis + 1)
    return op("GatherV2", x, indices, along, shape=shape, batch_dims=own_batch + 1)


@rule("GatherV2")
def _gather_along_axis(call: Call) -> list[Tensor]:
    axis, own_batch = int(call.value(2)) % call.rank(0), call.attr("batch_dims", 0)
    if own_batch < 0:
        raise NoRuleError
    if own_batch:
        return [_gather(call.for_all(0), True, call.for_all(1), axis, own_batch)]
    if call.batched[1]:
        return [_gather(call.inputs[0], call.batched[0], call.inputs[1], axis)]
    return call.run(*call.inputs[:2], call.like(2, axis + 1))


def _example_numbers(call: Call, like: Tensor) -> Tensor:
    """Returns each example's number, shaped to broadcast against the batched tensor `like`."""
    return reshaped(cast(iota(call.size), like.dtype), [call.size, *[1] * (like.ndim - 1)])


def _positions(call: Call, index: int) -> Tensor:
    """Returns an input whose last axis has coordinates, with the example's number before them."""
    table = call.for_all(index)
    *rows, _ = sizes(table)
    count = (known_shape(table) or (None,))[-1]
    numbers = expanded(_example_numbers(call, table), [*rows, 1])
    return joined([numbers, table], len(rows), None if count is None else count + 1)


@rule("GatherNd")
def _gather_positions(call: Call) -> list[Tensor]:
    x, table = call.inputs
    return call.run(x, _positions(call, 1) if call.batched[0] else table)


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
@rule("ScatterNdNonAliasingAdd")
def _scatter(call: Call) -> list[Tensor]:
    return call.run(call.for_all(0), _positions(call, 1), call.for_all(2))


@rule("ScatterNd")
def _scatter_into_zeros(call: Call) -> list[Tensor]:
    shape = call.prefixed(2, call.size)
    return call.run(_positions(call, 0), call.for_all(1), shape)


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def _segments(call: Call) -> list[Tensor]:
    """Each example has a run of segments. An id that is out of range stays so."""
    count = int(call.value(2))
    data, ids, total = call.for_all(0), cast(call.for_all(1), dtypes.int64), call.size * count
    inside = ids + _example_numbers(call, ids) * count
    ids = select(ids < 0, -1, select(ids < count, inside, scalar(total)))
    rest = sizes(data)[ids.ndim :]
    made = op(call.op, data, ids, scalar(total), shape=static([total, *rest]))
    return [reshaped(made, [call.size, count, *rest])]
