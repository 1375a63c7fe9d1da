"""Matrix products, with NumPy's rules for vectors and stacks."""

import math
from functools import lru_cache, partial
from typing import Any

from teletensor._array.pieces import summed
from teletensor._array.rules.ops import cast, colocated, constant, ints, known_shape, op, require
from teletensor._array.rules.promotion import check_numeric, operands, widened
from teletensor._array.rules.shapes import broadcast, differ, is_partly_unknown
from teletensor._array.rules.sizes import broadcast_op, reshaped, shape_vector
from teletensor._array.worker_ops import worker_op
from teletensor._core.dispatch import current_handler
from teletensor._core.handle import Dims
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError

_LONG_VECTOR = 4096
_IN_BLAS = {
    each._code for each in (dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128)
}


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """Returns the matrix product. A 1-D operand is a vector, and leading axes broadcast."""
    if isinstance(x1, Tensor) and isinstance(x2, Tensor):
        product = _in_one_op(x1, x2)
        if product is not None:
            return product
    (a, b), dtype = operands("matmul", x1, x2)
    check_numeric("matmul", dtype)
    has_kernel = dtype._kind in ("float", "complex") or dtype in (dtypes.int32, dtypes.int64)
    left, right = known_shape(a), known_shape(b)
    if left == () or right == ():
        raise InvalidArgumentError(f"matmul: operands need at least one axis: {left} and {right}")
    shape = None if left is None or right is None else _product_shape(left, right)
    if shape == () and dtype._kind in ("float", "complex") and _are_long(left, right):
        with colocated("matmul", a, b):  # MatMul's error grows with the length, and Sum's does not.
            sum_of = partial(_sum_of_products, dtype)
            whole = None in (*(left or ()), *(right or ()))
            return cast(sum_of(a, b) if whole else summed(sum_of, a, b, over_rows=True), dtype)
    if has_kernel and a.dtype is b.dtype and left and right and min(len(left), len(right)) >= 2:
        return _multiply(a, b)
    with colocated("matmul", a, b):
        working = dtype if has_kernel else dtypes.int64  # It wraps around as the narrow type would.
        a, b = cast(a, working), cast(b, working)
        if left is None or right is None:
            return cast(_with_unknown_rank(a, b), dtype)
        dropped = []
        if len(left) == 1:
            a = op("ExpandDims", a, ints(0), shape=(1, *left))
            dropped.append(-2)
        if len(right) == 1:
            b = op("ExpandDims", b, ints(1), shape=(*right, 1))
            dropped.append(-1)
        product = _multiply(a, b)
        if dropped:
            product = op("Squeeze", product, shape=shape, squeeze_dims=tuple(dropped))
        return cast(product, dtype)


def _in_one_op(a: Tensor, b: Tensor) -> Tensor | None:
    """Multiplies with the worker's own op, or returns None if that cannot be used."""
    first, second = a._handle, b._handle
    left, right = first.shape, second.shape
    if not (left and right and first.dtype is second.dtype and first.dtype._code in _IN_BLAS):
        return None
    if len(left) == len(right) == 1:
        is_short = left == right and left[0] is not None and left[0] < _LONG_VECTOR
        return worker_op("MatMul", a, b, shape=(), numbers=(1, 1)) if is_short else None
    return worker_op(
        "MatMul", a, b, shape=_product_shape(left, right), numbers=(len(left), len(right))
    )


def _are_long(left: Any, right: Any) -> bool:
    return all(length is None or length >= _LONG_VECTOR for (length,) in (left, right))


def _sum_of_products(dtype: DType, a: Tensor, b: Tensor) -> Tensor:
    """Computes the dot product of two vectors as a multiplication and a sum."""
    if None in (known_shape(a) or ()) + (known_shape(b) or ()):  # Or a length of 1 would broadcast.
        same = shape_vector(a) == shape_vector(b)
        a = require(a, same, "matmul: the vectors' lengths differ")
    products = broadcast_op("Mul", widened(cast(a, dtype)), widened(cast(b, dtype)))
    return op("Sum", products, constant([0], dtypes.int32), shape=())


@lru_cache(maxsize=1024)
def _product_shape(left: Dims, right: Dims) -> Dims:
    is_vector = len(right) == 1
    if differ(left[-1], right[0] if is_vector else right[-2]):
        raise InvalidArgumentError(f"matmul: inner dimensions differ: {left} and {right}")
    try:
        batch = broadcast("matmul", left[:-2], right[:-2])
    except InvalidArgumentError:
        raise InvalidArgumentError(
            f"matmul: leading dimensions do not broadcast: {left} and {right}"
        ) from None
    rows, columns = left[-2:-1], () if is_vector else right[-1:]  # A vector adds no axis.
    return (*(batch or ()), *rows, *columns)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies operands of one dtype that both have two axes or more."""
    shape = _product_shape(known_shape(a), known_shape(b))
    if _is_layer(a, b):
        # Or the gradient of `b` would be made for each matrix of the stack, and then summed.
        rows = reshaped(a, [math.prod(a.shape[:-1]), a.shape[-1]])
        return reshaped(_multiply(rows, b), shape)
    return op("MatMul" if len(shape) == 2 else "BatchMatMulV2", a, b, shape=shape)


def _is_layer(a: Tensor, b: Tensor) -> bool:
    """Whether a stack is multiplied by one matrix, on one device, and may be differentiated."""
    if not (a.ndim > b.ndim == 2 and current_handler().lowering.differentiable):
        return False
    handles = a._handle, b._handle
    return not any(
        is_partly_unknown(x.shape) or (x.device and x.device._is_custom) for x in handles
    )


def _with_unknown_rank(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies operands of unknown rank. The worker finds out which of them are vectors."""

    def part(shape: Tensor, start: int, stop: int = 1 << 30) -> Tensor:
        if shape._handle.value is not None:
            return ints(shape._handle.value[start:stop].tolist())
        return op("StridedSlice", shape, ints([start]), ints([stop]), ints([1]), shape=(None,))

    def reshape(x: Tensor, *parts: Tensor) -> Tensor:
        shape = parts[0] if len(parts) == 1 else op("ConcatV2", list(parts), ints(0), shape=(None,))
        return op("Reshape", x, shape, shape=None)

    def at_least(shape: Tensor, rank: int) -> Tensor:
        return op("BroadcastArgs", shape, ints([1] * rank), shape=(None,))

    left, right = shape_vector(a), shape_vector(b)
    if len(known_shape(a) or ()) < 2:
        a = reshape(a, at_least(left, 2))
    if len(known_shape(b) or ()) < 2:
        b = reshape(b, part(right, 0, 1), at_least(part(right, 1), 1))
    product = op("BatchMatMulV2", a, b, shape=None)
    columns = part(part(right, 1), -1)
    return reshape(product, part(shape_vector(product), 0, -2), part(left, -2, -1), columns)
