"""Comparing integers exactly, where the dtype that they promote to would round them.

`int64` and `uint64` promote to `float64`, in which 2**53 and 2**53 + 1 are the same number.
"""

from typing import Any

import numpy as np

from teletensor._array.rules.broadcasting import Binary, select
from teletensor._array.rules.layouts import keeping_order
from teletensor._array.rules.ops import beside
from teletensor._array.rules.promotion import operands
from teletensor._core.convert import leaf_types, to_array
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType


class Comparison(Binary):
    def _general(self, x1: Any, x2: Any) -> Tensor:
        (a, b), dtype = comparable(self.name, x1, x2)
        if not differ_in_sign(a, b):
            return keeping_order(self._run([a, b], dtype), x1, x2)
        # A negative number is below every unsigned one, and the rest fit in `uint64`.
        signed, stand_ins = (a, (-1, 0)) if a.dtype._kind == "int" else (b, (0, -1))
        with beside(self.name, a, b):
            if_negative = bool(getattr(np, self.name)(*stand_ins))
            result = select(signed < 0, if_negative, self._run([a, b], dtypes.uint64))
        return keeping_order(result, x1, x2)


def differ_in_sign(a: Tensor, b: Tensor) -> bool:
    """Whether they are integers that no integer dtype holds both of."""
    kinds = {a.dtype._kind, b.dtype._kind}
    return kinds == {"int", "uint"} and dtypes.uint64 in (a.dtype, b.dtype)


def comparable(name: str, x1: Any, x2: Any) -> tuple[list[Tensor], DType]:
    """As `operands`, but a number keeps its value, even if the other's dtype cannot hold it."""
    return operands(name, _exact(x1, x2), _exact(x2, x1))


def _exact(value: Any, other: Any) -> Any:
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
