"""NumPy's other names for dtypes, and its helpers that need no array's values."""

from numpy import (
    complexfloating,
    dtype,
    errstate,
    euler_gamma,
    floating,
    generic,
    inexact,
    integer,
    isscalar,
    issubdtype,
    number,
    promote_types,
    s_,
    signedinteger,
    unsignedinteger,
)

from teletensor._wire import dtypes

bool_ = dtypes.bool
cdouble = dtypes.complex128
csingle = dtypes.complex64
double = dtypes.float64
half = dtypes.float16
int_ = intp = dtypes.int64
single = dtypes.float32

__all__ = [
    "bool_",
    "cdouble",
    "complexfloating",
    "csingle",
    "double",
    "dtype",
    "errstate",
    "euler_gamma",
    "floating",
    "generic",
    "half",
    "inexact",
    "int_",
    "integer",
    "intp",
    "isscalar",
    "issubdtype",
    "number",
    "promote_types",
    "s_",
    "signedinteger",
    "single",
    "unsignedinteger",
]
