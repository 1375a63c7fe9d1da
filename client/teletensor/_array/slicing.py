"""Reads and replaces parts of a tensor by basic keys: integers, slices, `None` and `...`.

These functions give values. It is `indexing.py` that makes views of them.
"""

from functools import lru_cache
from types import EllipsisType
from typing import Any, NamedTuple

from teletensor._array.rules.ops import axis_operand, goes_to_xla, ints, known_shape, op
from teletensor._array.rules.sizes import Size, expanded, iota, reshaped, sizes, vector
from teletensor._core.handle import Shape
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidIndexError, OutOfRangeError


class Span(NamedTuple):
    """A slice that can be hashed."""

    start: int | None = None
    stop: int | None = None
    step: int = 1


BasicKey = tuple[int | Span | EllipsisType | None, ...]

MAX_RANK = 8  # Of TensorFlow's slicing kernels.
FARTHEST = 1 << 62  # Bounds are clamped to this, which is beyond any axis and cannot overflow.


class _SliceArguments(NamedTuple):
    """The operands and attrs of a strided slice, and the shape of its result."""

    bounds: tuple[Tensor, ...]
    masks: dict[str, int]
    shape: Shape


def spell_out(key: tuple[Any, ...], used: int, rank: int) -> tuple[Any, ...]:
    """Returns `key` with `...` expanded to whole slices. Its other items index `used` axes."""
    if used > rank:
        raise InvalidIndexError(f"too many indices: {used} for a tensor of {rank} dimensions")
    at = next((i for i, item in enumerate(key) if item is ...), len(key))
    return (*key[:at], *[Span()] * (rank - used), *key[at + 1 :])


def axes_used(key: BasicKey) -> int:
    """Returns how many axes the integers and slices of `key` index."""
    return sum(item is not None and item is not ... for item in key)


def check_index(index: int, axis: int, size: int | None) -> None:
    """Raises an error if `index` is known to be outside an axis of this size."""
    limit = FARTHEST if size is None else size
    if not -limit <= index < limit:
        raise OutOfRangeError(f"index {index} is out of range for axis {axis} of size {size}")


@lru_cache(maxsize=1024)
def result_shape(shape: Shape, key: BasicKey) -> Shape:
    """Returns the shape of `x[key]` for an `x` of this shape, and checks the key's integers."""
    if shape is None:
        return None
    result: list[int | None] = []
    axis = 0
    for item in spell_out(key, axes_used(key), len(shape)):
        if item is None:
            result.append(1)
            continue
        size = shape[axis]
        if isinstance(item, Span):
            result.append(None if size is None else len(range(size)[slice(*item)]))
        else:
            check_index(item, axis, size)
        axis += 1
    return tuple(result)


@lru_cache(maxsize=1024)
def _slice_arguments(shape: Shape, key: BasicKey) -> _SliceArguments:
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    rows = []
    for position, item in enumerate(key or (...,)):
        bit = 1 << position
        if isinstance(item, Span):
            row = (item.start or 0, item.stop or 0, item.step)
            if item.start is None:
                masks["begin"] |= bit
            if item.stop is None:
                masks["end"] |= bit
        elif isinstance(item, int):
            row = (item, item + 1, 1)
            masks["shrink_axis"] |= bit
        else:
            row = (0, 0, 1)
            masks["ellipsis" if item is ... else "new_axis"] |= bit
        rows.append([max(-FARTHEST, min(number, FARTHEST)) for number in row])
    bounds = tuple(ints(column) for column in zip(*rows, strict=True))
    attrs = {f"{name}_mask": bits for name, bits in masks.items()}
    return _SliceArguments(bounds, attrs, result_shape(shape, key))


def fits_kernel(x: Tensor, key: BasicKey) -> bool:
    """Returns whether `x` has few enough axes, and `key` few enough items, for a strided slice."""
    return len(known_shape(x) or ()) <= MAX_RANK and len(key) < 31


def sliced(x: Tensor, key: BasicKey) -> Tensor:
    """Returns the value of `x[key]`."""
    if not fits_kernel(x, key):
        return _axis_by_axis(x, key)
    arguments = _slice_arguments(known_shape(x), key)
    return op("StridedSlice", x, *arguments.bounds, shape=arguments.shape, **arguments.masks)


def with_slice(x: Tensor, key: BasicKey, value: Tensor) -> Tensor:
    """Returns `x` with `x[key]` replaced by `value`, which broadcasts to it.

    The caller must have checked `fits_kernel`.
    """
    arguments = _slice_arguments(known_shape(x), key)
    if goes_to_xla():  # Its kernel does not broadcast.
        value = expanded(value, sizes_of_slice(sizes(x), key))
    return slice_updated(x, arguments.bounds, value, **arguments.masks)


def slice_updated(x: Tensor, bounds: tuple[Tensor, ...], value: Tensor, **masks: int) -> Tensor:
    """Returns `x` with a strided slice replaced by `value`, given the kernel's own arguments."""
    return op("TensorStridedSliceUpdate", x, *bounds, value, shape=known_shape(x), **masks)


def sizes_of_slice(dims: list[Size], key: BasicKey) -> list[Size]:
    """Returns the sizes of `x[key]`, given those of `x`."""
    found: list[Size] = []
    remaining = iter(dims)
    for item in spell_out(key, axes_used(key), len(dims)):
        size = 1 if item is None else next(remaining)
        if item is None or item == Span():
            found.append(size)
        elif isinstance(item, Span) and isinstance(size, Tensor):
            found += sizes(sliced(iota(size), (item,)))
        elif isinstance(item, Span):
            found.append(len(range(size)[slice(*item)]))
    return found


def along(x: Tensor, axis: int, start: int | None, stop: int | None = None) -> Tensor:
    """Returns `x[start:stop]` along `axis`, which counts from the back if it is negative."""
    span = Span(start, stop)
    return sliced(
        x, (*[Span()] * axis, span) if axis >= 0 else (..., span, *[Span()] * (-1 - axis))
    )


def head(x: Tensor, size: Size) -> Tensor:
    """Returns `x[:size]`, where `size` may be a tensor."""
    if not isinstance(size, Tensor):
        return along(x, 0, None, size)
    shape = known_shape(x)
    if shape:
        shape = (None, *shape[1:])
    return op("StridedSlice", x, ints([0]), vector([size]), ints([1]), shape=shape)


def gathered(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Returns the elements at `indices` along `axis`. Neither may be negative."""
    outer, inner = known_shape(x), known_shape(indices)
    shape = None if outer is None or inner is None else (*outer[:axis], *inner, *outer[axis + 1 :])
    return op("GatherV2", x, indices, axis_operand(axis), shape=shape)


def _axis_by_axis(x: Tensor, key: BasicKey) -> Tensor:
    """Returns `x[key]` with a gather for each axis, where `fits_kernel` is false."""
    rank = x.ndim
    result_shape(known_shape(x), key)  # Only a check.
    dims: list[Size] = []
    axis = 0
    for item in spell_out(key, axes_used(key), rank):
        if item is None:
            dims.append(1)
            continue
        if item != Span():
            span = item if isinstance(item, Span) else Span(item, item + 1 or None)
            x = gathered(x, sliced(iota(sizes(x)[axis]), (span,)), axis)
        if isinstance(item, Span):
            dims.append(sizes(x)[axis])
        axis += 1
    return reshaped(x, dims)
