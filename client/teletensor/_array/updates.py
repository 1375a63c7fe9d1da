"""The two ops that replace a part of a tensor. Given an `InPlace`, they change a variable."""

from typing import Any, cast

from teletensor._array.ops import known_shape, op, ops
from teletensor._array.views import _snapshot
from teletensor._core.dispatch import VariableHandle, dispatch
from teletensor._core.tensor import Tensor, wrap


class InPlace(Tensor):
    """Stands for a variable in a write. An update changes the variable, and returns this."""

    __slots__ = ()

    def __init__(self, variable: Tensor) -> None:
        self._handle = variable._handle


def own_copy(x: Tensor) -> Tensor:
    """The same elements in a buffer of their own, where TensorFlow has a kernel for that."""
    if x.dtype._kind not in ("bool", "int", "uint", "float", "complex"):
        return wrap(x._handle)
    return wrap(dispatch(_snapshot(x.dtype), (x._handle,), (known_shape(x),))[0])


def slice_updated(x: Tensor, bounds: tuple[Tensor, ...], value: Tensor, **masks: int) -> Tensor:
    """`x` with `value` in a strided slice."""
    if type(x) is InPlace:
        return _assigned("ResourceStridedSliceAssign", x, *bounds, value, **masks)
    return op("TensorStridedSliceUpdate", x, *bounds, value, shape=known_shape(x), **masks)


def scattered(x: Tensor, table: Tensor, values: Tensor) -> Tensor:
    """`x` with `values` at the positions on its leading axes that the rows of `table` give.

    A variable is changed up to the first bad position, so check them if there are several.
    """
    if type(x) is InPlace:
        return _assigned("ResourceScatterNdUpdate", x, table, values, use_locking=True)
    return op("TensorScatterUpdate", x, table, values, shape=known_shape(x))


def _assigned(kernel: str, x: InPlace, *inputs: Tensor, **attrs: Any) -> InPlace:
    resource = cast(VariableHandle, x._handle).resource
    ops(kernel, wrap(resource), *inputs, shapes=[], **attrs)
    # TensorFlow would now copy the whole variable at each read. A shared one needs that, or
    # another client could take a read that an update in progress then changes.
    if not resource.variable.shared:
        ops("DisableCopyOnRead", wrap(resource), shapes=[])
    return x
