"""Functions that pick elements by positions and conditions, or write to them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor._array import (
    creation,
    elementwise as ew,
    indexing,
    joining,
    rearranging,
    reductions,
    sorting,
)
from teletensor._array.creation import Dimensions
from teletensor._array.destinations import into
from teletensor._array.rules import broadcasting
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    colocated,
    composite,
    require,
)
from teletensor._array.rules.promotion import (
    is_scalar,
    promoted,
)
from teletensor._array.rules.shapes import (
    read_axis,
    read_shape,
)
from teletensor._array.rules.sizes import (
    common_sizes,
    expanded,
    flattened,
    iota,
    larger,
    reshaped,
    scalar,
    sizes,
)
from teletensor._array.slicing import along, gathered
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    along_axis,
    check_casting,
    check_choice,
    is_inexact,
    precise,
    unsupported,
    with_one_axis,
)
from teletensor._numpy.shaping import atleast_1d
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)


def _within(name: str, indices: Any, size: Any, mode: str | None) -> Tensor:
    """Returns indices as `int64`, wrapped or clipped to an axis of `size` if `mode` says so."""
    check_choice(name, "mode", mode, ("raise", "wrap", "clip", None))
    places = as_tensor(indices)
    if is_inexact(places) and places.size:
        raise InvalidTypeError(f"{name}: indices must be integers, not {places.dtype}")
    places = cast(places, dtypes.int64)
    if mode == "wrap":
        return ew.remainder(places, larger(size, 1))
    return ew.maximum(ew.minimum(places, size - 1), 0) if mode == "clip" else places


def _checked(name: str, places: Tensor, size: Any) -> Tensor:
    return require(places, (places >= 0) & (places < size), f"{name}: an index is out of range")


def take(
    x: Any, indices: Any, /, axis: int | None = None, *, out: Any = None, mode: str | None = "raise"
) -> Tensor:
    """Returns the elements at `indices` along `axis`, or of the flattened tensor.

    With `mode` "wrap" or "clip", an index that is out of range is moved into it.
    """
    if mode != "raise":
        x, axis = with_one_axis("take", x, axis)
        indices = _within("take", indices, sizes(x)[axis], mode)
    return into("take", out, indexing.take(x, indices, axis))


def take_along_axis(x: Any, indices: Any, /, axis: int | None = -1) -> Tensor:
    """Returns, for each position of `indices`, the element of `x` that it names along `axis`."""
    if axis is None:
        x, axis = flattened(as_tensor(x)), 0
    return indexing.take_along_axis(x, indices, axis)


@composite
def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
    """Returns, at each position, the element of the choice that `a` numbers there."""
    options = promoted("choose", *choices)
    numbers = _checked("choose", _within("choose", a, len(options), mode), len(options))
    result = expanded(options[0], common_sizes("choose", [numbers, *options]))
    for number, option in enumerate(options):
        result = broadcasting.select(numbers == number, option, result)
    return into("choose", out, result)


@composite
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tensor:
    """Returns, at each position, the choice of the first condition that holds, or `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InvalidArgumentError("select: needs as many choices as conditions, and at least one")
    *options, result = promoted("select", *choicelist, default)
    for condition, option in list(zip(map(as_tensor, condlist), options, strict=True))[::-1]:
        if condition.dtype is not dtypes.bool:
            raise InvalidTypeError(f"select: a condition must be boolean, not {condition.dtype}")
        result = ew.where(condition, option, result)
    return result


def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Tensor:
    """Applies each function, or number, where its condition holds. One more is for the rest."""
    x = as_tensor(x)
    is_single = isinstance(condlist, Tensor | np.ndarray) and condlist.ndim == x.ndim
    masks = [
        cast(as_tensor(each), dtypes.bool)
        for each in ([condlist] if is_single or is_scalar(condlist) else condlist)
    ]
    if len(funclist) == len(masks) + 1:
        masks.append(~reductions.any(joining.stack(masks), 0))
    if len(funclist) != len(masks):
        raise InvalidArgumentError("piecewise: needs a function for each condition, or one more")
    result = creation.zeros_like(x)
    for mask, function in zip(masks, funclist, strict=True):
        result[mask] = function(x[mask], *args, **kw) if callable(function) else function
    return result


@composite
def flatnonzero(a: Any) -> Tensor:
    """Returns the indices, in the flattened tensor, of the elements that are not zero."""
    return sorting.nonzero(flattened(as_tensor(a)))[0]


@composite
def argwhere(a: Any) -> Tensor:
    """Returns a row of indices for each element that is not zero."""
    x = as_tensor(a)
    return along(joining.stack(sorting.nonzero(atleast_1d(x)), 1), 1, 0, x.ndim)


@composite
def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Tensor:
    """Returns the slices along `axis` for which the vector `condition` is true."""
    if (mask := as_tensor(condition)).ndim != 1:
        raise InvalidArgumentError(f"compress: the condition must be a vector, not {mask.shape}")
    return into("compress", out, indexing.take(a, flatnonzero(mask), axis))


@composite
def extract(condition: Any, arr: Any) -> Tensor:
    """Returns the elements for which `condition` is true, with both flattened."""
    return indexing.take(arr, flatnonzero(condition))


def _target(name: str, a: Any) -> Tensor:
    if not isinstance(a, Tensor):
        raise unsupported(name, "writing to an array that is not a tensor")
    return a


def _in_turn(name: str, values: Any, numbers: Tensor, dtype: DType) -> Tensor:
    """Returns the flattened `values` at these `numbers`, which start over at their end."""
    if not (source := cast(flattened(precise(values)), dtype)).size:
        return require(cast(numbers, dtype), numbers < 0, f"{name}: there are no values to write")
    return gathered(source, numbers % source.size, 0)


def _flat_mask(name: str, x: Tensor, mask: Any) -> Tensor:
    if (flags := cast(as_tensor(mask), dtypes.bool)).size != x.size:
        raise InvalidArgumentError(f"{name}: the mask has {flags.size} elements, not {x.size}")
    return flattened(flags)


def put(a: Tensor, ind: Any, v: Any, mode: str = "raise") -> None:
    """Writes the values `v` at the positions `ind` of the flattened tensor."""
    with colocated("put", x := _target("put", a)):
        places = flattened(_within("put", ind, x.size, mode))
        values = _in_turn("put", v, iota(sizes(places)[0]), x.dtype)
        if x.ndim == 1:
            x[places] = values
            return
        flat = rearranging.reshape(x, -1, copy=True)
        flat[places] = values
        x[...] = reshaped(flat, x.shape)


def putmask(a: Tensor, /, mask: Any, values: Any) -> None:
    """Where `mask` is true, writes the element of `values` that has the same flat position."""
    with colocated("putmask", x := _target("putmask", a)):
        new = _in_turn("putmask", values, iota(x.size), x.dtype)
        x[...] = reshaped(ew.where(_flat_mask("putmask", x, mask), new, flattened(x)), x.shape)


def place(arr: Tensor, mask: Any, vals: Any) -> None:
    """Writes the first of `vals` where `mask` is first true, the second next, and so on."""
    with colocated("place", x := _target("place", arr)):
        flags = _flat_mask("place", x, mask)
        new = _in_turn("place", vals, reductions.cumsum(flags) - 1, x.dtype)
        x[...] = reshaped(ew.where(flags, new, flattened(x)), x.shape)


def put_along_axis(arr: Tensor, indices: Any, values: Any, axis: int | None) -> None:
    """Writes `values` at the positions that `take_along_axis` would read."""
    x, places = _target("put_along_axis", arr), as_tensor(indices)
    if places.ndim != (1 if axis is None else x.ndim):
        raise InvalidArgumentError(f"put_along_axis: ranks differ: {x.shape} and {places.shape}")
    if axis is None:
        put(x, places, joining.broadcast_to(precise(values), places.shape))
        return
    with colocated("put_along_axis", x):
        key = [along_axis(iota(size), each, x.ndim) for each, size in enumerate(sizes(x))]
        key[read_axis("put_along_axis", axis, x.ndim)] = places
        x[tuple(key)] = values


def copyto(dst: Tensor, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    """Writes `src`, which is broadcast, to the elements of `dst` for which `where` is true."""
    x = _target("copyto", dst)
    source = promoted("copyto", x, src)[1] if type(src) in (int, float, complex) else as_tensor(src)
    check_casting("copyto", source.dtype, x.dtype, casting)
    x[...] = source if where is True else ew.where(where, cast(source, x.dtype), x)


def ix_(*args: Any) -> tuple[Tensor, ...]:
    """Returns vectors of indices, or masks' positions, shaped to index every combination."""
    vectors = [as_tensor(each) for each in args]
    if any(each.ndim != 1 for each in vectors):
        raise InvalidArgumentError("ix_: needs vectors")
    vectors = [
        flatnonzero(x) if x.dtype is dtypes.bool else x if x.size else cast(x, dtypes.int64)
        for x in vectors
    ]
    return tuple(
        x[(*[None] * n, slice(None), *[None] * (len(args) - n - 1))] for n, x in enumerate(vectors)
    )


def _strides(name: str, dims: Sequence[int], order: str) -> list[int]:
    check_choice(name, "order", order, ("C", "F"))
    return [math.prod(dims[n + 1 :] if order == "C" else dims[:n]) for n in range(len(dims))]


@composite
def ravel_multi_index(
    multi_index: Any, dims: Dimensions, mode: Any = "raise", order: str = "C"
) -> Tensor:
    """Returns the flat positions, in a tensor of shape `dims`, of an index for each axis."""
    name, shape = "ravel_multi_index", read_shape("ravel_multi_index", dims)
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(shape):
        raise InvalidArgumentError(
            f"{name}: needs an index and a mode for each of {len(shape)} axes"
        )
    flat = scalar(0)
    for index, size, its, stride in zip(
        multi_index, shape, modes, _strides(name, shape, order), strict=True
    ):
        flat = flat + _checked(name, _within(name, index, size, its), size) * stride
    return flat


@composite
def unravel_index(indices: Any, shape: Dimensions, order: str = "C") -> tuple[Tensor, ...]:
    """Returns an index for each axis of a tensor of `shape`, for some flat positions."""
    name, dims = "unravel_index", read_shape("unravel_index", shape)
    flat = _checked(name, _within(name, indices, 0, "raise"), math.prod(dims))
    return tuple(
        flat // max(stride, 1) % max(size, 1)
        for stride, size in zip(_strides(name, dims, order), dims, strict=True)
    )


__all__ = [
    "argwhere",
    "choose",
    "compress",
    "copyto",
    "extract",
    "flatnonzero",
    "ix_",
    "piecewise",
    "place",
    "put",
    "put_along_axis",
    "putmask",
    "ravel_multi_index",
    "select",
    "take",
    "take_along_axis",
    "unravel_index",
]
