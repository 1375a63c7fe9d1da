"""The functions of `scipy.special` that TensorFlow has kernels for, or that follow from those."""

import math
from typing import Any

import numpy as np

from teletensor._array import elementwise as xp, reductions
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.composed import at_full_size
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, op
from teletensor._array.rules.promotion import inexact, promoted, widened
from teletensor._array.rules.shapes import Axes
from teletensor._array.rules.sizes import broadcast_op, reshaped_like
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes


def _floats(name: str, *values: Any) -> list[Tensor]:
    """Converts `values` to tensors of one real floating dtype."""
    tensors = promoted(name, *values) if len(values) > 1 else map(as_tensor, values)
    return [inexact(name, each, real=True) for each in tensors]


def _apply(name: str, kernel: str, *values: Any) -> Tensor:
    """Runs the op `kernel` in `float64`, casts the result back, and mends its edge cases."""
    inputs = _floats(name, *values)
    run = at_full_size if kernel == "Betainc" else broadcast_op
    # Several of the float32 kernels overflow, or lose every digit, for large arguments.
    result = cast(run(kernel, *(cast(each, dtypes.float64) for each in inputs)), inputs[0].dtype)
    if kernel.startswith(("BesselK", "BesselY")):  # These give an infinity outside their domain.
        return select(inputs[0] < 0, math.nan, result)
    if len(inputs) > 1:  # These have shortcuts that overlook a NaN.
        for each in inputs:
            result = select(xp.isnan(each), each, result)
    return result


@composite
def dawsn(x: Any, /) -> Tensor:
    """Returns Dawson's integral."""
    return _apply("dawsn", "Dawsn", x)


@composite
def erf(x: Any, /) -> Tensor:
    """Returns the error function."""
    (x,) = _floats("erf", x)
    return _apply("erf", "Erf", xp.clip(x, -10, 10))  # The kernel gives NaN for infinity.


@composite
def erfc(x: Any, /) -> Tensor:
    """Returns `1 - erf(x)`, accurate for large `x`."""
    return _apply("erfc", "Erfc", x)


@composite
def erfinv(x: Any, /) -> Tensor:
    """Returns the inverse of `erf`."""
    (x,) = _floats("erfinv", x)
    return select(abs(x) < 1e-8, x * (math.sqrt(math.pi) / 2), _apply("erfinv", "Erfinv", x))


@composite
def expit(x: Any, /) -> Tensor:
    """Returns the logistic function, `1 / (1 + exp(-x))`."""
    return _apply("expit", "Sigmoid", x)


@composite
def gammaln(x: Any, /) -> Tensor:
    """Returns the logarithm of the gamma function's magnitude."""
    return _apply("gammaln", "Lgamma", x)


@composite
def ndtri(x: Any, /) -> Tensor:
    """Returns the inverse of `ndtr`."""
    return _apply("ndtri", "Ndtri", x)


@composite
def spence(x: Any, /) -> Tensor:
    """Returns Spence's function, the dilogarithm of `1 - x`."""
    return _apply("spence", "Spence", x)


@composite
def i0(x: Any, /) -> Tensor:
    """Returns the modified Bessel function of the first kind, of order 0."""
    return _apply("i0", "BesselI0", x)


@composite
def i0e(x: Any, /) -> Tensor:
    """Returns `i0(x) * exp(-abs(x))`."""
    return _apply("i0e", "BesselI0e", x)


@composite
def i1(x: Any, /) -> Tensor:
    """Returns the modified Bessel function of the first kind, of order 1."""
    return _apply("i1", "BesselI1", x)


@composite
def i1e(x: Any, /) -> Tensor:
    """Returns `i1(x) * exp(-abs(x))`."""
    return _apply("i1e", "BesselI1e", x)


@composite
def k0(x: Any, /) -> Tensor:
    """Returns the modified Bessel function of the second kind, of order 0."""
    return _apply("k0", "BesselK0", x)


