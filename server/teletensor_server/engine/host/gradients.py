"""Kernels for the losses and gradients of a small network.

TensorFlow's are as fast on large arrays and use every core, so these decline all but small ones.
"""

import math

import numpy as np

from teletensor_server.engine.host.kernel import Array, decline_unless

_SMALL = 1 << 15


def _check_small_and_alike(*arrays: Array) -> None:
    shape = arrays[0].shape
    decline_unless(arrays[0].size <= _SMALL)
    for each in arrays:
        decline_unless(each.shape == shape)


def relu_gradient(gradient: Array, features: Array) -> Array:
    _check_small_and_alike(gradient, features)
    return gradient * (features > 0)


def tanh_gradient(result: Array, gradient: Array) -> Array:
    _check_small_and_alike(result, gradient)
    return gradient * (1 - result * result)


def sigmoid_gradient(result: Array, gradient: Array) -> Array:
    _check_small_and_alike(result, gradient)
    return gradient * result * (1 - result)


def add_all(first: Array, second: Array, *others: Array) -> Array:
    _check_small_and_alike(first, second, *others)
    return sum(others, first + second)


def tile(array: Array, multiples: Array) -> Array:
    """Repeats an array along axes of length 1 only, as the gradient of a sum does."""
    decline_unless(multiples.shape == (array.ndim,))
    shape = []
    for length, times in zip(array.shape, multiples.tolist(), strict=True):
        decline_unless(times == 1 or (length == 1 and times > 0))
        shape.append(length * times)
    return _stretched(array, shape)


def broadcast(array: Array, shape: Array) -> Array:
    decline_unless(shape.ndim == 1 and array.ndim <= len(shape) <= 5)
    return _stretched(array, shape.tolist())


def _stretched(array: Array, shape: list[int]) -> Array:
    decline_unless(0 < math.prod(shape) <= _SMALL)
    result = np.empty(shape, array.dtype)
    result[...] = array
    return result


def sparse_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    """Returns each row's loss, and its gradient."""
    decline_unless(logits.ndim == 2 and 0 < logits.size <= _SMALL)
    decline_unless(labels.shape == logits.shape[:1] and np.minimum.reduce(labels) >= 0)
    shifted = np.subtract(logits, np.maximum.reduce(logits, 1, keepdims=True), order="C")
    shares, chosen = np.exp(shifted), (np.arange(len(labels)), labels)
    totals = np.add.reduce(shares, 1)
    losses = np.log(totals) - shifted[chosen]
    shares /= totals[:, None]
    shares[chosen] -= 1
    return losses, shares
