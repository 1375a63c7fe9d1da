"""Handles to values on a worker, and as much of their device as they need."""

from types import MethodType
from typing import Any

from teletensor._core.device import Backend, Device
from teletensor._core.handle import Handle, Shape
from teletensor._remote.tensors.worker import Worker
from teletensor._wire.dtypes import DType


class WorkerDevice(Device):
    """Where a device of a worker is. `RemoteDevice` adds how ops are queued on it."""

    def __init__(self, context: Backend, name: str, worker: Worker, index: int) -> None:
        super().__init__(context, name)
        self._worker = worker
        self._link = worker.link
        self._post = worker.link.post
        self._index = index  # Its place in the worker's list.


class RemoteHandle(Handle):
    """A value on a worker, which is freed there when this is dropped."""

    # The finalizer is a slot that holds `link.post(id)`, so freeing runs no Python code. Ctrl-C
    # landing in a Python `__del__` would be swallowed, and the free lost with it.
    __slots__ = ("__del__", "written")

    device: WorkerDevice
    ref: int
    written: bool  # Set if a write made it, which the worker may yet undo.

    def __init__(self, device: WorkerDevice, id: int, dtype: DType, shape: Shape) -> None:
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
