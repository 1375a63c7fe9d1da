"""Functions that return views: a write through one reaches the tensor that it came from."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from teletensor._array.indexing import slice_view
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.layouts import layout_of
from teletensor._array.rules.ops import colocated, ints, known_shape, known_size, op, op_on
from teletensor._array.rules.shapes import Axes, integers, read_axes, read_axis
from teletensor._array.rules.sizes import reshaped_like, transposed, with_axis
from teletensor._array.slicing import Span
from teletensor._array.views import Cut, View, view
from teletensor._core.handle import Dims, Shape
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import CopyNeededError, InvalidArgumentError


def _restore_shape(whole: Tensor, part: Tensor) -> Tensor:
    """Writes back through a cut that only reshapes. `reshape` knows such cuts by this function."""
    return reshaped_like(part, whole)


@lru_cache(maxsize=1024)
def resolved_shape(shape: Any, dims: tuple[int, ...]) -> Dims:
    """Returns `dims` with its -1 worked out, if all of `shape` is known."""
    if dims.count(-1) > 1 or any(dim < -1 for dim in dims):
        raise InvalidArgumentError(f"reshape: only one dimension may be negative, and -1: {dims}")
    if shape is None or None in shape:
        return tuple(None if dim < 0 else dim for dim in dims)
    size, given = math.prod(shape), abs(math.prod(dims))
    fits = (given != 0 and size % given == 0) if -1 in dims else size == given
    if not fits:
        raise InvalidArgumentError(
            f"reshape: cannot make {size} elements, shape {shape}, into {dims}"
        )
    return tuple(size // given if dim < 0 else dim for dim in dims)


def reshape(x: Tensor, /, shape: int | Sequence[int], *, copy: bool | None = None) -> Tensor:
    """Returns the same elements in another shape. One dimension may be -1.

    It is a view wherever NumPy's is. `copy=True` never gives one, and `copy=False` insists.
    """
    x, dims = as_tensor(x), integers("reshape", "a dimension", shape)
    result = resolved_shape(x._handle.shape, dims)

    def read(whole: Tensor) -> Tensor:
        return op_on(whole, "Reshape", ints(dims), result)

    layout: Any = layout_of(x)
    if layout is not None and not copy:
        try:
            layout = layout.reshape(dims, copy=False)
        except ValueError:
            if copy is False:
                raise CopyNeededError(f"reshape: this view needs a copy to become {dims}") from None
            copy = True
    elif copy is None:  # With unknown sizes, only some views are sure to fit.
        cuts = x._cuts() if isinstance(x, View) else []
        copy = x._permuted or not all(cut.write is _restore_shape or cut.contiguous for cut in cuts)
    if copy:
        # A contiguous slice may share its base's memory, which a copy must let go of.
        shares = isinstance(x, View) and (layout is None or layout.flags.c_contiguous)
        return read(x.copy() if shares else x)
    return view(x, Cut(read, _restore_shape), lambda _: layout)


def expand_dims(x: Tensor, /, axis: Axes = 0) -> Tensor:
    """Returns a view with new axes of size 1, at these positions of the result."""
    x, axes = as_tensor(x), integers("expand_dims", "axis", axis)
    if known_shape(x) is not None or len(axes) != 1:
        axes = tuple(sorted(read_axes("expand_dims", axes, x.ndim + len(axes))))

    def read(whole: Tensor) -> Tensor:
        for each in axes:
            whole = with_axis(whole, each)
        return whole

    return view(x, Cut(read, _restore_shape), lambda array: np.expand_dims(array, axes))


def squeeze(x: Tensor, /, axis: Axes | None = None) -> Tensor:
    """Returns a view without these axes, which must have size 1. None removes every such axis."""
    x = as_tensor(x)
    if axis is None:
        axis = [each for each, size in enumerate(x.shape) if size == 1]
    axes = read_axes("squeeze", axis, x.ndim)
    shape = known_shape(x) or ()
    for each in axes:
        if shape[each] not in (1, None):
            raise InvalidArgumentError(f"squeeze: axis {each} of shape {shape} is not of size 1")
    result = tuple(size for each, size in enumerate(shape) if each not in axes)

    def read(whole: Tensor) -> Tensor:
        return op("Squeeze", whole, shape=result, squeeze_dims=axes) if axes else whole

    return view(x, Cut(read, _restore_shape), lambda array: array.squeeze(axes))


def permute_dims(x: Tensor, /, axes: Sequence[int]) -> Tensor:
    """Returns a view with the axes in this order."""
    return _permuted(as_tensor(x), integers("permute_dims", "axis", axes))


def _permuted(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    cut, in_numpy, permutes = _permutation(x._handle.shape, axes)
    return view(x, cut, in_numpy, permutes=permutes)


@lru_cache(maxsize=1024)
def _permutation(shape: Shape, given: tuple[int, ...]) -> tuple[Cut, Callable[[Any], Any], bool]:
    """Returns a transpose's cut, the same function for a layout, and whether it moves an axis."""
    if shape is not None and len(given) != len(shape):
        raise InvalidArgumentError(f"permute_dims: axes {given} do not match shape {shape}")
    order = read_axes("permute_dims", given, len(given))
    back = [order.index(axis) for axis in range(len(order))]
    if list(order) == sorted(order):  # So that it is known to be a reshape, even of unknown sizes.
        return Cut(lambda whole: whole, _restore_shape), lambda array: array, False
    result, operand = tuple(shape[axis] if shape else None for axis in order), ints(order)
    cut = Cut(
        lambda whole: op_on(whole, "Transpose", operand, result),
        lambda _, part: transposed(part, back),
    )
    return cut, lambda array: array.transpose(order), True


