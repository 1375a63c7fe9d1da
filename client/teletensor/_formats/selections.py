"""`Selection`: which elements of a file's tensor to read, and in what dtype."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._formats.parts import Part
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError

# The positions along one axis. An integer leaves the axis out. An array has one dimension, and is
# sorted. No position is negative.
Axis = int | range | Array


class Selection(NamedTuple):
    """Every combination of some positions along each axis of the tensor `name`."""

    name: str
    axes: tuple[Axis, ...]
    dtype: DType

    @classmethod
    def of_whole(cls, name: str, shape: Sequence[int], dtype: DType) -> "Selection":
        return cls(name, tuple(map(range, shape)), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.axes if not isinstance(axis, int))

    @property
    def size(self) -> int:
        """The bytes of the result. For strings, it counts only their lengths."""
        return math.prod(self.shape) * self.dtype.itemsize

    def is_whole(self, shape: Sequence[int]) -> bool:
        pairs = zip(self.axes, shape, strict=True)
        return all(isinstance(axis, range) and axis == range(size) for axis, size in pairs)

    def is_all_of(self, dtype: DType, shape: Sequence[int]) -> bool:
        """Whether it is such a tensor just as it is stored."""
        return self.dtype is dtype and self.is_whole(shape)

    def within(self, part: Part) -> "Selection":
        """Returns the selection of one part of this one's result."""
        bounds = iter(part)
        axes = (x if isinstance(x, int) else x[slice(*next(bounds))] for x in self.axes)
        return self._replace(axes=tuple(axes))

    def check(self, shape: Sequence[int]) -> None:
        """Raises unless it fits a tensor of this shape."""
        if len(self.axes) != len(shape) or not all(map(_fits, self.axes, shape)):
            raise InvalidArgumentError(f"a tensor of shape {tuple(shape)} has no part {self.axes}")

    def to_json(self) -> list[Any]:
        return [self.name, [_axis_to_json(axis) for axis in self.axes], self.dtype._code]

    @classmethod
    def from_json(cls, form: Sequence[Any]) -> "Selection":
        name, axes, code = form
        return cls(name, tuple(map(_axis_from_json, axes)), dtypes.from_code(code))


def _fits(axis: Axis, size: int) -> bool:
    if isinstance(axis, int):
        return 0 <= axis < size
    if isinstance(axis, np.ndarray) and (axis.ndim != 1 or (axis[1:] < axis[:-1]).any()):
        return False
    return not len(axis) or (0 <= axis[0] < size and 0 <= axis[-1] < size)


def _axis_to_json(axis: Axis) -> Any:
    if isinstance(axis, range):
        return [axis.start, axis.stop, axis.step]
    return axis if isinstance(axis, int) else {"at": axis.tolist()}


def _axis_from_json(form: Any) -> Axis:
    if isinstance(form, dict):
        return np.array(form["at"], np.int64)
    return form if isinstance(form, int) else range(*form)
