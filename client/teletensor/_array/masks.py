"""Reads and writes through a boolean mask.

TensorFlow turns a mask into indices, which take eight bytes for each axis of each true element.
So the masked axes are merged into one, and where the indices would still outweigh the data, that
axis is taken in pieces. Then a mask needs about twice the memory of the tensor that it indexes.
"""

import math

import numpy as np

from teletensor._array.pieces import is_on_mesh, joined, lengths_of, split
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import cast, ints, known_shape, known_size, op, require
from teletensor._array.rules.shapes import differ
from teletensor._array.rules.sizes import (
    Size,
    element_count,
    expanded,
    flattened,
    moved,
    reshaped,
    scalar,
    shape_vector,
    sizes,
    static,
    vector,
    with_axis,
)
from teletensor._array.slicing import gathered
from teletensor._array.worker_ops import worker_op
from teletensor._core.handle import literal
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidIndexError

_WIDE_BYTES = 16  # If one element of the mask selects this much, its index matters little.
_SHORTEST_PIECE = 1 << 18
_MOST_PIECES = 256
_PIECES_OF_UNKNOWN = 8


def checked(mask: Tensor, x: Tensor, axis: int) -> Tensor:
    """Returns `mask`, checked against the axes of `x` from `axis` on.

    An empty one fits any size.
    """
    covered, shape = sizes(x)[axis : axis + mask.ndim], known_shape(mask) or ()
    pairs = zip(shape, static(covered), strict=False)
    problem = f"a mask of shape {shape} does not match axis {axis} on of shape {known_shape(x)}"
    if len(covered) < len(shape) or any(a != 0 and differ(a, b) for a, b in pairs):
        raise InvalidIndexError(problem)
    if 0 in shape or None not in (*shape, *static(covered)):
        return mask
    actual = shape_vector(mask)
    return require(mask, (actual == vector(covered)) | (actual == 0), problem, InvalidIndexError)


def _known_values(mask: Tensor) -> np.ndarray | None:
    """Returns the mask's values if the program gave them as a list or an array, or else None."""
    return mask._handle.value if mask._handle.device is None else None


def true_positions(mask: Tensor) -> list[Tensor]:
    """Returns the indices of the true elements, as a vector for each axis."""
    if (values := _known_values(mask)) is not None:
        return [wrap(literal(each, dtypes.int64)) for each in np.nonzero(values)]
    table = op("Where", mask, shape=(None, mask.ndim))
    if mask.ndim == 1:
        return [flattened(table)]
    return [gathered(table, ints(axis), 1) for axis in range(mask.ndim)]


def _true_indices(mask: Tensor) -> Tensor:
    return true_positions(mask)[0]


def _flat_mask(mask: Tensor) -> Tensor:
    values = _known_values(mask)
    return flattened(mask) if values is None else wrap(literal(values.ravel(), dtypes.bool))


def _with_merged_axes(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """Returns `x` with one axis in place of those that `mask` covers."""
    if mask.ndim == 1:
        return x
    dims, end = sizes(x), axis + mask.ndim
    return reshaped(x, [*dims[:axis], math.prod(dims[axis:end]), *dims[end:]])


def _piece_lengths(x: Tensor, mask: Tensor, axis: int) -> list[Size]:
    """Returns the lengths of the pieces to take `axis` in, or an empty list to take it whole."""
    shape = known_shape(x) or ()
    length = shape[axis]
    width = x.dtype.itemsize * math.prod(n or 1 for n in (*shape[:axis], *shape[axis + 1 :]))
    if width >= _WIDE_BYTES or is_on_mesh(x, mask):
        return []
    if length is None:
        total = sizes(x)[axis]
        piece, count = total // _PIECES_OF_UNKNOWN, _PIECES_OF_UNKNOWN - 1
    else:
        # A piece that starts at a multiple of 64 elements can share the memory of the whole.
        piece = max(_SHORTEST_PIECE, -(-length // _MOST_PIECES // 64) * 64)
        total, count = length, max(length - 1, 0) // piece
    return lengths_of(total, piece, count)


def _true_count(mask: Tensor) -> int | None:
    values = _known_values(mask)
    return None if values is None else int(np.count_nonzero(values))


def selected(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """Returns what a `checked` mask selects, with one axis in place of those that it covers."""
    if axis == 0:
        part = worker_op("Mask", x, mask, shape=selected_shape(x, mask, 0))
        if part is not None:
            return part
    x, mask = _with_merged_axes(x, mask, axis), _flat_mask(mask)
    lengths = _piece_lengths(x, mask, axis)
    if not lengths:
        return gathered(x, _true_indices(mask), axis)
    parts, masks = split(x, lengths, axis), split(mask, lengths, 0)
    pieces = [gathered(parts.pop(), _true_indices(masks.pop()), axis) for _ in lengths]
    return joined(pieces, axis, _true_count(mask))


def selected_shape(x: Tensor, mask: Tensor, axis: int) -> tuple[int | None, ...]:
    """Returns the shape of `selected`, with the mask's axis first."""
    shape = known_shape(x) or ()
    return (_true_count(mask), *shape[:axis], *shape[axis + mask.ndim :])


def with_selected(x: Tensor, mask: Tensor, axis: int, value: Tensor) -> Tensor:
    """Returns `x` with `value` where a `checked` mask is true.

    `value` has the axes of `selected_shape`.
    """
    dims = sizes(x)
    if known_size(value, 0) == 1:  # It is the same everywhere, so it needs no indices.
        value, after = moved(value, 0, axis), len(dims) - axis - mask.ndim
        own = sizes(value)
        value = reshaped(value, [*own[:axis], *[1] * mask.ndim, *own[axis + 1 :]])
        result = select(reshaped(mask, [*sizes(mask), *[1] * after]), value, x)
        return reshaped(result, dims)  # An error, if `value` has made it larger.
    if axis == 0:
        whole = worker_op("WriteMask", x, mask, value, shape=known_shape(x))
        if whole is not None:
            return whole
    rows = moved(_with_merged_axes(x, mask, axis), axis, 0)
    rows = _with_rows(rows, _flat_mask(mask), value)
    return reshaped(moved(rows, 0, axis), dims)


def _with_rows(rows: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    """Returns `rows` with `values` in place of those for which the vector `mask` is true."""
    rest, lengths = sizes(rows)[1:], _piece_lengths(rows, mask, 0)

    def update(part: Tensor, positions: Tensor, new: Tensor) -> Tensor:
        new = expanded(new, [element_count(positions), *rest])
        if 0 in static([*sizes(part), *sizes(new)]):  # The kernel refuses some empty inputs.
            return part
        indices = with_axis(positions, 1)
        return op("TensorScatterUpdate", part, indices, new, shape=known_shape(part))

    if not lengths:
        return update(rows, _true_indices(mask), values)
    masks = split(mask, lengths, 0)
    counts = [op("Sum", cast(each, dtypes.int64), ints([0]), shape=()) for each in masks[::-1]]
    total = op("AddN", counts, shape=())
    given = scalar(sizes(values)[0])
    problem = "assignment: the number of values differs from that of the mask's true elements"
    values = require(values, (given == total) | (given == 1), problem)
    new_values = split(expanded(values, [total, *sizes(values)[1:]]), counts, 0)
    parts = split(rows, lengths, 0)
    pieces = [update(parts.pop(), _true_indices(masks.pop()), new_values.pop()) for _ in lengths]
    return joined(pieces, 0, known_size(rows, 0))
