"""Gives Tensor NumPy's methods, and the hooks by which NumPy's functions find ours."""

from typing import Any

from teletensor._array import data_types, elementwise, joining, rearranging, sorting
from teletensor._core.tensor import Tensor
from teletensor._numpy import (
    diagonals,
    numbers,
    products,
    protocols,
    reducing,
    selecting,
    sets,
    shaping,
)
from teletensor._numpy.keywords import ANY_ORDER, check_casting, check_choice
from teletensor._wire.dtypes import as_dtype

# Methods that are a function of the same name, with the tensor first.
_FORWARDED = {
    diagonals: "diagonal trace",
    elementwise: "round",
    joining: "repeat",
    numbers: "clip",
    products: "dot",
    rearranging: "squeeze swapaxes",
    reducing: "all any argmax argmin cumprod cumsum max mean min prod std sum var",
    selecting: "choose put take",
    sets: "argpartition argsort",
    sorting: "nonzero searchsorted",
}


def _one_or_several(arguments: tuple[Any, ...]) -> Any:
    """Lets a method take both `x.reshape(2, 3)` and `x.reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def _reshape(self: Tensor, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
    """Returns the same elements in another shape, as a view where NumPy's is one."""
    return shaping.reshape(self, _one_or_several(shape), copy=copy, order=order)


def _transpose(self: Tensor, *axes: Any) -> Tensor:
    """Returns a view with the axes in this order, or reversed."""
    return rearranging.transpose(self, _one_or_several(axes) if axes else None)


def _ravel(self: Tensor, order: str = "C") -> Tensor:
    """Returns the elements in one dimension, as a view where NumPy's is one."""
    return shaping.ravel(self, order=order)


def _flatten(self: Tensor, order: str = "C") -> Tensor:
    """Returns a copy in one dimension."""
    if order == "C":
        return rearranging.reshape(self, -1, copy=True)
    return shaping.ravel(self, order=order).copy()


def _astype(
    self: Tensor,
    dtype: Any,
    order: Any = "K",
    casting: str = "unsafe",
    subok: bool = True,
    copy: bool = True,
    *,
    device: Any = None,
) -> Tensor:
    """Casts to another dtype. With `copy=False`, it returns this tensor if nothing changes."""
    if order != "K" or casting != "unsafe":
        check_choice("astype", "order", order, ANY_ORDER)
        check_casting("astype", self.dtype, as_dtype(dtype), casting)
    return data_types.astype(self, dtype, copy=copy, device=device)


def _compress(self: Tensor, condition: Any, axis: int | None = None, out: Any = None) -> Tensor:
    """Returns the slices along `axis` for which the vector `condition` is true."""
    return selecting.compress(condition, self, axis, out)


def _conjugate(self: Tensor) -> Tensor:
    """Returns the complex conjugate."""
    return self.copy() if self.dtype._kind == "bool" else elementwise.conj(self)


def _fill(self: Tensor, value: Any) -> None:
    """Writes a number to every element."""
    self[...] = value


def _sort(self: Tensor, axis: int = -1, **keywords: Any) -> None:
    """Sorts along `axis`, in place."""
    self[...] = sets.sort(self, axis, **keywords)


def _partition(self: Tensor, kth: Any, axis: int = -1, **keywords: Any) -> None:
    """Does `partition` in place."""
    self[...] = sets.partition(self, kth, axis, **keywords)


def install() -> None:
    """Sets the methods on the class Tensor."""
    own = (
        _reshape,
        _transpose,
        _ravel,
        _flatten,
        _astype,
        _compress,
        _conjugate,
        _fill,
        _sort,
        _partition,
    )
    members: dict[str, Any] = {each.__name__.lstrip("_"): each for each in own}
    members |= {
        "conj": _conjugate,
        "__array_function__": protocols.array_function,
        "__array_ufunc__": protocols.array_ufunc,
    }
    for module, names in _FORWARDED.items():
        members |= {name: getattr(module, name) for name in names.split()}
    for name, member in members.items():
        setattr(Tensor, name, member)
