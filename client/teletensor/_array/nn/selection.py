"""Picking and grouping elements by their numbers: one-hot vectors, the top k, and segments."""

import math
from typing import Any, NamedTuple

from teletensor._array.indexing import take_along_axis
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    axis_operand,
    cast,
    composite,
    constant,
    context_of,
    ints,
    known_shape,
    op,
    ops,
)
from teletensor._array.rules.promotion import check_numeric, widened
from teletensor._array.rules.shapes import count, incompatible, read_axis
from teletensor._array.rules.sizes import moved
from teletensor._array.sorting import sort_keys
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def class_numbers(name: str, x: Tensor) -> Tensor:
    """Checks that the function `name` was given integers, and returns them as `int64`."""
    if x.dtype._kind not in ("int", "uint"):
        raise InvalidTypeError(f"{name}: classes must be integers, not {x.dtype}")
    return cast(x, dtypes.int64)


@composite
def one_hot(indices: Tensor, /, depth: int, *, dtype: Any = None, axis: int = -1) -> Tensor:
    """Adds an axis of size `depth`, with a 1 at each index. An index out of range gives zeros."""
    indices = class_numbers("one_hot", as_tensor(indices))
    depth = count("one_hot", "depth", depth, bits=32)
    wanted = context_of(indices).default_float if dtype is None else as_dtype(dtype)
    shape = known_shape(indices)
    if shape is not None or axis != -1:
        axis = read_axis("one_hot", axis, indices.ndim + 1)
        shape = known_shape(indices) or ()  # `ndim` has learnt the rank, if it was unknown.
        shape = (*shape[:axis], depth, *shape[axis:])
    values = constant(1, wanted), constant(0, wanted)
    return op("OneHot", indices, constant(depth, dtypes.int32), *values, shape=shape, axis=axis)


class TopKResult(NamedTuple):
    """The result of `top_k`."""

    values: Tensor
    indices: Tensor


@composite
def top_k(x: Tensor, /, k: int, axis: int = -1) -> TopKResult:
    """Returns the `k` largest values along `axis`, the largest first, and their indices.

    Equal values keep their order, and NaN counts as the largest.
    """
    x, k = as_tensor(x), count("top_k", "k", k, bits=32)
    check_numeric("top_k", x.dtype, real=True)
    axis = read_axis("top_k", axis, x.ndim)
    rows = moved(x, axis, -1)
    *others, size = known_shape(rows) or ()
    if size is not None and k > size:
        raise InvalidArgumentError(f"top_k: k is {k}, and the axis has {size} elements")
    _, places = ops("TopKV2", sort_keys(rows), axis_operand(k), shapes=[(*others, k)] * 2)
    indices = moved(cast(places, dtypes.int64), -1, axis)
    return TopKResult(take_along_axis(x, indices, axis), indices)


def _by_segment(kind: str, data: Any, segment_ids: Any, num_segments: int) -> Tensor:
    name = f"segment_{kind}"
    data, ids = as_tensor(data), class_numbers(name, as_tensor(segment_ids))
    segments, shape = count(name, "num_segments", num_segments), known_shape(data)
    if shape is not None and incompatible(known_shape(ids), shape[: ids.ndim]):
        raise InvalidArgumentError(
            f"{name}: the ids' shape {known_shape(ids)} does not begin the data's, {shape}"
        )
    shape = None if shape is None else (segments, *shape[ids.ndim :])
    values = widened(data) if kind in ("sum", "prod") else data
    result = op(f"UnsortedSegment{kind.title()}", values, ids, ints(segments), shape=shape)
    if kind in ("max", "min") and data.dtype._kind == "float":
        # The kernels start from the farthest finite number, and not from infinity.
        farthest = -math.inf if kind == "max" else math.inf
        others = cast(data != farthest, dtypes.int32)
        found = op("UnsortedSegmentMax", others, ids, ints(segments), shape=shape)
        result = select(found > 0, result, farthest)
    return cast(result, data.dtype)


@composite
def segment_sum(data: Tensor, segment_ids: Tensor, /, num_segments: int) -> Tensor:
    """Returns, as row `i`, the sum of the rows whose id is `i`. A negative id drops its row."""
    return _by_segment("sum", data, segment_ids, num_segments)


@composite
def segment_prod(data: Tensor, segment_ids: Tensor, /, num_segments: int) -> Tensor:
    """Does as `segment_sum`, with products."""
    return _by_segment("prod", data, segment_ids, num_segments)


@composite
def segment_max(data: Tensor, segment_ids: Tensor, /, num_segments: int) -> Tensor:
    """Does as `segment_sum`, with maxima. An empty segment gives -inf, or the least integer."""
    return _by_segment("max", data, segment_ids, num_segments)


@composite
def segment_min(data: Tensor, segment_ids: Tensor, /, num_segments: int) -> Tensor:
    """Does as `segment_sum`, with minima. An empty segment gives inf, or the greatest integer."""
    return _by_segment("min", data, segment_ids, num_segments)


__all__ = ["one_hot", "segment_max", "segment_min", "segment_prod", "segment_sum", "top_k"]
