"""Kernels that put a new array together: filling, joining and gathering.

A function named `*_size` gives the bytes that its kernel is about to take.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from teletensor_server.engine.host.kernel import Array, aligned, decline_unless


def fill(dims: Array, value: Array) -> Array:
    """Returns an array of the shape `dims`, full of the scalar `value`."""
    shape = tuple(dims.tolist())
    decline_unless(not value.ndim)
    if not any(value.tobytes()):  # The system gives zeros for nothing, as they are first touched.
        return aligned(shape, value.dtype, np.zeros)
    result = aligned(shape, value.dtype)
    result[...] = value
    return result


def fill_size(dims: Array, value: Array) -> int:
    shape = dims.tolist()
    decline_unless(dims.ndim == 1 and min(shape, default=0) >= 0)
    return int(math.prod(shape) * value.itemsize)


def concatenate(*inputs: Array) -> Array:
    """Joins arrays along the axis that is the last input."""
    *arrays, axis = inputs
    decline_unless(len(arrays) > 1 and not axis.ndim)
    shape, axis = list(arrays[0].shape), int(axis)
    shape[axis] = sum([each.shape[axis] for each in arrays])
    return np.concatenate(arrays, axis, aligned(tuple(shape), arrays[0].dtype))


def concatenated_size(*inputs: Array) -> int:
    return sum([each.nbytes for each in inputs[:-1]])


def stacker(attrs: Mapping[str, Any]) -> Callable[..., Array]:
    """Returns the kernel of a Pack with these attrs."""
    axis = attrs.get("axis", 0)

    def stack(*arrays: Array) -> Array:
        if not axis and not any(each.ndim for each in arrays):
            return np.array(arrays)
        shape = list(arrays[0].shape)
        shape.insert(range(len(shape) + 1)[axis], len(arrays))
        return np.stack(arrays, axis, aligned(tuple(shape), arrays[0].dtype))

    return stack


def total_size(*arrays: Array) -> int:
    return sum([each.nbytes for each in arrays])


def gather(array: Array, indices: Array, axis: Array) -> Array:
    """Takes `indices` along `axis`.

    It declines a large gather from a contiguous array. TensorFlow's kernel uses every core, but
    needs all of `array` to be contiguous.
    """
    contiguous = array.flags.c_contiguous
    decline_unless(array.size and indices.size and not axis.ndim)
    decline_unless(not contiguous or gathered_size(array, indices, axis) <= 1 << 16)
    decline_unless((indices.min() if indices.ndim else indices) >= 0)
    if contiguous:
        return array.take(indices, int(axis))
    before = [slice(None)] * range(array.ndim)[axis]
    return array[(*before, np.asarray(indices), ...)].copy("C")


def gathered_size(array: Array, indices: Array, axis: Array) -> int:
    return int(array.nbytes // array.shape[axis] * indices.size)


def arg_extreme(method: str, dtype: np.dtype[Any]) -> Callable[..., Array]:
    """Returns the kernel for `method`, which is "argmax" or "argmin"."""

    def find(array: Array, axis: Array) -> Array:
        decline_unless(array.ndim and not axis.ndim)
        return getattr(array, method)(int(axis)).astype(dtype, copy=False)

    return find


def running_sum(array: Array, axis: Array) -> Array:
    """Returns the cumulative sum along `axis`."""
    decline_unless(array.ndim and not axis.ndim)
    return np.cumsum(array, int(axis), array.dtype, aligned(array.shape, array.dtype))
