"""Sums, extremes and statistics along axes."""

import builtins
import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from teletensor._array import corners, elementwise, pieces
from teletensor._array.joining import concat
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    Function,
    cast,
    composite,
    constant,
    context_of,
    ints,
    known_shape,
    op,
    require,
    signature_of,
)
from teletensor._array.rules.promotion import (
    check_numeric,
    for_statistics,
    promoted,
    real_of,
    widened,
)
from teletensor._array.rules.shapes import (
    Axes,
    count,
    integers,
    is_partly_unknown,
    read_axes,
    read_axis,
)
from teletensor._array.rules.sizes import (
    Size,
    element_count,
    expanded,
    filled,
    flattened,
    iota,
    reshaped,
    sizes,
    with_axis,
)
from teletensor._array.slicing import along
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Dims, Handle, Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError

_MAX_ARG_RANK = 7  # Of ArgMax and ArgMin.
_FAST_DTYPES = (dtypes.float32._code, dtypes.float64._code)
_FAST_KEYWORDS = frozenset({"axis", "keepdims"})


@lru_cache(maxsize=256)
def _axes_operand(axes: tuple[int, ...]) -> Tensor:
    return constant(axes, dtypes.int32)  # The gradients of unknown shapes take no other dtype.


def _reduce(name: str, kernel: str, x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    """Queues the reduction op `kernel` along `axis`, even if the rank is unknown."""
    shape, keep = known_shape(x), bool(keepdims)
    if shape is None and axis is None:
        every = cast(iota(cast(op("Rank", x, shape=()), dtypes.int64)), dtypes.int32)
        return op(kernel, x, every, shape=None if keep else (), keep_dims=keep)
    if shape is None:
        return op(
            kernel, x, _axes_operand(integers(name, "axis", axis)), shape=None, keep_dims=keep
        )
    given = None if axis is None else integers(name, "axis", axis)
    signature, axes, shapes = _plan(name, kernel, x.dtype._code, shape, given, keep)
    return wrap(dispatch(signature, (x._handle, axes), shapes)[0])


@lru_cache(maxsize=1024)
def _plan(
    name: str, kernel: str, code: int, shape: Dims, axis: Any, keep: bool
) -> tuple[Signature, Handle, tuple[Shape]]:
    """Returns what `dispatch` needs for a reduction: its signature, its axes and its shapes."""
    axes = read_axes(name, axis, len(shape))
    result = tuple(
        1 if i in axes else size for i, size in enumerate(shape) if keep or i not in axes
    )
    signature = signature_of(kernel, (code, dtypes.int32._code), (("keep_dims", keep),))
    return signature, _axes_operand(axes)._handle, (result,)


def _one_op_for_floats(kernel: str) -> Callable[[Function], Function]:
    """Adds a fast path to a reduction, for the calls that are sure to be the single op `kernel`."""

    def decorate(general: Any) -> Any:
        @wraps(general)
        def fast(x: Any, /, *args: Any, **kwargs: Any) -> Any:
            if isinstance(x, Tensor) and len(args) < 2 and _FAST_KEYWORDS.issuperset(kwargs):
                handle, axis = x._handle, args[0] if args else kwargs.get("axis")
                shape, keep = handle.shape, kwargs.get("keepdims", False)
                is_usual = handle.dtype._code in _FAST_DTYPES and not (
                    x._permuted or (args and "axis" in kwargs)
                )
                if is_usual and shape and builtins.all(shape) and type(keep) is bool:
                    axis = None if axis is None else integers(general.__name__, "axis", axis)
                    signature, axes, shapes = _plan(
                        general.__name__, kernel, handle.dtype._code, shape, axis, keep
                    )
                    return wrap(dispatch(signature, (handle, axes), shapes)[0])
            return general(x, *args, **kwargs)

        return fast

    return decorate


def reduced_count(name: str, x: Tensor, axis: Axes | None) -> Size:
    """Returns how many elements go into each result of a reduction along `axis`."""
    if axis is None:
        return element_count(x)
    dims = sizes(x)
    return math.prod(dims[each] for each in read_axes(name, axis, x.ndim))


def total_dtype(name: str, x: Tensor, dtype: Any) -> DType:
    """Returns the dtype of a sum or a product: the one given, or else NumPy's default."""
    check_numeric(name, x.dtype)
    if dtype is not None:
        check_numeric(name, as_dtype(dtype))
        return as_dtype(dtype)
    wide = {"bool": dtypes.int64, "int": dtypes.int64, "uint": dtypes.uint64}
    return wide.get(x.dtype._kind, x.dtype)


def _for_accumulating(x: Tensor, dtype: DType) -> Tensor:
    """Casts `x` to `dtype`, and then widens it if that is boolean or a 16-bit float."""
    return cast(cast(x, dtype), dtypes.int64) if dtype is dtypes.bool else widened(cast(x, dtype))


def _sum_of(
    name: str, terms: Callable[[Tensor], Tensor], x: Tensor, axis: Axes | None, keepdims: bool
) -> Tensor:
    """Sums `terms(x)`, which are in a wider dtype, in pieces if they would take much memory."""
    over_rows = known_shape(x) is None or 0 in read_axes(name, axis, x.ndim)
    return pieces.summed(
        lambda part: _reduce(name, "Sum", terms(part), axis, keepdims), x, over_rows=over_rows
    )


@_one_op_for_floats("Sum")
@composite
def sum(
    x: Tensor, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the sum along `axis`, or of all elements. Narrow integers sum in 64 bits."""
    x = as_tensor(x)
    wanted = total_dtype("sum", x, dtype)
    if wanted is x.dtype and wanted.itemsize >= 4:  # It needs no temporary.
        return _reduce("sum", "Sum", x, axis, keepdims)
    return cast(
        _sum_of("sum", lambda part: _for_accumulating(part, wanted), x, axis, keepdims), wanted
    )


@composite
def prod(
    x: Tensor, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the product along `axis`, or of all elements. Narrow integers multiply in 64 bits."""
    x = as_tensor(x)
    wanted = total_dtype("prod", x, dtype)
    return cast(_reduce("prod", "Prod", _for_accumulating(x, wanted), axis, keepdims), wanted)


@_one_op_for_floats("Mean")
@composite
def mean(
    x: Tensor, /, axis: Axes | None = None, dtype: Any = None, *, keepdims: bool = False
) -> Tensor:
    """Returns the mean along `axis`, or of all elements. The mean of integers is a float."""
    x = as_tensor(x)
    x = x if dtype is None else cast(x, as_dtype(dtype))
    if x.dtype._kind in ("bool", "int", "uint") and not is_partly_unknown(known_shape(x)):
        total = _sum_of("mean", lambda part: cast(part, dtypes.float64), x, axis, keepdims)
        return cast(total / reduced_count("mean", x, axis), context_of(x).default_float)
    x, wanted = for_statistics("mean", x)
    return cast(_reduce("mean", "Mean", x, axis, keepdims), wanted)


def _squared(x: Tensor) -> Tensor:
    return elementwise.square(abs(x) if x.dtype._kind == "complex" else x)


def _variance(
    name: str, x: Tensor, axis: Axes | None, correction: float, ddof: float, keepdims: bool
) -> Tensor:
    """Implements "var" or "std", as `name` says."""
    if correction and ddof:
        raise InvalidArgumentError(f"{name}: correction and ddof are one argument; give either")
    given = as_tensor(x)
    # Each pass widens the input anew and keeps nothing of it, so that a worker can fuse the pass.
    x, wanted = for_statistics(name, given)
    middle = _reduce(name, "Mean", x, axis, keepdims=True)
    x = for_statistics(name, given)[0] - middle
    error = _reduce(name, "Mean", x, axis, keepdims)
    if pieces.is_on_mesh(given):  # The workers' exchange ends a pass, so keep nothing across it.
        x = given
        x = for_statistics(name, x)[0] - middle
    result = _reduce(name, "Mean", _squared(x), axis, keepdims)
    x = given  # Frees the deviations.
    # The mean was rounded, which adds the square of its error. Without this, equal values would
    # not always have a variance of 0.
    excess = _squared(error)
    excess = select(excess < math.inf, op("StopGradient", excess, shape=known_shape(excess)), 0)
    result = elementwise.maximum(result - excess, 0)
    if correction or ddof:
        size = reduced_count(name, x, axis)
        size = cast(size, result.dtype) if isinstance(size, Tensor) else size
        freedom = size - float(correction or ddof)
        maximum = elementwise.maximum if isinstance(freedom, Tensor) else builtins.max
        result = result * size / maximum(freedom, 0)
    return cast(corners.root(result) if name == "std" else result, real_of(wanted))


@composite
def var(
    x: Tensor,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:
    """Returns the variance, divided by the count less `correction` (which NumPy calls `ddof`)."""
    return _variance("var", x, axis, correction, ddof, keepdims)


@composite
def std(
    x: Tensor,
    /,
    axis: Axes | None = None,
    *,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:
    """Returns the standard deviation, which is the square root of `var`."""
    return _variance("std", x, axis, correction, ddof, keepdims)


def _checked_for_extreme(name: str, x: Tensor, axis: Axes | None) -> Tensor:
    """Returns `x`, checked for being real and having at least one element along `axis`."""
    check_numeric(name, x.dtype, real=True)
    shape = known_shape(x)
    reduced = [] if shape is None else [shape[each] for each in read_axes(name, axis, len(shape))]
    if 0 in reduced:
        raise InvalidArgumentError(
            f"{name}: there is no element along axis {axis} of shape {shape}"
        )
    if None in reduced:  # The kernel would give an infinity.
        return require(x, reduced_count(name, x, axis) > 0, f"{name}: there is no element")
    return x


@_one_op_for_floats("Max")
@composite
def max(x: Tensor, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the largest element along `axis`, or of all. It is NaN if any is."""
    x = _checked_for_extreme("max", as_tensor(x), axis)
    return _reduce("max", "Any" if x.dtype is dtypes.bool else "Max", x, axis, keepdims)


@_one_op_for_floats("Min")
@composite
def min(x: Tensor, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the smallest element along `axis`, or of all. It is NaN if any is."""
    x = _checked_for_extreme("min", as_tensor(x), axis)
    return _reduce("min", "All" if x.dtype is dtypes.bool else "Min", x, axis, keepdims)


def max_or_zero(x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    """Returns the largest of floats that are not negative, or 0 if there are none."""
    return elementwise.maximum(_reduce("max", "Max", x, axis, keepdims), 0)


def _index_of_extreme(
    name: str, kernel: str, x: Tensor, axis: int | None, keepdims: bool
) -> Tensor:
    """Implements `argmax` and `argmin`."""
    x = _checked_for_extreme(name, as_tensor(x), axis)
    if axis is None:
        position = _index_of_extreme(name, kernel, flattened(x), 0, False)
        return reshaped(position, [1] * x.ndim) if keepdims else position
    shape = known_shape(x)
    if shape is not None:
        axis = read_axis(name, axis, len(shape))
        shape = shape[:axis] + shape[axis + 1 :]
    if len(shape or ()) >= _MAX_ARG_RANK:
        dims = sizes(x)
        x = reshaped(x, [math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])])
        position = reshaped(
            _index_of_extreme(name, kernel, x, 1, False), dims[:axis] + dims[axis + 1 :]
        )
    elif x.dtype._kind == "float":
        # The kernel passes over NaNs, and over infinities that equal its starting value.
        best = _reduce(name, kernel.removeprefix("Arg"), x, axis, keepdims=True)
        position = op("ArgMax", (x == best) | elementwise.isnan(x), ints(axis), shape=shape)
    else:
        position = op(kernel, x, ints(axis), shape=shape)
    return with_axis(position, axis) if keepdims else position


@composite
def argmax(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the index of the first largest element, along `axis` or in the flattened tensor."""
    return _index_of_extreme("argmax", "ArgMax", x, axis, keepdims)


@composite
def argmin(x: Tensor, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns the index of the first smallest element, along `axis` or in the flattened tensor."""
    return _index_of_extreme("argmin", "ArgMin", x, axis, keepdims)


def _as_bool(name: str, x: Tensor) -> Tensor:
    x = as_tensor(x)
    check_numeric(name, x.dtype)
    return cast(x, dtypes.bool)


@composite
def all(x: Tensor, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns whether every element is true, along `axis` or overall."""
    return _reduce("all", "All", _as_bool("all", x), axis, keepdims)


@composite
def any(x: Tensor, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns whether some element is true, along `axis` or overall."""
    return _reduce("any", "Any", _as_bool("any", x), axis, keepdims)


@composite
def count_nonzero(x: Tensor, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Counts the elements that are not zero, along `axis` or overall."""

    def flags(part: Tensor) -> Tensor:
        return cast(_as_bool("count_nonzero", part), dtypes.int64)

    return _sum_of("count_nonzero", flags, as_tensor(x), axis, keepdims)


def _cumulative(
    name: str, kernel: str, x: Tensor, axis: int | None, dtype: Any, include_initial: bool
) -> Tensor:
    """Implements the running sums and products."""
    x = as_tensor(x)
    wanted = total_dtype(name, x, dtype)
    if axis is None and x.ndim > 1:
        raise InvalidArgumentError(f"{name}: needs an axis for shape {known_shape(x)}")
    x = _for_accumulating(flattened(x) if axis is None else x, wanted)
    axis = read_axis(name, axis or 0, x.ndim)
    if kernel == "Cumprod":
        result = corners.running_product(x, ints(axis))
    else:
        result = op(kernel, x, ints(axis), shape=known_shape(x))
    if include_initial:
        dims = sizes(x)
        dims[axis] = 1
        initial = 1 if kernel == "Cumprod" else 0
        result = concat([filled(dims, initial, x.dtype), result], axis)
    return cast(result, wanted)


@composite
def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Returns the running sum along `axis`. `include_initial` puts a 0 first."""
    return _cumulative("cumulative_sum", "Cumsum", x, axis, dtype, include_initial)


@composite
def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Returns the running product along `axis`. `include_initial` puts a 1 first."""
    return _cumulative("cumulative_prod", "Cumprod", x, axis, dtype, include_initial)


@composite
def cumsum(x: Tensor, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """Returns the running sum along `axis`, or of the flattened tensor."""
    x = flattened(as_tensor(x)) if axis is None else x
    return _cumulative("cumsum", "Cumsum", x, axis, dtype, False)


@composite
def diff(
    x: Tensor, /, n: int = 1, axis: int = -1, *, prepend: Any = None, append: Any = None
) -> Tensor:
    """Returns the differences of neighbours along `axis`, taken `n` times."""
    x = as_tensor(x)
    axis = read_axis("diff", axis, x.ndim)

    def margin(value: Any) -> Tensor:
        is_typed = isinstance(value, Tensor) or context_of(x).has_numpy_dtypes
        tensor = as_tensor(value) if is_typed else promoted("diff", x, value)[1]
        if tensor.ndim:
            return tensor
        dims = sizes(x)
        dims[axis] = 1
        return expanded(tensor, dims)

    x = concat([margin(each) for each in (prepend, x, append) if each is not None], axis)
    for _ in range(count("diff", "n", n)):
        later, earlier = along(x, axis, 1), along(x, axis, None, -1)
        x = later != earlier if x.dtype is dtypes.bool else later - earlier
    return x


__all__ = ["count_nonzero", "diff"]
