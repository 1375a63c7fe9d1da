"""Reads and writes through a boolean mask over the leading axes.

A large mask is read a piece at a time, on all cores, so its positions take little memory.
"""

import numpy as np

from teletensor._wire.errors import CHECK_PREFIX, InvalidArgumentError
from teletensor_server.engine.host.blocks import Cores
from teletensor_server.engine.host.kernel import Array, aligned

_PIECE = 1 << 18


def _check_fit(array: Array, mask: Array) -> None:
    """Raises unless the mask matches the leading axes. As in NumPy, an empty one fits any size."""
    pairs = zip(mask.shape, array.shape, strict=False)
    if mask.dtype != bool or mask.ndim > array.ndim or any(n not in (0, size) for n, size in pairs):
        problem = f"a mask of shape {mask.shape} does not match axis 0 on of shape {array.shape}"
        raise InvalidArgumentError(f"{CHECK_PREFIX}InvalidIndexError: {problem}")


def _is_flat(array: Array, mask: Array) -> bool:
    return bool(array.size and array.flags.c_contiguous and mask.flags.c_contiguous)


def select(cores: Cores, array: Array, mask: Array) -> Array:
    """Returns `array[mask]`."""
    _check_fit(array, mask)
    if mask.size <= _PIECE or not _is_flat(array, mask):
        return array[mask]
    rows, flat = array.reshape(-1, *array.shape[mask.ndim :]), mask.reshape(-1)
    pieces = [slice(start, start + _PIECE) for start in range(0, flat.size, _PIECE)]
    ends = np.cumsum([0, *(np.count_nonzero(flat[piece]) for piece in pieces)]).tolist()
    result = aligned((ends[-1], *rows.shape[1:]), array.dtype)

    def take(number: int) -> None:
        piece, part = pieces[number], result[ends[number] : ends[number + 1]]
        rows[piece].take(flat[piece].nonzero()[0], 0, part, "clip")  # "raise" would buffer `part`.

    cores.share(take, len(pieces), len(flat) // 8 + 8 * result.size)
    return result


def selected_size(array: Array, mask: Array) -> int:
    """Returns the bytes of `array[mask]`."""
    _check_fit(array, mask)
    return int(np.count_nonzero(mask) * (array.nbytes // (mask.size or 1)))


def store(array: Array, mask: Array, values: Array) -> tuple[Array, Array]:
    """Checks `array[mask] = values`, and returns the key and the value for the planner to store."""
    _check_fit(array, mask)
    rest = array.shape[mask.ndim :]
    has_rows = values.ndim > len(rest) and len(values) != 1
    if has_rows and len(values) != (count := np.count_nonzero(mask)):
        raise InvalidArgumentError(
            f"assignment: the number of values, {len(values)}, differs from that of the mask's "
            f"true elements, {count}"
        )
    return mask, values
