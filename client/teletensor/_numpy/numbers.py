"""Elementwise functions of NumPy's that are no ufuncs, and comparisons of whole tensors."""

import math
from typing import Any

import numpy as np

from teletensor._array import (
    data_types,
    elementwise as ew,
    joining,
    reductions,
    special,
)
from teletensor._array.destinations import into
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.composed import imaginary_part, make_complex, real_part
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import (
    cast,
    colocated,
    composite,
)
from teletensor._array.rules.promotion import (
    check_numeric,
    inexact,
    promoted,
)
from teletensor._array.rules.sizes import (
    moved,
    reshaped,
    with_axis,
)
from teletensor._array.slicing import along
from teletensor._array.tensor.complex_parts import imag, real
from teletensor._core.tensor import Tensor
from teletensor._numpy import ufuncs
from teletensor._numpy.keywords import (
    check_choice,
    doubles,
    is_complex,
    is_inexact,
    operand,
    precise,
    with_one_axis,
)
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidTypeError,
)


@composite
def isclose(
    a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Returns whether `abs(a - b) <= atol + rtol * abs(b)`, or the two are equal."""
    x, y = promoted("isclose", a, b)
    if not is_inexact(y):
        x, y = doubles(x), doubles(y)
    is_close: Tensor = ((abs(x - y) <= operand(atol) + operand(rtol) * abs(y)) & ew.isfinite(y)) | (
        x == y
    )
    return is_close | (ew.isnan(x) & ew.isnan(y)) if equal_nan else is_close


def allclose(
    a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> Tensor:
    """Returns whether `isclose` holds everywhere."""
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


@composite
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Tensor:
    """Returns whether two tensors have the same shape and equal elements."""
    x, y = precise(a1), precise(a2)
    if x.shape != y.shape:
        return asarray(False)
    return reductions.all((x == y) | (ew.isnan(x) & ew.isnan(y)) if equal_nan else x == y)


@composite
def array_equiv(a1: Any, a2: Any) -> Tensor:
    """Returns whether two tensors broadcast together, and then have equal elements."""
    x, y = precise(a1), precise(a2)
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return (
        reductions.all(x == y) if all(m == n or 1 in (m, n) for m, n in pairs) else asarray(False)
    )


def clip(
    x: Any,
    /,
    min: Any = None,
    max: Any = None,
    *,
    out: Any = None,
    a_min: Any = None,
    a_max: Any = None,
    **keywords: Any,
) -> Tensor:
    """Limits `x` to lie between the bounds. None is no bound. It takes a ufunc's keywords too."""
    min, max = a_min if min is None else min, a_max if max is None else max
    if not keywords:
        return ew.clip(x, min, max, out=out)
    return ufuncs.positive(ew.clip(x, min, max), out=out, **keywords)


def around(a: Any, decimals: int = 0, out: Any = None) -> Tensor:
    """Is `round`."""
    return ew.round(a, decimals, out=out)


def fix(x: Any, out: Any = None) -> Tensor:
    """Rounds towards zero."""
    return into("fix", out, ew.trunc(x))


def _finite(x: Tensor, nan: Any, posinf: Any, neginf: Any) -> Tensor:
    limits = data_types.finfo(x)
    for is_odd, value in (
        (x == -math.inf, limits.min if neginf is None else neginf),
        (x == math.inf, limits.max if posinf is None else posinf),
        (ew.isnan(x), nan),
    ):
        x = select(is_odd, cast(precise(value), x.dtype), x)
    return x


def nan_to_num(
    x: Tensor, copy: bool | None = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tensor:
    """Replaces NaN with `nan`, and infinities with the largest floats. Without `copy`, in place."""
    x = as_tensor(x)
    if not is_inexact(x):
        return x.copy() if copy else x
    with colocated("nan_to_num", x):
        if is_complex(x):
            parts = (_finite(part(x), nan, posinf, neginf) for part in (real_part, imaginary_part))
            result = make_complex(*parts)
        else:
            result = _finite(x, nan, posinf, neginf)
    return into("nan_to_num", None if copy else x, result)


def _real(name: str, x: Any) -> Tensor:
    check_numeric(name, (tensor := as_tensor(x)).dtype, real=True)
    return tensor


def isposinf(x: Any, out: Any = None) -> Tensor:
    """Returns whether `x` is positive infinity."""
    return into("isposinf", out, ew.isinf(x := _real("isposinf", x)) & (x > 0))


def isneginf(x: Any, out: Any = None) -> Tensor:
    """Returns whether `x` is negative infinity."""
    return into("isneginf", out, ew.isinf(x := _real("isneginf", x)) & (x < 0))


def isreal(x: Any) -> Tensor:
    """Returns whether the imaginary part is zero."""
    return ew.imag(x) == 0


def iscomplex(x: Any) -> Tensor:
    """Returns whether the imaginary part is not zero."""
    return ew.imag(x) != 0


def real_if_close(a: Any, tol: float = 100) -> Tensor:
    """Returns the real part if all imaginary parts are within `tol` roundings of zero. It waits."""
    if not is_complex(x := as_tensor(a)):
        return x
    limit = data_types.finfo(x).eps * tol if tol > 1 else tol
    return real(x) if reductions.all(abs(ew.imag(x)) < limit) else x


@composite
def angle(z: Any, deg: bool = False) -> Tensor:
    """Returns the angle of complex numbers from the positive real axis, in radians or degrees."""
    z = as_tensor(z)
    radians = ew.atan2(ew.imag(z) if is_complex(z) else 0, ew.real(z))
    return radians * (180 / math.pi) if deg else radians


@composite
def sinc(x: Any) -> Tensor:
    """Returns `sin(pi * x) / (pi * x)`, which is 1 at 0."""
    x = inexact("sinc", as_tensor(x))
    turn = select(x == 0, 1, x) * math.pi
    return select(x == 0, 1, ew.sin(turn) / turn)


@composite
def i0(x: Any) -> Tensor:
    """Returns the modified Bessel function of the first kind, of order 0."""
    x = inexact("i0", as_tensor(x), real=True)
    return cast(special.i0(x), x.dtype)


def _bit_values(name: str, bitorder: str) -> Any:
    check_choice(name, "bitorder", bitorder, ("big", "little"))
    return (1 << np.arange(8, dtype=np.uint8))[:: -1 if bitorder == "big" else 1]


@composite
def packbits(a: Any, /, axis: int | None = None, bitorder: str = "big") -> Tensor:
    """Packs each eight truth values along `axis` into a `uint8`."""
    x, axis = with_one_axis("packbits", a, axis)
    if is_inexact(x):
        raise InvalidTypeError(f"packbits: needs integers or booleans, not {x.dtype}")
    *others, size = (x := moved(x != 0, axis, -1)).shape
    x = joining.pad(x, [*[(0, 0)] * len(others), (0, -size % 8)])
    weighted = reshaped(x, [*others, -(-size // 8), 8]) * _bit_values("packbits", bitorder)
    return moved(reductions.sum(weighted, -1, dtypes.uint8), -1, axis)


@composite
def unpackbits(
    a: Any, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Tensor:
    """Unpacks each `uint8` along `axis` into eight zeros and ones, and keeps the first `count`."""
    x, axis = with_one_axis("unpackbits", a, axis)
    if x.dtype is not dtypes.uint8:
        raise InvalidTypeError(f"unpackbits: needs uint8, not {x.dtype}")
    *others, size = (x := moved(x, axis, -1)).shape
    flags = reshaped(
        with_axis(x, -1) & _bit_values("unpackbits", bitorder) != 0, [*others, 8 * size]
    )
    flags = joining.pad(flags, [*[(0, 0)] * len(others), (0, max((count or 0) - 8 * size, 0))])
    return moved(cast(along(flags, -1, None, count), dtypes.uint8), -1, axis)


__all__ = [
    "allclose",
    "angle",
    "around",
    "array_equal",
    "array_equiv",
    "clip",
    "fix",
    "i0",
    "imag",
    "isclose",
    "iscomplex",
    "isneginf",
    "isposinf",
    "isreal",
    "nan_to_num",
    "packbits",
    "real",
    "real_if_close",
    "sinc",
    "unpackbits",
]
