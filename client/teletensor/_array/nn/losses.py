"""Losses."""

import math

from teletensor._array import elementwise as xp, reductions
from teletensor._array.nn.activations import real_float
from teletensor._array.nn.selection import class_numbers
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, ops
from teletensor._array.rules.promotion import widened
from teletensor._array.rules.shapes import incompatible, integer
from teletensor._array.rules.sizes import reshaped, sizes, with_axis
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


@composite
def cross_entropy(
    logits: Tensor, labels: Tensor, /, *, reduction: str = "mean", ignore_index: int | None = None
) -> Tensor:
    """Returns the loss of `softmax(logits)`, with classes along the last axis.

    `labels` are class numbers, or probabilities of the same shape as `logits`. `reduction` is
    "mean", "sum" or "none". A label equal to `ignore_index` has no loss, and does not count toward
    the mean, which is 0 if no label does.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(
            f'cross_entropy: reduction must be "mean", "sum" or "none", not {reduction!r}'
        )
    logits, labels = real_float("cross_entropy", logits), as_tensor(labels)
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
    counted = None
    if soft and ignore_index is not None:
        raise InvalidTypeError("cross_entropy: ignore_index needs class numbers, not probabilities")
    if soft:
        kernel = "SoftmaxCrossEntropyWithLogits"
        targets = reshaped(cast(labels, scores.dtype), [rows, dims[-1]])
    else:
        kernel = "SparseSoftmaxCrossEntropyWithLogits"
        targets = reshaped(class_numbers("cross_entropy", labels), [rows])
        if ignore_index is not None:
            counted = targets != integer("cross_entropy", "ignore_index", ignore_index)
            # An ignored row may hold anything, and must not spoil the gradient.
            scores, targets = select(with_axis(counted, 1), scores, 0), select(counted, targets, 0)
    shape = known_shape(scores) or ()
    losses, _gradient = ops(kernel, scores, targets, shapes=[shape[:1], shape])
    if counted is not None:
        losses = select(counted, losses, 0)
    if reduction == "none":
        return cast(reshaped(losses, dims[:-1]), logits.dtype)
    if reduction == "sum":
        total = reductions.sum(losses)
    elif counted is None:
        total = reductions.mean(losses)
    else:
        number = xp.maximum(reductions.count_nonzero(counted), 1)
        total = reductions.sum(losses) / cast(number, losses.dtype)
    return cast(total, logits.dtype)


__all__ = ["cross_entropy"]
