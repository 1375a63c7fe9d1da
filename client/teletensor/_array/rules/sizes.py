"""Reshapes, fills and broadcasts tensors whose sizes the client may not know.

A size is an int, or an int64 scalar on the worker. Arithmetic works on both, so code written with
them needs no round trip for an unknown dimension. Only an unknown rank makes `sizes` wait.
"""

import math
from collections.abc import Sequence
from typing import Any

from teletensor._array.rules.ops import cast, constant, ints, known_shape, op, ops
from teletensor._array.rules.shapes import broadcast
from teletensor._core.handle import Dims, Shape
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

Size = Any  # An int or a Tensor. The union would need a cast at every `+`.

MAX_BROADCAST_RANK = 5  # Of TensorFlow's broadcasting kernels.


def sizes(x: Tensor) -> list[Size]:
    """Returns the size of each axis: an int if the client knows it, or else a scalar tensor."""
    rank = x.ndim
    shape = known_shape(x) or ()
    if None not in shape:
        return list(shape)
    actual = ops("Unpack", shape_vector(x), shapes=[()] * rank, num=rank)
    return [actual[axis] if dim is None else dim for axis, dim in enumerate(shape)]


def shape_vector(x: Tensor) -> Tensor:
    """Returns the shape as an int64 vector for an op to take, even if the rank is unknown."""
    shape = known_shape(x)
    if shape is not None and None not in shape:
        return vector(shape)
    return op("Shape", x, shape=(None if shape is None else len(shape),), out_type=dtypes.int64)


def element_count(x: Tensor) -> Size:
    """Returns the number of elements, as a size."""
    shape: Any = known_shape(x)
    if shape is not None and None not in shape:
        return math.prod(shape)
    return op("Size", x, shape=(), out_type=dtypes.int64)


def static(dims: Sequence[Size]) -> Dims:
    """Returns what the client knows of `dims`: a shape with None for each size that is a tensor."""
    return tuple(None if isinstance(dim, Tensor) else dim for dim in dims)


def scalar(size: Size) -> Tensor:
    """Returns a size as an int64 scalar for an op to take."""
    return size if isinstance(size, Tensor) else ints(size)


def vector(dims: Sequence[Size]) -> Tensor:
    """Returns sizes as an int64 vector for an op to take."""
    if any(isinstance(dim, Tensor) for dim in dims):
        return op("Pack", [scalar(dim) for dim in dims], shape=(len(dims),))
    return ints(dims)


def larger(first: Size, second: Size) -> Size:
    """Returns the larger of two sizes."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return op("Maximum", scalar(first), scalar(second), shape=())
    return max(first, second)


def reshaped(x: Tensor, dims: Sequence[Size]) -> Tensor:
    """Reshapes `x` to `dims`. It makes no view, and returns `x` itself if nothing changes."""
    shape = static(dims)
    if shape == known_shape(x) and None not in shape:
        return x
    return op("Reshape", x, vector(dims), shape=shape)


def reshaped_like(x: Tensor, model: Tensor) -> Tensor:
    """Reshapes `x` to the shape of `model`, even if the rank of that is unknown."""
    return op("Reshape", x, shape_vector(model), shape=known_shape(model))


def flattened(x: Tensor) -> Tensor:
    """Reshapes `x` to a vector, or returns `x` itself if it is one."""
    shape: Any = known_shape(x)
    if shape is not None and len(shape) == 1:
        return x
    known = shape is not None and None not in shape
    return op("Reshape", x, ints([-1]), shape=(math.prod(shape) if known else None,))


def with_axis(x: Tensor, axis: int) -> Tensor:
    """Adds an axis of size 1, which is at position `axis` of the result."""
    shape = known_shape(x)
    if shape is not None:
        axis %= len(shape) + 1
        shape = (*shape[:axis], 1, *shape[axis:])
    return op("ExpandDims", x, ints(axis), shape=shape)


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    """Puts the axes of `x` in this order, or returns `x` itself if they are."""
    if list(order) == list(range(len(order))):
        return x
    shape = known_shape(x) or (None,) * len(order)
    return op("Transpose", x, ints(order), shape=tuple(shape[axis] for axis in order))


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """Moves the axis `source` to the position `destination`."""
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return transposed(x, order)


def filled(dims: Sequence[Size], value: Any, dtype: DType) -> Tensor:
    """Makes a tensor with the sizes `dims`, and `value` everywhere."""
    return op("Fill", vector(dims), constant(value, dtype), shape=static(dims))


def iota(size: Size) -> Tensor:
    """Makes the int64 vector 0, 1, ..., `size - 1`."""
    return op("Range", ints(0), scalar(size), ints(1), shape=static([size]))


def tiled(x: Tensor, times: Sequence[Size], shape: Shape) -> Tensor:
    """Repeats `x` so many times along each axis. `shape` is that of the result."""
    working = dtypes.int32 if x.dtype is dtypes.uint16 else x.dtype  # Tile has no such kernel.
    return cast(op("Tile", cast(x, working), vector(times), shape=shape), x.dtype)


def expanded(x: Tensor, dims: Sequence[Size]) -> Tensor:
    """Broadcasts `x` to `dims`, at any rank."""
    shape, own = static(dims), known_shape(x)
    if shape == own and None not in shape:
        return x
    if len(dims) <= MAX_BROADCAST_RANK or own is None:
        return op("BroadcastTo", x, vector(dims), shape=shape)
    padded = [1] * (len(dims) - len(own)) + sizes(x)
    times = [wanted // larger(size, 1) for size, wanted in zip(padded, dims, strict=True)]
    return tiled(reshaped(x, padded), times, shape)


def common_sizes(name: str, tensors: Sequence[Tensor]) -> list[Size]:
    """Returns the sizes that `tensors` broadcast to."""
    rank = max(each.ndim for each in tensors)
    shape = broadcast(name, *map(known_shape, tensors)) or ()
    if None not in shape:
        return list(shape)
    joint = shape_vector(tensors[0])
    for each in tensors[1:]:
        joint = op("BroadcastArgs", joint, shape_vector(each), shape=(None,))
    actual = ops("Unpack", joint, shapes=[()] * rank, num=rank)
    return [actual[axis] if dim is None else dim for axis, dim in enumerate(shape)]


def needs_tiling(inputs: Sequence[Tensor], shape: Shape) -> bool:
    """Returns whether broadcasting `inputs` to `shape` takes more axes than a kernel handles."""
    if shape is None or len(shape) <= MAX_BROADCAST_RANK or len(inputs) == 1:
        return False
    return None in shape or any(known_shape(each) not in (shape, ()) for each in inputs)


def broadcast_op(name: str, *inputs: Tensor, **attrs: Any) -> Tensor:
    """Queues the elementwise op `name`, on inputs of any rank that broadcast together."""
    shape = broadcast(name, *map(known_shape, inputs))
    if needs_tiling(inputs, shape):
        dims = common_sizes(name, inputs)
        inputs = tuple(expanded(each, dims) for each in inputs)
    return op(name, *inputs, shape=shape, **attrs)
