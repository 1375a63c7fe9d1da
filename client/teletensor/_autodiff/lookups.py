"""The gradient of a lookup of a few rows, kept as those rows for as long as possible."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from teletensor._array.rows import Piece, Rows, RowTensor, deferred, merged
from teletensor._array.rules.ops import cast
from teletensor._array.rules.shapes import is_partly_unknown
from teletensor._array.rules.sizes import flattened, reshaped
from teletensor._autodiff.widening import Total
from teletensor._core.device import Device
from teletensor._core.handle import Handle
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

# With less to skip, one pass over the whole table is quicker than the ops that sort out the rows.
_LEAST_SKIPPED = 1 << 17
_MOST_LOOKED_UP = 0.25  # As a share of the table's rows.


def is_small_lookup(signature: Signature, inputs: Sequence[Handle]) -> bool:
    """Whether an op takes a few whole rows of a large table, which one ordinary device holds."""
    if signature.op != "GatherV2" or signature.attrs.get("batch_dims"):
        return False
    table, numbers, axis = inputs
    if axis.value != 0 or table.device is None or table.device._is_custom:
        return False
    # A 16-bit variable is updated through a float32 copy of the whole.
    if table.dtype not in (dtypes.float32, dtypes.float64):
        return False
    if is_partly_unknown(table.shape) or is_partly_unknown(numbers.shape):
        return False
    (rows, *rest), count = wrap(table).shape, wrap(numbers).size
    is_few = 0 < count <= rows * _MOST_LOOKED_UP
    return is_few and (rows - count) * math.prod(rest) >= _LEAST_SKIPPED


class Lookup(NamedTuple):
    """One part of a table's gradient: that of one lookup."""

    numbers: Handle
    incoming: Handle  # The gradient of the rows that were looked up.
    whole: Callable[[], Handle]  # Makes the part in full, by TensorFlow's own gradient.
    shape: tuple[int, ...]
    device: Device

    @property
    def dtype(self) -> DType:
        return self.incoming.dtype

    def piece(self) -> Piece:
        numbers = flattened(cast(wrap(self.numbers), dtypes.int64))
        return Piece(numbers, reshaped(wrap(self.incoming), [numbers.size, *self.shape[1:]]))


Lookups = tuple[Lookup, ...]  # A gradient that is the sum of these.


def in_full(lookups: Lookups) -> Total:
    """Makes each part in full, and adds them up."""
    total = Total(lookups[0].whole())
    for each in lookups[1:]:
        total.add(each.whole())
    return total


def as_tensor_of_rows(lookups: Lookups) -> Tensor:
    """Returns the gradient for the program. No op is queued until it is used."""
    first = lookups[0]
    whole = deferred(lambda: wrap(in_full(lookups).result()), first.device)
    piece = deferred(lambda: merged([each.piece() for each in lookups]), first.device)
    return RowTensor(Rows(whole, piece, first.shape, first.dtype, first.device))
