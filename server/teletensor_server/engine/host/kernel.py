"""What the planner needs to know of a kernel that works on NumPy arrays, and of their layouts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from teletensor._wire import codec

# An ndarray of any strides, or a NumPy scalar in place of one with no axes.
Array = Any
Shape = tuple[int, ...]


class Kind(Enum):
    """How a kernel's result relates to its inputs, which decides how the planner may run it."""

    VIEW = auto()  # The result is in its first input's memory.
    MAP = auto()  # Each element follows from the inputs' elements at the same place.
    REDUCE = auto()  # The inputs are an array and its axes.
    WRITE = auto()  # The result is its first input, with a part replaced.
    WHOLE = auto()  # Any other. Its results are in memory of their own.


class Declined(Exception):
    """The arguments are for TensorFlow's kernel, which is faster with them or has an error to give.

    Any other exception from a host kernel is taken in the same way.
    """


class NeedsContiguous(Exception):
    """A view cannot be made with its input's strides."""


@dataclass(frozen=True, slots=True)
class HostKernel:
    """One op's kernel for NumPy arrays. `run` takes the op's inputs.

    For a MAP it also takes `out=`, and cannot fail once the shapes fit and `check` has passed. For
    a REDUCE it is a `Reducer`. For a WRITE it gives the key and the value that NumPy is to store.
    """

    kind: Kind
    run: Callable[..., Any]
    dtype: np.dtype[Any]  # Of its first result.
    # For a MAP: raises unless the values of its last input are ones that it can take.
    check: Callable[[Array], None] | None = None
    # For a MAP: there is only one right result, so no bit depends on the strides of `out`.
    # For a WRITE: the key is a basic index, so the part is a view.
    exact: bool = False
    # For a WHOLE: the bytes that it is about to take.
    size: Callable[..., int] | None = None
    # For a product: the REDUCE that takes its place for a large matrix and a vector.
    by_vector: "HostKernel | None" = None
    library: str = "NumPy"
    # For a MAP that a routine can do as well: its name there.
    operation: str = ""


def decline_unless(condition: object) -> None:
    """Leaves the op to TensorFlow's kernel unless `condition` holds."""
    if not condition:
        raise Declined


def aligned(shape: Shape, dtype: np.dtype[Any], make: Callable[..., Array] = np.empty) -> Array:
    """Returns a new array whose memory TensorFlow can use as it is."""
    size = math.prod(shape) * dtype.itemsize
    if size <= 1 << 16:  # Copying it costs no more than aligning it.
        return make(shape, dtype)
    memory = make(size + codec.ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % codec.ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def order_of(array: Array) -> Shape:
    """Returns an array's axes, from the slowest in memory to the fastest."""
    return _order(array.shape, array.strides)


@lru_cache(maxsize=1024)
def _order(shape: Shape, strides: Shape) -> Shape:
    long = [axis for axis, length in enumerate(shape) if length > 1 and 0 not in shape]
    by_stride = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
    return tuple(next(by_stride) if axis in long else axis for axis in range(len(shape)))


def is_row_major(array: Array) -> bool:
    """Returns whether the last axis is the fastest in memory, and so on, with or without gaps."""
    return bool(array.flags.c_contiguous) or order_of(array) == tuple(range(array.ndim))


def inverse(order: Shape) -> Shape:
    """Returns the permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def is_dense(array: Array) -> bool:
    """Returns whether an array is contiguous, in some order of its axes."""
    return bool(array.flags.c_contiguous or array.transpose(order_of(array)).flags.c_contiguous)
