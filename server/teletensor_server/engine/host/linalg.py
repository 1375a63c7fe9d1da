"""Products and factorisations, by the BLAS and LAPACK that NumPy has.

`solver`, `inverter`, `svd`, `qr` and `eigh` take an op's attrs, and return its kernel.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from teletensor_server.engine.host.kernel import Array, aligned, decline_unless

Attrs = Mapping[str, Any]
# Multiplies two contiguous float32 matrices, each of which is to be transposed or not.
Multiply = Callable[[Array, Array, bool, bool], Array]

# Multiplications. From here OpenBLAS wakes its threads, which then spin and hold up TensorFlow's.
_LARGE_PRODUCT = 1 << 18


def product(a: Array, b: Array, large_float32: Multiply) -> Array:
    """Returns `a @ b`. A transposed view is read where it lies."""
    if a.ndim > 2 and b.ndim <= 2 and a.size and a.flags.c_contiguous:
        # One tall product is far quicker than NumPy's many short ones.
        rows = product(a.reshape(-1, a.shape[-1]), b, large_float32)
        return rows.reshape(a.shape[:-1] + b.shape[1:])
    if a.ndim != 2 or b.ndim != 2:
        return np.matmul(a, b, order="C")
    (rows, inner), columns = a.shape, b.shape[1]
    if a.dtype == np.float32 and min(rows, columns) > 1 and a.size * columns >= _LARGE_PRODUCT:
        decline_unless(inner == len(b))
        flip_a, flip_b = [not x.flags.c_contiguous and x.flags.f_contiguous for x in (a, b)]
        return large_float32(a.T if flip_a else a, b.T if flip_b else b, flip_a, flip_b)
    return np.matmul(a, b, aligned((rows, columns), a.dtype))


def product_size(a: Array, b: Array) -> int:
    """Returns the bytes of `a @ b`, or 0 if their inner dimensions differ."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-2:][0]:
        return 0
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else a.shape[:-2]
    return int(math.prod(batch + a.shape[-2:-1] + b.shape[1:][-1:]) * a.itemsize)


def operand_reader(op: str, attrs: Attrs) -> Callable[[Array, Array], tuple[Array, Array]]:
    """Returns a function that applies a MatMul's or a BatchMatMulV2's flags to its inputs."""
    batched = op != "MatMul"
    names = ("adj_x", "adj_y") if batched else ("transpose_a", "transpose_b")
    flip_a, flip_b = (attrs.get(name, False) for name in names)

    def flipped(array: Array) -> Array:
        return array.mT.conj() if batched and array.dtype.kind == "c" else array.mT

    def operands(a: Array, b: Array) -> tuple[Array, Array]:
        decline_unless(min(a.ndim, b.ndim) >= 2 if batched else a.ndim == b.ndim == 2)
        return flipped(a) if flip_a else a, flipped(b) if flip_b else b

    return operands


def _finite(array: Array) -> Array:
    """Returns `array`, or declines a NaN or an infinity: TensorFlow has its own answer to them."""
    decline_unless(array.ndim >= 2 and array.size and np.isfinite(array).all())
    return array


def _adjoint(array: Array, wanted: bool = True) -> Array:
    return array.mT.conj() if wanted else array


def solver(attrs: Attrs) -> Callable[..., Array]:
    def solve(matrix: Array, right: Array) -> Array:
        decline_unless(matrix.shape[:-1] == right.shape[:-1])
        return _finite(np.linalg.solve(_adjoint(matrix, attrs.get("adjoint", False)), right))

    return solve


def inverter(attrs: Attrs) -> Callable[..., Array]:
    return lambda matrix: _finite(np.linalg.inv(_adjoint(matrix, attrs.get("adjoint", False))))


def cholesky(matrix: Array) -> Array:
    return _finite(np.linalg.cholesky(matrix))


def svd(attrs: Attrs) -> Callable[..., tuple[Array, ...]]:
    def factors(matrix: Array) -> tuple[Array, ...]:
        if not attrs.get("compute_uv", True):
            values = np.linalg.svd(_finite(matrix), compute_uv=False)
            return values.astype(matrix.dtype), *np.zeros((2, 0), matrix.dtype)
        u, values, vh = np.linalg.svd(_finite(matrix), attrs.get("full_matrices", False))
        return values.astype(matrix.dtype), u, _adjoint(vh)

    return factors


def factors_size(attrs: Attrs) -> Callable[[Array], int]:
    """Returns a function that gives the bytes of a Qr's or an Svd's square factors.

    They can be far larger than the matrix.
    """

    def size(matrix: Array) -> int:
        full = attrs.get("full_matrices", False) and attrs.get("compute_uv", True)
        side = max(matrix.shape[-2:])
        return int(math.prod(matrix.shape[:-2]) * side * side * matrix.itemsize if full else 0)

    return size


def qr(attrs: Attrs) -> Callable[..., tuple[Array, ...]]:
    mode: Any = "complete" if attrs.get("full_matrices", False) else "reduced"
    return lambda matrix: tuple(np.linalg.qr(_finite(matrix), mode))


def eigh(attrs: Attrs) -> Callable[..., tuple[Array, ...]]:
    def factors(matrix: Array) -> tuple[Array, ...]:
        if not attrs.get("compute_v", True):
            values = np.linalg.eigvalsh(_finite(matrix))
            return values.astype(matrix.dtype), np.zeros(0, matrix.dtype)
        values, vectors = np.linalg.eigh(_finite(matrix))
        return values.astype(matrix.dtype), vectors

    return factors
