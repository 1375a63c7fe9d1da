"""Factorisations, and what is computed from them. A failure is a `numpy.linalg.LinAlgError`."""

from typing import Any, NamedTuple

from teletensor._array import elementwise, reductions
from teletensor._array.creation import eye
from teletensor._array.data_types import finfo
from teletensor._array.linalg.matmul import matmul
from teletensor._array.rearranging import matrix_transpose
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, op, ops, require
from teletensor._array.rules.promotion import complex_of, inexact, promoted, widened
from teletensor._array.rules.shapes import differ, integer
from teletensor._array.rules.sizes import common_sizes, expanded, filled, larger, sizes, with_axis
from teletensor._array.slicing import along, sliced
from teletensor._core.handle import Dims
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError, LinAlgError


class EighResult(NamedTuple):
    """The result of `eigh`. The eigenvectors are columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    """The result of `eig`. The eigenvectors are columns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """The result of `qr`."""

    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    """The result of `slogdet`."""

    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    """The result of `svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def _matrices(name: str, x: Tensor, *, square: bool = False) -> tuple[Tensor, Dims]:
    """Checks that `x` is matrices, and returns it in a dtype that has kernels, with its shape."""
    x = widened(inexact(name, as_tensor(x)))
    if x.ndim < 2:
        raise LinAlgError(f"{name}: needs a matrix or a stack of them, not shape {x.shape}")
    shape = known_shape(x) or ()
    if square and differ(*shape[-2:]):
        raise LinAlgError(f"{name}: the matrix must be square, not {shape}")
    return x, shape


def _checked_finite(name: str, x: Tensor) -> Tensor:
    """Returns `x`, or an error in its place if it has NaNs or infinities.

    The iterative kernels return nonsense for such a matrix, or take very long.
    """
    return require(
        x, elementwise.isfinite(x), f"{name}: the matrix has NaNs or infinities", LinAlgError
    )


def _shorter_side(shape: Dims) -> int | None:
    rows, columns = shape[-2:]
    return None if rows is None or columns is None else min(rows, columns)


def _adjoint(x: Tensor) -> Tensor:
    """Returns the conjugate transpose."""
    return matrix_transpose(elementwise.conj(x) if x.dtype._kind == "complex" else x)


def _identities(x: Tensor, size: Any) -> Tensor:
    """Makes an identity matrix for each matrix in the stack `x`."""
    return expanded(eye(size, dtype=x.dtype), [*sizes(x)[:-2], size, size])


@composite
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """Returns the triangular factor of a Hermitian positive definite matrix."""
    x, shape = _matrices("cholesky", x, square=True)
    x = _adjoint(x) if upper else x
    lower = op("Cholesky", x, shape=shape)
    if 0 not in shape:
        # The kernel reports no failure, and leaves NaNs or zeros.
        sound = elementwise.real(op("MatrixDiagPart", lower, shape=shape[:-1])) > 0
        lower = require(lower, sound, "cholesky: the matrix is not positive definite", LinAlgError)
    return _adjoint(lower) if upper else lower


@composite
def det(x: Tensor, /) -> Tensor:
    """Returns the determinant of a square matrix."""
    x, shape = _matrices("det", x, square=True)
    return op("MatrixDeterminant", x, shape=shape[:-2])


@composite
def slogdet(x: Tensor, /) -> SlogdetResult:
    """Returns the determinant's sign, and the logarithm of its magnitude."""
    x, shape = _matrices("slogdet", x, square=True)
    sign, size = ops("LogMatrixDeterminant", x, shapes=[shape[:-2]] * 2)
    return SlogdetResult(sign, elementwise.real(size))


@composite
def inv(x: Tensor, /) -> Tensor:
    """Returns the inverse of a square matrix."""
    x, shape = _matrices("inv", x, square=True)
    return op("MatrixInverse", x, shape=shape)


def _solved(name: str, kernel: str, x1: Tensor, x2: Tensor, **attrs: Any) -> Tensor:
    """Checks and broadcasts a linear system, and solves it with the op `kernel`."""
    a, given = promoted(name, x1, x2)
    a, left = _matrices(name, a, square=True)
    b, right = _matrices(name, with_axis(given, 1) if given.ndim == 1 else given)
    if differ(left[-1], right[-2]):
        raise InvalidArgumentError(f"{name}: sizes differ: {left} and {known_shape(given)}")
    if left[:-2] != right[:-2]:
        batch = common_sizes(name, [filled(sizes(each)[:-2], 0, a.dtype) for each in (a, b)])
        a, b = (expanded(each, [*batch, *sizes(each)[-2:]]) for each in (a, b))
    result = op(kernel, a, b, shape=known_shape(b), **attrs)
    return sliced(result, (..., 0)) if given.ndim == 1 else result


