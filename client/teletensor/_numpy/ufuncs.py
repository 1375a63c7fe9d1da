"""The elementwise functions, with the keywords and the methods of NumPy's ufuncs."""

from typing import Any

from teletensor._array import elementwise
from teletensor._numpy import formulas
from teletensor._numpy.ufunc_calls import ufunc

abs = ufunc(elementwise.abs)
acos = ufunc(elementwise.acos)
acosh = ufunc(elementwise.acosh)
add = ufunc(elementwise.add)
asin = ufunc(elementwise.asin)
asinh = ufunc(elementwise.asinh)
atan = ufunc(elementwise.atan)
atan2 = ufunc(elementwise.atan2)
atanh = ufunc(elementwise.atanh)
bitwise_and = ufunc(elementwise.bitwise_and)
bitwise_invert = ufunc(elementwise.bitwise_invert)
bitwise_left_shift = ufunc(elementwise.bitwise_left_shift)
bitwise_or = ufunc(elementwise.bitwise_or)
bitwise_right_shift = ufunc(elementwise.bitwise_right_shift)
bitwise_xor = ufunc(elementwise.bitwise_xor)
ceil = ufunc(elementwise.ceil)
conj = ufunc(elementwise.conj)
copysign = ufunc(elementwise.copysign)
cos = ufunc(elementwise.cos)
cosh = ufunc(elementwise.cosh)
divide = ufunc(elementwise.divide)
equal = ufunc(elementwise.equal)
exp = ufunc(elementwise.exp)
expm1 = ufunc(elementwise.expm1)
floor = ufunc(elementwise.floor)
floor_divide = ufunc(elementwise.floor_divide)
greater = ufunc(elementwise.greater)
greater_equal = ufunc(elementwise.greater_equal)
hypot = ufunc(elementwise.hypot)
isfinite = ufunc(elementwise.isfinite)
isinf = ufunc(elementwise.isinf)
isnan = ufunc(elementwise.isnan)
less = ufunc(elementwise.less)
less_equal = ufunc(elementwise.less_equal)
log = ufunc(elementwise.log)
log1p = ufunc(elementwise.log1p)
log2 = ufunc(elementwise.log2)
log10 = ufunc(elementwise.log10)
logaddexp = ufunc(elementwise.logaddexp)
logical_and = ufunc(elementwise.logical_and)
logical_not = ufunc(elementwise.logical_not)
logical_or = ufunc(elementwise.logical_or)
logical_xor = ufunc(elementwise.logical_xor)
maximum = ufunc(elementwise.maximum)
minimum = ufunc(elementwise.minimum)
multiply = ufunc(elementwise.multiply)
negative = ufunc(elementwise.negative)
nextafter = ufunc(elementwise.nextafter)
not_equal = ufunc(elementwise.not_equal)
positive = ufunc(elementwise.positive)
pow = ufunc(elementwise.pow)
reciprocal = ufunc(elementwise.reciprocal)
remainder = ufunc(elementwise.remainder)
sign = ufunc(elementwise.sign)
signbit = ufunc(elementwise.signbit)
sin = ufunc(elementwise.sin)
sinh = ufunc(elementwise.sinh)
sqrt = ufunc(elementwise.sqrt)
square = ufunc(elementwise.square)
subtract = ufunc(elementwise.subtract)
tan = ufunc(elementwise.tan)
tanh = ufunc(elementwise.tanh)
trunc = ufunc(elementwise.trunc)

bitwise_count = ufunc(formulas.BITWISE_COUNT, "Counts the bits that are set in the absolute value.")
cbrt = ufunc(formulas.CBRT, "Returns the cube root.")
degrees = ufunc(formulas.DEGREES, "Converts radians to degrees.")
exp2 = ufunc(formulas.EXP2, "Returns 2 to the power `x`.")
fabs = ufunc(formulas.FABS, "Returns the absolute value, as a float.")
fmax = ufunc(formulas.FMAX, "Returns the larger of the two, or the one that is not NaN.")
fmin = ufunc(formulas.FMIN, "Returns the smaller of the two, or the one that is not NaN.")
fmod = ufunc(formulas.FMOD, "Returns the remainder that has the sign of `x1`, as in C.")
gcd = ufunc(formulas.GCD, "Returns the greatest common divisor.")
heaviside = ufunc(formulas.HEAVISIDE, "Returns 0 below zero, `x2` at zero, and 1 above.")
lcm = ufunc(formulas.LCM, "Returns the least common multiple.")
logaddexp2 = ufunc(
    formulas.LOGADDEXP2, "Returns `log2(2**x1 + 2**x2)`, without overflow on the way."
)
radians = ufunc(formulas.RADIANS, "Converts degrees to radians.")
rint = ufunc(formulas.RINT, "Rounds to the nearest whole number, as a float.")
spacing = ufunc(formulas.SPACING, "Returns the distance to the next float.")
float_power = ufunc(formulas.float_power)
ldexp = ufunc(formulas.ldexp)

# These give two tensors.
divmod: Any = ufunc(formulas.divmod)
frexp: Any = ufunc(formulas.frexp)
modf: Any = ufunc(formulas.modf)

# NumPy's other names for them.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
bitwise_not = bitwise_invert
conjugate = conj
deg2rad = radians
invert = bitwise_invert
left_shift = bitwise_left_shift
mod = remainder
power = pow
rad2deg = degrees
right_shift = bitwise_right_shift
true_divide = divide

__all__ = [
    "abs",
    "absolute",
    "acos",
    "acosh",
    "add",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_count",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "conj",
    "conjugate",
    "copysign",
    "cos",
    "cosh",
    "deg2rad",
    "degrees",
    "divide",
    "divmod",
    "equal",
    "exp",
    "exp2",
    "expm1",
    "fabs",
    "float_power",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "frexp",
    "gcd",
    "greater",
    "greater_equal",
    "heaviside",
    "hypot",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "lcm",
    "ldexp",
    "left_shift",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logaddexp2",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "mod",
    "modf",
    "multiply",
    "negative",
    "nextafter",
    "not_equal",
    "positive",
    "pow",
    "power",
    "rad2deg",
    "radians",
    "reciprocal",
    "remainder",
    "right_shift",
    "rint",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "spacing",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "true_divide",
    "trunc",
]
