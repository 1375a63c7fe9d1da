"""Linear algebra."""

from functools import partial
from typing import Any

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
    on_floats,
    plain,
)
from keras_teletensor.src.tensors import (
    as_tensors,
    cast,
    floats,
    promoted_tensors,
)
from teletensor import Tensor

det = on_floats(tt.linalg.det)
inv = on_floats(tt.linalg.inv)
norm = on_floats(tt.linalg.norm)
eig = plain(tt.linalg.eig)
eigh = plain(tt.linalg.eigh)
matrix_power = plain(tt.linalg.matrix_power)


def cholesky(a: Any, upper: bool = False) -> Tensor:
    return tt.linalg.cholesky(floats(a), upper=upper)


def cholesky_inverse(a: Any, upper: bool = False) -> Tensor:
    a = floats(a)
    inverse = tt.linalg.solve_triangular(a, tt.eye(a.shape[-1], dtype=a.dtype), lower=not upper)
    return inverse @ inverse.mT if upper else inverse.mT @ inverse


def _eliminate(column: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Takes one step of Gaussian elimination, with the largest pivot that is left."""
    matrix, pivots = state
    rows, columns = (tt.arange(size) for size in matrix.shape)
    best = tt.argmax(tt.where(rows >= column, abs(matrix[:, column]), -1))
    matrix = matrix[tt.where(rows == column, best, tt.where(rows == best, column, rows))]
    pivot, is_below = matrix[column, column], (rows > column)[:, None]
    factors = matrix[:, column][:, None] / tt.where(pivot == 0, 1, pivot)
    reduced = tt.where(is_below & (columns > column), matrix - factors * matrix[column], matrix)
    pivots = tt.where(rows[: pivots.shape[0]] == column, best, pivots)
    return tt.where(is_below & (columns == column), factors, reduced), pivots


def lu_factor(a: Any) -> Any:
    """Gives LAPACK's pivots, for any shape. TensorFlow's kernel does neither."""
    a = floats(a)
    if a.ndim > 2:
        return tt.vmap(lu_factor)(a)
    steps = min(a.shape)
    factors, pivots = tt.fori_loop(0, steps, _eliminate, (a, tt.arange(steps)))
    return factors, cast(pivots, "int32")


def qr(x: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"Expected one of {{'reduced', 'complete'}}. Received: mode={mode}")
    return tuple(tt.linalg.qr(floats(x), mode))


def _solved(solver: Function, a: Any, b: Any) -> Any:
    """Keras takes a `b` with one axis fewer than `a` for a stack of vectors."""
    a, b = promoted_tensors(a, b, to_float=True)
    return solver(a, b[..., None])[..., 0] if b.ndim == a.ndim - 1 else solver(a, b)


def solve(a: Any, b: Any) -> Any:
    return _solved(tt.linalg.solve, a, b)


def solve_triangular(a: Any, b: Any, lower: bool = False) -> Any:
    return _solved(partial(tt.linalg.solve_triangular, lower=lower), a, b)


def svd(x: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    return tt.linalg.svd(floats(x), full_matrices, compute_uv)


def lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    a, b = promoted_tensors(a, b, to_float=True)
    return pinv(a, rcond) @ b


def pinv(x: Any, rcond: float | None = None) -> Tensor:
    return tt.linalg.pinv(floats(x), rtol=rcond)


def matrix_rank(x: Any, tol: float | None = None) -> Tensor:
    x = floats(x)
    if x.ndim < 2:
        raise ValueError(f"Expected input to have rank >= 2, not shape {x.shape}")
    return cast(tt.linalg.matrix_rank(x, tol), "int32")


def jvp(fun: Function, primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    return tt.jvp(fun, as_tensors(primals), as_tensors(tangents), has_aux)