@composite
def k0e(x: Any, /) -> Tensor:
    """Returns `k0(x) * exp(x)`."""
    return _apply("k0e", "BesselK0e", x)


@composite
def k1(x: Any, /) -> Tensor:
    """Returns the modified Bessel function of the second kind, of order 1."""
    return _apply("k1", "BesselK1", x)


@composite
def k1e(x: Any, /) -> Tensor:
    """Returns `k1(x) * exp(x)`."""
    return _apply("k1e", "BesselK1e", x)


@composite
def j0(x: Any, /) -> Tensor:
    """Returns the Bessel function of the first kind, of order 0."""
    return _apply("j0", "BesselJ0", x)


@composite
def j1(x: Any, /) -> Tensor:
    """Returns the Bessel function of the first kind, of order 1."""
    return _apply("j1", "BesselJ1", x)


@composite
def y0(x: Any, /) -> Tensor:
    """Returns the Bessel function of the second kind, of order 0."""
    return _apply("y0", "BesselY0", x)


@composite
def y1(x: Any, /) -> Tensor:
    """Returns the Bessel function of the second kind, of order 1."""
    return _apply("y1", "BesselY1", x)


@composite
def digamma(x: Any, /) -> Tensor:
    """Returns the derivative of `gammaln`."""
    (x,) = _floats("digamma", x)
    return select(x == 0, -1 / x, _apply("digamma", "Digamma", x))


psi = digamma


@composite
def polygamma(n: Any, x: Any, /) -> Tensor:
    """Returns the `n`th derivative of `digamma`."""
    return _apply("polygamma", "Polygamma", n, x)


@composite
def zeta(x: Any, q: Any = None, /) -> Tensor:
    """Returns the Hurwitz zeta function, or Riemann's without `q`. It is NaN for `x` below 1."""
    return _apply("zeta", "Zeta", x, 1 if q is None else q)


@composite
def gammainc(a: Any, x: Any, /) -> Tensor:
    """Returns the regularised lower incomplete gamma function."""
    a, x = _floats("gammainc", a, x)
    # From the mean up, the kernel's series is too slow to converge for large `a`.
    result = select((x >= a) & (a > 100), 1 - gammaincc(a, x), _apply("gammainc", "Igamma", a, x))
    return select((x == math.inf) & (a > 0), 1, result)


@composite
def gammaincc(a: Any, x: Any, /) -> Tensor:
    """Returns `1 - gammainc(a, x)`, accurate for large `x`."""
    return _apply("gammaincc", "Igammac", a, x)


@composite
def betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """Returns the regularised incomplete beta function."""
    return _apply("betainc", "Betainc", a, b, x)


@composite
def stdtr(df: Any, t: Any, /) -> Tensor:
    """Returns the distribution function of Student's t."""
    df, given = _floats("stdtr", df, t)
    df, t = cast(df, dtypes.float64), cast(given, dtypes.float64)
    tail = betainc(df / 2, 0.5, df / (t * t + df)) / 2
    return cast(select(t < 0, tail, 1 - tail), given.dtype)


@composite
def expi(x: Any, /) -> Tensor:
    """Returns the exponential integral."""
    (given,) = _floats("expi", x)
    x = cast(given, dtypes.float64)
    # The kernel takes only positive numbers. Down to -1 there is a series, and below that the
    # incomplete gamma function as its order goes to 0.
    series: Any = 0.0
    for term in range(20, 0, -1):
        series = (series + 1 / (term * math.factorial(term))) * x
    near = series + xp.log(abs(x)) + np.euler_gamma
    negative = select(x < -1, gammaincc(1e-17, abs(x)) * -1e17, near)
    return cast(select(x > 0, _apply("expi", "Expint", x), negative), given.dtype)


@composite
def fresnel(x: Any, /) -> tuple[Tensor, Tensor]:
    """Returns the Fresnel sine and cosine integrals."""
    return _apply("fresnel", "FresnelSin", x), _apply("fresnel", "FresnelCos", x)


