"""Functions that make a tensor by joining, extending or cutting others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._array import (
    elementwise as ew,
    joining,
    reductions,
    sorting,
)
from teletensor._array.creation import Dimensions
from teletensor._array.destinations import into
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    colocated,
    composite,
)
from teletensor._array.rules.promotion import (
    promote,
)
from teletensor._array.rules.shapes import (
    count,
    read_axis,
    read_shape,
)
from teletensor._array.rules.sizes import (
    expanded,
    filled,
    flattened,
    iota,
    moved,
    reshaped,
    sizes,
)
from teletensor._array.slicing import along, gathered
from teletensor._core.nest import leaves
from teletensor._core.tensor import Tensor, snapshot
from teletensor._numpy.keywords import (
    along_axis,
    check_casting,
    doubles,
    extended,
    has_tensor,
    on_host,
    precise,
    unsupported,
    with_one_axis,
)
from teletensor._numpy.quantiles import median
from teletensor._numpy.shaping import atleast_3d
from teletensor._wire import dtypes
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidIndexError,
    InvalidTypeError,
)


def _joined(
    name: str, join: Callable[[Any], Tensor], arrays: Any, out: Any, dtype: Any, casting: Any
) -> Tensor:
    """Joins tensors with NumPy's keywords. With a dtype, each is cast straight to that."""
    if out is None and dtype is None and casting == "same_kind":
        return join(arrays)
    if out is not None and dtype is not None:
        raise InvalidTypeError(f"{name}: give out or dtype, and not both")
    tensors = list(map(as_tensor, arrays))
    given = dtype if out is None else out.dtype
    wanted = promote(name, *(x.dtype for x in tensors)) if given is None else as_dtype(given)
    for each in tensors:
        check_casting(name, each.dtype, wanted, casting)
    return into(name, out, join([cast(each, wanted) for each in tensors]))


