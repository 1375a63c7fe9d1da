"""Splits a NumPy index in two: what to read from a file, and what to pick from that."""

import operator
from typing import Any

import numpy as np

from teletensor._core.tensor import Tensor
from teletensor._formats.selections import Axis
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidIndexError


def split_key(key: Any, shape: tuple[int, ...]) -> tuple[tuple[Axis, ...], tuple[Any, ...] | None]:
    """Returns the positions to read along each axis, and a key for that, if it needs one."""
    items = [_item(each) for each in (key if isinstance(key, tuple) else (key,))]
    if sum(each is ... for each in items) > 1:
        raise InvalidIndexError("an index can have only one ellipsis")
    if (used := sum(map(_axes_used, items))) > len(shape):
        raise InvalidIndexError(f"{used} indices are too many for an array of shape {shape}")
    if not any(each is ... for each in items):
        items.append(...)
    # Beside an array, an integer decides where the array's dimensions go, so it stays in the key.
    has_array = any(isinstance(each, np.ndarray) for each in items)
    axes: list[Axis] = []
    rest: list[Any] = []
    for item in items:
        sizes = shape[len(axes) :]
        if item is ...:
            axes += map(range, sizes[: len(shape) - used])
            rest.append(...)
        elif not _axes_used(item):
            rest.append(item if item is None else bool(item))
        elif isinstance(item, slice):
            axes.append(range(sizes[0])[item])
            rest.append(slice(None))
        elif isinstance(item, int) and not has_array:
            axes.append(int(_from_start(np.array(item), len(axes), sizes[0])))
        else:
            for positions in _positions(np.asarray(item), sizes):
                checked = _from_start(positions, len(axes), shape[len(axes)])
                distinct, places = np.unique(checked, return_inverse=True)
                axes.append(distinct)
                rest.append(places.reshape(checked.shape))
    return tuple(axes), None if _changes_nothing(rest) else tuple(rest)


def _item(item: Any) -> Any:
    """Returns one of a key's items as None, an ellipsis, a slice, an `int` or an array."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    array = item.numpy() if isinstance(item, Tensor) else np.asarray(item)
    if array.dtype.kind not in "biu" and (array.size or hasattr(item, "dtype")):
        raise InvalidIndexError(f"an index is made of integers, slices and masks, not {item!r:.60}")
    return operator.index(array) if array.ndim == 0 and array.dtype != bool else array


def _axes_used(item: Any) -> int:
    if isinstance(item, np.ndarray) and item.dtype == bool:
        return item.ndim
    return 0 if item is None or item is ... else 1


def _positions(item: Array, sizes: tuple[int, ...]) -> tuple[Array, ...]:
    """Returns an array of positions for each axis that an array or a mask takes."""
    if item.dtype != bool:
        return (item,)
    if item.shape != sizes[: item.ndim]:
        raise InvalidIndexError(f"a mask of shape {item.shape} does not fit {sizes[: item.ndim]}")
    return item.nonzero()


def _from_start(positions: Array, axis: int, size: int) -> Array:
    """Checks positions, and counts those that are negative from the start."""
    if (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise InvalidIndexError(
            f"index {outside[0]} is out of range for axis {axis} of size {size}"
        )
    return positions.astype(np.int64) % max(size, 1)


def _changes_nothing(key: list[Any]) -> bool:
    """Whether a key keeps a tensor as it is. An array in it has every position of its axis."""
    picks = [each for each in key if each is not ... and not isinstance(each, slice)]
    if len(picks) != 1 or not isinstance(picks[0], np.ndarray):
        return not picks
    return picks[0].ndim == 1 and bool(np.all(picks[0][1:] > picks[0][:-1]))
