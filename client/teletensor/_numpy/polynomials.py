"""Polynomials, as vectors of coefficients with the highest power first."""

from typing import Any

import numpy as np

from teletensor._array import (
    creation,
    data_types,
    elementwise as ew,
    joining,
    reductions,
    sorting,
)
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import (
    composite,
)
from teletensor._array.rules.promotion import (
    inexact,
    promote,
    promoted,
    real_of,
)
from teletensor._array.rules.shapes import (
    count,
)
from teletensor._array.rules.sizes import (
    expanded,
    iota,
    with_axis,
)
from teletensor._core.tensor import Tensor
from teletensor._numpy import linalg
from teletensor._numpy.calculus import convolve
from teletensor._numpy.diagonals import diag
from teletensor._numpy.keywords import (
    along_axis,
    as_default,
    conjugated,
    doubles,
    is_complex,
    on_host,
)
from teletensor._numpy.shaping import atleast_1d, trim_zeros
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)


def _coefficients(p: Any) -> Tensor:
    x: Tensor = atleast_1d(p.coeffs if isinstance(p, np.poly1d) else p)
    return x


@composite
def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    """Returns a matrix whose `N` columns are the powers of a vector, from the highest down."""
    if (x := as_tensor(x)).ndim != 1:
        raise InvalidArgumentError(f"vander: needs a vector, not shape {x.shape}")
    width = len(x) if N is None else count("vander", "N", N)
    factors = expanded(with_axis(x, 1), [len(x), max(width - 1, 0)])
    powers = reductions.cumulative_prod(
        factors, axis=1, dtype=promote("vander", x.dtype, dtypes.int64), include_initial=True
    )
    return as_default(powers[:, :width][:, :: 1 if increasing else -1], x)


@composite
def polyval(p: Any, x: Any) -> Tensor:
    """Evaluates a polynomial at `x`."""
    coefficients, x = _coefficients(p), as_tensor(x)
    result = creation.zeros_like(x)
    for index in range(len(coefficients)):
        result = result * x + coefficients[index]
    return result


def _aligned(a1: Any, a2: Any) -> list[Tensor]:
    pair = _coefficients(a1), _coefficients(a2)
    return [joining.pad(each, (max(map(len, pair)) - len(each), 0)) for each in pair]


@composite
def polyadd(a1: Any, a2: Any) -> Tensor:
    """Adds two polynomials."""
    return ew.add(*_aligned(a1, a2))


@composite
def polysub(a1: Any, a2: Any) -> Tensor:
    """Subtracts the second polynomial from the first."""
    return ew.subtract(*_aligned(a1, a2))


def _trimmed(p: Any) -> Tensor:
    x = trim_zeros(_coefficients(p), "f")
    return x if len(x) else joining.pad(x, (1, 0))


@composite
def polymul(a1: Any, a2: Any) -> Tensor:
    """Multiplies two polynomials."""
    return convolve(_trimmed(a1), _trimmed(a2))


@composite
def polydiv(u: Any, v: Any) -> tuple[Tensor, Tensor]:
    """Returns the quotient and the remainder of two polynomials."""
    rest, divisor = promoted("polydiv", *(inexact("polydiv", _coefficients(x)) for x in (u, v)))
    rest, width = rest.copy(), len(divisor)
    quotient = creation.zeros(max(len(rest) - width + 1, 1), rest.dtype)
    for index in range(len(rest) - width + 1):
        quotient[index] = factor = rest[index] / divisor[0]
        rest[index : index + width] -= factor * divisor
    is_kept = (abs(rest) > 1e-8) | ew.isnan(rest) | (iota(len(rest)) == len(rest) - 1)
    return quotient, rest[reductions.argmax(is_kept) :]


@composite
def polyder(p: Any, m: int = 1) -> Tensor:
    """Returns the `m`th derivative of a polynomial."""
    x = _coefficients(p)
    for _ in range(count("polyder", "m", m)):
        x = x[:-1] * creation.arange(len(x) - 1, 0, -1)
    return as_default(x, p)


