"""Covariance and correlation matrices."""

import math
from typing import Any

from teletensor._array import elementwise, reductions
from teletensor._array.joining import concat
from teletensor._array.linalg.matrices import diagonal
from teletensor._array.rules.composed import imaginary_part, make_complex, real_part
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import (
    cast,
    composite,
    context_of,
    known_shape,
    known_size,
    require,
)
from teletensor._array.rules.promotion import (
    check_numeric,
    for_statistics,
    promote,
    real_of,
    widened,
)
from teletensor._array.rules.shapes import differ, integer
from teletensor._array.rules.sizes import reshaped, sizes, with_axis
from teletensor._core.tensor import Tensor
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _result_dtype(name: str, tables: list[Tensor], dtype: Any) -> DType:
    for each in tables:
        check_numeric(name, each.dtype)
    if dtype is None:
        floats = [each.dtype for each in tables if each.dtype._kind in ("float", "complex")]
        return promote(name, context_of(*tables).default_float, *floats)
    if as_dtype(dtype)._kind not in ("float", "complex"):
        raise InvalidTypeError(f"{name}: dtype must be floating, not {as_dtype(dtype)}")
    return as_dtype(dtype)


def _observations(name: str, m: Any, y: Any, rowvar: bool, dtype: Any) -> tuple[Tensor, int, DType]:
    """Returns the data as one matrix, the axis of its observations, and the result's dtype.

    The matrix keeps the orientation that it came in, since a transpose may be a copy.
    """
    tables = [as_tensor(each) for each in ((m,) if y is None else (m, y))]
    wanted, axis = _result_dtype(name, tables, dtype), 1 if rowvar else 0
    matrices: list[Tensor] = []
    for each in tables:
        if each.ndim > 2:
            raise InvalidArgumentError(f"{name}: needs two axes at most, not {known_shape(each)}")
        is_row = each.ndim == 2 and known_size(each, 0) == 1
        # A vector is one variable. In NumPy so is a `y` of one row, whatever `rowvar` says.
        if each.ndim < 2 or (matrices and is_row and not rowvar):
            length = math.prod(sizes(each))
            each = reshaped(each, [1, length] if rowvar else [length, 1])
        if each.dtype._kind in ("float", "complex"):
            matrices.append(widened(cast(each, wanted)))
        else:  # Large integers need a wider float than the result's, until the mean is taken off.
            exact = for_statistics(name, each)[0]
            matrices.append(cast(exact, promote(name, exact.dtype, wanted)))
    counts = [known_size(each, axis) for each in matrices]
    if differ(counts[0], counts[-1]):
        raise InvalidArgumentError(
            f"{name}: the two have {counts[0]} and {counts[-1]} observations, which must be equal"
        )
    return matrices[0] if y is None else concat(matrices, 1 - axis), axis, wanted


def _checked_weights(what: str, given: Any, data: Tensor, axis: int) -> Tensor:
    weights = given if isinstance(given, Tensor) else asarray(given, real_of(data.dtype))
    check_numeric("cov", weights.dtype, real=True)
    count = known_size(data, axis)
    if weights.ndim != 1 or differ(known_size(weights, 0), count):
        raise InvalidArgumentError(
            f"cov: {what} needs one number for each of {count} observations, "
            f"not shape {known_shape(weights)}"
        )
    weights = cast(weights, real_of(data.dtype))
    if what == "fweights":
        is_whole = weights == elementwise.floor(weights)
        weights = require(weights, is_whole, "cov: fweights must be whole", InvalidTypeError)
    return require(weights, ~(weights < 0), f"cov: {what} cannot be negative")


def _sums_of_products(centred: Tensor, weighted: Tensor, axis: int) -> Tensor:
    """Sums the products of each pair of variables over the observations."""
    if weighted.dtype._kind == "complex":
        weighted = elementwise.conj(weighted)
    return centred @ weighted.T if axis else centred.T @ weighted


def _per_degree_of_freedom(sums: Tensor, freedom: Any) -> Tensor:
    """Divides by the degrees of freedom. With none left, the result is infinite or NaN."""
    if isinstance(freedom, Tensor):
        return sums * (1 / elementwise.maximum(cast(freedom, real_of(sums.dtype)), 0))
    return sums * (1 / freedom if freedom > 0 else math.inf)


def _unweighted_covariance(data: Tensor, axis: int, ddof: int) -> Tensor:
    centred = data - reductions.mean(data, axis, keepdims=True)
    return _per_degree_of_freedom(
        _sums_of_products(centred, centred, axis), sizes(data)[axis] - ddof
    )


def _weighted_covariance(
    data: Tensor, axis: int, ddof: int, fweights: Any, aweights: Any
) -> Tensor:
    importance = None if aweights is None else _checked_weights("aweights", aweights, data, axis)
    weights = importance if fweights is None else _checked_weights("fweights", fweights, data, axis)
    assert weights is not None
    if fweights is not None and importance is not None:
        weights = weights * importance
    total = reductions.sum(weights)
    total = require(total, total != 0, "cov: the weights add up to zero")
    lost = ddof if importance is None else ddof * reductions.sum(weights * importance) / total
    weights = with_axis(weights, 1 - axis)
    centred = data - reductions.sum(data * weights, axis, keepdims=True) / total
    return _per_degree_of_freedom(_sums_of_products(centred, centred * weights, axis), total - lost)


def _squeezed(matrix: Tensor) -> Tensor:
    """Turns the 1 by 1 result for a single variable into a scalar."""
    return reshaped(matrix, []) if matrix.shape == (1, 1) else matrix


@composite
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Tensor:
    """Returns the covariance of each pair of rows of `m` and `y`, or of columns without `rowvar`.

    Sums are divided by the count less `ddof`, which is 1 by default, or 0 with `bias`. `fweights`
    says how often each observation was made, and `aweights` how much it matters. The result is at
    least as wide as the default float.
    """
    if ddof is None:
        ddof = 0 if bias else 1
    elif not (isinstance(ddof, float) and ddof % 1 == 0):
        ddof = integer("cov", "ddof", ddof)
    data, axis, wanted = _observations("cov", m, y, rowvar, dtype)
    if fweights is None and aweights is None:
        matrix = _unweighted_covariance(data, axis, int(ddof))
    else:
        matrix = _weighted_covariance(data, axis, int(ddof), fweights, aweights)
    return _squeezed(cast(matrix, wanted))


@composite
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Tensor:
    """Returns Pearson's correlation of each pair of variables, which are given as to `cov`."""
    data, axis, wanted = _observations("corrcoef", x, y, rowvar, dtype)
    matrix = _unweighted_covariance(data, axis, 1)
    spread = elementwise.sqrt(elementwise.real(diagonal(matrix)))
    matrix = matrix / with_axis(spread, 1) / spread
    # Rounding can take a coefficient just beyond 1.
    if matrix.dtype._kind == "complex":
        matrix = make_complex(real_part(matrix).clip(-1, 1), imaginary_part(matrix).clip(-1, 1))
    else:
        matrix = matrix.clip(-1, 1)
    return _squeezed(cast(matrix, wanted))


__all__ = ["corrcoef", "cov"]
