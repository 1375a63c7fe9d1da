"""NumPy's ways to make a tensor, beyond those of the standard."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._array import (
    creation,
    data_types,
    elementwise as ew,
    joining,
    rearranging,
)
from teletensor._array.creation import DeviceLike, Dimensions
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.layouts import layout_of, ordered_as
from teletensor._array.rules.ops import (
    cast,
    colocated,
    context_of,
    require,
)
from teletensor._array.rules.promotion import (
    is_scalar,
    promote,
    promoted,
)
from teletensor._array.rules.shapes import (
    count,
    read_axis,
    read_shape,
)
from teletensor._array.rules.sizes import (
    iota,
    moved,
)
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, as_array, snapshot
from teletensor._numpy.keywords import (
    ANY_ORDER,
    along_axis,
    as_default,
    check_choice,
    doubles,
    extended,
    operand,
)
from teletensor._numpy.shaping import atleast_1d
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype


def _in_order(name: str, x: Tensor, order: str | None) -> Tensor:
    """Marks a new tensor as having this order in memory, which says if a reshape is a view."""
    check_choice(name, "order", order, ANY_ORDER)
    if order == "F":
        return ordered_as(x, np.empty([min(size, 2) for size in x.shape], order="F"))
    return as_array(snapshot(x)) if order == "C" and x._permuted else x


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    device: DeviceLike = None,
) -> Tensor:
    """Makes a tensor of data as `asarray` does, but by default never gives `object` itself."""
    x = asarray(object, dtype, device, copy=copy)
    x = x if x is object and order != "C" else _in_order("array", x, order)
    return x[(None,) * (ndmin - x.ndim)] if ndmin and x.ndim < ndmin else x


def copy(a: Any, order: str | None = "K", subok: bool = False) -> Tensor:
    """Returns a tensor with the same value, which later writes to `a` do not reach."""
    return array(a, order=order)


def asanyarray(
    a: Any, dtype: Any = None, *, device: DeviceLike = None, copy: bool | None = None
) -> Tensor:
    """Is `asarray`, as Tensor has no subclasses that matter."""
    return asarray(a, dtype, device, copy=copy)


def ascontiguousarray(a: Any, dtype: Any = None) -> Tensor:
    """Returns `a` with at least one axis, as a copy unless it counts as row-major."""
    x: Tensor = atleast_1d(asarray(a, dtype))
    layout = layout_of(x)
    return x if layout is not None and layout.flags.c_contiguous else x.copy()


def _like(
    name: str, x: Any, value: Any, dtype: Any, device: DeviceLike, order: str | None, shape: Any
) -> Tensor:
    x = as_tensor(x)
    wanted = x.dtype if dtype is None else as_dtype(dtype)
    value = creation.zero_of(wanted) if value is None else value
    if shape is None:
        return _in_order(name, creation.full_like(x, value, dtype, device=device), order)
    home = device or current_scope().device or x.device
    return _in_order(name, creation.full(shape, value, wanted, device=home), order)


def full_like(
    x: Any,
    /,
    fill_value: Any,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    """Makes a tensor with the shape, dtype and device of `x`, and `fill_value` everywhere."""
    return _like("full_like", x, fill_value, dtype, device, order, shape)


def zeros_like(
    x: Any,
    /,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    """Makes a tensor of zeros with the shape, dtype and device of `x`."""
    return _like("zeros_like", x, None, dtype, device, order, shape)


def ones_like(
    x: Any,
    /,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    """Makes a tensor of ones with the shape, dtype and device of `x`."""
    return _like("ones_like", x, 1, dtype, device, order, shape)


def empty_like(
    x: Any,
    /,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
    order: str | None = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tensor:
    """Makes a tensor with the shape, dtype and device of `x`, and values not to be relied on."""
    return _like("empty_like", x, None, dtype, device, order, shape)


def identity(n: int, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes the identity matrix of size `n`."""
    return creation.eye(n, dtype=dtype, device=device)


def indices(dimensions: Dimensions, dtype: Any = int, sparse: bool = False) -> Any:
    """Returns the index along each axis of every position in a grid of this shape."""
    vectors = [creation.arange(size, dtype=dtype) for size in read_shape("indices", dimensions)]
    grids = meshgrid(*vectors, indexing="ij", sparse=sparse)
    return grids if sparse else joining.stack(grids)


def fromfunction(
    function: Callable[..., Any], shape: Dimensions, *, dtype: Any = None, **kwargs: Any
) -> Any:
    """Calls `function` with the `indices` of a grid of this shape, which are floats by default."""
    return function(*indices(shape, dtype or context_of().default_float), **kwargs)