@composite
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Solves `x1 @ result == x2`. A 1-D `x2` is one vector."""
    return _solved("solve", "MatrixSolve", x1, x2)


@composite
def solve_triangular(a: Tensor, b: Tensor, /, *, lower: bool = False) -> Tensor:
    """Does as `solve`, and reads only the upper half of `a`, or the `lower`."""
    return _solved("solve_triangular", "MatrixTriangularSolve", a, b, lower=bool(lower))


def _hermitian_eigen(name: str, x: Tensor, vectors: bool) -> EighResult:
    x, shape = _matrices(name, x, square=True)
    values, basis = ops(
        "SelfAdjointEigV2",
        _checked_finite(name, x),
        shapes=[shape[:-1], shape if vectors else None],
        compute_v=vectors,
    )
    return EighResult(elementwise.real(values), basis)


@composite
def eigh(x: Tensor, /) -> EighResult:
    """Returns the eigenvalues, ascending, and the eigenvectors of a Hermitian matrix.

    Only its lower half is used.
    """
    return _hermitian_eigen("eigh", x, vectors=True)


@composite
def eigvalsh(x: Tensor, /) -> Tensor:
    """Returns the eigenvalues of a Hermitian matrix, ascending."""
    return _hermitian_eigen("eigvalsh", x, vectors=False).eigenvalues


def _general_eigen(name: str, x: Tensor, vectors: bool) -> EigResult:
    x, shape = _matrices(name, x, square=True)
    shapes = [shape[:-1], shape if vectors else None]
    return EigResult(
        *ops(
            "Eig",
            _checked_finite(name, x),
            shapes=shapes,
            compute_v=vectors,
            Tout=complex_of(x.dtype),
        )
    )


@composite
def eig(x: Tensor, /) -> EigResult:
    """Returns the eigenvalues and eigenvectors of a square matrix. They are always complex."""
    return _general_eigen("eig", x, vectors=True)


@composite
def eigvals(x: Tensor, /) -> Tensor:
    """Returns the eigenvalues of a square matrix. They are always complex."""
    return _general_eigen("eigvals", x, vectors=False).eigenvalues


@composite
def qr(x: Tensor, /, mode: str = "reduced") -> QRResult:
    """Factors `x` into an orthonormal and an upper triangular matrix.

    `mode` is "reduced" or "complete".
    """
    if mode not in ("reduced", "complete"):
        raise InvalidArgumentError(f'qr: mode must be "reduced" or "complete", not {mode!r}')
    x, shape = _matrices("qr", x)
    inner = shape[-2] if mode == "complete" else _shorter_side(shape)
    shapes = [(*shape[:-1], inner), (*shape[:-2], inner, shape[-1])]
    return QRResult(*ops("Qr", x, shapes=shapes, full_matrices=mode == "complete"))


@composite
def svd(x: Tensor, /, full_matrices: bool = True) -> SVDResult:
    """Returns the singular value decomposition: `x == U @ diag(S) @ Vh`, with `S` descending."""
    x, shape = _matrices("svd", x)
    *batch, rows, columns = shape
    inner = _shorter_side(shape)
    left_width, right_width = (rows, columns) if full_matrices else (inner, inner)
    shapes = [(*batch, inner), (*batch, rows, left_width), (*batch, columns, right_width)]
    values, left, right = ops(
        "Svd", _checked_finite("svd", x), shapes=shapes, full_matrices=bool(full_matrices)
    )
    return SVDResult(left, elementwise.real(values), _adjoint(right))


@composite
def svdvals(x: Tensor, /) -> Tensor:
    """Returns the singular values, descending."""
    x, shape = _matrices("svdvals", x)
    shapes = [(*shape[:-2], _shorter_side(shape)), None, None]
    return elementwise.real(
        ops("Svd", _checked_finite("svdvals", x), shapes=shapes, compute_uv=False)[0]
    )


def _significant(x: Tensor, values: Tensor, rtol: Any) -> Tensor:
    """Returns which singular values are above `rtol` times the largest."""
    if rtol is None:
        rtol = larger(*sizes(x)[-2:]) * finfo(values.dtype).eps
    if not isinstance(rtol, int | float):
        rtol = with_axis(cast(as_tensor(rtol), values.dtype), -1)
    threshold: Tensor = along(values, -1, None, 1) * rtol
    return values > threshold


@composite
def matrix_rank(x: Tensor, /, *, rtol: Any = None) -> Tensor:
    """Returns the number of singular values above `rtol` times the largest."""
    x, _ = _matrices("matrix_rank", x)
    return reductions.count_nonzero(_significant(x, svdvals(x), rtol), axis=-1)


@composite
def pinv(x: Tensor, /, *, rtol: Any = None) -> Tensor:
    """Returns the pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    x, _ = _matrices("pinv", x)
    left, values, right = svd(x, full_matrices=False)
    inverted = select(_significant(x, values, rtol), 1 / values, 0)
    return matmul(_adjoint(right) * with_axis(inverted, -2), _adjoint(left))


@composite
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """Raises a square matrix to the power `n`. A negative power is one of its inverse."""
    x, power = as_tensor(x), integer("matrix_power", "n", n)
    _matrices("matrix_power", x, square=True)
    if power == 0:
        return _identities(x, x.shape[-1])
    x = inv(x) if power < 0 else x
    result = x
    for bit in f"{abs(power):b}"[1:]:  # Repeated squaring. `x` itself stands for the leading bit.
        result = matmul(result, result)
        if bit == "1":
            result = matmul(result, x)
    return result


__all__ = [
    "cholesky",
    "det",
    "eig",
    "matrix_power",
    "slogdet",
    "solve",
    "solve_triangular",
    "svdvals",
]
