"""Functions that build a larger tensor from copies of smaller ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor._array.indexing import index_tensor
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    axis_operand,
    cast,
    composite,
    constant,
    ints,
    known_shape,
    op,
    require,
)
from teletensor._array.rules.promotion import promoted
from teletensor._array.rules.shapes import (
    Axes,
    broadcast,
    check_broadcasts_to,
    differ,
    integer,
    integers,
    read_axis,
    read_shape,
    within_limit,
)
from teletensor._array.rules.sizes import (
    common_sizes,
    expanded,
    filled,
    flattened,
    iota,
    larger,
    reshaped,
    sizes,
    static,
    tiled,
    vector,
    with_axis,
)
from teletensor._array.slicing import gathered
from teletensor._core.convert import fits
from teletensor._core.handle import Dims
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _promoted_inputs(name: str, arrays: Any) -> list[Tensor]:
    tensors = list(arrays)
    if not tensors:
        raise InvalidArgumentError(f"{name}: needs at least one tensor")
    return promoted(name, *tensors)


def _shared_shape(name: str, tensors: list[Tensor], except_axis: Any = None) -> Dims | None:
    """Returns what is known of the shape that `tensors` must share, but for `except_axis`."""
    shapes = [shape for shape in map(known_shape, tensors) if shape is not None]
    if not shapes:
        return None
    merged = list(shapes[0])
    skipped = None if except_axis is None else read_axis(name, except_axis, len(merged))
    for shape in shapes[1:]:
        pairs = list(enumerate(zip(merged, shape, strict=False)))
        if len(shape) != len(merged) or any(differ(*pair) for i, pair in pairs if i != skipped):
            off = "" if skipped is None else f" off axis {skipped}"
            raise InvalidArgumentError(f"{name}: shapes differ{off}: {shapes[0]} and {shape}")
        merged = [second if first is None else first for _, (first, second) in pairs]
    return tuple(merged)


@composite
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    """Joins tensors along an existing axis. With `axis=None` they are flattened first."""
    tensors = _promoted_inputs("concat", arrays)
    if axis is None:
        tensors, axis = list(map(flattened, tensors)), 0
    axis = integer("concat", "axis", axis)
    shape = _shared_shape("concat", tensors, axis)
    if shape is not None:
        axis %= len(shape)
        parts: Any = [(known_shape(each) or (None,) * len(shape))[axis] for each in tensors]
        shape = (*shape[:axis], None if None in parts else sum(parts), *shape[axis + 1 :])
    along = axis_operand(axis)  # Its gradient takes no other dtype.
    return op("ConcatV2", tensors, along, shape=shape) if len(tensors) > 1 else tensors[0]


@composite
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    tensors = _promoted_inputs("stack", arrays)
    shape = _shared_shape("stack", tensors)
    if shape is not None:
        axis = read_axis("stack", axis, len(shape) + 1)
        shape = (*shape[:axis], len(tensors), *shape[axis:])
    return op("Pack", tensors, shape=shape, axis=integer("stack", "axis", axis))


def _inputs_of_rank(name: str, arrays: Any, rank: int, dtype: Any) -> list[Tensor]:
    """Returns the tensors in one dtype, with leading axes of size 1 up to `rank` axes."""
    tensors = [
        reshaped(each, [1] * (rank - each.ndim) + sizes(each)) if each.ndim < rank else each
        for each in _promoted_inputs(name, arrays)
    ]
    if dtype is None:
        return tensors
    if not fits(tensors[0].dtype._kind, wanted := as_dtype(dtype)):
        raise InvalidTypeError(f"{name}: cannot join {tensors[0].dtype} tensors as {wanted}")
    return [cast(each, wanted) for each in tensors]


def _concat_as(name: str, tensors: list[Tensor], axis: int) -> Tensor:
    """Calls `concat`, but with errors that name the function `name`."""
    _shared_shape(name, tensors, axis)
    return concat(tensors, axis)


@composite
def hstack(tup: Sequence[Any], *, dtype: Any = None) -> Tensor:
    """Joins tensors along their second axis. Vectors and scalars are joined end to end."""
    tensors = _inputs_of_rank("hstack", tup, 1, dtype)
    return _concat_as("hstack", tensors, 0 if tensors[0].ndim == 1 else 1)


@composite
def vstack(tup: Sequence[Any], *, dtype: Any = None) -> Tensor:
    """Joins tensors along their first axis. A vector counts as a row."""
    return _concat_as("vstack", _inputs_of_rank("vstack", tup, 2, dtype), 0)


@composite
def column_stack(tup: Sequence[Any]) -> Tensor:
    """Joins tensors along their second axis. A vector counts as a column."""
    tensors = _inputs_of_rank("column_stack", tup, 1, None)
    columns = [with_axis(each, 1) if each.ndim == 1 else each for each in tensors]
    return _concat_as("column_stack", columns, 1)


def broadcast_shapes(*shapes: Sequence[int | None]) -> tuple[int | None, ...]:
    """Returns the shape that these broadcast to."""
    read = [(each,) if isinstance(each, int) else tuple(each) for each in shapes]
    return broadcast("broadcast_shapes", *read) or ()


@composite
def broadcast_to(x: Tensor, /, shape: Sequence[int]) -> Tensor:
    """Returns a copy of `x`, repeated to fill `shape`."""
    x, dims = as_tensor(x), read_shape("broadcast_to", shape)
    check_broadcasts_to("broadcast_to", known_shape(x), dims)
    return expanded(x, dims)


@composite
def broadcast_arrays(*arrays: Tensor) -> tuple[Tensor, ...]:
    """Returns copies of the tensors, each broadcast to their common shape."""
    tensors = list(map(as_tensor, arrays))
    dims = common_sizes("broadcast_arrays", tensors) if tensors else []
    return tuple(expanded(each, dims) for each in tensors)


@composite
def tile(x: Tensor, repetitions: Sequence[int], /) -> Tensor:
    """Repeats the whole of `x`, so many times along each axis."""
    x, times = as_tensor(x), read_shape("tile", repetitions)
    dims = [1] * (len(times) - x.ndim) + sizes(x)
    times = (1,) * (len(dims) - len(times)) + times
    shape = tuple(
        None if size is None else size * n for size, n in zip(static(dims), times, strict=True)
    )
    within_limit("tile", "a size of the result", max(filter(None, shape), default=0))
    return tiled(reshaped(x, dims), times, shape) if dims else x


@composite
def repeat(x: Tensor, repeats: Any, /, axis: int | None = None) -> Tensor:
    """Repeats each element along `axis`, or in the flattened tensor.

    `repeats` is a number, or one for each element.
    """
    x = flattened(as_tensor(x)) if axis is None else as_tensor(x)
    axis = read_axis("repeat", axis or 0, x.ndim)
    size, counts = sizes(x)[axis], index_tensor(repeats)
    check_broadcasts_to("repeat", known_shape(counts), static([size]))
    known = counts._handle.value
    if known is not None and (known < 0).any():
        raise InvalidArgumentError("repeat: repeats cannot be negative")
    if known is not None and known.size == 1:
        times = int(known.item())
        within_limit("repeat", "the length of the result", (static([size])[0] or 1) * times)
        return gathered(x, iota(size * times) // max(times, 1), axis)
    if known is not None:
        within_limit("repeat", "the length of the result", sum(known.tolist()))
    counts = expanded(cast(counts, dtypes.int64), [size])
    counts = require(counts, counts >= 0, "repeat: repeats cannot be negative")
    total = op("Sum", counts, ints([0]), shape=()) if known is None else int(known.sum())
    ends = op("Cumsum", counts, ints(0), shape=known_shape(counts))
    rows = (with_axis(ends, 0), with_axis(iota(total), 0))
    sources = op("UpperBound", *rows, shape=known_shape(rows[1]), out_type=dtypes.int64)
    return gathered(x, flattened(sources), axis)


@composite
def roll(x: Tensor, /, shift: Axes, axis: Axes | None = None) -> Tensor:
    """Shifts the elements along `axis`, or in the flattened tensor, and wraps them around."""
    x, shifts = as_tensor(x), integers("roll", "shift", shift)
    source, given = (flattened(x), (0,)) if axis is None else (x, integers("roll", "axis", axis))
    axes = [read_axis("roll", each, source.ndim) for each in given]
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise InvalidArgumentError(f"roll: shifts {shifts} do not match axes {given}")
    if not axes or 0 in (known_shape(x) or ()):
        return x
    dims = sizes(source)
    amounts = vector([amount % larger(dims[i], 1) for amount, i in zip(shifts, axes, strict=True)])
    return reshaped(op("Roll", source, amounts, ints(axes), shape=known_shape(source)), sizes(x))


@composite
def pad(x: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """Adds margins to `x`, as `numpy.pad` does.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap". `pad_width` and
    `constant_values` are one number, a (before, after) pair, or a pair for each axis.
    """
    x = as_tensor(x)
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise InvalidArgumentError(
            f'pad: mode must be "constant", "edge", "reflect", "symmetric" or "wrap", not {mode!r}'
        )
    widths, values = (pair_per_axis(each, x.ndim) for each in (pad_width, constant_values))
    if widths.dtype.kind not in "iu" and not all(type(each) is int for each in widths.flat):
        raise InvalidTypeError(f"pad: widths must be integers, not {pad_width!r}")
    if (widths < 0).any():
        raise InvalidArgumentError(f"pad: widths cannot be negative: {pad_width!r}")
    dims = static(sizes(x))
    for size, pair in zip(dims, widths.tolist(), strict=True):
        within_limit("pad", "a size of the result", (size or 0) + sum(pair))
    if mode == "constant" and 0 < x.ndim <= 6 and (values == values[0, 0]).all():
        shape = tuple(
            n if n is None else n + int(sum(w)) for n, w in zip(dims, widths, strict=True)
        )
        margins, value = constant(widths, dtypes.int64), constant(values[0, 0], x.dtype)
        return op("PadV2", x, margins, value, shape=shape)
    for axis, (width_before, width_after) in enumerate(widths.tolist()):
        if width_before or width_after:
            fill_before, fill_after = values[axis]
            before = _margin(x, axis, mode, width_before, fill_before, after=False)
            after = _margin(x, axis, mode, width_after, fill_after, after=True)
            x = concat([before, x, after], axis)
    return x


def pair_per_axis(value: Any, rank: int) -> Any:
    try:
        return np.broadcast_to(value, (rank, 2))
    except ValueError:
        raise InvalidArgumentError(
            f"pad: {value!r} is not a number, a pair, or a pair for each of {rank} axes"
        ) from None


def _margin(x: Tensor, axis: int, mode: str, width: int, fill: Any, *, after: bool) -> Tensor:
    """Makes the margin that goes before `x` along `axis`, or after it."""
    dims = sizes(x)
    size = dims[axis]
    if mode == "constant" or not width:
        return filled([*dims[:axis], width, *dims[axis + 1 :]], fill, x.dtype)
    if static(dims)[axis] == 0:
        raise InvalidArgumentError(f"pad: cannot extend the empty axis {axis} in mode {mode!r}")
    positions = iota(width) + (size if after else -width)
    if mode == "edge" or static(dims)[axis] == 1:
        sources = positions * 0 + (size - 1 if after else 0)
    elif mode == "wrap":
        sources = positions % size
    else:
        period = 2 * size - (2 if mode == "reflect" else 0)
        forward = positions % period
        backward = period - forward - (0 if mode == "reflect" else 1)
        sources = op("Minimum", forward, backward, shape=(width,))
    return gathered(x, sources, axis)


__all__ = ["broadcast_shapes", "column_stack", "repeat", "roll", "tile"]
