"""Handles the `out` argument, which names an existing array to take a function's result."""

from typing import Any, cast

import numpy as np

from teletensor._array.rules.ops import known_shape
from teletensor._array.rules.shapes import check_broadcasts_to
from teletensor._core.convert import fits
from teletensor._core.tensor import Tensor
from teletensor._wire.dtypes import as_dtype
from teletensor._wire.errors import InvalidTypeError


def into(name: str, out: Any, result: Tensor) -> Tensor:
    """Writes `result` to `out`, and returns that. If `out` is None, it returns `result`.

    A NumPy array can be `out` too, and then this waits for the value.
    """
    if isinstance(out, tuple) and len(out) == 1:  # NumPy has a tuple, with a place for each result.
        (out,) = out
    if out is None:
        return result
    if not isinstance(out, Tensor | np.ndarray):
        raise InvalidTypeError(f"{name}: out must be a tensor or an array, not {out!r:.60}")
    if not fits(result.dtype._kind, as_dtype(out.dtype)):
        raise InvalidTypeError(f"{name}: cannot store {result.dtype} in an out of {out.dtype}")
    shape = known_shape(out) if isinstance(out, Tensor) else out.shape
    check_broadcasts_to(name, known_shape(result), shape)
    out[...] = result if isinstance(out, Tensor) else result.numpy()
    return cast(Tensor, out)
