"""Encodes a basic key for a known shape as a *box*: a flat list of integers that an op can carry.

A box has a start, a stop and a step for each item of the key, and leaves out trailing axes that
are whole. With a step of 0, the item is the integer `start`, or a new axis if `stop` is 1. A
slice's bounds are within its axis, except that a backward one may stop at -1.

One box of another is again a box, so a view of a view is still a single op.
"""

from typing import Any

import numpy as np

from teletensor._array.slicing import BasicKey, Span

Box = list[int]

_BOUNDS = {int, type(None), np.int64, np.int32}
_INTEGERS = {np.int64, np.int32}
_NEW_AXIS = (0, 1, 0)
_NOTHING = (0, 0, 1)


def read_box(shape: Any, key: Any) -> tuple[Box, tuple[int, ...]] | None:
    """Returns the box and the shape of `x[key]`, or None if the key is not basic, or is wrong."""
    box: Box = []
    result: list[int] = []
    axis = 0
    try:
        for item in key if type(key) is tuple else (key,):
            kind = type(item)
            if kind is slice:
                # A tensor among them would be fetched.
                if type(item.start) not in _BOUNDS or type(item.stop) not in _BOUNDS:
                    return None
                if type(item.step) not in _BOUNDS:
                    return None
                start, stop, step = bounds = item.indices(shape[axis])
                length = stop - start if step == 1 else len(range(start, stop, step))
                result.append(length if length > 0 else 0)
                if length <= 1:  # Its step, which may be huge, does not matter.
                    bounds = (start, start + 1, 1) if length == 1 else _NOTHING
                box += bounds
            elif kind is int or kind in _INTEGERS:
                size = shape[axis]
                if not -size <= item < size:
                    return None
                box += (int(item) % size, 0, 0)
            elif item is None:
                box += _NEW_AXIS
                result.append(1)
                continue
            elif item is ...:
                if (skipped := _axes_skipped(shape, key)) < 0:
                    return None
                for size in shape[axis : axis + skipped]:
                    box += (0, size, 1)
                    result.append(size)
                axis += skipped
                continue
            else:
                return None
            axis += 1
    except (IndexError, ValueError):  # Too many indices, or a step of 0.
        return None
    return box, (*result, *shape[axis:])


def _axes_skipped(shape: Any, key: Any) -> int:
    """Returns how many axes the key's ellipsis stands for. It is negative if the key is wrong."""
    items = key if type(key) is tuple else (key,)
    if sum([item is ... for item in items]) > 1:
        return -1
    return len(shape) - sum([item is not None for item in items]) + 1


def _items(box: Box) -> list[tuple[int, ...]]:
    """Splits a box into a start, a stop and a step for each item."""
    return [tuple(box[at : at + 3]) for at in range(0, len(box), 3)]


def within(outer: Box, inner: Box) -> Box | None:
    """Returns the box of `x[outer][inner]`.

    An empty slice of a new axis has none, and gives None.
    """
    box: Box = []
    rest = _items(inner)[::-1]
    for item in _items(outer):
        outer_start, outer_stop, outer_step = item
        is_integer = not outer_step and not outer_stop
        while rest and rest[-1] == _NEW_AXIS and not is_integer:
            box += rest.pop()
        if is_integer or not rest:
            box += item
            continue
        start, stop, step = rest.pop()
        if item == _NEW_AXIS:
            if step and start == stop:
                return None
            if step:  # An integer would drop the new axis again.
                box += _NEW_AXIS
        elif not step:
            box += (outer_start + start * outer_step, 0, 0)
        elif start == stop:
            box += _NOTHING
        else:
            first, stride = outer_start + start * outer_step, step * outer_step
            last = first + (len(range(start, stop, step)) - 1) * stride
            if first == last:
                box += (first, first + 1, 1)
            else:
                box += (first, last + 1 if stride > 0 else last - 1, stride)
    for item in reversed(rest):
        box += item
    return box


def as_key(box: Box) -> BasicKey:
    """Converts a box back to a key, for a device that has only TensorFlow's ops."""
    key: list[int | Span | None] = []
    for start, stop, step in _items(box):
        if step:
            key.append(Span(start, None if stop < 0 else stop, step))
        else:
            key.append(None if stop else start)
    return tuple(key)
