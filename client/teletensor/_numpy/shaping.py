"""Reshapes, flips and splits, most of which are views."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor._array import (
    joining,
    rearranging,
    reductions,
)
from teletensor._array.creation import Dimensions
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.layouts import layout_of
from teletensor._array.rules.ops import (
    composite,
)
from teletensor._array.rules.shapes import (
    Axes,
    integer,
    integers,
    read_axes,
    read_axis,
    read_shape,
)
from teletensor._array.rules.sizes import (
    iota,
    moved,
    with_axis,
)
from teletensor._array.slicing import along, gathered
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    check_choice,
    on_host,
    one_or_all,
    unsupported,
)
from teletensor._wire.errors import (
    InvalidArgumentError,
)


def _reads_by_columns(name: str, x: Tensor, order: str | None) -> bool:
    """Returns whether `order` takes the elements with the first axis changing fastest."""
    check_choice(name, "order", order, ("C", "F", "A", None))
    layout = layout_of(x) if order == "A" else None
    return order == "F" or (layout is not None and layout.flags.fnc)


def reshape(
    x: Any, /, shape: Dimensions, *, copy: bool | None = None, order: str | None = "C"
) -> Tensor:
    """Returns the same elements in another shape. One dimension may be -1.

    It is a view wherever NumPy's is. `copy=True` never gives one, and `copy=False` insists. With
    `order="F"` the elements are read and placed with the first axis changing fastest.
    """
    if order == "C" or not _reads_by_columns("reshape", x := as_tensor(x), order):
        return rearranging.reshape(x, shape, copy=copy)
    dims = integers("reshape", "a dimension", shape)
    return rearranging.reshape(x.T, dims[::-1], copy=copy).T


def ravel(x: Any, /, order: str | None = "C") -> Tensor:
    """Flattens `x`. It gives a view if the elements are contiguous in NumPy, or else a copy."""
    x = as_tensor(x)
    if order == "K" and (layout := layout_of(x)) is not None:
        slowest_first = np.argsort(-np.abs(layout.strides), kind="stable").tolist()
        return rearranging.ravel(rearranging.transpose(x, slowest_first))
    by_columns = order not in ("C", "K") and _reads_by_columns("ravel", x, order)
    return rearranging.ravel(x.T if by_columns else x)


def atleast_1d(*arys: Any) -> Any:
    """Returns a view of each tensor with at least one axis."""
    return one_or_all(lambda x: x if x.ndim else x[None], arys)


def atleast_2d(*arys: Any) -> Any:
    """Returns a view of each tensor with at least two axes. A vector becomes a row."""
    return one_or_all(lambda x: x if x.ndim > 1 else x[(None,) * (2 - x.ndim)], arys)


def atleast_3d(*arys: Any) -> Any:
    """Returns a view of each tensor with at least three axes. A matrix gets a last one."""
    return one_or_all(lambda x: x if x.ndim > 2 else atleast_2d(x)[..., None], arys)


def _of_rank(name: str, a: Any, least: int) -> Tensor:
    if (x := as_tensor(a)).ndim < least:
        raise InvalidArgumentError(f"{name}: needs {least} or more axes, not shape {x.shape}")
    return x


def fliplr(m: Any) -> Tensor:
    """Returns a view with the second axis reversed."""
    return rearranging.flip(_of_rank("fliplr", m, 2), 1)


def flipud(m: Any) -> Tensor:
    """Returns a view with the first axis reversed."""
    return rearranging.flip(_of_rank("flipud", m, 1), 0)


def rot90(m: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """Returns a view that is turned `k` times by 90 degrees, from the first axis to the second."""
    x = _of_rank("rot90", m, 2)
    if len(pair := read_axes("rot90", axes, x.ndim)) != 2:
        raise InvalidArgumentError(f"rot90: needs two axes, not {axes}")
    if (turns := integer("rot90", "k", k) % 4) % 2 == 0:
        return rearranging.flip(x, pair if turns else ())
    return rearranging.swapaxes(rearranging.flip(x, pair[turns == 1]), pair[0], pair[1])


def rollaxis(a: Any, axis: int, start: int = 0) -> Tensor:
    """Returns a view in which `axis` comes just before the axis that is now at `start`."""
    x = as_tensor(a)
    axis = read_axis("rollaxis", axis, x.ndim)
    place = start if start == x.ndim else read_axis("rollaxis", start, x.ndim)
    return rearranging.moveaxis(x, axis, place - (axis < place))


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Returns views of `ary`, cut along `axis` at some indices or into nearly equal sections."""
    x, cuts = as_tensor(ary), on_host(indices_or_sections)
    axis = read_axis("array_split", axis, x.ndim)
    if np.ndim(cuts) == 0:
        if (sections := int(cuts)) < 1:
            raise InvalidArgumentError(f"array_split: needs at least one section, not {sections}")
        each, more = divmod(x.shape[axis], sections)
        cuts = [number * each + min(number, more) for number in range(1, sections)]
    bounds = itertools.pairwise([0, *integers("array_split", "an index", cuts), None])
    return [x[(*[slice(None)] * axis, slice(*pair))] for pair in bounds]


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Returns views of `ary`, cut along `axis` at some indices or into equal sections."""
    x, cuts = as_tensor(ary), on_host(indices_or_sections)
    if np.ndim(cuts) == 0 and cuts and (size := x.shape[read_axis("split", axis, x.ndim)]) % cuts:
        raise InvalidArgumentError(f"split: {size} does not divide into {cuts} equal sections")
    return array_split(x, cuts, axis)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    """Splits along the second axis, or a vector along its only one."""
    x = _of_rank("hsplit", ary, 1)
    return split(x, indices_or_sections, min(x.ndim - 1, 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    """Splits along the first axis."""
    return split(_of_rank("vsplit", ary, 2), indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Tensor]:
    """Splits along the third axis."""
    return split(_of_rank("dsplit", ary, 3), indices_or_sections, 2)


def trim_zeros(filt: Any, trim: str = "fb", axis: Axes | None = None) -> Tensor:
    """Returns a view without the zeros at the front, "f", or the back, "b", of each axis."""
    x, trim = as_tensor(filt), trim.lower()
    check_choice("trim_zeros", "trim", trim, ("fb", "bf", "f", "b"))
    key = [slice(None)] * x.ndim
    for each in read_axes("trim_zeros", axis, x.ndim):
        is_used = reductions.any(x, [other for other in range(x.ndim) if other != each])
        places, size = iota(len(is_used)) + 1, len(is_used)
        stop = int(reductions.max(joining.concat([[0], places * is_used])))
        start = int(reductions.argmax(is_used)) if stop and "f" in trim else 0
        key[each] = slice(start, stop if "b" in trim or not stop else size)
    return x[tuple(key)]


_MOST_SLICES = 64  # A longer window is gathered.


@composite
def sliding_window_view(
    x: Tensor,
    window_shape: Dimensions,
    axis: Axes | None = None,
    *,
    subok: bool = False,
    writeable: bool = False,
) -> Tensor:
    """Returns every window of `x`, with the windows' axes last. Unlike NumPy's, it is a copy."""
    name, x = "sliding_window_view", as_tensor(x)
    if writeable:
        raise unsupported(name, "writeable=True")
    widths = read_shape(name, window_shape)
    axes = [
        read_axis(name, each, x.ndim)
        for each in (range(x.ndim) if axis is None else integers(name, "axis", axis))
    ]
    if len(widths) != len(axes):
        raise InvalidArgumentError(f"{name}: needs a width for each of {len(axes)} axes")
    for each, width in zip(axes, widths, strict=True):
        if (number := x.shape[each] - width + 1) < 1:
            raise InvalidArgumentError(f"{name}: a window of {width} is wider than {x.shape[each]}")
        if 0 < width <= _MOST_SLICES:
            x = joining.stack([along(x, each, start, start + number) for start in range(width)], -1)
        else:
            x = moved(gathered(x, with_axis(iota(number), 1) + iota(width), each), each + 1, -1)
    return x


__all__ = [
    "array_split",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "dsplit",
    "fliplr",
    "flipud",
    "hsplit",
    "ravel",
    "reshape",
    "rollaxis",
    "rot90",
    "sliding_window_view",
    "split",
    "trim_zeros",
    "vsplit",
]
