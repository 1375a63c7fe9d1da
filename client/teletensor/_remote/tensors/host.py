"""The client's own device."""

from collections.abc import Sequence

from teletensor._core.device import Device
from teletensor._core.handle import Handle, Shape
from teletensor._core.signature import Signature
from teletensor._remote.tensors.device_context import DeviceContext
from teletensor._remote.tensors.executor import Executor
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError


class HostDevice(Device):
    """The client's own memory. It holds data and runs no ops."""

    _runs_ops = False
    _context: DeviceContext

    def _execute(
        self,
        executor: Executor | None,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
    ) -> Sequence[Handle]:
        if not signature.copies:
            raise InvalidArgumentError(
                f"{signature.op}: {self} is the client's own device, which holds data and runs "
                "no ops; choose one of ctx.devices"
            )
        values = zip(inputs, self._context.fetch(inputs), strict=True)
        return [Handle(self, handle.dtype, array) for handle, array in values]

    def _put(self, executor: Executor | None, array: Array, dtype: DType) -> Handle:
        self._context.check_open()
        return Handle(self, dtype, array.astype(dtype.dtype, order="C"))
