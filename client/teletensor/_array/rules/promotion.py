"""Picks the dtype that operands are promoted to, and converts Python and NumPy values to it."""

import math
from functools import cache
from typing import Any

import numpy as np

from teletensor._array.rules.ops import cast, context_of
from teletensor._core.convert import PYTHON_KINDS, default_dtype, fits, to_array
from teletensor._core.device import Backend
from teletensor._core.handle import Handle, literal
from teletensor._core.tensor import Tensor, unwrapped, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import Error, InvalidTypeError

OPERAND_TYPES = (
    Tensor,
    int,
    float,
    complex,
    np.generic,
    np.ndarray,
    list,
    tuple,
    range,
    str,
    bytes,
)

_REAL_KINDS = ("bool", "int", "uint", "float")
_MAX_SCALARS = 4096
_scalars: dict[tuple[type, Any, int], Handle] = {}


@cache
def _promote(first: DType, second: DType) -> DType | None:
    if first is second:
        return first
    for narrow, other in ((first, second), (second, first)):
        if narrow is dtypes.bfloat16 and other._in_numpy:
            return narrow if other.itemsize == 1 else _promote(dtypes.float32, other)
    if first._in_numpy and second._in_numpy:
        return as_dtype(np.promote_types(first.dtype, second.dtype))
    return None


def promote(name: str, first: DType, *others: DType) -> DType:
    """Returns the common dtype of several, or raises an error that names the function `name`.

    It follows NumPy, which agrees with the Array API standard wherever that has a rule.
    """
    for other in others:
        promoted = _promote(first, other)
        if promoted is None:
            raise InvalidTypeError(f"{name}: {first} and {other} have no common dtype")
        first = promoted
    return first


def complex_of(dtype: DType) -> DType:
    """Returns the narrowest complex dtype that holds a floating `dtype`."""
    return dtypes.complex128 if dtype in (dtypes.float64, dtypes.complex128) else dtypes.complex64


def real_of(dtype: DType) -> DType:
    """Returns the dtype of a complex dtype's parts. Any other is returned as it is."""
    return {"complex64": dtypes.float32, "complex128": dtypes.float64}.get(dtype.name, dtype)


@cache
def numpy_loop(name: str, dtype: DType) -> DType:
    """Returns the dtype in which NumPy's ufunc `name` works on integers or booleans of `dtype`.

    That is `float16` for the root of an `int8`, say. If NumPy has no such loop, it is `dtype`.
    """
    ufunc = getattr(np, name, None)
    if not (isinstance(ufunc, np.ufunc) and dtype._in_numpy):
        return dtype
    try:
        return as_dtype(ufunc.resolve_dtypes((*[dtype.dtype] * ufunc.nin, *[None] * ufunc.nout))[0])
    except TypeError:
        return dtype


def check_numeric(name: str, dtype: DType, *, real: bool = False) -> None:
    """Raises an error unless `dtype` is boolean or a number. With `real`, complex is refused."""
    if dtype._kind not in (_REAL_KINDS if real else dtypes.NUMERIC_KINDS):
        wanted = "real" if real else "numeric"
        raise InvalidTypeError(f"{name}: the dtype must be {wanted}, not {dtype}")


def inexact(name: str, x: Tensor, *, real: bool = False) -> Tensor:
    """Returns `x` as a real or complex float. Integers and booleans become the default float."""
    check_numeric(name, x.dtype, real=real)
    return x if x.dtype._kind in ("float", "complex") else cast(x, context_of(x).default_float)


def widened(x: Tensor) -> Tensor:
    """Casts 16-bit floats to `float32`, since they lack kernels or sum too coarsely."""
    return cast(x, dtypes.float32) if x.dtype._kind == "float" and x.dtype.itemsize < 4 else x


def for_statistics(name: str, x: Tensor, *, real: bool = False) -> tuple[Tensor, DType]:
    """Returns `x` in a float that holds it exactly, as far as one can, and the result's dtype.

    In `float32`, 1700000000 and 1700000010 are the same number.
    """
    check_numeric(name, x.dtype, real=real)
    if x.dtype._kind in ("float", "complex"):
        return widened(x), x.dtype
    result = context_of(x).default_float
    is_wide = x.dtype.itemsize > 2 or result is dtypes.float64
    return cast(x, dtypes.float64 if is_wide else dtypes.float32), result


