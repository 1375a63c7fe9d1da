"""Products of vectors, matrices and tensors, with NumPy's keywords."""

import string
from collections.abc import Callable, Sequence
from typing import Any

from teletensor._array import (
    joining,
    rearranging,
)
from teletensor._array.destinations import into
from teletensor._array.linalg import contractions, matrices
from teletensor._array.linalg.matmul import matmul as plain_matmul
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    composite,
)
from teletensor._array.rules.promotion import (
    promoted,
)
from teletensor._array.rules.sizes import (
    flattened,
    reshaped,
    sizes,
    with_axis,
)
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    ANY_ORDER,
    cast_operand,
    check_casting,
    check_choice,
    conjugated,
    extended,
)
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import (
    InvalidArgumentError,
)


def _as_ufunc(
    name: str, product: Callable[[Any, Any], Tensor], x1: Any, x2: Any, out: Any, dtype: Any
) -> Tensor:
    if dtype is not None:
        x1, x2 = (cast_operand(name, each, as_dtype(dtype)) for each in (x1, x2))
    return into(name, out, product(x1, x2))


def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Tensor:
    """Returns the matrix product `x1 @ x2`. Leading axes are a stack of matrices, and broadcast."""
    return _as_ufunc("matmul", plain_matmul, x1, x2, out, dtype)


def vecdot(
    x1: Any,
    x2: Any,
    /,
    *,
    axis: int = -1,
    out: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
) -> Tensor:
    """Returns the dot products of vectors along `axis`, with `x1` conjugated."""

    def product(a: Any, b: Any) -> Tensor:
        result = contractions.vecdot(a, b, axis=axis)
        return with_axis(result, axis) if keepdims else result

    return _as_ufunc("vecdot", product, x1, x2, out, dtype)


def matvec(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Tensor:
    """Multiplies matrices by vectors. The other axes of the two broadcast."""
    return _as_ufunc(
        "matvec", lambda a, b: plain_matmul(a, as_tensor(b)[..., None])[..., 0], x1, x2, out, dtype
    )


def vecmat(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> Tensor:
    """Multiplies the conjugates of vectors by matrices. The other axes of the two broadcast."""
    return _as_ufunc(
        "vecmat",
        lambda a, b: plain_matmul(conjugated(a)[..., None, :], b)[..., 0, :],
        x1,
        x2,
        out,
        dtype,
    )


@composite
def vdot(a: Any, b: Any, /) -> Tensor:
    """Returns the dot product of two flattened tensors, with the first conjugated."""
    x, y = map(flattened, promoted("vdot", a, b))
    return plain_matmul(conjugated(x), y)


@composite
def inner(a: Any, b: Any, /) -> Tensor:
    """Sums the products of two tensors over their last axes."""
    x, y = promoted("inner", as_tensor(a), as_tensor(b))
    return x * y if 0 in (x.ndim, y.ndim) else contractions.tensordot(x, y, (-1, -1))


@composite
def kron(a: Any, b: Any) -> Tensor:
    """Returns the Kronecker product: a block of `b` for each element of `a`, times that element."""
    x, y = as_tensor(a), as_tensor(b)
    outer, within = ([1] * (max(x.ndim, y.ndim) - each.ndim) + sizes(each) for each in (x, y))
    x = reshaped(x, [n for size in outer for n in (size, 1)])
    y = reshaped(y, [n for size in within for n in (1, size)])
    return reshaped(x * y, [m * n for m, n in zip(outer, within, strict=True)])


@composite
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """Returns the cross products of vectors of three elements. Two stand for three with a zero."""
    if axis is not None:
        axisa = axisb = axisc = axis
    pair = [rearranging.moveaxis(as_tensor(x), n, -1) for x, n in ((a, axisa), (b, axisb))]
    lengths = [each.shape[-1] for each in pair]
    if not set(lengths) <= {2, 3}:
        raise InvalidArgumentError(f"cross: the vectors must have 2 or 3 elements, not {lengths}")
    x, y = (
        joining.pad(each, [*[(0, 0)] * (each.ndim - 1), (0, 3 - each.shape[-1])]) for each in pair
    )
    result = matrices.cross(x, y)
    return result[..., 2] if lengths == [2, 2] else rearranging.moveaxis(result, -1, axisc)


def _in_letters(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Converts `einsum(a, [0, 1], b, [1, 2], [0, 2])` to subscripts and operands."""
    letters = string.ascii_uppercase + string.ascii_lowercase

    def term(labels: Sequence[Any]) -> str:
        return "".join("..." if each is ... else letters[each] for each in labels)

    output = f"->{term(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(term, arguments[1::2])) + output, arguments[:-1:2]


def einsum(
    subscripts: Any,
    /,
    *operands: Any,
    optimize: Any = True,
    out: Any = None,
    dtype: Any = None,
    casting: str = "safe",
    order: str | None = "K",
) -> Tensor:
    """Sums products by Einstein's notation, as in NumPy: `einsum("ij,jk->ik", a, b)`.

    Three or more operands are always contracted in a cheap order, whatever `optimize` says.
    """
    check_choice("einsum", "order", order, ANY_ORDER)
    tensors: Sequence[Any] = operands
    if not isinstance(subscripts, str) and operands and isinstance(operands[0], list | tuple):
        subscripts, tensors = _in_letters([subscripts, *operands])
    if dtype is not None:
        tensors = list(map(as_tensor, tensors))
        for each in tensors:
            check_casting("einsum", each.dtype, as_dtype(dtype), casting)
        tensors = [cast(each, as_dtype(dtype)) for each in tensors]
    return into("einsum", out, contractions.einsum(subscripts, *tensors))


dot = extended(contractions.dot, out=True)


__all__ = [
    "cross",
    "dot",
    "einsum",
    "inner",
    "kron",
    "matmul",
    "matvec",
    "vdot",
    "vecdot",
    "vecmat",
]
