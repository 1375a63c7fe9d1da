"""Cross-entropies, and the encodings of their labels."""

from collections.abc import Sequence
from typing import Any

from keras.src.backend import config
from keras.src.backend.common import (
    standardize_dtype,
)
from keras.src.backend.common.tensor_attributes import get_tensor_attr

import teletensor as tt
from keras_teletensor.src.tensors import (
    cast,
    floats,
    promoted_tensors,
    refuse_sparse,
)
from teletensor import Tensor


def one_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    refuse_sparse(sparse)
    return tt.nn.one_hot(cast(x, "int64"), num_classes, dtype=standardize_dtype(dtype), axis=axis)


def multi_hot(
    x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False
) -> Tensor:
    each = one_hot(x, num_classes, axis, dtype, sparse)
    return tt.max(each, 1 if each.ndim > 2 else 0)


def _scores(output: Any, from_logits: bool, made_by: str, axis: int = -1) -> tuple[Tensor, bool]:
    """Returns the logits of `output` if they are known, or else itself, and which it was."""
    logits = get_tensor_attr(output, f"_logits_of_{made_by}")
    if from_logits or logits is None or axis not in (-1, logits.ndim - 1):
        return floats(output), from_logits
    return logits, True


def _clipped(probabilities: Tensor) -> Tensor:
    return tt.clip(probabilities, config.epsilon(), 1 - config.epsilon())


def _check_shapes(target: Sequence[int], output: Sequence[int], proviso: str = "") -> None:
    if tuple(target) != tuple(output):
        same = "shape" if len(target) == len(output) else "rank"
        raise ValueError(
            f"Arguments `target` and `output` must have the same {same}{proviso}: "
            f"{target} and {output}"
        )


def categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    scores, are_logits = _scores(output, from_logits, "softmax", axis)
    target = cast(target, scores.dtype)
    if not target.ndim:
        raise ValueError("Arguments `target` and `output` must be at least rank 1, not scalars")
    _check_shapes(target.shape, scores.shape)
    if are_logits:
        scores, target = (tt.moveaxis(each, axis, -1) for each in (scores, target))
        return tt.nn.cross_entropy(scores, target, reduction="none")
    shares = _clipped(scores / tt.sum(scores, axis, keepdims=True))
    return -tt.sum(target * tt.log(shares), axis)


def sparse_categorical_crossentropy(
    target: Any, output: Any, from_logits: bool = False, axis: int = -1
) -> Tensor:
    scores, are_logits = _scores(output, from_logits, "softmax", axis)
    if not scores.ndim:
        raise ValueError("Argument `output` must be at least rank 1, not a scalar")
    labels, scores = cast(target, "int64"), tt.moveaxis(scores, axis, -1)
    if labels.ndim == scores.ndim and labels.shape[axis] == 1:
        labels = tt.squeeze(labels, axis)
    _check_shapes(labels.shape, scores.shape[:-1], " up until the last dimension")
    logits = scores if are_logits else tt.log(_clipped(scores))
    return tt.nn.cross_entropy(logits, labels, reduction="none")


def binary_crossentropy(target: Any, output: Any, from_logits: bool = False) -> Any:
    scores, are_logits = _scores(output, from_logits, "sigmoid")
    target = cast(target, scores.dtype)
    _check_shapes(target.shape, scores.shape)
    if are_logits:
        return target * tt.nn.softplus(-scores) + (1 - target) * tt.nn.softplus(scores)
    scores = _clipped(scores)
    return -(target * tt.log(scores) + (1 - target) * tt.log(1 - scores))


def psnr(x1: Any, x2: Any, max_val: Any) -> Any:
    x1, x2 = promoted_tensors(x1, x2, to_float=True)
    if x1.shape != x2.shape:
        raise ValueError(f"psnr: the shapes {x1.shape} and {x2.shape} must match")
    return 20 * tt.log10(cast(max_val, x1.dtype)) - 10 * tt.log10(tt.mean(tt.square(x1 - x2)))


__all__ = [
    "binary_crossentropy",
    "categorical_crossentropy",
    "multi_hot",
    "one_hot",
    "psnr",
    "sparse_categorical_crossentropy",
]