@composite
def xlogy(x: Any, y: Any, /) -> Tensor:
    """Returns `x * log(y)`, which is 0 where `x` is."""
    return _apply("xlogy", "Xlogy", x, y)


@composite
def xlog1py(x: Any, y: Any, /) -> Tensor:
    """Returns `x * log1p(y)`, which is 0 where `x` is."""
    return _apply("xlog1py", "Xlog1py", x, y)


@composite
def entr(x: Any, /) -> Tensor:
    """Returns `-x * log(x)`, which is minus infinity for negative `x`."""
    (x,) = _floats("entr", x)
    return select(x < 0, -math.inf, 0 - xlogy(x, x))


@composite
def logit(x: Any, /) -> Tensor:
    """Returns the inverse of `expit`."""
    (x,) = _floats("logit", x)
    # Near one half the quotient is close to 1, and its logarithm loses digits.
    return select(abs(x - 0.5) < 0.2, 2 * xp.atanh(2 * x - 1), xp.log(x / (1 - x)))


@composite
def ndtr(x: Any, /) -> Tensor:
    """Returns the standard normal distribution function."""
    (x,) = _floats("ndtr", x)
    return 0.5 * erfc(x * -math.sqrt(0.5))


@composite
def log_ndtr(x: Any, /) -> Tensor:
    """Returns `log(ndtr(x))`, accurate far into both tails."""
    (given,) = _floats("log_ndtr", x)
    x = cast(given, dtypes.float64)
    # Each branch gets an input that is safe for it, so that neither has a NaN to leak.
    far, near = xp.minimum(x, -20), xp.maximum(x, -20)
    series: Any = 1.0
    for term in range(19, 0, -2):
        series = 1 - term * series / (far * far)
    tail = xp.log(series / (-far * math.sqrt(2 * math.pi))) - far * far / 2
    middle = select(near > 0, xp.log1p(-ndtr(-abs(near))), xp.log(ndtr(near)))
    return cast(select(x < -20, tail, middle), given.dtype)


@composite
def betaln(a: Any, b: Any, /) -> Tensor:
    """Returns the logarithm of the beta function's magnitude."""
    a, b = _floats("betaln", a, b)
    first, second = cast(a, dtypes.float64), cast(b, dtypes.float64)
    return cast(gammaln(first) + gammaln(second) - gammaln(first + second), a.dtype)


@composite
def gamma(x: Any, /) -> Tensor:
    """Returns the gamma function."""
    (given,) = _floats("gamma", x)
    x = cast(given, dtypes.float64)
    size, whole = xp.exp(gammaln(x)), xp.floor(x)
    signed = select(xp.signbit(x) & ((whole % 2 == 1) | (x == 0)), -size, size)
    return cast(select((x < 0) & (x == whole), math.nan, signed), given.dtype)


@composite
def logsumexp(a: Any, /, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """Returns `log(sum(exp(a)))` along `axis` or overall, without overflow on the way."""
    (given,) = _floats("logsumexp", a)
    x = widened(given)
    # It cancels out, so it has no gradient.
    largest = op("StopGradient", x, shape=known_shape(x))
    largest = reductions.max(largest, axis, keepdims=True)
    shift = select(xp.isfinite(largest), largest, 0)
    total = xp.log(reductions.sum(xp.exp(x - shift), axis, keepdims=keepdims))
    return cast(total + reshaped_like(shift, total), given.dtype)


__all__ = [
    "betainc",
    "betaln",
    "dawsn",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "expi",
    "expit",
    "fresnel",
    "gamma",
    "gammainc",
    "gammaincc",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "j0",
    "j1",
    "k0",
    "k0e",
    "k1",
    "k1e",
    "log_ndtr",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "spence",
    "stdtr",
    "xlog1py",
    "xlogy",
    "y0",
    "y1",
    "zeta",
]
