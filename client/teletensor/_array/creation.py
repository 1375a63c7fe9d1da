"""Functions that make tensors on a worker, with no upload."""

import math
from collections.abc import Callable, Sequence
from types import GenericAlias
from typing import Any

import numpy as np

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor, asarray, compute_device, target_device
from teletensor._array.rules.layouts import keeping_order, ordered_as
from teletensor._array.rules.ops import cast, composite, constant, ints, known_shape, op, ops
from teletensor._array.rules.promotion import complex_of, is_scalar
from teletensor._array.rules.shapes import check_broadcasts_to, count, integer, read_shape
from teletensor._array.rules.sizes import (
    expanded,
    filled,
    flattened,
    iota,
    reshaped,
    shape_vector,
    sizes,
    vector,
    with_axis,
)
from teletensor._core.convert import default_dtype, to_array
from teletensor._core.device import Device
from teletensor._core.handle import Shape, literal
from teletensor._core.placement import resolve
from teletensor._core.scope import DeviceScope, current_scope
from teletensor._core.tensor import Tensor, as_array, move, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Dimensions = int | Sequence[int]
DeviceLike = Device | str | None

_LARGE_ELEMENTS = 1 << 24


def create(device: DeviceLike, make: Callable[[DType], Tensor]) -> Tensor:
    """Makes a new tensor on `device` by calling `make`, which is given the default float.

    For the host, which runs no ops, it is made on the default device and then copied.
    """
    target = target_device(device)
    with DeviceScope(compute_device(target)):
        return as_array(wrap(move(make(target._context.default_float)._handle, target)))


def _dtype_or(dtype: Any, default: DType) -> DType:
    return default if dtype is None else as_dtype(dtype)


def _fill(dims: Tensor, shape: Shape, value: Any, dtype: Any, default_float: DType) -> Tensor:
    """Fills the shape `dims` with `value`, which is a scalar or an array that broadcasts to it."""
    wanted = None if dtype is None else as_dtype(dtype)
    if is_scalar(value) or isinstance(value, str | bytes):
        return op("Fill", dims, wrap(literal(*to_array(value, wanted, default_float))), shape=shape)
    tensor = asarray(value, wanted)
    check_broadcasts_to("full", known_shape(tensor), shape)
    return op("BroadcastTo", tensor, dims, shape=shape)


def _full(name: str, shape: Dimensions, value: Any, dtype: Any, device: DeviceLike) -> Tensor:
    """Implements `full` and its relatives. A `value` of None is zero, or the empty string."""
    dims = read_shape(name, shape)

    def make(default_float: DType) -> Tensor:
        wanted = dtype if name == "full" else _dtype_or(dtype, default_float)
        return _fill(
            vector(dims), dims, zero_of(wanted) if value is None else value, wanted, default_float
        )

    return create(device, make)


def zero_of(dtype: DType) -> Any:
    """Returns the value that fills a new tensor of `dtype`."""
    return b"" if dtype is dtypes.string else 0


def _full_like(x: Tensor, value: Any, dtype: Any, device: DeviceLike) -> Tensor:
    x = as_tensor(x)
    wanted = _dtype_or(dtype, x.dtype)
    value = zero_of(wanted) if value is None else value
    target = resolve(device or current_scope().device or x.device, x.device._context)
    if target is x.device:
        target = x._handle.home
    dims = shape_vector(x)
    result = create(target, lambda default: _fill(dims, known_shape(x), value, wanted, default))
    return keeping_order(result, x)


def full(
    shape: Dimensions, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None
) -> Tensor:
    """Makes a tensor with `fill_value` everywhere. Its dtype is that of the value by default."""
    if fill_value is None:
        raise InvalidTypeError("full: fill_value cannot be None")
    return _full("full", shape, fill_value, dtype, device)


