"""The table of elementwise functions, with the kernel of each for each dtype.

A key lists kinds of dtype or names of dtypes, and a name wins over a kind. A value is the name of
one of TensorFlow's ops, or a function that queues several. A dtype with no key is refused. The
public functions that call these entries are in `elementwise.py`.
"""

import operator

from teletensor._array.rules import composed
from teletensor._array.rules.broadcasting import (
    Binary,
    Guarded,
    Kernel,
    Kernels,
    Unary,
    through,
    unchanged,
)
from teletensor._array.rules.comparing import Comparison
from teletensor._array.rules.ops import cast
from teletensor._wire import dtypes

INTEGER = "int uint"
EXACT = "bool int uint"
REAL = "int uint float"
INEXACT = "float complex"
NUMBER = "int uint float complex"
HALF = "float16 bfloat16"


def _ordering(name: str) -> Kernels:
    """Returns the kernels of an ordering comparison, whose op does not take booleans."""
    return {REAL: name, "bool": through(dtypes.uint8, name, back=False)}


def _floating(name: str, kernel: Kernel) -> Unary:
    """Makes a function with one kernel for all floats. Integers become the default float."""
    return Unary(name, {INEXACT: kernel}, floating=True)


def _logical(name: str) -> Kernels:
    """Returns the kernels of a logical op, for which any number but zero is true."""
    return {"bool": name, NUMBER: composed.as_truth(name)}


ADD = Binary("add", {NUMBER: "AddV2", "bool": "LogicalOr", "string": "Add"})
SUBTRACT = Binary("subtract", {NUMBER: "Sub"})
MULTIPLY = Binary("multiply", {NUMBER: "Mul", "bool": "LogicalAnd"})
DIVIDE = Binary("divide", {"float complex": "RealDiv"}, floating=True)
FLOOR_DIVIDE = Guarded(
    "floor_divide",
    {INTEGER: "FloorDiv", "float": composed.float_floor_divide},
    composed.zero_for_zero,
)
REMAINDER = Guarded(
    "remainder", {INTEGER: "FloorMod", "float": composed.float_remainder}, composed.zero_for_zero
)
POW = Binary("pow", {"int float complex": "Pow", "uint": through(dtypes.int64, "Pow")})

NEGATIVE = Unary("negative", {"int float complex": "Neg", "uint": lambda x: 0 - x})
POSITIVE = Unary("positive", {NUMBER: unchanged})
ABS = Unary("abs", {"int float": "Abs", "uint bool": unchanged, "complex": composed.magnitude})

EQUAL = Comparison("equal", {f"{NUMBER} bool string": "Equal"})
NOT_EQUAL = Comparison("not_equal", {f"{NUMBER} bool string": "NotEqual"})
LESS = Comparison("less", _ordering("Less"))
LESS_EQUAL = Comparison("less_equal", _ordering("LessEqual"))
GREATER = Comparison("greater", _ordering("Greater"))
GREATER_EQUAL = Comparison("greater_equal", _ordering("GreaterEqual"))

BITWISE_AND = Binary("bitwise_and", {INTEGER: "BitwiseAnd", "bool": "LogicalAnd"})
BITWISE_OR = Binary("bitwise_or", {INTEGER: "BitwiseOr", "bool": "LogicalOr"})
BITWISE_XOR = Binary("bitwise_xor", {INTEGER: "BitwiseXor", "bool": "NotEqual"})
BITWISE_INVERT = Unary("bitwise_invert", {INTEGER: "Invert", "bool": "LogicalNot"})
LEFT_SHIFT = Guarded(
    "bitwise_left_shift", {INTEGER: composed.shift("LeftShift")}, composed.far_for_negative
)
RIGHT_SHIFT = Guarded(
    "bitwise_right_shift",
    {"int": "RightShift", "uint": composed.shift("RightShift")},
    composed.far_for_negative,
)

