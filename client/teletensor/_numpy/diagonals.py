"""Diagonals and triangles of matrices."""

import math
from collections.abc import Callable
from typing import Any

from teletensor._array import (
    creation,
    joining,
    rearranging,
    reductions,
    sorting,
)
from teletensor._array.creation import DeviceLike
from teletensor._array.linalg import matrices
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    colocated,
    composite,
)
from teletensor._array.rules.shapes import (
    integer,
)
from teletensor._array.rules.sizes import (
    expanded,
    flattened,
    sizes,
)
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    unsupported,
)
from teletensor._numpy.reducing import stored
from teletensor._numpy.selecting import put
from teletensor._wire import dtypes
from teletensor._wire.errors import (
    InvalidArgumentError,
)


@composite
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Returns a copy of the diagonal of two axes, `offset` above the main one, as the last axis."""
    if (x := as_tensor(a)).ndim < 2:
        raise InvalidArgumentError(f"diagonal: needs two axes or more, not shape {x.shape}")
    return matrices.diagonal(rearranging.moveaxis(x, (axis1, axis2), (-2, -1)), offset=offset)


def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None
) -> Tensor:
    """Returns the sum of a diagonal."""
    return stored("trace", out, reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype))


@composite
def diagflat(v: Any, k: int = 0) -> Tensor:
    """Returns a matrix with the flattened `v` on its `k`th diagonal."""
    x, offset = flattened(as_tensor(v)), integer("diagflat", "k", k)
    by_column = joining.pad(x, (max(offset, 0), max(-offset, 0)))
    return select(creation.eye(len(by_column), None, offset, dtypes.bool), by_column, 0)


def diag(v: Any, k: int = 0) -> Tensor:
    """Returns the `k`th diagonal of a matrix, or a matrix that has a vector there."""
    if (x := as_tensor(v)).ndim not in (1, 2):
        raise InvalidArgumentError(f"diag: needs a vector or a matrix, not shape {x.shape}")
    return diagflat(x, k) if x.ndim == 1 else diagonal(x, k)


def _check_cube(name: str, x: Tensor) -> None:
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise InvalidArgumentError(f"{name}: needs two or more axes of one size, not {x.shape}")


def fill_diagonal(a: Tensor, val: Any, wrap: bool = False) -> None:
    """Writes `val` on the main diagonal. With `wrap`, that goes on down a tall matrix."""
    if not isinstance(a, Tensor):
        raise unsupported("fill_diagonal", "writing to an array that is not a tensor")
    if a.ndim != 2:
        _check_cube("fill_diagonal", a)
    step = 1 + sum(math.prod(a.shape[axis:]) for axis in range(1, a.ndim))
    stop = min(a.size, a.shape[1] ** 2) if a.ndim == 2 and not wrap else a.size
    put(a, creation.arange(0, stop, step, device=a.device), val)


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """Returns the indices of the main diagonal of a tensor with `ndim` axes of size `n`."""
    return (creation.arange(n),) * ndim


def diag_indices_from(arr: Any) -> tuple[Tensor, ...]:
    """Returns the indices of the main diagonal of `arr`."""
    _check_cube("diag_indices_from", x := as_tensor(arr))
    with colocated("diag_indices_from", x):
        return diag_indices(len(x), x.ndim)


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: DeviceLike = None
) -> Tensor:
    """Makes a matrix with ones on and below its `k`th diagonal, and zeros above."""
    return creation.tril(creation.ones((N, N if M is None else M), dtype, device=device), k)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """Returns the indices on and below the `k`th diagonal of an `n` by `m` matrix."""
    return sorting.nonzero(tri(n, m, k, dtypes.bool))


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
    """Returns the indices on and above the `k`th diagonal of an `n` by `m` matrix."""
    return sorting.nonzero(~tri(n, m, k - 1, dtypes.bool))


def _indices_from(
    function: Callable[..., tuple[Tensor, ...]], arr: Any, k: int
) -> tuple[Tensor, ...]:
    if (x := as_tensor(arr)).ndim != 2:
        raise InvalidArgumentError(f"{function.__name__}_from: needs a matrix, not shape {x.shape}")
    with colocated(function.__name__, x):
        return function(x.shape[0], k, x.shape[1])


def tril_indices_from(arr: Any, k: int = 0) -> tuple[Tensor, ...]:
    """Returns the indices on and below the `k`th diagonal of `arr`."""
    return _indices_from(tril_indices, arr, k)


def triu_indices_from(arr: Any, k: int = 0) -> tuple[Tensor, ...]:
    """Returns the indices on and above the `k`th diagonal of `arr`."""
    return _indices_from(triu_indices, arr, k)


def _triangle(function: Callable[[Tensor, int], Tensor], x: Any, k: int) -> Tensor:
    x = as_tensor(x)
    return function(expanded(x, sizes(x) * 2) if x.ndim == 1 else x, k)


def tril(x: Any, /, k: int = 0) -> Tensor:
    """Returns `x` with zeros above its `k`th diagonal. A vector is each row of a square."""
    return _triangle(creation.tril, x, k)


def triu(x: Any, /, k: int = 0) -> Tensor:
    """Returns `x` with zeros below its `k`th diagonal. A vector is each row of a square."""
    return _triangle(creation.triu, x, k)


__all__ = [
    "diag",
    "diag_indices",
    "diag_indices_from",
    "diagflat",
    "diagonal",
    "fill_diagonal",
    "trace",
    "tri",
    "tril",
    "tril_indices",
    "tril_indices_from",
    "triu",
    "triu_indices",
    "triu_indices_from",
]
