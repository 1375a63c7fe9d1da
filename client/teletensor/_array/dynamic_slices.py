"""Basic indexing at positions that are on the worker, and `dynamic_slice`.

TensorFlow's slicing kernels take their bounds as tensors, and follow NumPy. XLA has to know a
slice's bounds, so there a read is a gather and a write is a scatter, which it runs in place. A
write to a variable is a scatter too.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._array import slicing
from teletensor._array.positions import (
    Window,
    checked_indices,
    checked_start,
    counted_for_gather,
    counted_from_front,
    fixed_extent,
    position,
)
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    composite,
    constant,
    goes_to_xla,
    ints,
    known_shape,
    op,
    require,
)
from teletensor._array.rules.shapes import integer, read_shape
from teletensor._array.rules.sizes import (
    Size,
    expanded,
    iota,
    larger,
    reshaped,
    scalar,
    sizes,
    static,
    vector,
)
from teletensor._array.slicing import FARTHEST, BasicKey, Span, gathered, slice_updated, sliced
from teletensor._array.updates import InPlace, scattered
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import SMALL_BYTES, Dims
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

_ALL = Span()
_MAX_INDEXED_AXES = 7  # Of GatherNd and the scatters.
_MAX_LISTED = SMALL_BYTES // 8  # Positions that the client lists itself, as a constant.
_LARGE_SHARE = 0.25  # To rewrite what holds so large a part is quicker than to list its elements.


def is_basic(x: Tensor, key: tuple[Any, ...]) -> bool:
    """Returns whether a `Part` can stand for `x[key]`: its tensors must be integer scalars."""
    tensors = (item for item in key if isinstance(item, Tensor))
    return (
        all(known_shape(each) == () and each.dtype is not dtypes.bool for each in tensors)
        and x.ndim <= slicing.MAX_RANK
        and slicing.fits_kernel(x, key)
    )


class Part:
    """The part of `x` that a basic key names, to be read or replaced.

    The key may hold windows and integer scalars. `shape` is the part's, as far as it is known.
    """

    def __init__(self, x: Tensor, key: tuple[Any, ...]) -> None:
        self._x = x
        self._key = tuple(
            position(item) if isinstance(item, Tensor) else item
            for item in slicing.spell_out(key, slicing.axes_used(key), x.ndim)
        )
        self._items = [item for item in self._key if item is not None]  # One for each axis.
        self._extents: dict[int, int] = {}  # By axis, for the windows whose size is known.
        self._kept: dict[int, int | None] = {}  # The size of each axis that the part keeps.
        for axis, (item, size) in enumerate(zip(self._items, known_shape(x) or (), strict=True)):
            if isinstance(item, Window):
                self._kept[axis] = None
                if extent := fixed_extent(item, size):
                    self._extents[axis] = extent
                    self._kept[axis] = len(range(0, extent, item.step))
            elif isinstance(item, Span):
                self._kept[axis] = None if size is None else len(range(size)[slice(*item)])
            elif not isinstance(item, Tensor):
                slicing.check_index(item, axis, size)
        self.shape: Dims = tuple(self._with_new_axes(list(self._kept.values())))

    def _with_new_axes(self, dims: list[Size]) -> list[Size]:
        """Returns the sizes of the axes that the part keeps, with a 1 for each new axis."""
        remaining = iter(dims)
        kept = (item for item in self._key if not isinstance(item, Tensor | int))
        return [1 if item is None else next(remaining) for item in kept]

    def _suits_xla(self) -> bool:
        """Returns whether XLA will compile this. It will not if a window's size is unknown."""
        windows = sum(isinstance(item, Window) for item in self._items)
        return goes_to_xla() and windows == len(self._extents)

    def _is_static(self) -> bool:
        """Returns whether the client knows every index and bound."""
        return not any(isinstance(item, Tensor | Window) for item in self._items)

    def read(self) -> Tensor:
        """Returns the value of the part."""
        x = self._x
        if self._is_static():
            return sliced(x, self._key)
        if self._suits_xla():
            return self._gather()
        first, *rest = self._key
        is_row = isinstance(first, Tensor) and all(map(_is_whole, rest))
        if is_row and current_handler().lowering.as_function:
            # A slice would share the memory of `x`, so that the next write had to copy all of it.
            return gathered(x, counted_for_gather(first, sizes(x)[0]), 0)
        items = list(self._items)
        for axis, extent in self._extents.items():
            start = checked_start(items[axis], extent, axis, sizes(x)[axis])
            items[axis] = Window(start, start + extent, items[axis].step)
        bounds, masks = self._bounds(items)
        return op("StridedSlice", x, *bounds, shape=self.shape, **masks)

    def replaced(self, value: Tensor) -> Tensor:
        """Returns the whole tensor with `value`, which is broadcast, in place of the part."""
        if 0 in self.shape and self._is_static():
            return self._x
        if type(self._x) is InPlace and self._is_worth_scattering(self._x):
            return self._scatter(value)
        has_steps = any(isinstance(item, Span) and abs(item.step) > 1 for item in self._items)
        if self._is_static() and not (has_steps and goes_to_xla()):
            return slicing.with_slice(self._x, self._key, value)
        if self._suits_xla():
            return self._scatter(value)
        bounds, masks = self._bounds(self._items)
        return slice_updated(self._x, bounds, value, **masks)

    def _is_worth_scattering(self, variable: InPlace) -> bool:
        """Returns whether to scatter into a variable, and not to replace the whole of it."""
        shape, count = known_shape(variable) or (), self._axes_to_list()
        if count > _MAX_INDEXED_AXES or not variable._handle.known_bytes:
            return False
        if variable.is_shared or None in self.shape:
            return True
        lists_elements = count == len(shape) and bool(self._kept)
        size, whole = (math.prod(dim or 0 for dim in dims) for dims in (self.shape, shape))
        return size < whole * (_LARGE_SHARE if lists_elements else 1)

    def _bounds(self, items: list[Any]) -> tuple[tuple[Tensor, ...], dict[str, int]]:
        """Returns the operands and the masks of a strided slice."""
        masks = dict.fromkeys(("begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask"), 0)
        rows, remaining = [], iter(items)
        for place, written in enumerate(self._key):
            item = None if written is None else next(remaining)
            row: tuple[Size, ...] = (0, 0, 1)
            if item is None:
                masks["new_axis_mask"] |= 1 << place
            elif isinstance(item, Span | Window):
                row = (item.start, item.stop, item.step)
                if item.start is None:
                    masks["begin_mask"] |= 1 << place
                if item.stop is None:
                    masks["end_mask"] |= 1 << place
            else:
                row = (item, 0, 1)  # The kernel ignores the end of an axis that it drops.
                masks["shrink_axis_mask"] |= 1 << place
            rows.append([_bound_operand(each) for each in row])
        return tuple(vector(column) for column in zip(*rows, strict=True)), masks

    def _indices(self, axis: int) -> Tensor:
        """Returns the positions that the part takes along an axis: a scalar or a vector."""
        item, size = self._items[axis], sizes(self._x)[axis]
        if isinstance(item, Window) and axis in self._extents:
            start = checked_start(item, self._extents[axis], axis, size)
            return _range_tensor(range(0, self._extents[axis], item.step)) + start
        if isinstance(item, Window):
            return _positions_in(item, size)
        if isinstance(size, Tensor) and isinstance(item, Span):
            return sliced(iota(size), (item,))
        if isinstance(item, Span):
            return _range_tensor(range(size)[slice(*item)])
        if isinstance(item, int) and not isinstance(size, Tensor):
            return ints(item % size)
        if goes_to_xla():
            return checked_indices(scalar(item), axis, size)
        return counted_from_front(scalar(item), size)

    def _gather(self) -> Tensor:
        """Reads the part with gathers, which is the form that XLA can compile."""
        x, items = self._x, self._items
        leading = min([*self._kept, len(items), _MAX_INDEXED_AXES])
        if leading:
            table = vector([self._indices(axis) for axis in range(leading)])
            if leading < x.ndim:
                x = op("GatherNd", x, table, shape=(known_shape(x) or ())[leading:])
            else:  # TensorFlow has no gradient for a scalar result.
                x = reshaped(op("GatherNd", x, reshaped(table, [1, leading]), shape=(1,)), [])
        rest: list[Any] = []
        for axis, item in enumerate(items[leading:], leading):
            if isinstance(item, Tensor | Window):
                x = gathered(x, self._indices(axis), len(rest))
            if not isinstance(item, Tensor):
                rest.append(_ALL if isinstance(item, Window) else item)
        if not all(map(_is_whole, rest)):
            x = sliced(x, tuple(rest))
        return reshaped(x, self._with_new_axes(sizes(x))) if x.ndim < len(self.shape) else x

    def _scatter(self, value: Tensor) -> Tensor:
        """Replaces the part with a scatter, which XLA and a variable perform in place."""
        x, dims, count = self._x, sizes(self._x), self._axes_to_list()
        if count > _MAX_INDEXED_AXES:
            raise InvalidArgumentError(
                f"under jit_compile, such a write can index {_MAX_INDEXED_AXES} axes at most"
            )
        indices = [self._indices(axis) for axis in range(count)]
        grid = [sizes(each)[0] for each in indices if each.ndim]
        table = _position_table(indices, grid)
        rest: BasicKey = (_ALL, *self._items[count:])
        inner = slicing.sizes_of_slice([math.prod(grid), *dims[count:]], rest)
        if 0 in static(inner):
            return x
        value = reshaped(expanded(value, self._with_new_axes([*grid, *inner[1:]])), inner)
        if not all(map(_is_whole, rest)):
            blocks = op("GatherNd", x, table, shape=static([inner[0], *dims[count:]]))
            value = slicing.with_slice(blocks, rest, value)
        return scattered(x, table, value)

    def _axes_to_list(self) -> int:
        """Returns the number of leading axes for which a scatter lists positions.

        It reads and rewrites whole blocks of the other axes, which is quicker than listing their
        elements, unless the part is a small share of a block, or others may be updating the rest.
        """
        is_shared = type(self._x) is InPlace and self._x.is_shared
        shape, share = known_shape(self._x) or (), 1.0
        for axis in reversed(range(len(shape))):
            item, size = self._items[axis], shape[axis]
            if _is_whole(item):
                continue
            if is_shared or not (isinstance(item, Span) and abs(item.step) == 1 and size):
                return axis + 1
            share *= (self._kept[axis] or 0) / size
            if share < _LARGE_SHARE:
                return axis + 1
        return 1


