"""Activation functions."""

from typing import Any

from keras.src.backend.common import backend_utils
from keras.src.backend.common.tensor_attributes import set_tensor_attr

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
    on_floats,
    plain,
)
from keras_teletensor.src.tensors import (
    cast,
    floats,
)
from teletensor import Tensor

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

relu = plain(tt.nn.relu)
relu6 = plain(tt.nn.relu6)
tanh = on_floats(tt.tanh)
elu = on_floats(tt.nn.elu)
leaky_relu = on_floats(tt.nn.leaky_relu)
silu = on_floats(tt.nn.silu)
softplus = on_floats(tt.nn.softplus)


def _remembering(name: str, logits: Tensor, probabilities: Tensor) -> Tensor:
    """Notes the logits of a result, from which a cross-entropy is more accurate."""
    set_tensor_attr(probabilities, f"_logits_of_{name}", logits)
    return probabilities


def sigmoid(x: Any) -> Tensor:
    x = floats(x)
    return _remembering("sigmoid", x, tt.nn.sigmoid(x))


def _over(function: Function, x: Tensor, axis: Any) -> Tensor:
    """Applies a function of one axis over several together, or with None over all."""
    if isinstance(axis, int):
        return cast(function(x, axis), x.dtype)
    axes = tuple(range(x.ndim) if axis is None else axis)
    last = tuple(range(-len(axes), 0))
    moved = tt.moveaxis(x, axes, last)
    rows = tt.reshape(moved, (*moved.shape[: last[0]], -1))
    return tt.moveaxis(tt.reshape(function(rows, -1), moved.shape), last, axes)


def softmax(x: Any, axis: Any = -1) -> Tensor:
    x = floats(x)
    result = _over(tt.nn.softmax, x, axis)
    return _remembering("softmax", x, result) if axis in (-1, x.ndim - 1) else result


def log_softmax(x: Any, axis: Any = -1) -> Tensor:
    return _over(tt.nn.log_softmax, floats(x), axis)


def sparsemax(x: Any, axis: int = -1) -> Tensor:
    """Subtracts the level that leaves a sum of 1 above 0. Any other count gives a lower level."""
    x = tt.moveaxis(floats(x), axis, -1)
    counts = tt.arange(1, x.shape[-1] + 1, dtype=x.dtype)
    levels = (tt.cumsum(tt.sort(x, descending=True), -1) - 1) / counts
    return tt.moveaxis(tt.nn.relu(x - tt.max(levels, -1, keepdims=True)), -1, axis)


def gelu(x: Any, approximate: bool = True) -> Tensor:
    return tt.nn.gelu(floats(x), approximate)


def glu(x: Any, axis: int = -1) -> Tensor:
    x = floats(x)
    if x.shape[backend_utils.canonicalize_axis(axis, x.ndim)] % 2:
        raise ValueError(f"glu: axis size must be divisible by 2: axis {axis} of {x.shape}")
    values, gates = tt.split(x, 2, axis)
    return values * tt.nn.sigmoid(gates)


@on_floats
def selu(x: Tensor) -> Tensor:
    return _SELU_SCALE * tt.nn.elu(x, _SELU_ALPHA)


@on_floats
def celu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return alpha * tt.nn.elu(x / alpha)


@on_floats
def log_sigmoid(x: Tensor) -> Tensor:
    return -tt.nn.softplus(-x)


@on_floats
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@on_floats
def tanh_shrink(x: Tensor) -> Any:
    return x - tt.tanh(x)


@on_floats
def hard_sigmoid(x: Tensor) -> Tensor:
    return tt.nn.relu6(x + 3) / 6


@on_floats
def hard_silu(x: Tensor) -> Any:
    return x * hard_sigmoid(x)


@on_floats
def sparse_sigmoid(x: Tensor) -> Tensor:
    return tt.clip((x + 1) / 2, 0, 1)


@on_floats
def sparse_plus(x: Tensor) -> Any:
    return tt.where(x < 1, tt.square(tt.nn.relu(x + 1)) / 4, x)


@on_floats
def soft_shrink(x: Tensor, threshold: float = 0.5) -> Tensor:
    return x - tt.clip(x, -threshold, threshold)


@on_floats
def hard_shrink(x: Tensor, threshold: float = 0.5) -> Any:
    return tt.where(abs(x) > threshold, x, 0)


@plain
def hard_tanh(x: Tensor) -> Tensor:
    return tt.clip(x, -1, 1)


@plain
def threshold(x: Tensor, threshold: float, default_value: float) -> Any:
    return tt.where(x > threshold, x, cast(default_value, x.dtype))


__all__ = [
    "celu",
    "elu",
    "gelu",
    "glu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "soft_shrink",
    "softmax",
    "softplus",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sparsemax",
    "tanh",
    "tanh_shrink",
    "threshold",
]
