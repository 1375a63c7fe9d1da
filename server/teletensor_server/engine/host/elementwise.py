"""The elementwise functions that no single ufunc gives. Like a ufunc, most take `out`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor_server.engine.host.kernel import Array, decline_unless


def with_out(function: Callable[..., Array]) -> Callable[..., Array]:
    """Gives an `out` parameter to a function that always makes a new array."""

    def run(*arrays: Array, out: Array | None = None) -> Array:
        if out is None:
            return function(*arrays)
        out[...] = function(*arrays)
        return out

    return run


def converter(dtype: np.dtype[Any], part: str = "") -> Callable[..., Array]:
    """Returns a kernel that copies an array, or its "real" or "imag" part, into `dtype`."""

    def convert(array: Array, out: Array | None = None) -> Array:
        array = getattr(array, part) if part else array
        if out is None:
            return array.astype(dtype)
        np.copyto(out, array, "unsafe")
        return out

    return convert


def is_square(exponent: Array) -> bool:
    """Returns whether an exponent is the scalar 2."""
    return bool(not exponent.ndim and exponent == 2)


def power(base: Array, exponent: Array, out: Array | None = None) -> Array:
    if is_square(exponent):  # As NumPy's `**` does.
        return np.square(base, out=out)
    return np.power(base, exponent, out=out)


def relu(array: Array, out: Array | None = None) -> Array:
    return np.maximum(array, 0, out=out)


def sigmoid(array: Array, out: Array | None = None) -> Array:
    return np.reciprocal(np.exp(-array) + 1, out=out)


def softmax(array: Array) -> Array:
    """Returns the softmax of a small array along its last axis.

    TensorFlow's kernel uses every core, but is slow to start.
    """
    decline_unless(array.ndim and 0 < array.size <= 1 << 14)
    weights = np.exp(array - np.maximum.reduce(array, -1, keepdims=True))
    weights /= np.add.reduce(weights, -1, keepdims=True)
    return weights


def reciprocal_root(array: Array, out: Array | None = None) -> Array:
    return np.reciprocal(np.sqrt(array, out=out), out=out)


def decline_zeros(divisor: Array) -> None:
    """Leaves an integer division by zero to TensorFlow, which has the error to give."""
    decline_unless(divisor.all())


def decline_negatives(exponent: Array) -> None:
    """Leaves a negative power of an integer to TensorFlow, which has the error to give."""
    decline_unless(exponent.min(initial=0) >= 0)
