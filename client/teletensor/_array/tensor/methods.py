"""Gives Tensor the Array API standard's methods and Python's. NumPy's are in `_numpy/methods`."""

import importlib
from types import ModuleType
from typing import Any

from teletensor._array import (
    basic_indexing,
    buffers,
    rearranging,
    reductions,
)
from teletensor._array.rules.ops import known_size
from teletensor._array.tensor import complex_parts, iteration, pickling
from teletensor._array.tensor.shape_assignment import set_shape
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def _namespace(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise InvalidArgumentError(
            f"Array API version {api_version!r} is not one of {API_VERSIONS}"
        )
    return importlib.import_module("teletensor")


def _length(self: Tensor) -> int:
    if self.ndim == 0:
        raise InvalidTypeError("a tensor with no axes has no length, and cannot be iterated")
    size = None if pickling.is_unsent(self) else known_size(self, 0)
    return self.shape[0] if size is None else size


def install() -> None:
    """Sets the methods and properties on the class Tensor."""
    members: dict[str, Any] = {
        "__array_namespace__": _namespace,
        "__dlpack__": buffers.to_dlpack,
        "__dlpack_device__": lambda self: buffers.DLPACK_CPU,
        "__getitem__": basic_indexing.get_item,
        "__setitem__": basic_indexing.set_item,
        "__len__": _length,
        "__iter__": lambda self: iteration.iterate(self, _length(self)),
        "__reduce__": pickling.reduce,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__round__": lambda self, digits=None: round(self.item(), digits),
        "shape": vars(Tensor)["shape"].setter(set_shape),
        "T": property(rearranging.transpose, doc="A view with the axes reversed."),
        "mT": property(rearranging.matrix_transpose),
        **complex_parts.PROPERTIES,
    }
    for name, member in members.items():
        setattr(Tensor, name, member)