ACOS = _floating("acos", "Acos")
ACOSH = _floating("acosh", "Acosh")
ASIN = _floating("asin", "Asin")
ASINH = _floating("asinh", "Asinh")
ATAN = _floating("atan", "Atan")
ATANH = _floating("atanh", "Atanh")
COS = _floating("cos", "Cos")
COSH = _floating("cosh", "Cosh")
EXP = _floating("exp", "Exp")
EXPM1 = Unary("expm1", {"float": "Expm1", "complex": composed.complex_expm1}, floating=True)
LOG = Unary("log", {"float": "Log", "complex": composed.complex_log}, floating=True)
LOG1P = Unary("log1p", {"float": "Log1p", "complex": composed.complex_log1p}, floating=True)
RECIPROCAL = Unary(
    "reciprocal", {INEXACT: "Reciprocal", INTEGER: composed.whole_reciprocal}, floating=True
)
SIN = _floating("sin", "Sin")
SINH = _floating("sinh", "Sinh")
SQRT = _floating("sqrt", "Sqrt")
TAN = _floating("tan", "Tan")
TANH = _floating("tanh", "Tanh")
LOG2 = _floating("log2", composed.logarithm(2))
LOG10 = _floating("log10", composed.logarithm(10))
ATAN2 = Binary("atan2", {"float": "Atan2"}, floating=True)
COPYSIGN = Binary("copysign", {"float": composed.copy_sign}, floating=True)
HYPOT = Binary("hypot", {"float": composed.hypotenuse}, floating=True)
LOGADDEXP = Binary("logaddexp", {"float": composed.log_add_exp}, floating=True)
NEXTAFTER = Binary("nextafter", {"float": "NextAfter", HALF: composed.next_half}, floating=True)

CEIL = Unary("ceil", {"float": "Ceil", EXACT: unchanged})
FLOOR = Unary("floor", {"float": "Floor", EXACT: unchanged})
TRUNC = Unary("trunc", {"float": composed.truncate, EXACT: unchanged})
ROUND = Unary(
    "round",
    {
        "float": "Rint",
        HALF: through(dtypes.float32, "Rint"),
        "complex": composed.by_parts("Rint"),
        EXACT: unchanged,
    },
)
SIGN = Unary(
    "sign",
    {
        "int float": "Sign",
        "uint": lambda x: cast(x > 0, x.dtype),
        "complex": composed.unit_direction,
    },
)
SIGNBIT = Unary("signbit", {"float": composed.sign_bit, EXACT: lambda x: x < 0})
SQUARE = Unary("square", {NUMBER: "Square"})
MAXIMUM = Binary("maximum", {REAL: "Maximum", "bool": "LogicalOr"})
MINIMUM = Binary("minimum", {REAL: "Minimum", "bool": "LogicalAnd"})

CONJ = Unary("conj", {"complex": "Conj", f"bool {REAL}": unchanged})
REAL_PART = Unary("real", {"complex": composed.real_part, f"bool {REAL}": unchanged})
IMAGINARY_PART = Unary("imag", {"complex": composed.imaginary_part, f"bool {REAL}": "ZerosLike"})

ISNAN = Unary(
    "isnan",
    {
        "float": "IsNan",
        "complex": composed.by_parts("IsNan", operator.or_),
        EXACT: composed.everywhere(False),
    },
)
ISINF = Unary(
    "isinf",
    {
        "float": "IsInf",
        "complex": composed.by_parts("IsInf", operator.or_),
        EXACT: composed.everywhere(False),
    },
)
ISFINITE = Unary(
    "isfinite",
    {
        "float": "IsFinite",
        "complex": composed.by_parts("IsFinite", operator.and_),
        EXACT: composed.everywhere(True),
    },
)

LOGICAL_AND = Binary("logical_and", _logical("LogicalAnd"))
LOGICAL_OR = Binary("logical_or", _logical("LogicalOr"))
LOGICAL_XOR = Binary("logical_xor", _logical("NotEqual"))
LOGICAL_NOT = Unary("logical_not", _logical("LogicalNot"))
