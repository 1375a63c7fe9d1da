"""Functions that call the program's own function on parts of a tensor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._array import (
    joining,
    rearranging,
)
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
)
from teletensor._array.rules.shapes import (
    Axes,
    integers,
    read_axis,
)
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import (
    InvalidArgumentError,
)


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: Any, *args: Any, **kwargs: Any
) -> Tensor:
    """Calls `func1d` on each vector along `axis`. Its results' axes take the place of that one."""
    x = as_tensor(arr)
    axis = read_axis("apply_along_axis", axis, x.ndim)
    vectors = rearranging.moveaxis(x, axis, -1)
    if 0 in (others := vectors.shape[:-1]):
        raise InvalidArgumentError(
            f"apply_along_axis: shape {x.shape} has no vector to apply it to"
        )
    results = [as_tensor(func1d(vectors[index], *args, **kwargs)) for index in np.ndindex(others)]
    first = results[0]
    joined = joining.stack([cast(each, first.dtype) for each in results])
    joined = rearranging.reshape(joined, (*others, *first.shape))
    return rearranging.moveaxis(joined, range(-first.ndim, 0), range(axis, axis + first.ndim))


def apply_over_axes(func: Callable[[Tensor, int], Any], a: Any, axes: Axes) -> Tensor:
    """Calls `func(a, axis)` for each of the `axes` in turn, and keeps an axis that it removes."""
    x = as_tensor(a)
    for each in integers("apply_over_axes", "an axis", axes):
        axis = read_axis("apply_over_axes", each, x.ndim)
        result = as_tensor(func(x, axis))
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise InvalidArgumentError(f"apply_over_axes: the function gave shape {result.shape}")
        x = result if result.ndim == x.ndim else rearranging.expand_dims(result, axis)
    return x


__all__ = ["apply_along_axis", "apply_over_axes"]
