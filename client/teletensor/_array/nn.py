"""The usual parts of neural networks. Images are (batch, height, width, channels)."""

import math
from collections.abc import Sequence
from typing import Any

from teletensor._array import elementwise as xp, reductions, special
from teletensor._array.rules.broadcasting import Unary
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    composite,
    constant,
    context_of,
    known_shape,
    op,
    ops,
)
from teletensor._array.rules.promotion import for_statistics, inexact, promoted, widened
from teletensor._array.rules.shapes import (
    Axes,
    count,
    differ,
    incompatible,
    integers,
    read_axes,
    read_axis,
)
from teletensor._array.rules.sizes import moved, reshaped, sizes
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Pair = int | Sequence[int]

_RELU = Unary("relu", {"int uint float": "Relu"})
_SIGMOID = Unary("sigmoid", {"float complex": "Sigmoid"}, floating=True)


def _real_float(name: str, x: Any) -> Tensor:
    return inexact(name, as_tensor(x), real=True)


def relu(x: Tensor, /) -> Tensor:
    """Returns `maximum(x, 0)`."""
    return _RELU.apply(x)


def sigmoid(x: Tensor, /) -> Tensor:
    """Returns `1 / (1 + exp(-x))`."""
    return _SIGMOID.apply(x)


@composite
def gelu(x: Tensor, /, approximate: bool = False) -> Tensor:
    """Returns `x` times the normal distribution function.

    `approximate` gives GPT-2's form, with tanh.
    """
    x = _real_float("gelu", x)
    if approximate and approximate != "none":  # type: ignore[comparison-overlap]
        scale = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * (scale + scale * 0.044715 * (x * x)))
    return x * special.ndtr(x)


def _along_axis(name: str, kernel: str, x: Tensor, axis: int) -> Tensor:
    """Runs the op `kernel`, which works on the last axis, along `axis`."""
    x = _real_float(name, x)
    if axis == -1 and known_shape(x) is None:
        return cast(op(kernel, widened(x), shape=None), x.dtype)
    axis = read_axis(name, axis, x.ndim)
    x = moved(x, axis, -1)
    return moved(cast(op(kernel, widened(x), shape=known_shape(x)), x.dtype), -1, axis)


@composite
def softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Returns `exp(x)`, scaled to sum to 1 along `axis`."""
    return _along_axis("softmax", "Softmax", x, axis)


@composite
def log_softmax(x: Tensor, /, axis: int = -1) -> Tensor:
    """Returns the logarithm of `softmax`, without underflow on the way."""
    return _along_axis("log_softmax", "LogSoftmax", x, axis)


@composite
def layer_norm(
    x: Tensor, /, weight: Any = None, bias: Any = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    """Scales `x` to mean 0 and variance 1 along `axis`, multiplies by `weight` and adds `bias`."""
    x, wanted = for_statistics("layer_norm", as_tensor(x), real=True)
    if known_shape(x) is not None:
        read_axes("layer_norm", axis, x.ndim)
    centred = x - reductions.mean(x, axis, keepdims=True)
    variance = reductions.mean(xp.square(centred), axis, keepdims=True) + eps
    result = cast(centred * op("Rsqrt", variance, shape=known_shape(variance)), wanted)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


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


def _read_pair(name: str, what: str, value: Pair) -> tuple[int, ...]:
    """Reads an argument that is a height and a width, or one number for both."""
    pair = integers(name, what, value)
    if len(pair) == 4 and pair[0] == pair[3] == 1:  # As TensorFlow writes them.
        pair = pair[1:3]
    if len(pair) not in (1, 2) or min(pair) < 1:
        raise InvalidArgumentError(
            f"{name}: {what} must be one or two positive integers, not {value}"
        )
    return pair if len(pair) == 2 else pair * 2


def _four_axes(name: str, x: Tensor, layout: str) -> Sequence[int | None]:
    """Checks that `x` has four axes, and returns what is known of their sizes."""
    shape = known_shape(x)
    if shape is not None and len(shape) != 4:
        raise InvalidArgumentError(f"{name}: needs the four axes ({layout}), not shape {shape}")
    return shape or (None,) * 4


def _windows(
    name: str,
    image: Sequence[int | None],
    window: Sequence[int | None],
    strides: Sequence[int],
    padding: str | Pair,
) -> tuple[list[int | None], dict[str, Any]]:
    """Returns how many windows fit down and across, and the op's attrs for strides and padding."""
    attrs: dict[str, Any] = {"strides": (1, *strides, 1)}
    margins: tuple[int, ...] = (0, 0)
    if isinstance(padding, str):
        attrs["padding"] = padding.upper()
        if attrs["padding"] not in ("SAME", "VALID"):
            raise InvalidArgumentError(
                f'{name}: padding is "same", "valid" or a width, not {padding!r}'
            )
    else:
        margins = tuple(
            count(name, "padding", each, bits=32) for each in integers(name, "padding", padding)
        )
        if len(margins) not in (1, 2):
            raise InvalidArgumentError(f"{name}: padding takes one or two widths, not {padding}")
        if len(margins) == 1:
            margins *= 2
        top, left = margins
        attrs |= {"padding": "EXPLICIT", "explicit_paddings": (0, 0, top, top, left, left, 0, 0)}
    counts: list[int | None] = []
    for size, extent, stride, margin in zip(image, window, strides, margins, strict=True):
        extent = 1 if attrs["padding"] == "SAME" else extent
        if size is None or extent is None:
            counts.append(None)
        elif size + 2 * margin < extent:
            raise InvalidArgumentError(
                f"{name}: the window {tuple(window)} is larger than the image {tuple(image)}"
            )
        else:
            counts.append((size + 2 * margin - extent) // stride + 1)
    return counts, attrs


@composite
def conv2d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: Pair = 1,
    padding: str | Pair = "valid",
    dilations: Pair = 1,
) -> Tensor:
    """Cross-correlates images with filters of shape (height, width, inputs, outputs).

    `padding` is "valid", "same", or the number of zeros on each side.
    """
    x, filters = (_real_float("conv2d", each) for each in promoted("conv2d", x, filters))
    batch, *image, channels = _four_axes("conv2d", x, "batch, height, width, channels")
    *kernel, inputs, outputs = _four_axes("conv2d", filters, "height, width, inputs, outputs")
    if differ(channels, inputs):
        raise InvalidArgumentError(
            f"conv2d: channels differ: {known_shape(x)} and {known_shape(filters)}"
        )
    gaps = _read_pair("conv2d", "dilations", dilations)
    window = [
        (size - 1) * gap + 1 if size else size for size, gap in zip(kernel, gaps, strict=True)
    ]
    counts, attrs = _windows(
        "conv2d", image, window, _read_pair("conv2d", "strides", strides), padding
    )
    return op(
        "Conv2D", x, filters, shape=(batch, *counts, outputs), dilations=(1, *gaps, 1), **attrs
    )