def promoted(name: str, *values: Any) -> list[Tensor]:
    """Converts `values` to tensors, and casts them to their common dtype."""
    if values and all(isinstance(x, Tensor) and x.dtype is values[0].dtype for x in values):
        return list(values)
    tensors, dtype = operands(name, *values)
    return [cast(tensor, dtype) for tensor in tensors]


def with_scalar(name: str, dtype: DType, value: Any, context: Backend) -> DType:
    """Returns the common dtype of a tensor of `dtype` and a Python or NumPy scalar."""
    if isinstance(value, np.generic):
        own = as_dtype(value.dtype)
        is_weak = fits(own._kind, dtype) and not context.has_numpy_dtypes
        return dtype if is_weak else promote(name, dtype, own)
    kind = next(kind for cls, kind in PYTHON_KINDS.items() if isinstance(value, cls))
    if fits(kind, dtype):
        return dtype
    check_numeric(name, dtype)
    if dtype._kind == "float":
        return complex_of(dtype)
    return default_dtype(kind, context.default_float)


def is_scalar(value: Any) -> bool:
    """Returns whether `value` is a Python or NumPy scalar other than a string. No tensor is."""
    return isinstance(value, int | float | complex | np.generic) and not isinstance(
        value, str | bytes
    )


def cached_scalar(value: Any, dtype: DType) -> Handle | None:
    """Returns the constant for a Python number, or None if `dtype` cannot take it as it is."""
    # 0.0 and -0.0 are one key, so the negative one goes by another.
    negative_zero = type(value) is float and not value and math.copysign(1, value) < 0
    key = (type(value), "-0" if negative_zero else value, dtype._code)
    handle = _scalars.get(key)
    if handle is None and fits(PYTHON_KINDS[type(value)], dtype):
        try:
            handle = literal(*to_array(value, dtype, dtypes.float32))
        except Error:
            return None
        if len(_scalars) >= _MAX_SCALARS:
            _scalars.clear()
        _scalars[key] = handle
    return handle


def scalar_operand(value: Any, dtype: DType) -> Handle | None:
    """Returns `cached_scalar` of a Python or NumPy number, and None for any other value."""
    if isinstance(value, np.number):
        value = value.item()
    return cached_scalar(value, dtype) if type(value) in PYTHON_KINDS else None


def operands(name: str, *values: Any) -> tuple[list[Tensor], DType]:
    """Converts `values` to tensors, and returns them with their common dtype, without casting."""
    if all(isinstance(value, Tensor) for value in values):
        return list(values), promote(name, *(value.dtype for value in values))
    context = context_of(*values)

    def convert(value: Any, dtype: DType | None) -> Tensor:
        value = unwrapped(value)
        if isinstance(value, Tensor):
            return value
        if dtype is not None and isinstance(value, np.generic):
            value = value.item()  # So that a number out of range is an error, and does not wrap.
        try:
            return wrap(literal(*to_array(value, dtype, context.default_float)))
        except Error as error:
            error.args = (f"{name}: {error}",)
            raise

    tensors = {i: convert(value, None) for i, value in enumerate(values) if not is_scalar(value)}
    tensors = tensors or {0: convert(values[0], None)}
    dtype = promote(name, *(tensor.dtype for tensor in tensors.values()))
    for i, tensor in tensors.items():
        # A list's floats must not pass through the default float on their way to a wider dtype.
        is_list = isinstance(values[i], list | tuple)
        if is_list and tensor.dtype is not dtype and tensor.dtype._kind in ("float", "complex"):
            tensors[i] = convert(values[i], dtype)
    scalars = {i: value for i, value in enumerate(values) if i not in tensors}
    for value in scalars.values():
        dtype = with_scalar(name, dtype, value, context)
    tensors |= {i: convert(value, dtype) for i, value in scalars.items()}
    return [tensors[i] for i in range(len(values))], dtype
