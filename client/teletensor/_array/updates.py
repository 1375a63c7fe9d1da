"""The scatter that replaces a part of a tensor, or changes a part of a variable in place.

A variable is never given `ResourceStridedSliceAssign`. That kernel writes without the variable's
lock, and crashes the worker if another update replaces the buffer meanwhile.
"""

from typing import cast

from teletensor._array.rules.ops import goes_to_xla, known_shape, op, ops
from teletensor._array.views import snapshot_signature
from teletensor._core.dispatch import VariableHandle, dispatch
from teletensor._core.tensor import Tensor, wrap


class InPlace(Tensor):
    """Stands for a variable in a write. `scattered` changes the variable, and returns this."""

    __slots__ = ()

    def __init__(self, variable: Tensor) -> None:
        self._handle = variable._handle

    @property
    def is_shared(self) -> bool:
        return cast(VariableHandle, self._handle).resource.variable.shared


def own_copy(x: Tensor) -> Tensor:
    """Copies `x` to a buffer of its own, if TensorFlow has a kernel for that in its dtype."""
    if not x.dtype._has_kernels:
        return wrap(x._handle)
    return wrap(dispatch(snapshot_signature(x.dtype), (x._handle,), (known_shape(x),))[0])


def scattered(x: Tensor, table: Tensor, values: Tensor) -> Tensor:
    """Returns `x` with `values` at the positions on its leading axes that `table`'s rows give.

    A variable is changed up to the first bad position, so check them if there are several.
    """
    if type(x) is not InPlace:
        return op("TensorScatterUpdate", x, table, values, shape=known_shape(x))
    resource = wrap(cast(VariableHandle, x._handle).resource)
    ops("ResourceScatterNdUpdate", resource, table, values, shapes=[], use_locking=True)
    # A shared variable needs the copies, or another client could take a read that an update in
    # progress then changes.
    if not x.is_shared:
        stop_copying_on_read(resource)
    return x


def stop_copying_on_read(resource: Tensor) -> None:
    """Follows a scatter, after which TensorFlow would copy the whole variable at each read.

    XLA's scatters leave it as it was, and XLA cannot compile this op.
    """
    if not goes_to_xla():
        ops("DisableCopyOnRead", resource, shapes=[])
