"""Works on a large tensor in pieces, so that no temporary need be as large as it is."""

from collections.abc import Callable

from teletensor._array.rules.ops import constant, goes_to_xla, known_shape, op, ops
from teletensor._array.rules.sizes import Size, static, vector
from teletensor._array.worker_ops import is_planned
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes

_LARGE_ELEMENTS = 1 << 22
_PIECES_OF_A_SUM = 16


def is_on_mesh(*inputs: Tensor) -> bool:
    """Returns whether an op on these is divided among workers, whose parts pieces would cut up."""
    return any(each._handle.device and each.device._divides_work for each in inputs)


def lengths_of(total: Size, piece: Size, count: int) -> list[Size]:
    """Returns the lengths of `count` equal pieces and then the rest, or none if `count` is 0."""
    return [*[piece] * count, total - piece * count] if count else []


def split(x: Tensor, lengths: list[Size], axis: int) -> list[Tensor]:
    """Splits `x` along `axis`. The last piece comes first, so that each can be popped and freed."""
    shape = known_shape(x) or ()
    shapes = [(*shape[:axis], length, *shape[axis + 1 :]) for length in static(lengths)]
    along = constant(axis, dtypes.int32)
    return ops("SplitV", x, vector(lengths), along, shapes=shapes, num_split=len(lengths))[::-1]


def joined(pieces: list[Tensor], axis: int, length: int | None) -> Tensor:
    """Joins pieces along `axis`, on which the result has this `length`."""
    shape = known_shape(pieces[0]) or ()
    shape = (*shape[:axis], length, *shape[axis + 1 :])
    return op("ConcatV2", pieces, constant(axis, dtypes.int32), shape=shape)


def summed(sum_of: Callable[..., Tensor], *inputs: Tensor, over_rows: bool) -> Tensor:
    """Returns `sum_of(*inputs)`, a few rows at a time if its temporaries would be large.

    It is for a sum that first makes a temporary as large as its inputs, or larger. `over_rows` says
    that the first axis is among those that it sums.
    """
    x = inputs[0]._handle
    if x.known_bytes < _LARGE_ELEMENTS * x.dtype.itemsize or not x.shape or goes_to_xla():
        return sum_of(*inputs)
    if is_planned(inputs[0]) or is_on_mesh(*inputs):
        return sum_of(*inputs)
    rows = x.shape[0] or 0
    piece = -(-rows // _PIECES_OF_A_SUM)
    if piece > 64:  # With a multiple of 64 rows, each piece can share the memory of the whole.
        piece += -piece % 64
    lengths = lengths_of(rows, piece, (rows - 1) // piece)
    if not lengths:
        return sum_of(*inputs)
    parts = [split(each, lengths, 0) for each in inputs]
    sums = [sum_of(*(each.pop() for each in parts)) for _ in lengths]
    if not over_rows:
        return joined(sums, 0, rows)
    return op("AddN", sums, shape=known_shape(sums[0]))
