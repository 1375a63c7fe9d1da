"""Basic indexing: integers, slices, `None` and `...`."""

from functools import lru_cache
from types import EllipsisType
from typing import Any, NamedTuple

from teletensor._array.pieces import goes_to_xla
from teletensor._array.rules.ops import axis_operand, ints, known_shape, op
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
_FAR = 1 << 62


class _Plan(NamedTuple):
    bounds: tuple[Tensor, ...]
    masks: dict[str, int]
    shape: Shape


def spell_out(key: tuple[Any, ...], used: int, rank: int) -> tuple[Any, ...]:
    """`key`, which indexes `used` axes, with a slice for each of the others in place of `...`."""
    if used > rank:
        raise InvalidIndexError(f"too many indices: {used} for a tensor of {rank} dimensions")
    at = next((i for i, item in enumerate(key) if item is ...), len(key))
    return (*key[:at], *[Span()] * (rank - used), *key[at + 1 :])


def axes_used(key: BasicKey) -> int:
    return sum(item is not None and item is not ... for item in key)


def check_index(index: int, axis: int, size: int | None) -> None:
    if not -(_FAR if size is None else size) <= index < (_FAR if size is None else size):
        raise OutOfRangeError(f"index {index} is out of range for axis {axis} of size {size}")


@lru_cache(maxsize=1024)
def result_shape(shape: Shape, key: BasicKey) -> Shape:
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
def _plan(shape: Shape, key: BasicKey) -> _Plan:
    masks = dict.fromkeys(("begin", "end", "ellipsis", "new_axis", "shrink_axis"), 0)
    rows = []
    for position, item in enumerate(key or (...,)):
        row, flags = (0, 0, 1), ["ellipsis" if item is ... else "new_axis"]
        if isinstance(item, Span):
            row = (item.start or 0, item.stop or 0, item.step)
            flags = ["begin"] * (item.start is None) + ["end"] * (item.stop is None)
        elif isinstance(item, int):
            row, flags = (item, item + 1, 1), ["shrink_axis"]
        rows.append([max(-_FAR, min(number, _FAR)) for number in row])
        for flag in flags:
            masks[flag] |= 1 << position
    bounds = tuple(ints(column) for column in zip(*rows, strict=True))
    return _Plan(bounds, {f"{k}_mask": v for k, v in masks.items()}, result_shape(shape, key))


def fits_kernel(x: Tensor, key: BasicKey) -> bool:
    return len(known_shape(x) or ()) <= MAX_RANK and len(key) < 31


def sliced(x: Tensor, key: BasicKey) -> Tensor:
    if not fits_kernel(x, key):
        return _axis_by_axis(x, key)
    plan = _plan(known_shape(x), key)
    return op("StridedSlice", x, *plan.bounds, shape=plan.shape, **plan.masks)


def with_slice(x: Tensor, key: BasicKey, value: Tensor) -> Tensor:
    """`x` with a part replaced by `value`, which broadcasts to it. The key must fit the kernel."""
    plan = _plan(known_shape(x), key)
    if goes_to_xla():  # Its kernel does not broadcast.
        value = expanded(value, sizes_of_slice(sizes(x), key))
    return slice_updated(x, plan.bounds, value, **plan.masks)


def slice_updated(x: Tensor, bounds: tuple[Tensor, ...], value: Tensor, **masks: int) -> Tensor:
    return op("TensorStridedSliceUpdate", x, *bounds, value, shape=known_shape(x), **masks)


def sizes_of_slice(dims: list[Size], key: BasicKey) -> list[Size]:
    """The sizes of `x[key]`, given those of `x`."""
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
    """`x[start:stop]` along `axis`, which counts from the back if it is negative."""
    span = Span(start, stop)
    return sliced(
        x, (*[Span()] * axis, span) if axis >= 0 else (..., span, *[Span()] * (-1 - axis))
    )


def head(x: Tensor, size: Size) -> Tensor:
    """`x[:size]`."""
    if not isinstance(size, Tensor):
        return along(x, 0, None, size)
    shape = known_shape(x)
    return op(
        "StridedSlice", x, ints([0]), vector([size]), ints([1]), shape=shape and (None, *shape[1:])
    )


def gathered(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The elements at `indices`, none negative, along `axis`, which is not negative either."""
    outer, inner = known_shape(x), known_shape(indices)
    shape = None if outer is None or inner is None else (*outer[:axis], *inner, *outer[axis + 1 :])
    return op("GatherV2", x, indices, axis_operand(axis), shape=shape)


def _axis_by_axis(x: Tensor, key: BasicKey) -> Tensor:
    rank = x.ndim
    result_shape(known_shape(x), key)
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