def _range_tensor(numbers: range) -> Tensor:
    """Converts a range to a vector: a constant if it is short, or else made on the worker."""
    if len(numbers) <= _MAX_LISTED:
        return ints(numbers)
    bounds = numbers.start, numbers[-1] + (1 if numbers.step > 0 else -1), numbers.step
    return op("Range", *map(ints, bounds), shape=(len(numbers),))


def _positions_in(window: Window, size: Size) -> Tensor:
    """Returns `arange(size)[window]`, without making the whole range where the step allows."""
    if isinstance(window.step, Tensor) or window.step < 0:
        return Part(iota(size), (window,)).read()
    start, stop = (
        scalar(default if bound is None else _clamped(_bound_operand(bound), size, size))
        for bound, default in ((window.start, 0), (window.stop, size))
    )
    return op("Range", start, larger(start, stop), ints(window.step), shape=(None,))


def _position_table(indices: list[Tensor], grid: list[Size]) -> Tensor:
    """Makes a row for each combination of positions on some axes. `grid` has the vectors' sizes."""
    values, rows = [each._handle.value for each in indices], math.prod(grid)
    if all(each is not None for each in values) and rows * len(indices) <= _MAX_LISTED:
        combinations = itertools.product(*(each.flat for each in values if each is not None))
        return constant(np.reshape(list(combinations), (rows, len(indices))), dtypes.int64)
    columns = []
    for axis, each in enumerate(indices):
        if each.ndim:
            later = sum(other.ndim for other in indices[axis + 1 :])
            each = reshaped(each, [*sizes(each), *[1] * later]) if later else each
        columns.append(expanded(each, grid))
    table = op("Pack", columns, shape=(*static(grid), len(indices)), axis=-1)
    return table if len(grid) == 1 else reshaped(table, [rows, len(indices)])


