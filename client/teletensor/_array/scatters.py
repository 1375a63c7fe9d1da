"""Writes through integer arrays on a tensor's leading axes."""

import math
from functools import cache
from typing import Any

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import constant, known_shape, op
from teletensor._array.rules.sizes import (
    common_sizes,
    expanded,
    iota,
    reshaped,
    sizes,
    static,
    vector,
)
from teletensor._array.updates import scattered
from teletensor._core.dispatch import current_handler, dispatch
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType


def with_rows(x: Tensor, indices: list[Tensor], value: Tensor) -> Tensor:
    """Returns `x` after `x[tuple(indices)] = value`. The indices are int64, and not negative.

    Of a repeated position's values, the last stays.
    """
    dims, count = sizes(x), len(indices)
    joint = common_sizes("index", indices)
    if 0 in static(joint):
        return x
    rows = math.prod(joint[1:], start=joint[0]) if joint else 1
    columns = [expanded(each, joint) for each in indices]
    table = reshaped(op("Pack", columns, shape=(*static(joint), count), axis=-1), [rows, count])
    values = reshaped(expanded(value, [*joint, *dims[count:]]), [rows, *dims[count:]])
    if current_handler().lowering.differentiable and x.dtype._kind in ("float", "complex"):
        inputs = [each._handle for each in (values, table, vector(dims[:count]))]
        signature = _identity_signature(x.dtype)
        values = wrap(dispatch(signature, inputs, [each.shape for each in inputs])[0])
    return scattered(x, table, values)


@cache
def _identity_signature(dtype: DType) -> Signature:
    """Returns an op that passes a scatter's values on, and corrects their gradient.

    The scatter's own gradient would also reach the values that were overwritten.
    """
    types = (dtype, dtypes.int64, dtypes.int64)
    return Signature("IdentityN", {"T": types}, 3, types, gradient=_gradient_of_last_writes)


def _gradient_of_last_writes(forward: Any, gradient: Tensor, *_: Any) -> list[Tensor | None]:
    """Zeroes the gradient of each value that a later one at the same position overwrote."""
    _values, table, leading = forward.inputs
    rows, count = sizes(table)
    order = iota(rows)
    zeros = op("Fill", leading, constant(0, dtypes.int64), shape=(None,) * count)
    last_writers = scattered(zeros, table, order)
    stays = op("GatherNd", last_writers, table, shape=known_shape(order)) == order
    stays = reshaped(stays, [rows, *[1] * (gradient.ndim - 1)])
    return [select(stays, gradient, constant(0, gradient.dtype)), None, None]
