"""What a device needs of its context. Devices see this, and never the context's own class."""

from collections.abc import Sequence
from typing import Literal, Protocol

from teletensor._core.device import Backend, Device
from teletensor._remote.tensors.copies import Copies
from teletensor._remote.tensors.executor import Executor
from teletensor._remote.tensors.worker import Worker

Placement = Literal["silent", "warn", "explicit"]


class DeviceContext(Backend, Protocol):
    placement: Placement  # What an implicit copy between workers does.
    default_executor: Executor
    copies: Copies

    def check_open(self) -> None:
        """Raises if the context has been closed."""

    def devices_of(self, worker: Worker) -> Sequence[Device]:
        """A worker's devices, in its own order."""