def _is_whole(item: Any) -> bool:
    return item is ... or (isinstance(item, Span) and item == _ALL)


def _bound_operand(bound: Size) -> Size:
    """Returns a slice's bound for the kernel: 0 for None, and an int clamped to fit."""
    return bound if isinstance(bound, Tensor) else max(-FARTHEST, min(bound or 0, FARTHEST))


def is_contiguous(key: tuple[Any, ...]) -> bool:
    """Returns whether `x[key]` is one stretch of a row-major `x`, whatever its bounds are."""
    items = [item for item in key if item is not None]
    first, *rest = [*itertools.dropwhile(lambda item: isinstance(item, Tensor | int), items), _ALL]
    step = getattr(first, "step", 1)
    return isinstance(step, int) and step == 1 and all(map(_is_whole, rest))


def split_off_windows(
    key: tuple[Any, ...], rank: int, axes_of: Callable[[Any], int]
) -> tuple[tuple[Any, ...], ...]:
    """Splits a key into two that do its work in turn: its windows, and then all the rest.

    `axes_of` tells how many axes an item indexes.
    """
    items = slicing.spell_out(key, sum(map(axes_of, key)), rank)
    windows = [
        item if isinstance(item, Window) else _ALL for item in items for _ in range(axes_of(item))
    ]
    return tuple(windows), tuple(_ALL if isinstance(item, Window) else item for item in key)


