"""Activation functions, biases and dropout."""

import math
from collections.abc import Sequence
from typing import Any

from teletensor._array.random import Generator
from teletensor._array.rules.broadcasting import Unary, select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, op
from teletensor._array.rules.promotion import inexact, is_scalar, promoted, widened
from teletensor._array.rules.shapes import check_broadcasts_to, differ, read_axis, read_shape
from teletensor._array.rules.sizes import moved, sizes
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_RELU = Unary("relu", {"int uint float": "Relu"})
_RELU6 = Unary("relu6", {"int uint float": "Relu6"})
_SIGMOID = Unary("sigmoid", {"float complex": "Sigmoid"}, floating=True)


def real_float(name: str, x: Any) -> Tensor:
    """Converts the argument of the function `name` to a tensor of real floats."""
    return inexact(name, as_tensor(x), real=True)


def _mapped(kernel: str, x: Tensor, **attrs: Any) -> Tensor:
    """Runs an elementwise kernel in at least `float32`."""
    return cast(op(kernel, widened(x), shape=known_shape(x), **attrs), x.dtype)


def relu(x: Tensor, /) -> Tensor:
    """Returns `maximum(x, 0)`."""
    return _RELU.apply(x)


def relu6(x: Tensor, /) -> Tensor:
    """Returns `clip(x, 0, 6)`."""
    return _RELU6.apply(x)


@composite
def leaky_relu(x: Tensor, /, negative_slope: float = 0.2) -> Tensor:
    """Returns `x` where it is positive, and `x * negative_slope` elsewhere."""
    x = real_float("leaky_relu", x)
    if x.dtype.itemsize == 8:  # The kernel's slope is a float32.
        return select(x > 0, x, x * negative_slope)
    return _mapped("LeakyRelu", x, alpha=float(negative_slope))


@composite
def elu(x: Tensor, /, alpha: float = 1.0) -> Tensor:
    """Returns `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x = real_float("elu", x)
    result = _mapped("Elu", x)
    return result if is_scalar(alpha) and alpha == 1 else select(x > 0, result, result * alpha)


@composite
def softplus(x: Tensor, /) -> Tensor:
    """Returns `log(1 + exp(x))`, without overflow on the way."""
    return _mapped("Softplus", real_float("softplus", x))


def sigmoid(x: Tensor, /) -> Tensor:
    """Returns `1 / (1 + exp(-x))`."""
    return _SIGMOID.apply(x)


@composite
def silu(x: Tensor, /) -> Tensor:
    """Returns `x * sigmoid(x)`, which is also called swish."""
    x = real_float("silu", x)
    return x * sigmoid(x)


@composite
def gelu(x: Tensor, /, approximate: bool = False) -> Tensor:
    """Returns `x` times the normal distribution function.

    `approximate` gives GPT-2's form, with tanh.
    """
    x = real_float("gelu", x)
    if approximate and approximate != "none":  # type: ignore[comparison-overlap]
        scale = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * (scale + scale * 0.044715 * (x * x)))
    wide = widened(x)
    return cast(0.5 * wide * _mapped("Erfc", wide * -math.sqrt(0.5)), x.dtype)


def _along_axis(name: str, kernel: str, x: Tensor, axis: int) -> Tensor:
    """Runs the op `kernel`, which works on the last axis, along `axis`."""
    x = real_float(name, x)
    if axis == -1 and known_shape(x) is None:
        return _mapped(kernel, x)
    axis = read_axis(name, axis, x.ndim)
    return moved(_mapped(kernel, moved(x, axis, -1)), -1, axis)


@composite
def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Returns `exp(x)`, scaled to sum to 1 along `axis`."""
    return _along_axis("softmax", "Softmax", x, axis)


@composite
def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Returns the logarithm of `softmax`, without underflow on the way."""
    return _along_axis("log_softmax", "LogSoftmax", x, axis)


@composite
def bias_add(x: Tensor, bias: Tensor, /) -> Tensor:
    """Adds a vector to `x`, along its last axis."""
    x, bias = promoted("bias_add", x, bias)
    shape, size = known_shape(x), known_shape(bias)
    if shape == () or (
        size is not None and (len(size) != 1 or differ(size[0], (shape or (None,))[-1]))
    ):
        raise InvalidArgumentError(
            f"bias_add: the bias must match the last axis: {shape} and {size}"
        )
    return x + bias


@composite
def dropout(
    x: Tensor,
    /,
    rate: Any,
    rng: Generator,
    *,
    training: bool = True,
    noise_shape: Sequence[int] | None = None,
) -> Tensor:
    """Zeroes each element with the probability `rate`, and scales the rest up to keep the mean.

    The choice is drawn from `rng`, in `noise_shape` if that is given, and broadcast. Without
    `training` it returns `x`, and draws nothing.
    """
    x = real_float("dropout", x)
    if not isinstance(rng, Generator):
        raise InvalidTypeError(
            f"dropout: rng must be from tt.random.default_rng, not a {type(rng).__name__}"
        )
    if is_scalar(rate) and not 0 <= rate <= 1:
        raise InvalidArgumentError(f"dropout: rate must be from 0 to 1, not {rate}")
    if not training or (is_scalar(rate) and rate == 0):
        return x
    dims = sizes(x)
    if noise_shape is not None:
        dims = list(read_shape("dropout", noise_shape))
        check_broadcasts_to("dropout", tuple(dims), known_shape(x))
    # 16 bits would give only some hundreds of different rates.
    dtype = x.dtype if x.dtype.itemsize > 2 else dtypes.float32
    chances = rng._draw("StatelessRandomUniform", dims, dtype)
    if is_scalar(rate):
        return select(chances >= rate, x / (1 - rate or 1), 0)
    rate = cast(as_tensor(rate), chances.dtype)
    return select(chances >= rate, x / cast(select(rate < 1, 1 - rate, 1), x.dtype), 0)


__all__ = [
    "bias_add",
    "dropout",
    "elu",
    "gelu",
    "leaky_relu",
    "log_softmax",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
