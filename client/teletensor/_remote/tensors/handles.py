"""Handles to values on a worker."""

from types import MethodType
from typing import TYPE_CHECKING, Any

from teletensor._core.handle import Handle, Shape
from teletensor._wire.dtypes import DType

if TYPE_CHECKING:
    from teletensor._remote.tensors.devices import RemoteDevice


class RemoteHandle(Handle):
    # The finalizer is a slot that holds `link.post(id)`, so freeing runs no Python code. Ctrl-C
    # landing in a Python `__del__` would be swallowed, and the free lost with it.
    __slots__ = ("__del__", "written")

    device: "RemoteDevice"
    ref: int
    written: bool  # Set if a write made it, which the worker may yet undo.

    def __init__(self, device: "RemoteDevice", id: int, dtype: DType, shape: Shape) -> None:
        self.device = device
        self.ref = id
        self.dtype = dtype
        self.shape = shape
        self.value = self.mirrors = None
        self.__del__: Any = MethodType(device._post, id)


class ImportedHandle(RemoteHandle):
    """A value that one worker pulls from another."""

    __slots__ = ("failed",)

    failed: bool  # The copy itself broke, so another is worth trying.
