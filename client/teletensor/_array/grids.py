"""`mgrid` and `ogrid`, which make coordinate grids from slices."""

from typing import Any

import numpy as np

from teletensor._array.creation import arange
from teletensor._array.joining import stack
from teletensor._array.rules.conversion import target_device
from teletensor._array.rules.ops import cast
from teletensor._array.rules.sizes import expanded, reshaped
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _bounds(name: str, item: Any) -> tuple[Any, Any, Any]:
    """Returns a slice's start, stop and step, as Python numbers."""
    if isinstance(item, slice):
        given = (item.start, item.stop, item.step)
        start, stop, step = (
            each.item() if isinstance(each, Tensor | np.generic) else each for each in given
        )
        start, step = 0 if start is None else start, 1 if step is None else step
        is_real = isinstance(start, int | float) and isinstance(stop, int | float)
        if is_real and isinstance(step, int | float | complex):
            if step == 0 and not isinstance(step, complex):
                raise InvalidArgumentError(f"{name}: a step cannot be 0")
            return start, stop, step
    raise InvalidTypeError(
        f"{name}: each index must be a slice of numbers that has a stop, not {item!r:.60}"
    )


def _coordinates(name: str, key: Any) -> list[Tensor]:
    """Makes a vector for each slice. All are integers, or all are of the default float."""
    axes = [_bounds(name, item) for item in (key if isinstance(key, tuple) else (key,))]
    if not axes:
        raise InvalidTypeError(f"{name}: needs at least one slice")
    if all(isinstance(number, int) for bounds in axes for number in bounds):
        return [arange(*bounds) for bounds in axes]
    default_float = target_device(None)._context.default_float
    return [cast(_spaced(*bounds), default_float) for bounds in axes]


def _spaced(start: float, stop: float, step: float | complex) -> Tensor:
    """Makes the `float64` coordinates of one slice. An imaginary step is a number of points."""
    if not isinstance(step, complex):
        return arange(start, stop, step, dtypes.float64)
    count = int(abs(step))
    return arange(count, dtype=dtypes.float64) * ((stop - start) / max(count - 1, 1)) + start


def _on_own_axes(vectors: list[Tensor]) -> list[Tensor]:
    """Reshapes each vector to lie along an axis of its own, so that together they broadcast."""
    axes = range(len(vectors))
    return [
        reshaped(each, [len(each) if other == axis else 1 for other in axes])
        for axis, each in enumerate(vectors)
    ]


class _DenseGrid:
    """`mgrid[0:2, 0:3]` has the coordinates of each point of a grid, in shape (2, 2, 3).

    An imaginary step is a number of points, and includes the stop: `mgrid[0:1:5j]`.
    """

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Tensor:
        vectors = _coordinates("mgrid", key)
        if not isinstance(key, tuple):
            return vectors[0]
        dims = list(map(len, vectors))
        return stack([expanded(each, dims) for each in _on_own_axes(vectors)])


class _OpenGrid:
    """`ogrid[0:2, 0:3]` is like `mgrid`, but gives a tensor for each axis: (2, 1) and (1, 3)."""

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        vectors = _coordinates("ogrid", key)
        return tuple(_on_own_axes(vectors)) if isinstance(key, tuple) else vectors[0]


mgrid = _DenseGrid()
ogrid = _OpenGrid()

__all__ = ["mgrid", "ogrid"]
