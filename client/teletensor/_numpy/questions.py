"""Functions that answer a question about a tensor with a Python value."""

import math
from typing import Any

import numpy as np

from teletensor._array import (
    reductions,
    sorting,
)
from teletensor._array.rules.ops import (
    colocated,
)
from teletensor._array.rules.shapes import (
    Axes,
    read_axes,
)
from teletensor._array.rules.sizes import (
    iota,
    reshaped,
)
from teletensor._array.views import View, base_of, read_through
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    has_tensor,
    is_complex,
    on_host,
    unsupported,
)


def stand_in(value: Any) -> Any:
    """Returns, for a tensor, an array of its shape and dtype that takes no memory."""
    if isinstance(value, Tensor):
        return np.broadcast_to(np.zeros((), value.dtype.dtype), value.shape)
    if isinstance(value, list | tuple) and has_tensor(value):
        return list(map(stand_in, value))
    return value


def shape(a: Any) -> tuple[int, ...]:
    """Returns the size of each axis."""
    return a.shape if isinstance(a, Tensor) else np.shape(stand_in(a))


def ndim(a: Any) -> int:
    """Returns the number of axes."""
    return a.ndim if isinstance(a, Tensor) else len(shape(a))


def size(a: Any, axis: Axes | None = None) -> int:
    """Returns the number of elements, along `axis` or in all."""
    dims = shape(a)
    return math.prod(dims[each] for each in read_axes("size", axis, len(dims)))


def iscomplexobj(x: Any) -> bool:
    """Returns whether the dtype is complex."""
    return is_complex(x) if isinstance(x, Tensor) else bool(np.iscomplexobj(stand_in(x)))


def isrealobj(x: Any) -> bool:
    """Returns whether the dtype is not complex."""
    return not iscomplexobj(x)


def common_type(*arrays: Any) -> type:
    """Returns NumPy's scalar type of the narrowest float or complex that suits all the tensors."""
    found: type = np.common_type(*map(stand_in, arrays))
    return found


def min_scalar_type(a: Any, /) -> np.dtype[Any]:
    """Returns the narrowest dtype that holds a scalar, or the dtype of a tensor that has axes."""
    return np.min_scalar_type(on_host(a) if ndim(a) == 0 else stand_in(a))


def einsum_path(*operands: Any, optimize: Any = "greedy") -> tuple[list[Any], str]:
    """Returns the order in which NumPy would contract the operands of `einsum`, and a report."""
    return np.einsum_path(*map(stand_in, operands), optimize=optimize)


def may_share_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """Returns whether two tensors have the same base, so a write to one may reach the other."""
    are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor)
    return are_tensors and base_of(a) is base_of(b) and a.size > 0 and b.size > 0


def shares_memory(a: Any, b: Any, /, max_work: Any = None) -> bool:
    """Returns whether a write to all of `a` would reach some element of `b`. It may wait."""
    if not may_share_memory(a, b):
        return False
    if is_complex(base := base_of(a)) and not (is_complex(a) and is_complex(b)):
        raise unsupported("shares_memory", "a part of complex numbers")
    with colocated("shares_memory", base):
        numbers = reshaped(iota(base.size), base.shape)
        first, second = (
            read_through(numbers, x._cuts() if isinstance(x, View) and x is not base else [])
            for x in (a, b)
        )
        return bool(reductions.any(sorting.isin(first, second)))


__all__ = [
    "common_type",
    "einsum_path",
    "iscomplexobj",
    "isrealobj",
    "may_share_memory",
    "min_scalar_type",
    "ndim",
    "shape",
    "shares_memory",
    "size",
]