@composite
def dynamic_slice(x: Tensor, /, starts: Sequence[Any] | Tensor, sizes: Sequence[int]) -> Tensor:
    """Returns a copy of the block of `x` that has the shape `sizes` and begins at `starts`.

    The starts may be tensors. As in JAX, a negative one counts from the end, and each is then moved
    as far as it takes for the block to lie inside `x`.
    """
    x, lengths = as_tensor(x), read_shape("dynamic_slice", sizes)
    shape, begins = known_shape(x), _read_starts(starts)
    if not len(begins) == len(lengths) == x.ndim:
        raise InvalidArgumentError(
            f"dynamic_slice: a tensor of {x.ndim} dimensions needs that many starts and sizes, "
            f"not {len(begins)} and {len(lengths)}"
        )
    if any(n is not None and length > n for length, n in zip(lengths, shape or (), strict=False)):
        raise InvalidArgumentError(f"dynamic_slice: sizes {lengths} do not fit in shape {shape}")
    return _block(x, begins, lengths)


def _read_starts(starts: Any) -> list[Size]:
    if isinstance(starts, Tensor) and starts.ndim == 1:
        starts = list(starts)
    if isinstance(starts, Tensor) or not hasattr(starts, "__iter__"):
        raise InvalidArgumentError("dynamic_slice: starts must have one integer for each axis")
    return [
        position(each, "dynamic_slice: a start")
        if isinstance(each, Tensor)
        else integer("dynamic_slice", "a start", each)
        for each in starts
    ]


def _block(x: Tensor, begins: list[Size], lengths: tuple[int, ...]) -> Tensor:
    """Reads the block of `dynamic_slice`: as one slice, or for XLA axis by axis."""
    dims = sizes(x)
    begins = [_block_start(*each) for each in zip(begins, lengths, dims, strict=True)]
    if 0 < x.ndim <= slicing.MAX_RANK and not goes_to_xla():
        stops = [begin + length for begin, length in zip(begins, lengths, strict=True)]
        bounds = vector(begins), vector(stops), ints([1] * x.ndim)
        return op("StridedSlice", x, *bounds, shape=lengths)
    for axis, (begin, length) in enumerate(zip(begins, lengths, strict=True)):
        if isinstance(begin, Tensor) and length:
            x = gathered(x, iota(length) + begin, axis)
        elif length != static(dims)[axis]:
            start = 0 if isinstance(begin, Tensor) else begin
            x = slicing.along(x, axis, start, start + length)
    return x


def _block_start(start: Size, length: int, size: Size) -> Size:
    last = size - length
    if isinstance(last, Tensor):
        last = require(last, last >= 0, f"dynamic_slice: size {length} does not fit in its axis")
    return _clamped(start, size, last)


def _clamped(start: Size, size: Size, last: Size) -> Size:
    """Counts a position on an axis from the front, and moves it to lie from 0 to `last`."""
    if not isinstance(last, Tensor):
        if not isinstance(start, Tensor):
            return max(0, min(start + size if start < 0 else start, last))
        if not last:
            return 0
    front = counted_from_front(scalar(start), size)
    return larger(op("Minimum", front, scalar(last), shape=()), 0)


__all__ = ["dynamic_slice"]
