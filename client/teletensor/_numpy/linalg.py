"""What `numpy.linalg` has beyond the standard's linear algebra."""

import math
from collections.abc import Sequence
from typing import Any

from teletensor._array import (
    creation,
    data_types,
    elementwise as ew,
    rearranging,
    reductions,
)
from teletensor._array.destinations import into
from teletensor._array.linalg import contractions, factorisations, matrices
from teletensor._array.linalg.factorisations import EighResult, eigvals, inv
from teletensor._array.linalg.matmul import matmul
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    composite,
)
from teletensor._array.rules.promotion import (
    inexact,
    promoted,
    widened,
)
from teletensor._array.rules.shapes import (
    integer,
)
from teletensor._array.rules.sizes import (
    flattened,
    reshaped,
    with_axis,
)
from teletensor._array.slicing import head
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    check_choice,
    conjugated,
    is_complex,
    precise,
    unsupported,
)
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidArgumentError,
    LinAlgError,
)


def real_if_possible(matrix: Tensor, values: Tensor, *more: Tensor) -> list[Tensor]:
    """Returns eigenvalues and vectors as NumPy does: real, if the matrix and the values are."""
    is_real = not is_complex(matrix) and reductions.all(ew.imag(values) == 0)
    return [ew.real(each) if is_real else each for each in (values, *more)]


def _lower_half(name: str, x: Any, half: str) -> Tensor:
    """Returns a Hermitian matrix whose lower half is the `half` of `x` that is to be used."""
    check_choice(name, "UPLO", half.upper(), ("L", "U"))
    x = as_tensor(x)
    return conjugated(x).mT if half.upper() == "U" and x.ndim > 1 else x


def eigh(x: Any, /, UPLO: str = "L") -> EighResult:
    """Returns the eigenvalues, ascending, and the eigenvectors of a Hermitian matrix.

    Only its lower half is used, or with "U" its upper.
    """
    return factorisations.eigh(_lower_half("eigh", x, UPLO))


def eigvalsh(x: Any, /, UPLO: str = "L") -> Tensor:
    """Returns the eigenvalues of a Hermitian matrix, ascending."""
    return factorisations.eigvalsh(_lower_half("eigvalsh", x, UPLO))


def qr(x: Any, /, mode: str = "reduced") -> Any:
    """Factors `x` into an orthonormal and an upper triangular matrix.

    `mode` is "reduced" or "complete", or "r" for the triangular one alone.
    """
    if mode == "raw":
        raise unsupported("qr", 'mode="raw"')
    return factorisations.qr(x).R if mode == "r" else factorisations.qr(x, mode)


def _whole(x: Any, hermitian: bool) -> Tensor:
    """Returns `x`, or if it is said to be Hermitian, the matrix that its lower half stands for."""
    x = as_tensor(x)
    return creation.tril(x) + conjugated(creation.tril(x, -1)).mT if hermitian else x