def meshgrid(
    *arrays: Any, indexing: str = "xy", sparse: bool = False, copy: bool = True
) -> tuple[Tensor, ...]:
    """Returns the coordinate grids of some vectors. With "xy" the first two axes are exchanged.

    With `sparse`, each has size 1 along the axes of the others.
    """
    if not sparse:
        return creation.meshgrid(*arrays, indexing=indexing)
    check_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    shapes = ([-1 if each == axis else 1 for each in range(len(axes))] for axis in axes)
    return tuple(
        rearranging.reshape(x, shape, copy=True) for x, shape in zip(arrays, shapes, strict=True)
    )


def _natural_float(*ends: Any) -> DType:
    """Returns the dtype that NumPy gives to the numbers between these."""
    return data_types.result_type(*map(operand, ends), 1.0)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
    retstep: bool = False,
    axis: int = 0,
) -> Any:
    """Makes `num` evenly spaced numbers from `start` to `stop`, and with `retstep`, gives the step.

    If the two are arrays, the numbers lie along the result's `axis`.
    """
    ends = start, stop
    are_numbers = all(is_scalar(each) or getattr(each, "ndim", None) == 0 for each in ends)
    if dtype is None and (not are_numbers or context_of(*ends).has_numpy_dtypes):
        dtype = _natural_float(*ends)
    intervals = count("linspace", "num", num) - bool(endpoint)
    if are_numbers:
        values = creation.linspace(start, stop, num, dtype=dtype, device=device, endpoint=endpoint)
    else:
        first, last = joining.broadcast_arrays(*promoted("linspace", *map(doubles, ends)))
        with colocated("linspace", first):
            steps = along_axis(iota(num), 0, first.ndim + 1)
            values = first + steps * ((last - first) / max(intervals, 1))
            values = select(steps == max(intervals, 1), last, values)
            values = values if as_dtype(dtype)._kind in ("float", "complex") else ew.floor(values)
            values = asarray(
                moved(values, 0, read_axis("linspace", axis, values.ndim)), dtype, device
            )
    if not retstep:
        return values
    span = doubles(stop) - doubles(start)
    return values, cast(
        span / intervals if intervals > 0 else span * math.nan, _natural_float(*ends)
    )


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    """Makes `num` numbers from `base**start` to `base**stop`, each a fixed multiple of the last."""
    first, last, bases = joining.broadcast_arrays(*map(doubles, (start, stop, base)))
    powers = linspace(
        first, last, num, dtype=promote("logspace", first.dtype, last.dtype), endpoint=endpoint
    )
    values = moved(bases**powers, 0, read_axis("logspace", axis, powers.ndim))
    return cast(values, _natural_float(start, stop, base) if dtype is None else as_dtype(dtype))


def geomspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0
) -> Tensor:
    """Makes `num` numbers from `start` to `stop`, each a fixed multiple of the last."""
    first, last = joining.broadcast_arrays(*promoted("geomspace", doubles(start), doubles(stop)))
    first = require(first, (first != 0) & (last != 0), "geomspace: the ends cannot be zero")
    sign = ew.sign(first)
    values = sign * logspace(
        ew.log10(first / sign), ew.log10(last / sign), num, endpoint, dtype=first.dtype
    )
    with colocated("geomspace", values):
        steps = along_axis(iota(num), 0, values.ndim)
        values = select(
            steps == 0, first, select(steps == (num - 1 if endpoint else -1), last, values)
        )
    values = moved(values, 0, read_axis("geomspace", axis, values.ndim))
    return (
        as_default(values, operand(start), operand(stop))
        if dtype is None
        else cast(values, as_dtype(dtype))
    )


def _window(size: int, *terms: float) -> Tensor:
    """Makes a window that is a sum of cosines, with these factors."""
    if size <= 1:
        return creation.ones(max(size, 0))
    angles = creation.arange(1 - size, size, 2, dtypes.float64) * (math.pi / (size - 1))
    return as_default(sum((term * ew.cos(n * angles) for n, term in enumerate(terms)), angles * 0))


def hanning(M: int) -> Tensor:
    """Makes the Hann window of `M` points."""
    return _window(M, 0.5, 0.5)


def hamming(M: int) -> Tensor:
    """Makes the Hamming window of `M` points."""
    return _window(M, 0.54, 0.46)


def blackman(M: int) -> Tensor:
    """Makes the Blackman window of `M` points."""
    return _window(M, 0.42, 0.5, 0.08)


empty = extended(creation.empty, order=["C"])
eye = extended(creation.eye, order=["C"])
full = extended(creation.full, order=["C"])
ones = extended(creation.ones, order=["C"])
zeros = extended(creation.zeros, order=["C"])


__all__ = [
    "array",
    "asanyarray",
    "ascontiguousarray",
    "blackman",
    "copy",
    "empty",
    "empty_like",
    "eye",
    "fromfunction",
    "full",
    "full_like",
    "geomspace",
    "hamming",
    "hanning",
    "identity",
    "indices",
    "linspace",
    "logspace",
    "meshgrid",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]