def transpose(x: Tensor, /, axes: Sequence[int] | None = None) -> Tensor:
    """Returns a view with the axes in this order, or by default reversed."""
    x = as_tensor(x)
    return _permuted(x, tuple(range(x.ndim)[::-1])) if axes is None else permute_dims(x, axes)


def swapaxes(x: Tensor, axis1: int, axis2: int, /) -> Tensor:
    """Returns a view with two axes exchanged."""
    x = as_tensor(x)
    order = list(range(x.ndim))
    first, second = (read_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    order[first], order[second] = second, first
    return _permuted(x, tuple(order))


def matrix_transpose(x: Tensor, /) -> Tensor:
    """Returns a view with the last two axes exchanged."""
    x = as_tensor(x)
    if x.ndim < 2:
        raise InvalidArgumentError(f"matrix_transpose: needs two axes or more, not shape {x.shape}")
    return swapaxes(x, -1, -2)


def moveaxis(x: Tensor, source: Axes, destination: Axes, /) -> Tensor:
    """Returns a view with some axes moved, and the others in their order."""
    x = as_tensor(x)
    sources, destinations = (read_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise InvalidArgumentError(f"moveaxis: {source} and {destination} differ in length")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(position, axis)
    return permute_dims(x, order)


def flip(x: Tensor, /, axis: Axes | None = None) -> Tensor:
    """Returns a view in reverse order along these axes, or along all."""
    x = as_tensor(x)
    axes = read_axes("flip", axis, x.ndim)
    with colocated("flip", x):
        return slice_view(x, (*(Span(step=-1 if i in axes else 1) for i in range(x.ndim)), ...))


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Returns a view for each index along `axis`."""
    x = as_tensor(x)
    axis = read_axis("unstack", axis, x.ndim)
    count = known_size(x, axis)
    with colocated("unstack", x):
        indices = range(x.shape[axis] if count is None else count)
        return tuple(slice_view(x, (*[Span()] * axis, index)) for index in indices)


def ravel(x: Tensor, /) -> Tensor:
    """Flattens `x`.

    The result is a view if the elements are contiguous in NumPy, or else a copy.
    """
    x = as_tensor(x)
    layout = layout_of(x)
    return reshape(x, -1, copy=None if layout is None or layout.flags.c_contiguous else True)


__all__ = [
    "expand_dims",
    "flip",
    "matrix_transpose",
    "moveaxis",
    "permute_dims",
    "squeeze",
    "swapaxes",
    "transpose",
    "unstack",
]
