"""Makes views of arrays, and the keys of writes to them, from the arguments of TensorFlow's ops."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from teletensor_server.engine.host.kernel import Array, NeedsContiguous, decline_unless

Key = tuple[Any, ...]
Attrs = Mapping[str, Any]


def _numbers(vector: Array) -> list[int]:
    decline_unless(vector.ndim == 1)
    numbers: list[int] = vector.tolist()
    return numbers


def _key_reader(attrs: Attrs) -> Callable[[Array, Array, Array], Key]:
    """Returns a function that turns the bounds of a StridedSlice into NumPy's key."""
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    masks = [attrs.get(f"{name}_mask", 0) for name in names]

    @lru_cache(maxsize=64)
    def key_of(*columns: tuple[int, ...]) -> Key:
        decline_unless(len(columns[0]) < 31)
        key: list[Any] = []
        for position, (start, stop, step) in enumerate(zip(*columns, strict=True)):
            no_start, no_stop, ellipsis, new, shrunk = (mask >> position & 1 for mask in masks)
            decline_unless(step and not (shrunk and (step != 1 or no_start)))
            if ellipsis:
                key.append(...)
            elif new:
                key.append(None)
            elif shrunk:
                key.append(start)
            else:
                key.append(slice(None if no_start else start, None if no_stop else stop, step))
        return tuple(key) if ... in key else (*key, ...)

    return lambda *bounds: key_of(*[tuple(_numbers(each)) for each in bounds])


def strided_slice(attrs: Attrs) -> Callable[..., Array]:
    """Returns the kernel of a StridedSlice with these attrs."""
    key_of = _key_reader(attrs)
    return lambda array, begin, end, strides: array[key_of(begin, end, strides)]


def strided_update(attrs: Attrs) -> Callable[..., tuple[Key, Array]]:
    """Returns the kernel of a TensorStridedSliceUpdate, which gives the key and value to store."""
    key_of = _key_reader(attrs)

    def update(array: Array, begin: Array, end: Array, strides: Array, value: Array) -> Any:
        key = key_of(begin, end, strides)
        decline_unless(value.ndim <= array[key].ndim)
        return key, value

    return update


def scatter_update(array: Array, indices: Array, updates: Array) -> tuple[Key, Array]:
    """Returns the key and the value that a TensorScatterUpdate stores."""
    decline_unless(indices.ndim >= 2 and indices.size and updates.size and indices.min() >= 0)
    decline_unless(updates.shape == indices.shape[:-1] + array.shape[indices.shape[-1] :])
    return tuple(np.moveaxis(indices, -1, 0)), updates


def box(array: Array, begin: Array, size: Array) -> Array:
    """Returns the view that a Slice takes. A size of -1 means the rest of the axis."""
    key = []
    for length, start, count in zip(array.shape, _numbers(begin), _numbers(size), strict=True):
        stop = length if count == -1 else start + count
        decline_unless(0 <= start <= stop <= length)
        key.append(slice(start, stop))
    return array[tuple(key)]


def identity(array: Array) -> Array:
    return array


def reshape(array: Array, shape: Array) -> Array:
    """Returns a view of the given shape, or raises `NeedsContiguous` if that takes a copy."""
    dims = _numbers(shape)
    decline_unless(array.size and min(dims, default=0) >= -1)
    if array.flags.c_contiguous:
        return array.reshape(dims)
    try:
        return array.reshape(dims, copy=False)
    except ValueError:
        decline_unless(array.size % math.prod(dims) == 0)
        raise NeedsContiguous from None


def expand_dims(array: Array, axis: Array) -> Array:
    position = axis.item()
    if position < 0:
        position += array.ndim + 1
    decline_unless(0 <= position <= array.ndim)
    return array[(*[slice(None)] * position, None)]


def squeeze(attrs: Attrs) -> Callable[..., Array]:
    """Returns the kernel of a Squeeze with these attrs."""
    axes = attrs.get("squeeze_dims") or None

    def squeezed(array: Array) -> Array:
        decline_unless(array.ndim)
        return array.squeeze(axes)

    return squeezed


def transpose(array: Array, order: Array) -> Array:
    axes = _numbers(order)
    decline_unless(min(axes) >= 0)
    return array.transpose(axes)


def reverse(array: Array, axes: Array) -> Array:
    return np.flip(array, tuple(_numbers(axes)))
