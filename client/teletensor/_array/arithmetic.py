"""The kernels behind Python's operators."""

from typing import Any

import numpy as np

from teletensor._array.elementwise import Binary, Kernels, Unary, select, through, unchanged
from teletensor._array.ops import constant, known_shape, op
from teletensor._array.shapes import broadcast
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

INTEGER = "int uint"
REAL = "int uint float"
NUMBER = "int uint float complex"


def real_of(dtype: DType) -> DType:
    return {"complex64": dtypes.float32, "complex128": dtypes.float64}.get(dtype.name, dtype)


def _magnitude(x: Tensor) -> Tensor:
    return op("ComplexAbs", x, shape=known_shape(x), Tout=real_of(x.dtype))


def _shift(name: str) -> Any:
    def kernel(x: Tensor, count: Tensor) -> Tensor:
        # TensorFlow shifts by at most one bit less than the width.
        shifted = op(name, x, count, shape=broadcast(name, known_shape(x), known_shape(count)))
        return select(count < 8 * x.dtype.itemsize, shifted, constant(0, x.dtype))

    return kernel


class _Comparison(Binary):
    def _general(self, x1: Any, x2: Any) -> Tensor:
        return super()._general(_widened(x1, x2), _widened(x2, x1))


def _widened(value: Any, other: Any) -> Any:
    """`uint8_tensor < 300` has an answer, although 300 is no uint8."""
    if type(value) is int and isinstance(other, Tensor) and other.dtype._kind in ("int", "uint"):
        limits = np.iinfo(other.dtype.dtype)
        if not limits.min <= value <= limits.max:
            return np.array(np.inf if value > 0 else -np.inf, np.float32)
    return value


def _ordering(name: str) -> Kernels:
    return {REAL: name, "bool": through(dtypes.uint8, name, back=False)}


ADD = Binary("add", {NUMBER: "AddV2", "bool": "LogicalOr", "string": "Add"})
SUBTRACT = Binary("subtract", {NUMBER: "Sub"})
MULTIPLY = Binary("multiply", {NUMBER: "Mul", "bool": "LogicalAnd"})
DIVIDE = Binary("divide", {"float complex": "RealDiv"}, floating=True)
FLOOR_DIVIDE = Binary("floor_divide", {REAL: "FloorDiv"})
REMAINDER = Binary("remainder", {REAL: "FloorMod"})
POW = Binary("pow", {"int float complex": "Pow", "uint": through(dtypes.int64, "Pow")})

NEGATIVE = Unary("negative", {"int float complex": "Neg", "uint": lambda x: 0 - x})
POSITIVE = Unary("positive", {NUMBER: unchanged})
ABS = Unary("abs", {"int float": "Abs", "uint bool": unchanged, "complex": _magnitude})

EQUAL = _Comparison("equal", {f"{NUMBER} bool string": "Equal"})
NOT_EQUAL = _Comparison("not_equal", {f"{NUMBER} bool string": "NotEqual"})
LESS = _Comparison("less", _ordering("Less"))
LESS_EQUAL = _Comparison("less_equal", _ordering("LessEqual"))
GREATER = _Comparison("greater", _ordering("Greater"))
GREATER_EQUAL = _Comparison("greater_equal", _ordering("GreaterEqual"))

BITWISE_AND = Binary("bitwise_and", {INTEGER: "BitwiseAnd", "bool": "LogicalAnd"})
BITWISE_OR = Binary("bitwise_or", {INTEGER: "BitwiseOr", "bool": "LogicalOr"})
BITWISE_XOR = Binary("bitwise_xor", {INTEGER: "BitwiseXor", "bool": "NotEqual"})
BITWISE_INVERT = Unary("bitwise_invert", {INTEGER: "Invert", "bool": "LogicalNot"})
LEFT_SHIFT = Binary("bitwise_left_shift", {INTEGER: _shift("LeftShift")})
RIGHT_SHIFT = Binary("bitwise_right_shift", {"int": "RightShift", "uint": _shift("RightShift")})
