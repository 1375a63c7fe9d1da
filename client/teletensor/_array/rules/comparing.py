"""Comparing integers exactly, where the dtype that they promote to would round them.

`int64` and `uint64` promote to `float64`, in which 2**53 and 2**53 + 1 are the same number.
"""

from typing import Any

import numpy as np

from teletensor._array.rules.broadcasting import Binary, select
from teletensor._array.rules.layouts import keeping_order
from teletensor._array.rules.ops import colocated
from teletensor._array.rules.promotion import operands
from teletensor._core.convert import leaf_types, to_array
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType


class Comparison(Binary):
    """An elementwise comparison, which is exact for integers of any two dtypes."""

    def _general(self, x1: Any, x2: Any) -> Tensor:
        (a, b), dtype = comparable(self.name, x1, x2)
        if not lack_common_integer(a, b):
            return keeping_order(self._run([a, b], dtype), x1, x2)
        # A negative number is below every unsigned one, and the rest fit in `uint64`.
        signed, example = (a, (-1, 0)) if a.dtype._kind == "int" else (b, (0, -1))
        with colocated(self.name, a, b):
            if_negative = bool(getattr(np, self.name)(*example))
            result = select(signed < 0, if_negative, self._run([a, b], dtypes.uint64))
        return keeping_order(result, x1, x2)


def lack_common_integer(a: Tensor, b: Tensor) -> bool:
    """Returns whether one is `uint64` and the other signed, so that no integer dtype holds both."""
    kinds = {a.dtype._kind, b.dtype._kind}
    return kinds == {"int", "uint"} and dtypes.uint64 in (a.dtype, b.dtype)


def comparable(name: str, x1: Any, x2: Any) -> tuple[list[Tensor], DType]:
    """Converts two operands as `operands` does, but for a comparison.

    A number that the other operand's dtype cannot hold is no error here, and compares correctly.
    """
    return operands(name, _without_rounding(x1, x2), _without_rounding(x2, x1))


def _without_rounding(value: Any, other: Any) -> Any:
    """Returns a stand-in for `value` that compares correctly with `other`, an integer tensor.

    An integer outside the range of `other` becomes an infinity.
    """
    if not (isinstance(other, Tensor) and other.dtype._kind in ("int", "uint")):
        return value
    if type(value) is float:
        return np.float64(value)
    if isinstance(value, list | tuple) and leaf_types(value) == {int}:
        if np.max(np.array(value, object)) >= 2**63:  # Lists are otherwise taken as `int64`.
            return to_array(value, dtypes.uint64, dtypes.float32)[0]
    elif type(value) is int or isinstance(value, np.integer):
        limits = np.iinfo(other.dtype.dtype)
        if not limits.min <= int(value) <= limits.max:
            return np.array(np.inf if value > 0 else -np.inf, np.float32)
    return value