def concat(
    arrays: Sequence[Any],
    /,
    axis: int | None = 0,
    *,
    out: Any = None,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Tensor:
    """Joins tensors along an existing axis. With `axis=None` they are flattened first."""
    return _joined("concat", lambda each: joining.concat(each, axis), arrays, out, dtype, casting)


def stack(
    arrays: Sequence[Any],
    /,
    axis: int = 0,
    *,
    out: Any = None,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return _joined("stack", lambda each: joining.stack(each, axis), arrays, out, dtype, casting)


def hstack(tup: Sequence[Any], *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Joins tensors along their second axis. Vectors and scalars are joined end to end."""
    if casting == "same_kind":
        return joining.hstack(tup, dtype=dtype)
    return _joined("hstack", joining.hstack, tup, None, dtype, casting)


def vstack(tup: Sequence[Any], *, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    """Joins tensors along their first axis. A vector counts as a row."""
    if casting == "same_kind":
        return joining.vstack(tup, dtype=dtype)
    return _joined("vstack", joining.vstack, tup, None, dtype, casting)


@composite
def dstack(tup: Sequence[Any]) -> Tensor:
    """Joins tensors along their third axis."""
    return joining.concat([atleast_3d(each) for each in tup], 2)


def _depth(arrays: Any) -> int:
    """Returns how deep the lists of `block` are nested, which must be the same everywhere."""
    if isinstance(arrays, tuple):
        raise InvalidTypeError("block: arrange the blocks in lists, and not in tuples")
    if not isinstance(arrays, list):
        return 0
    if len(depths := set(map(_depth, arrays))) != 1:
        raise InvalidArgumentError("block: the lists must be equally deep, and not empty")
    return depths.pop() + 1


def block(arrays: Any) -> Tensor:
    """Assembles a tensor from nested lists of blocks. The innermost lists join the last axis."""
    levels = _depth(arrays)
    rank = max(levels, *(getattr(each, "ndim", 0) for each in leaves(arrays)))

    def assembled(part: Any, depth: int) -> Tensor:
        if depth:
            return joining.concat([assembled(each, depth - 1) for each in part], -depth)
        x = as_tensor(part)
        return reshaped(x, [1] * (rank - x.ndim) + sizes(x))

    with colocated("block", *(each for each in leaves(arrays) if isinstance(each, Tensor))):
        return snapshot(assembled(arrays, levels))


@composite
def append(arr: Any, values: Any, axis: int | None = None) -> Tensor:
    """Returns `arr` with `values` after it along `axis`, or with both flattened."""
    return joining.concat([as_tensor(arr), as_tensor(values)], axis)


@composite
def delete(arr: Any, obj: Any, axis: int | None = None) -> Tensor:
    """Returns a copy without the slices along `axis` that the index `obj` names."""
    x, axis = with_one_axis("delete", arr, axis)
    size = x.shape[axis]
    if isinstance(obj, slice) and obj.step in (None, 1) and not has_tensor([obj.start, obj.stop]):
        gone = range(size)[obj]
        return joining.concat(
            [along(x, axis, 0, gone.start), along(x, axis, gone.start + len(gone))], axis
        )
    if type(obj) is int and -size <= obj < size:
        return delete(x, slice(obj % size, obj % size + 1), axis)
    is_kept: Any = filled([size], True, dtypes.bool) if has_tensor(obj) else np.ones(size, bool)
    is_kept[list(obj) if isinstance(obj, tuple) else obj] = False
    return x[(*[slice(None)] * axis, is_kept)]


@composite
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """Returns a copy with `values` before the positions along `axis` that `obj` names."""
    x, axis = with_one_axis("insert", arr, axis)
    size, new = x.shape[axis], cast(precise(values), x.dtype)
    places = np.arange(*obj.indices(size)) if isinstance(obj, slice) else np.asarray(on_host(obj))
    places = places.nonzero()[0] if places.dtype == bool else places
    if places.ndim > 1 or (places.size and places.dtype.kind not in "iu"):
        raise InvalidArgumentError(
            "insert: obj must be an integer, a slice or a vector of integers"
        )
    if np.any((places < -size) | (places > size)):
        raise InvalidIndexError(f"insert: an index is out of range for an axis of {size}")
    number = places.size
    if number == 1:  # All the values go there.
        new = reshaped(new, [1] * (x.ndim - new.ndim) + sizes(new))
        new = moved(new, 0, axis) if places.ndim == 0 else new
        number = new.shape[axis]
    new = expanded(new, [*x.shape[:axis], number, *x.shape[axis + 1 :]])
    places = np.where(places < 0, places + size, places).astype(np.int64).ravel()
    if len(places) == 1:
        place = int(places[0])
        return joining.concat([along(x, axis, 0, place), new, along(x, axis, place)], axis)
    # Each new slice sorts just before the old one at its place.
    order = sorting.argsort(joining.concat([places, iota(size)]))
    return gathered(joining.concat([new, x], axis), order, axis)


@composite
def resize(a: Any, new_shape: Dimensions) -> Tensor:
    """Returns a tensor of this shape, filled with the elements of `a` over and over."""
    x, dims = flattened(as_tensor(a)), read_shape("resize", new_shape)
    if not x.size:
        return filled(dims, 0, x.dtype)
    return reshaped(gathered(x, iota(math.prod(dims)) % x.size, 0), dims)


def _statistic(x: Tensor, axis: int, mode: str, length: Any, is_after: bool) -> Tensor:
    """Returns the statistic `mode` of the `length` elements at one end of `axis`."""
    if length is not None:
        x = (
            along(x, axis, max(x.shape[axis] - int(length), 0))
            if is_after
            else along(x, axis, 0, int(length))
        )
    functions: Any = {
        "maximum": reductions.max,
        "minimum": reductions.min,
        "mean": reductions.mean,
        "median": median,
    }
    value: Tensor = functions[mode](x, axis, keepdims=True)
    return cast(ew.round(value) if x.dtype._kind in ("int", "uint") else value, x.dtype)


def _margin(x: Tensor, axis: int, mode: str, width: int, setting: Any, is_after: bool) -> Tensor:
    """Makes the margin at one end of `axis`, for the modes that compute its values."""
    dims = [*x.shape[:axis], width, *x.shape[axis + 1 :]]
    if not width:
        return along(x, axis, 0, 0)
    if mode != "linear_ramp":
        return expanded(_statistic(x, axis, mode, setting, is_after), dims)
    edge = doubles(along(x, axis, -1) if is_after else along(x, axis, 0, 1))
    steps = along_axis(width - 1 - iota(width) if is_after else iota(width), axis, x.ndim)
    ramp = steps * ((edge - setting) / width) + setting
    return cast(ew.floor(ramp) if x.dtype._kind in ("int", "uint") else ramp, x.dtype)


_COMPUTED_MODES = ("linear_ramp", "maximum", "minimum", "mean", "median")


def pad(
    x: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    constant_values: Any = 0,
    end_values: Any = 0,
    stat_length: Any = None,
    reflect_type: str = "even",
) -> Tensor:
    """Adds margins to `x`, as `numpy.pad` does, in any of its modes but a function.

    `pad_width` and the values are one number, a (before, after) pair, or a pair for each axis.
    """
    x, pad_width, constant_values = as_tensor(x), on_host(pad_width), on_host(constant_values)
    if callable(mode) or reflect_type != "even":
        raise unsupported(
            "pad", "a function as the mode" if callable(mode) else "an odd reflection"
        )
    if isinstance(pad_width, dict):
        given = {read_axis("pad", axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(x.ndim)]
    if mode not in _COMPUTED_MODES:
        return joining.pad(
            x, pad_width, "constant" if mode == "empty" else mode, constant_values=constant_values
        )
    given_settings = on_host(end_values if mode == "linear_ramp" else stat_length)
    widths, settings = (
        joining.pair_per_axis(each, x.ndim).tolist() for each in (pad_width, given_settings)
    )
    with colocated("pad", x):
        for axis in range(x.ndim):
            before, after = (
                _margin(
                    x,
                    axis,
                    mode,
                    count("pad", "a width", widths[axis][end]),
                    settings[axis][end],
                    bool(end),
                )
                for end in (0, 1)
            )
            x = joining.concat([before, x, after], axis)
        return snapshot(x)


broadcast_arrays = extended(joining.broadcast_arrays, subok=(False, True))
broadcast_to = extended(joining.broadcast_to, subok=(False, True))
concatenate = concat


__all__ = [
    "append",
    "block",
    "broadcast_arrays",
    "broadcast_to",
    "concat",
    "concatenate",
    "delete",
    "dstack",
    "hstack",
    "insert",
    "pad",
    "resize",
    "stack",
    "vstack",
]