def zeros(shape: Dimensions, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes a tensor of zeros."""
    return _full("zeros", shape, None, dtype, device)


def ones(shape: Dimensions, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes a tensor of ones."""
    return _full("ones", shape, 1, dtype, device)


def empty(shape: Dimensions, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes a tensor whose values are not to be relied on."""
    return _full("empty", shape, None, dtype, device)


class _AnyTensor(type):
    """The metaclass of `ndarray`. It makes that class stand for Tensor, which cannot be called."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, Tensor)


class ndarray(metaclass=_AnyTensor):
    """NumPy's name for the array type. Every tensor is an instance, and a call is `empty`."""

    __class_getitem__: Any = classmethod(GenericAlias)  # For annotations such as `ndarray[...]`.

    def __new__(  # type: ignore[misc]
        cls,
        shape: Dimensions,
        dtype: Any = None,
        *,
        order: str | None = None,
        device: DeviceLike = None,
    ) -> Tensor:
        if order not in (None, "C", "F"):
            raise InvalidArgumentError(f'ndarray: order must be "C" or "F", not {order!r}')
        result = _full("ndarray", shape, None, dtype, device)
        if order == "F":
            return ordered_as(result, np.empty([min(size, 2) for size in result.shape], order="F"))
        return result


def full_like(
    x: Tensor, /, fill_value: Any, dtype: Any = None, *, device: DeviceLike = None
) -> Tensor:
    """Makes a tensor with the shape, dtype and device of `x`, and `fill_value` everywhere."""
    return _full_like(x, fill_value, dtype, device)


def zeros_like(x: Tensor, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes a tensor of zeros with the shape, dtype and device of `x`."""
    return _full_like(x, None, dtype, device)


def ones_like(x: Tensor, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes a tensor of ones with the shape, dtype and device of `x`."""
    return _full_like(x, 1, dtype, device)


def empty_like(x: Tensor, /, dtype: Any = None, *, device: DeviceLike = None) -> Tensor:
    """Makes a tensor with the shape, dtype and device of `x`, and values not to be relied on."""
    return _full_like(x, None, dtype, device)


def _number(name: str, value: Any) -> Any:
    """Reads an argument that must be a number. A tensor is fetched."""
    value = value.item() if isinstance(value, Tensor | np.generic | np.ndarray) else value
    if not isinstance(value, int | float | complex):
        raise InvalidTypeError(f"{name}: expected a number, not {value!r:.60}")
    return value


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Makes the numbers from `start` up to but not including `stop`, or from 0 up to `start`."""
    bounds = (0, start, step) if stop is None else (start, stop, step)
    first, last, stride = (_number("arange", each) for each in bounds)
    whole = all(isinstance(each, int) for each in (first, last, stride))
    if not stride or not (whole or math.isfinite((last - first) / stride)):
        raise InvalidArgumentError(f"arange: cannot go from {first} to {last} in steps of {stride}")
    size = max(-((first - last) // stride) if whole else math.ceil((last - first) / stride), 0)

    def make(default_float: DType) -> Tensor:
        wanted = _dtype_or(dtype, dtypes.int64 if whole else default_float)
        if whole and wanted._kind in ("int", "uint"):
            ends = [first, first + (size - 1) * stride] if size else []
            to_array(ends, wanted, default_float)  # An error, if the dtype cannot hold them.
            # Wrapping arithmetic gives the right bits for uint64 too.
            offset, scale = ((each + 2**63) % 2**64 - 2**63 for each in (first, stride))
            steps = iota(size)
            return cast(steps if (offset, scale) == (0, 1) else steps * scale + offset, wanted)
        return cast(cast(iota(size), dtypes.float64) * float(stride) + float(first), wanted)

    return create(device, make)


def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Tensor:
    """Makes `num` evenly spaced numbers from `start` to `stop`. The two may be scalar tensors."""
    size = count("linspace", "num", num)
    ends = [
        each if isinstance(each, Tensor) else _number("linspace", each) for each in (start, stop)
    ]
    anchor = next((each.device for each in ends if isinstance(each, Tensor)), None)

    def make(default_float: DType) -> Tensor:
        imaginary = any(
            end.dtype._kind == "complex" if isinstance(end, Tensor) else isinstance(end, complex)
            for end in ends
        )
        natural = default_dtype("complex" if imaginary else "float", default_float)
        exact = complex_of(dtypes.float64) if imaginary else dtypes.float64
        first, last = (
            cast(end, exact) if isinstance(end, Tensor) else constant(end, exact) for end in ends
        )
        steps, intervals = iota(size), max(size - 1 if endpoint else size, 1)
        # Each end is divided first, since their difference can overflow.
        values = first + cast(steps, exact) * (last / intervals - first / intervals)
        values = select(steps == 0, first, select(steps == intervals, last, values))
        wanted = _dtype_or(dtype, natural)
        if wanted._kind in ("int", "uint"):
            values = op("Floor", values, shape=(size,))
        return cast(values, wanted)

    return create(device or current_scope().device or anchor, make)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: DeviceLike = None,
) -> Tensor:
    """Makes a matrix with ones on the `k`th diagonal, and zeros elsewhere."""
    rows = count("eye", "n_rows", n_rows)
    columns = rows if n_cols is None else count("eye", "n_cols", n_cols)
    offset = max(-rows, min(integer("eye", "k", k), columns))

    def make(default_float: DType) -> Tensor:
        wanted, shape = _dtype_or(dtype, default_float), (rows, columns)
        if not rows * columns:
            return filled(shape, zero_of(wanted), wanted)
        down, across = _iotas_if_it_fits(shape, wanted)
        return cast(with_axis(down + offset, 1) == across, wanted)

    return create(device, make)


def _iotas_if_it_fits(shape: tuple[int, int], dtype: DType) -> list[Tensor]:
    """Returns the positions along each axis of a matrix.

    For a large one, they depend on a matrix of that size. So if the worker has no room for it, they
    fail before they are made.
    """
    if math.prod(shape) < _LARGE_ELEMENTS:
        return list(map(iota, shape))
    dims = op("Shape", filled(shape, zero_of(dtype), dtype), shape=(2,), out_type=dtypes.int64)
    limits = zip(ops("Unpack", dims, shapes=[(), ()], num=2), shape, strict=True)
    return [op("Range", ints(0), limit, ints(1), shape=(size,)) for limit, size in limits]


def _triangle(name: str, x: Tensor, k: int, *, lower: bool) -> Tensor:
    """Implements `tril` and `triu`."""
    x, offset = as_tensor(x), max(-(2**62), min(integer(name, "k", k), 2**62))
    if x.ndim < 2:
        raise InvalidArgumentError(f"{name}: needs two axes or more, not shape {x.shape}")
    rows, columns = sizes(x)[-2:]
    edge, positions = with_axis(iota(rows) + offset, 1), iota(columns)
    return select(positions <= edge if lower else positions >= edge, x, zero_of(x.dtype))


@composite
def tril(x: Tensor, /, k: int = 0) -> Tensor:
    """Returns `x` with zeros above its `k`th diagonal."""
    return _triangle("tril", x, k, lower=True)


@composite
def triu(x: Tensor, /, k: int = 0) -> Tensor:
    """Returns `x` with zeros below its `k`th diagonal."""
    return _triangle("triu", x, k, lower=False)


@composite
def meshgrid(*arrays: Tensor, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Returns the coordinate grids of some vectors. With "xy" the first two axes are exchanged."""
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}')
    vectors = [flattened(as_tensor(each)) for each in arrays]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    dims = [sizes(vectors[axis])[0] for axis in axes]
    return tuple(
        expanded(reshaped(each, [dims[axis]] + [1] * (len(dims) - axis - 1)), dims)
        for each, axis in zip(vectors, axes, strict=True)
    )


__all__ = ["arange", "ndarray"]
