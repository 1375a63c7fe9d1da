"""Answers NumPy's ufuncs with our functions, so that `np.exp(x)` and `ndarray + x` stay remote.

A ufunc is found by its name, so a function in the `__all__` of `elementwise` or `special` needs
nothing here. Any other goes in `_CALLS`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._array import elementwise, reductions, special
from teletensor._array.data_types import astype
from teletensor._array.linalg import contractions
from teletensor._array.linalg.matmul import matmul
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidTypeError

# NumPy's name for a ufunc, and ours.
_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "conjugate": "conj",
    "invert": "bitwise_invert",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "rint": "round",
}

_CALLS: dict[str, Callable[..., Any]] = {
    **{name: getattr(special, name) for name in special.__all__},  # SciPy's are ufuncs too.
    **{name: getattr(elementwise, name) for name in elementwise.__all__},
    **{theirs: getattr(elementwise, ours) for theirs, ours in _RENAMED.items()},
    "matmul": matmul,
    "vecdot": contractions.vecdot,
    "exp2": lambda x: 2.0**x,
    "divmod": lambda x1, x2: (elementwise.floor_divide(x1, x2), elementwise.remainder(x1, x2)),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
}


def apply_ufunc(_: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """Runs a ufunc on the worker, as `Tensor.__array_ufunc__`. One that we lack is an error."""
    name = ufunc.__name__
    (out,) = options.pop("out", (None,))[:1]
    dtype = options.pop("dtype", None)
    if dtype is not None:
        inputs = tuple(astype(each, dtype) for each in inputs)
    if method == "__call__" and name in _CALLS and not options:
        result = _CALLS[name](*inputs)
    elif method == "outer" and hasattr(_CALLS.get(name), "outer") and not options:
        result = getattr(_CALLS[name], method)(*inputs)
    elif method == "reduce" and name in _REDUCTIONS and options.keys() <= {"axis", "keepdims"}:
        result = _REDUCTIONS[name](*inputs, **{"axis": 0} | options)
    else:
        call = name if method == "__call__" else f"{name}.{method}"
        extras = f" with {', '.join(options)}" if options else ""
        raise InvalidTypeError(
            f"the ufunc {call}{extras} has no remote form; pass x.numpy() to compute it here"
        )
    if dtype is not None and method == "reduce":
        result = astype(result, dtype)
    if out is None:
        return result
    if isinstance(out, Tensor):
        out[...] = result
    else:  # As in `ndarray += x`, where the program asks for the value.
        np.copyto(out, result.numpy())
    return out