def svd(
    x: Any, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Returns the singular value decomposition: `x == U @ diag(S) @ Vh`, with `S` descending.

    Without `compute_uv`, it returns only `S`.
    """
    x = _whole(x, hermitian)
    return factorisations.svd(x, full_matrices) if compute_uv else factorisations.svdvals(x)


def pinv(x: Any, /, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """Returns the pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    if rtol is not None and rcond is not None:
        raise InvalidArgumentError("pinv: rtol and rcond are one argument; give either")
    return factorisations.pinv(_whole(x, hermitian), rtol=rcond if rtol is None else rtol)


@composite
def matrix_rank(x: Any, /, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Tensor:
    """Returns the number of singular values above `tol`, or above `rtol` times the largest."""
    if rtol is not None and tol is not None:
        raise InvalidArgumentError("matrix_rank: give tol or rtol, and not both")
    if (x := as_tensor(x)).ndim < 2:
        return cast(reductions.any(x), dtypes.int64)
    if tol is None:
        return factorisations.matrix_rank(_whole(x, hermitian), rtol=rtol)
    values = factorisations.svdvals(_whole(x, hermitian))
    return reductions.count_nonzero(values > with_axis(precise(tol), -1), -1)


@composite
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Solves `a @ x == b` by least squares, and returns `x`, residuals, rank and singular values.

    Singular values up to `rcond` times the largest count as zero. There are residuals only if `a`
    has more rows than columns, and full rank.
    """
    matrix, given = promoted("lstsq", *(widened(inexact("lstsq", as_tensor(x))) for x in (a, b)))
    targets = with_axis(given, 1) if given.ndim == 1 else given
    if (matrix.ndim, targets.ndim) != (2, 2) or len(matrix) != len(targets):
        raise LinAlgError(f"lstsq: shapes {matrix.shape} and {given.shape} do not fit")
    (rows, columns), eps = matrix.shape, data_types.finfo(matrix).eps
    left, values, right = factorisations.svd(matrix, full_matrices=False)
    share = eps * max(rows, columns) if rcond is None else eps if rcond < 0 else rcond
    is_kept = values > values[:1] * share
    inverted = select(is_kept, 1 / select(is_kept, values, 1), 0)
    solution = matmul(
        conjugated(right).T, with_axis(inverted, 1) * matmul(conjugated(left).T, targets)
    )
    rank = reductions.count_nonzero(is_kept)
    residuals = reductions.sum(abs(targets - matmul(matrix, solution)) ** 2, 0)
    residuals = head(residuals, (rank == columns) * len(residuals) if rows > columns else 0)
    return (
        solution[:, 0] if given.ndim == 1 else solution,
        residuals,
        cast(rank, dtypes.int32),
        values,
    )


@composite
def cond(x: Any, p: Any = None) -> Tensor:
    """Returns the condition number in the norm `p`, which by default is 2."""
    x = widened(inexact("cond", as_tensor(x)))
    if x.ndim < 2 or 0 in x.shape[-2:] or (p not in (None, 2, -2) and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"cond: there is none for shape {x.shape}")
    if p in (None, 2, -2):
        values = factorisations.svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
        return select(ew.isnan(ratio), math.inf, ratio)
    is_singular = factorisations.slogdet(x).sign == 0
    safe = select(is_singular[..., None, None], creation.eye(x.shape[-1], dtype=x.dtype), x)
    return select(
        is_singular,
        math.inf,
        matrices.matrix_norm(x, ord=p) * matrices.matrix_norm(inv(safe), ord=p),
    )


@composite
def tensorinv(a: Any, ind: int = 2) -> Tensor:
    """Returns the inverse of `a` for `tensordot` over its first `ind` axes."""
    if integer("tensorinv", "ind", ind) < 1:
        raise InvalidArgumentError(f"tensorinv: ind must be positive, not {ind}")
    first, rest = (x := as_tensor(a)).shape[:ind], x.shape[ind:]
    return reshaped(inv(reshaped(x, [math.prod(first), math.prod(rest)])), [*rest, *first])


@composite
def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Tensor:
    """Solves `tensordot(a, x, x.ndim) == b`. The `axes` of `a` are first moved to its end."""
    x, y = as_tensor(a), as_tensor(b)
    x = x if axes is None else rearranging.moveaxis(x, axes, range(-len(axes), 0))
    unknowns = x.shape[y.ndim :]
    matrix = reshaped(x, [math.prod(x.shape[: y.ndim]), math.prod(unknowns)])
    return reshaped(factorisations.solve(matrix, flattened(y)), unknowns)


def multi_dot(arrays: Sequence[Any], *, out: Any = None) -> Tensor:
    """Multiplies a chain of matrices in a cheap order. The first and the last may be vectors."""
    chain = list(map(as_tensor, arrays))
    if len(chain) < 2:
        raise InvalidArgumentError("multi_dot: needs at least two tensors")
    if any(each.ndim != 2 for each in chain[1:-1]):
        raise LinAlgError("multi_dot: all but the first and the last must be matrices")

    def saving(at: int) -> int:
        """How many fewer elements there are once the pair from `at` on is multiplied."""
        left, right = chain[at : at + 2]
        return left.size + right.size - math.prod(left.shape[:-1] + right.shape[1:])

    while len(chain) > 1:
        at = max(range(len(chain) - 1), key=saving)
        chain[at : at + 2] = [contractions.dot(chain[at], chain[at + 1])]
    return into("multi_dot", out, chain[0])


__all__ = [
    "cond",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matrix_rank",
    "multi_dot",
    "pinv",
    "qr",
    "svd",
    "tensorinv",
    "tensorsolve",
]
