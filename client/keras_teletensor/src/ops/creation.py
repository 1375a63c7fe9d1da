"""NumPy's functions that make tensors."""

from typing import Any

import numpy as np
from keras.src.backend import config
from keras.src.backend.common import (
    standardize_dtype,
)

import teletensor as tt
from keras_teletensor.src.tensors import (
    cast,
    common_dtype,
    convert_to_tensor,
    promoted_tensors,
    remote,
)
from teletensor import Tensor

array = convert_to_tensor


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    if isinstance(fill_value, int | float):
        return tt.full(shape, fill_value, standardize_dtype(dtype))
    return tt.broadcast_to(cast(fill_value, dtype), shape).copy()


def zeros(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = None) -> Tensor:
    return full(shape, 1, dtype)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    return tt.full_like(x, remote(fill_value), dtype and standardize_dtype(dtype))


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    return full_like(x, 1, dtype)


empty = zeros


def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return tt.eye(N, M, k=k, dtype=standardize_dtype(dtype))


def identity(n: int, dtype: Any = None) -> Tensor:
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    return tt.tri(N, M, k, dtype=standardize_dtype(dtype))


def arange(start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Tensor:
    dtype = dtype or common_dtype(*(each for each in (start, stop, step) if each is not None))
    bounds = remote(start), remote(stop), 1 if step is None else remote(step)
    return tt.arange(*bounds, dtype=standardize_dtype(dtype))


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    dtype = standardize_dtype(dtype or common_dtype(*promoted_tensors(start, stop), 1.0))
    ends = remote(start), remote(stop)
    return tt.linspace(*ends, num, dtype=dtype, endpoint=endpoint, retstep=retstep, axis=axis)


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10,
    dtype: Any = None,
    axis: int = 0,
) -> Tensor:
    dtype = dtype or common_dtype(*promoted_tensors(start, stop), 1.0)
    return cast(base ** linspace(start, stop, num, endpoint, dtype="float64", axis=axis), dtype)


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    x = convert_to_tensor(x)
    return cast(tt.vander(x, N, increasing), x.dtype)


def bartlett(x: Any) -> Tensor:
    return cast(np.bartlett(int(x)), config.floatx())


def kaiser(x: Any, beta: Any) -> Tensor:
    return cast(np.kaiser(int(x), float(beta)), config.floatx())


__all__ = [
    "arange",
    "array",
    "bartlett",
    "empty",
    "eye",
    "full",
    "full_like",
    "identity",
    "kaiser",
    "linspace",
    "logspace",
    "ones",
    "ones_like",
    "tri",
    "vander",
    "zeros",
    "zeros_like",
]
