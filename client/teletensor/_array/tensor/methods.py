"""Gives Tensor the Array API standard's methods, and the most used of NumPy's."""

import importlib
from collections.abc import Callable, Iterator
from functools import wraps
from types import ModuleType
from typing import Any

from teletensor._array import (
    basic_indexing,
    buffers,
    data_types,
    elementwise,
    indexing,
    joining,
    rearranging,
    reductions,
    sorting,
)
from teletensor._array.linalg import contractions
from teletensor._array.rules.ops import known_size
from teletensor._array.tensor import ufuncs
from teletensor._array.tensor.shape_assignment import set_shape
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

# Methods that are a function of the same name, with the tensor first.
_FORWARDED = {
    reductions: "all any argmax argmin cumsum max mean min prod std sum var",
    elementwise: "clip conj round",
    rearranging: "ravel squeeze swapaxes",
    sorting: "argsort nonzero",
    contractions: "dot",
    data_types: "astype",
    indexing: "take",
    joining: "repeat",
}
_NUMPY_KEYWORDS = frozenset({"kind", "out", "dtype", "order", "mode"})


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method of an array function. It drops NumPy's keywords where they change nothing."""

    @wraps(function)
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        # `np.sum(x)` and its like call the method, and pass these keywords along.
        if _NUMPY_KEYWORDS.isdisjoint(kwargs):
            return function(self, *args, **kwargs)
        kwargs.pop("kind", None)  # Every sort is stable.
        for name in ("out", "dtype", "order"):
            if name in kwargs and kwargs[name] is None:
                del kwargs[name]
        if kwargs.get("mode") == "raise":
            del kwargs["mode"]
        return function(self, *args, **kwargs)

    return method


def _namespace(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    if api_version is not None and api_version not in API_VERSIONS:
        raise InvalidArgumentError(
            f"Array API version {api_version!r} is not one of {API_VERSIONS}"
        )
    return importlib.import_module("teletensor")


def _length(self: Tensor) -> int:
    if self.ndim == 0:
        raise InvalidTypeError("a tensor with no axes has no length, and cannot be iterated")
    size = known_size(self, 0)
    return self.shape[0] if size is None else size


def _iterate(self: Tensor) -> Iterator[Tensor]:
    return (self[index] for index in range(_length(self)))


def _one_or_several(arguments: tuple[Any, ...]) -> Any:
    """Lets a method take both `x.reshape(2, 3)` and `x.reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def _reshape(self: Tensor, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
    """Returns the same elements in another shape, as a view where NumPy's is one."""
    if order != "C":
        raise InvalidArgumentError(f'reshape: only order "C" is supported, not {order!r}')
    return rearranging.reshape(self, _one_or_several(shape), copy=copy)


def _transpose(self: Tensor, *axes: Any) -> Tensor:
    """Returns a view with the axes in this order, or reversed."""
    return rearranging.transpose(self, _one_or_several(axes) if axes else None)


def _flatten(self: Tensor) -> Tensor:
    """Returns a copy in one dimension."""
    return rearranging.reshape(self, -1, copy=True)


def install() -> None:
    """Sets the methods and properties on the class Tensor."""
    members: dict[str, Any] = {
        "__array_namespace__": _namespace,
        "__array_ufunc__": ufuncs.apply_ufunc,
        "__dlpack__": buffers.to_dlpack,
        "__dlpack_device__": lambda self: buffers.DLPACK_CPU,
        "__getitem__": basic_indexing.get_item,
        "__setitem__": basic_indexing.set_item,
        "__len__": _length,
        "__iter__": _iterate,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__divmod__": lambda self, other: (self // other, self % other),
        "__rdivmod__": lambda self, other: (other // self, other % self),
        "__round__": lambda self, digits=None: round(self.item(), digits),
        "shape": vars(Tensor)["shape"].setter(set_shape),
        "reshape": _reshape,
        "transpose": _transpose,
        "flatten": _flatten,
        "T": property(rearranging.transpose, doc="A view with the axes reversed."),
        "mT": property(rearranging.matrix_transpose),
        "real": property(elementwise.real),
        "imag": property(elementwise.imag),
    }
    for module, names in _FORWARDED.items():
        members |= {name: _as_method(getattr(module, name)) for name in names.split()}
    for name, member in members.items():
        setattr(Tensor, name, member)
