"""Works out shapes, and checks arguments that are shapes, axes or counts.

In a shape, None is an unknown dimension, and a shape of None has an unknown rank. Every function
here accepts both, and refuses only what is known to be wrong. In errors, `name` is the public
function and `what` is its argument.
"""

import operator
from collections.abc import Iterable
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from teletensor._core.handle import Shape
from teletensor._wire.errors import (
    AxisError,
    InvalidArgumentError,
    InvalidTypeError,
    ValueOverflowError,
)

Axes = int | Iterable[int]

_ONLY_INT = frozenset([int])


@lru_cache(maxsize=4096)
def broadcast(name: str, *shapes: Shape) -> Shape:
    """Returns the shape that `shapes` broadcast to, or raises an error if they cannot."""
    known = [shape for shape in shapes if shape is not None]
    result: list[int | None] = []
    for dims in zip_longest(*map(reversed, known), fillvalue=1):
        sizes = set(dims) - {1, None}
        if len(sizes) > 1:
            listed = " and ".join(map(str, known))
            raise InvalidArgumentError(f"{name}: shapes do not broadcast: {listed}")
        if sizes:
            result.append(sizes.pop())
        else:
            result.append(None if None in dims else 1)
    return tuple(reversed(result)) if len(known) == len(shapes) else None


def is_partly_unknown(shape: Shape) -> bool:
    """Returns whether the rank or a dimension is unknown."""
    return shape is None or None in shape


def differ(first: int | None, second: int | None) -> bool:
    """Returns whether two dimensions are known to differ."""
    return first is not None and second is not None and first != second


def incompatible(first: Shape, second: Shape) -> bool:
    """Returns whether two shapes are known to differ, in rank or in a dimension."""
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(map(differ, first, second))


def common_shape(first: Shape, second: Shape) -> Shape:
    """Returns what is known of a shape that may be either of two."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def integer(name: str, what: str, value: Any) -> int:
    """Reads an argument that must be an integer."""
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{name}: {what} must be an integer, not {value!r:.60}") from None


def integers(name: str, what: str, value: Any) -> tuple[int, ...]:
    """Reads an argument that is one integer or a sequence of them, as a tuple."""
    if type(value) is int:
        return (value,)
    if type(value) is tuple and _ONLY_INT.issuperset(map(type, value)):
        return value
    many = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    return tuple(integer(name, what, each) for each in (value if many else (value,)))


def count(name: str, what: str, value: Any, bits: int = 64) -> int:
    """Reads an argument that must be an integer from 0 up, and fit in so many signed bits."""
    number = integer(name, what, value)
    if number < 0:
        raise InvalidArgumentError(f"{name}: {what} cannot be negative, but is {number}")
    return within_limit(name, what, number, bits)


def within_limit(name: str, what: str, size: int, bits: int = 64) -> int:
    """Returns `size`, or raises an error if it does not fit in a kernel's signed integer."""
    limit = 2 ** (bits - 1) - 1
    if size > limit:
        raise ValueOverflowError(f"{name}: {what} is {size}, and the limit is {limit}")
    return size


def read_shape(name: str, shape: Any) -> tuple[int, ...]:
    """Reads an argument that is a shape: one dimension or several, and none negative."""
    dims = integers(name, "a dimension", shape)
    if any(dim < 0 for dim in dims):
        raise InvalidArgumentError(f"{name}: shape {dims} has a negative dimension")
    within_limit(name, "a dimension", max(dims, default=0))
    return dims


def read_axis(name: str, axis: Any, rank: int) -> int:
    """Reads an argument that is an axis, and returns it counted from the front."""
    number = integer(name, "axis", axis)
    if not -rank <= number < rank:
        raise AxisError(f"{name}: axis {number} is out of range for {rank} dimensions")
    return number % rank


def read_axes(name: str, axes: Axes | None, rank: int) -> tuple[int, ...]:
    """Reads distinct axes, and returns them in order, counted from the front. None means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(read_axis(name, axis, rank) for axis in integers(name, "axis", axes))
    if len(set(found)) < len(found):
        raise InvalidArgumentError(f"{name}: axes {axes} name an axis twice")
    return found


def check_broadcasts_to(name: str, shape: Shape, target: Shape) -> None:
    """Raises an error if `shape` is known not to broadcast to `target`."""
    if shape is not None and target is not None:
        pairs = zip(reversed(shape), reversed(target), strict=False)
        if len(shape) > len(target) or any(a != 1 and differ(a, b) for a, b in pairs):
            raise InvalidArgumentError(f"{name}: cannot broadcast shape {shape} to {target}")
