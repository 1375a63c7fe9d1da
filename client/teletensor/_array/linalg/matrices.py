"""Norms, diagonals and vector products."""

import math
from typing import Any

from teletensor._array import corners, reductions
from teletensor._array.joining import stack
from teletensor._array.linalg.contractions import paired_vectors
from teletensor._array.linalg.factorisations import svdvals
from teletensor._array.rearranging import moveaxis
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, known_size, op
from teletensor._array.rules.promotion import for_statistics, inexact, promoted, real_of
from teletensor._array.rules.shapes import Axes, differ, integer, integers, read_axes
from teletensor._array.rules.sizes import moved, reshaped, sizes, with_axis
from teletensor._array.slicing import along, sliced
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError


def _checked_matrices(name: str, x: Tensor) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise InvalidArgumentError(
            f"{name}: needs a matrix or a stack of them, not shape {x.shape}"
        )
    return x


@composite
def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """Returns a copy of the diagonal of the last two axes, `offset` places above the main one."""
    x, offset = _checked_matrices("diagonal", x), integer("diagonal", "offset", offset)
    if offset:
        x = along(x, -1, offset) if offset > 0 else along(x, -2, -offset)
    *batch, rows, columns = known_shape(x) or ()
    size = None if rows is None or columns is None else min(rows, columns)
    if size == 0:  # The kernel refuses an empty matrix.
        return reshaped(x, [*sizes(x)[:-2], 0])
    return op("MatrixDiagPart", x, shape=(*batch, size))


@composite
def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """Returns the sum of a diagonal of the last two axes."""
    return reductions.sum(
        diagonal(_checked_matrices("trace", x), offset=offset), axis=-1, dtype=dtype
    )


@composite
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Returns the matrix of products of two vectors' elements."""
    a, b = promoted("outer", x1, x2)
    if (a.ndim, b.ndim) != (1, 1):
        raise InvalidArgumentError(
            f"outer: needs two vectors: {known_shape(a)} and {known_shape(b)}"
        )
    return with_axis(a, 1) * b


@composite
def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Returns the cross products of 3-element vectors along `axis`."""
    pair = paired_vectors("cross", x1, x2, axis)
    if differ(size := known_size(pair[0], -1), 3):
        raise InvalidArgumentError(f"cross: the vectors must have 3 elements, not {size}")
    a, b = ([sliced(x, (..., i)) for i in range(3)] for x in pair)
    return moved(
        stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=-1), -1, axis
    )


@composite
def vector_norm(
    x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """Returns the `ord`-norm along `axis`, or of all elements.

    Order 0 counts those that are not zero.
    """
    x, wanted = for_statistics("vector_norm", as_tensor(x))
    if isinstance(ord, str):
        raise InvalidArgumentError(f"vector_norm: ord must be a number, not {ord!r}")
    if known_shape(x) is not None:
        read_axes("vector_norm", axis, x.ndim)
    size = x if ord == 2 and x.dtype._kind == "float" else abs(x)
    if ord == math.inf:
        result = reductions.max_or_zero(size, axis, keepdims)
    elif ord == -math.inf:
        result = reductions.min(size, axis, keepdims=keepdims)
    elif ord == 0:
        result = reductions.count_nonzero(size, axis, keepdims=keepdims)
    elif ord == 1:
        result = reductions.sum(size, axis, keepdims=keepdims)
    elif ord == 2:
        result = corners.root(reductions.sum(size * size, axis, keepdims=keepdims))
    else:
        total = reductions.sum(corners.power(size, ord), axis, keepdims=keepdims)
        result = corners.power(total, 1 / ord)
    return cast(result, real_of(wanted))


@composite
def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """Returns a norm of the last two axes.

    `ord` is "fro", "nuc", or plus or minus 1, 2 or infinity.
    """
    x = inexact("matrix_norm", _checked_matrices("matrix_norm", x))
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = reductions.sum(svdvals(x), axis=-1)
    elif not isinstance(ord, str) and abs(ord) in (1, 2, math.inf):
        summed_axis = -2 if abs(ord) == 1 else -1
        parts = svdvals(x) if abs(ord) == 2 else reductions.sum(abs(x), summed_axis)
        result = (
            reductions.max_or_zero(parts, -1, False) if ord > 0 else reductions.min(parts, axis=-1)
        )
    else:
        raise InvalidArgumentError(f"matrix_norm: {ord!r} is not the order of a matrix norm")
    return with_axis(with_axis(result, -1), -1) if keepdims else result


@composite
def norm(x: Tensor, /, ord: Any = None, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """Returns a matrix norm over two axes, and otherwise a vector norm, as NumPy's `norm` does."""
    x = as_tensor(x)
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    axes = read_axes("norm", None if axis is None else integers("norm", "axis", axis), x.ndim)
    if len(axes) != 2:
        return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), keepdims=keepdims, ord=ord)
    return moveaxis(result, (-2, -1), axes) if keepdims else result


__all__ = ["cross", "diagonal", "matrix_norm", "norm", "outer", "trace", "vector_norm"]