@composite
def max_pool2d(
    x: Tensor, /, ksize: Pair = 2, strides: Pair | None = None, padding: str | Pair = "valid"
) -> Tensor:
    """Returns the largest value in each window. By default the windows do not overlap."""
    x, window = as_tensor(x), _read_pair("max_pool2d", "ksize", ksize)
    batch, *image, channels = _four_axes("max_pool2d", x, "batch, height, width, channels")
    steps = window if strides is None else _read_pair("max_pool2d", "strides", strides)
    counts, attrs = _windows("max_pool2d", image, window, steps, padding)
    return op("MaxPool", x, shape=(batch, *counts, channels), ksize=(1, *window, 1), **attrs)


def _class_numbers(name: str, x: Tensor) -> Tensor:
    if x.dtype._kind not in ("int", "uint"):
        raise InvalidTypeError(f"{name}: classes must be integers, not {x.dtype}")
    return cast(x, dtypes.int64)


@composite
def one_hot(indices: Tensor, /, depth: int, *, dtype: Any = None, axis: int = -1) -> Tensor:
    """Adds an axis of size `depth`, with a 1 at each index. An index out of range gives zeros."""
    indices = _class_numbers("one_hot", as_tensor(indices))
    depth = count("one_hot", "depth", depth, bits=32)
    wanted = context_of(indices).default_float if dtype is None else as_dtype(dtype)
    shape = known_shape(indices)
    if shape is not None or axis != -1:
        axis = read_axis("one_hot", axis, indices.ndim + 1)
        shape = known_shape(indices) or ()  # `ndim` has learnt the rank, if it was unknown.
        shape = (*shape[:axis], depth, *shape[axis:])
    values = constant(1, wanted), constant(0, wanted)
    return op("OneHot", indices, constant(depth, dtypes.int32), *values, shape=shape, axis=axis)


@composite
def cross_entropy(logits: Tensor, labels: Tensor, /, *, reduction: str = "mean") -> Tensor:
    """Returns the loss of `softmax(logits)`, with classes along the last axis.

    `labels` are class numbers, or probabilities of the same shape as `logits`. `reduction` is
    "mean", "sum" or "none".
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(
            f'cross_entropy: reduction must be "mean", "sum" or "none", not {reduction!r}'
        )
    logits, labels = _real_float("cross_entropy", logits), as_tensor(labels)
    soft = labels.dtype._kind == "float"
    dims = sizes(logits)
    wanted, given = (known_shape(logits) or ())[: None if soft else -1], known_shape(labels)
    if not dims or incompatible(given, wanted):
        raise InvalidArgumentError(
            f"cross_entropy: {labels.dtype} labels of shape {given} "
            f"do not fit logits of shape {known_shape(logits)}"
        )
    rows = math.prod(dims[:-1])
    scores = reshaped(widened(logits), [rows, dims[-1]])
    if soft:
        kernel = "SoftmaxCrossEntropyWithLogits"
        targets = reshaped(cast(labels, scores.dtype), [rows, dims[-1]])
    else:
        kernel = "SparseSoftmaxCrossEntropyWithLogits"
        targets = reshaped(_class_numbers("cross_entropy", labels), [rows])
    shape = known_shape(scores) or ()
    losses = ops(kernel, scores, targets, shapes=[shape[:1], shape])[
        0
    ]  # The other is the gradient.
    if reduction == "none":
        return cast(reshaped(losses, dims[:-1]), logits.dtype)
    total = reductions.mean(losses) if reduction == "mean" else reductions.sum(losses)
    return cast(total, logits.dtype)


__all__ = [
    "bias_add",
    "conv2d",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
]