@composite
def polyint(p: Any, m: int = 1, k: Any = None) -> Tensor:
    """Returns the `m`th integral of a polynomial. `k` has the constants, the first one's first."""
    x, times = _coefficients(p), count("polyint", "m", m)
    constants = (
        joining.broadcast_to(doubles(0 if k is None else k), [times])
        if np.size(on_host(k)) == 1
        else doubles(k)
    )
    if len(constants) < times:
        raise InvalidArgumentError(f"polyint: k must be one number, or {times}")
    for step in range(times):
        x = joining.concat([x / creation.arange(len(x), 0, -1), constants[step : step + 1]])
    return as_default(x, p)


@composite
def poly(seq_of_zeros: Any) -> Tensor:
    """Returns the polynomial that has these roots, or a square matrix's characteristic one."""
    zeros = _coefficients(seq_of_zeros)
    zeros = inexact("poly", linalg.eigvals(zeros) if zeros.ndim == 2 else zeros)
    zeros = as_default(doubles(zeros)) if zeros.dtype.itemsize < 4 else zeros
    if zeros.ndim != 1:
        raise InvalidArgumentError("poly: needs a vector or a square matrix")
    result = creation.ones(1 if len(zeros) else (), zeros.dtype)
    for index in range(len(zeros)):
        result = joining.concat(
            [result[:1], joining.pad(result[1:], (0, 1)) - zeros[index] * result]
        )
    if is_complex(zeros):
        gap = abs(sorting.sort(zeros) - sorting.sort(conjugated(zeros)))
        # The eigenvalues of a real matrix come in pairs, though not to the last bit.
        is_real_matrix = getattr(seq_of_zeros, "ndim", 1) == 2 and not is_complex(
            as_tensor(seq_of_zeros)
        )
        if is_real_matrix or reductions.all(gap == 0):
            return ew.real(result)
    return result


@composite
def roots(p: Any) -> Tensor:
    """Returns the roots of a polynomial, which are real if they all can be."""
    if (given := _coefficients(p)).ndim != 1:
        raise InvalidArgumentError(f"roots: needs a vector, not shape {given.shape}")
    full = inexact("roots", trim_zeros(given, "f"))
    x = trim_zeros(full, "b")
    found = x[:0]
    if len(x) > 1:
        companion = diag(creation.ones(len(x) - 2, x.dtype), -1)
        companion[0] = -x[1:] / x[0]
        found = linalg.real_if_possible(companion, linalg.eigvals(companion))[0]
    return joining.pad(found, (0, len(full) - len(x)))


@composite
def polyfit(
    x: Any,
    y: Any,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """Fits a polynomial of degree `deg` to points by least squares, with the weights `w`."""
    at, values = inexact("polyfit", as_tensor(x)), inexact("polyfit", as_tensor(y))
    terms = count("polyfit", "deg", deg) + 1
    if at.ndim != 1 or not at.size or values.ndim not in (1, 2) or len(at) != len(values):
        raise InvalidTypeError(f"polyfit: x of shape {at.shape} and y of {values.shape} do not fit")
    rcond = len(at) * data_types.finfo(at).eps if rcond is None else rcond
    matrix, values = vander(doubles(at), terms), doubles(values)
    if w is not None:
        matrix, values = (each * along_axis(doubles(w), 0, each.ndim) for each in (matrix, values))
    scale = ew.sqrt(reductions.sum(matrix * matrix, 0))
    matrix = matrix / scale
    fitted, residuals, rank, singular = linalg.lstsq(matrix, values, rcond)
    fitted = as_default(fitted / along_axis(scale, 0, fitted.ndim), x, y)
    if full:
        return (
            fitted,
            as_default(residuals, x, y),
            rank,
            as_default(singular, x, y),
            asarray(rcond, real_of(at.dtype)),
        )
    if not cov:
        return fitted
    if cov != "unscaled" and len(at) <= terms:
        raise InvalidArgumentError("polyfit: scaling the covariance needs more points than terms")
    spread = linalg.inv(matrix.T @ matrix) / (with_axis(scale, 1) * scale)
    spread = spread if values.ndim == 1 else with_axis(spread, 2)
    return fitted, as_default(
        spread if cov == "unscaled" else spread * residuals / (len(at) - terms), x, y
    )


__all__ = [
    "poly",
    "polyadd",
    "polyder",
    "polydiv",
    "polyfit",
    "polyint",
    "polymul",
    "polysub",
    "polyval",
    "roots",
    "vander",
]
