"""Reading and writing through a boolean mask over the leading axes. It needs no indices."""

import numpy as np

from teletensor._wire.errors import InvalidArgumentError, InvalidIndexError
from teletensor_server.engine.host.kernel import Array


def _check(array: Array, mask: Array) -> None:
    if mask.dtype != bool or mask.shape != array.shape[: mask.ndim]:
        raise InvalidIndexError(
            f"a mask of shape {mask.shape} does not match axis 0 on of shape {array.shape}"
        )


def select(array: Array, mask: Array) -> Array:
    _check(array, mask)
    return array[mask]


def selected_size(array: Array, mask: Array) -> int:
    _check(array, mask)
    return int(np.count_nonzero(mask) * (array.nbytes // (mask.size or 1)))


def store(array: Array, mask: Array, values: Array) -> tuple[Array, Array]:
    _check(array, mask)
    rest = array.shape[mask.ndim :]
    has_rows = values.ndim > len(rest) and len(values) != 1
    if has_rows and len(values) != (count := np.count_nonzero(mask)):
        raise InvalidArgumentError(
            f"assignment: the number of values, {len(values)}, differs from that of the mask's "
            f"true elements, {count}"
        )
    return mask, values
