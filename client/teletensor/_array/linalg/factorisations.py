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
    eigenvalues: Tensor
    eigenvectors: Tensor


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _matrices(name: str, x: Tensor, *, square: bool = False) -> tuple[Tensor, Dims]:
    """`x` in a dtype that has kernels, and its shape."""
    x = widened(inexact(name, as_tensor(x)))
    if x.ndim < 2:
        raise LinAlgError(f"{name}: needs a matrix or a stack of them, not shape {x.shape}")
    shape = known_shape(x) or ()
    if square and differ(*shape[-2:]):
        raise LinAlgError(f"{name}: the matrix must be square, not {shape}")
    return x, shape


def _finite(name: str, x: Tensor) -> Tensor:
    """The iterative kernels return nonsense for other matrices, or take very long."""
    return require(
        x, elementwise.isfinite(x), f"{name}: the matrix has NaNs or infinities", LinAlgError
    )


def _smaller(shape: Dims) -> int | None:
    rows, columns = shape[-2:]
    return None if rows is None or columns is None else min(rows, columns)


def _adjoint(x: Tensor) -> Tensor:
    return matrix_transpose(elementwise.conj(x) if x.dtype._kind == "complex" else x)


def _identities(x: Tensor, size: Any) -> Tensor:
    return expanded(eye(size, dtype=x.dtype), [*sizes(x)[:-2], size, size])


@composite
def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    """The triangular factor of a Hermitian positive definite matrix."""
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
    """The determinant."""
    x, shape = _matrices("det", x, square=True)
    return op("MatrixDeterminant", x, shape=shape[:-2])


@composite
def slogdet(x: Tensor, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    x, shape = _matrices("slogdet", x, square=True)
    sign, size = ops("LogMatrixDeterminant", x, shapes=[shape[:-2]] * 2)
    return SlogdetResult(sign, elementwise.real(size))


@composite
def inv(x: Tensor, /) -> Tensor:
    """The inverse."""
    x, shape = _matrices("inv", x, square=True)
    return op("MatrixInverse", x, shape=shape)


@composite
def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The solution of `x1 @ result == x2`. A 1-D `x2` is one vector."""
    a, given = promoted("solve", x1, x2)
    a, left = _matrices("solve", a, square=True)
    b, right = _matrices("solve", with_axis(given, 1) if given.ndim == 1 else given)
    if differ(left[-1], right[-2]):
        raise InvalidArgumentError(f"solve: sizes differ: {left} and {known_shape(given)}")
    if left[:-2] != right[:-2]:
        batch = common_sizes("solve", [filled(sizes(each)[:-2], 0, a.dtype) for each in (a, b)])
        a, b = (expanded(each, [*batch, *sizes(each)[-2:]]) for each in (a, b))
    result = op("MatrixSolve", a, b, shape=known_shape(b))
    return sliced(result, (..., 0)) if given.ndim == 1 else result


def _hermitian(name: str, x: Tensor, vectors: bool) -> EighResult:
    x, shape = _matrices(name, x, square=True)
    values, basis = ops(
        "SelfAdjointEigV2",
        _finite(name, x),
        shapes=[shape[:-1], shape if vectors else None],
        compute_v=vectors,
    )
    return EighResult(elementwise.real(values), basis)


@composite
def eigh(x: Tensor, /) -> EighResult:
    """The eigenvalues, ascending, and eigenvectors of a Hermitian matrix, from its lower half."""
    return _hermitian("eigh", x, vectors=True)


@composite
def eigvalsh(x: Tensor, /) -> Tensor:
    """The eigenvalues of a Hermitian matrix, ascending."""
    return _hermitian("eigvalsh", x, vectors=False).eigenvalues


def _general(name: str, x: Tensor, vectors: bool) -> EigResult:
    x, shape = _matrices(name, x, square=True)
    shapes = [shape[:-1], shape if vectors else None]
    return EigResult(
        *ops("Eig", _finite(name, x), shapes=shapes, compute_v=vectors, Tout=complex_of(x.dtype))
    )


@composite
def eig(x: Tensor, /) -> EigResult:
    """The eigenvalues and eigenvectors of a square matrix. They are always complex."""
    return _general("eig", x, vectors=True)


@composite
def eigvals(x: Tensor, /) -> Tensor:
    """The eigenvalues of a square matrix. They are always complex."""
    return _general("eigvals", x, vectors=False).eigenvalues


@composite
def qr(x: Tensor, /, mode: str = "reduced") -> QRResult:
    """An orthonormal and an upper triangular factor. `mode` is "reduced" or "complete"."""
    if mode not in ("reduced", "complete"):
        raise InvalidArgumentError(f'qr: mode must be "reduced" or "complete", not {mode!r}')
    x, shape = _matrices("qr", x)
    inner = shape[-2] if mode == "complete" else _smaller(shape)
    shapes = [(*shape[:-1], inner), (*shape[:-2], inner, shape[-1])]
    return QRResult(*ops("Qr", x, shapes=shapes, full_matrices=mode == "complete"))


@composite
def svd(x: Tensor, /, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition: `x == U @ diag(S) @ Vh`, with `S` descending."""
    x, shape = _matrices("svd", x)
    *batch, rows, columns = shape
    inner = _smaller(shape)
    widths = (rows, columns) if full_matrices else (inner, inner)
    shapes = [(*batch, inner), (*batch, rows, widths[0]), (*batch, columns, widths[1])]
    values, left, right = ops(
        "Svd", _finite("svd", x), shapes=shapes, full_matrices=bool(full_matrices)
    )
    return SVDResult(left, elementwise.real(values), _adjoint(right))


@composite
def svdvals(x: Tensor, /) -> Tensor:
    """The singular values, descending."""
    x, shape = _matrices("svdvals", x)
    shapes = [(*shape[:-2], _smaller(shape)), None, None]
    return elementwise.real(ops("Svd", _finite("svdvals", x), shapes=shapes, compute_uv=False)[0])


def _significant(x: Tensor, values: Tensor, rtol: Any) -> Tensor:
    """Which singular values are above `rtol` times the largest."""
    if rtol is None:
        rtol = larger(*sizes(x)[-2:]) * finfo(values.dtype).eps
    if not isinstance(rtol, int | float):
        rtol = with_axis(cast(as_tensor(rtol), values.dtype), -1)
    threshold: Tensor = along(values, -1, None, 1) * rtol
    return values > threshold


@composite
def matrix_rank(x: Tensor, /, *, rtol: Any = None) -> Tensor:
    """The number of singular values above `rtol` times the largest."""
    x, _ = _matrices("matrix_rank", x)
    return reductions.count_nonzero(_significant(x, svdvals(x), rtol), axis=-1)


@composite
def pinv(x: Tensor, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero."""
    x, _ = _matrices("pinv", x)
    left, values, right = svd(x, full_matrices=False)
    inverted = select(_significant(x, values, rtol), 1 / values, 0)
    return matmul(_adjoint(right) * with_axis(inverted, -2), _adjoint(left))


@composite
def matrix_power(x: Tensor, n: int, /) -> Tensor:
    """`x` multiplied by itself `n` times, or its inverse if `n` is negative."""
    x, power = as_tensor(x), integer("matrix_power", "n", n)
    _matrices("matrix_power", x, square=True)
    if power == 0:
        return _identities(x, x.shape[-1])
    x = inv(x) if power < 0 else x
    result = x
    for bit in bin(abs(power))[3:]:
        result = matmul(result, result)
        result = matmul(result, x) if bit == "1" else result
    return result


__all__ = [
    "cholesky",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matrix_power",
    "matrix_rank",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
]
