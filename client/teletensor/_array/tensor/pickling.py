"""Pickles tensors by value.

Users' stored pickles name `teletensor._unpickle`, so that name and its arguments must stay.
"""

from typing import Any

import numpy as np

from teletensor._array.rules.conversion import asarray
from teletensor._array.variable import Variable
from teletensor._core.handle import Handle
from teletensor._core.scope import contexts, scoped
from teletensor._core.tensor import Tensor, as_array, is_numpy_scalar, wrap
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType, as_dtype


class Unsent(Tensor, can_be_scalar=True):
    """A tensor that was unpickled with no context open. Its first op uploads it."""

    __slots__ = ("_dtype", "_sent", "_value")

    _dtype: DType
    _sent: Handle
    _value: Array | None  # None once it has been uploaded.

    @property
    def _handle(self) -> Handle:
        if (value := self._value) is not None:
            self._handle = _uploaded(value, self._dtype)._handle
        return self._sent

    @_handle.setter
    def _handle(self, value: Handle) -> None:
        self._sent, self._value = value, None

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return super().shape if self._value is None else self._value.shape

    @shape.setter
    def shape(self, value: Any) -> None:
        vars(Tensor)["shape"].__set__(self, value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numpy(self, *, timeout: float | None = None) -> Array:
        return super().numpy(timeout=timeout) if self._value is None else self._value.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return (
            super().__array__(dtype, copy) if self._value is None else np.array(self._value, dtype)
        )

    def __copy__(self) -> Tensor:
        return super().__copy__() if self._value is None else _unpickle(*reduce(self)[1])

    def _scalar(self, target: str) -> Any:
        is_here = self._value is not None and self._value.size == 1
        return self.numpy().item() if is_here else super()._scalar(target)

    def __repr__(self) -> str:
        if self._value is None:
            return super().__repr__()
        values = np.array2string(self._value, separator=", ", prefix="Tensor(")
        return f"Tensor({values}, shape={self.shape}, dtype={self.dtype}, not yet uploaded)"

    def _repr_html_(self) -> Any:
        return super()._repr_html_() if self._value is None else None


def is_unsent(x: object) -> bool:
    return isinstance(x, Unsent) and x._value is not None


def has_no_context(x: object) -> bool:
    """Whether `x` is on the client, and no context is open that it could go to."""
    return is_unsent(x) and not contexts.open


def _uploaded(value: Array, dtype: DType) -> Tensor:
    with contexts.connecting:
        contexts.connect_as_child()
    with scoped(handler=None):
        return asarray(value, dtype)


def reduce(x: Tensor) -> tuple[Any, ...]:
    """Implements `Tensor.__reduce__`."""
    if is_unsent(x):
        kind = "array" if hasattr(x, "_is_array") else "scalar"
    elif isinstance(x, Variable):
        kind = "variable" if x.trainable else "frozen variable"
    else:
        kind = "scalar" if is_numpy_scalar(x) else "array"
    value = x.numpy()
    if not is_unsent(x):
        contexts.offer_to_children(x.device._context)
    return _unpickle, (value, x.dtype.name, kind)


def _unpickle(value: Array, dtype_name: str, kind: str) -> Tensor:
    """Makes a tensor of what `reduce` gave."""
    dtype = as_dtype(dtype_name)
    if kind.endswith("variable"):
        return Variable(_uploaded(value, dtype), trainable=kind == "variable")
    tensor: Tensor
    if contexts.open:
        tensor = wrap(_uploaded(value, dtype)._handle)
    else:
        tensor = unsent = object.__new__(Unsent)
        unsent._value, unsent._dtype = value, dtype
    return tensor if kind == "scalar" else as_array(tensor)


_unpickle.__module__ = "teletensor"
