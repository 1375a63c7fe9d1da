"""An example of a custom device, which uses only the public interface."""

from collections.abc import Sequence

from teletensor._core.device import Device
from teletensor._core.tensor import Tensor
from teletensor._devices.custom import CustomDevice, DeviceOp


class LoggingDevice(CustomDevice):
    """Runs each op on `underlying`.

    `log` lists what it did: TensorFlow's name for an op, and "copy_to" or "copy_from" for a copy.
    """

    def __init__(self, underlying: Device | str) -> None:
        self.underlying = underlying
        self.log: list[str] = []

    def copy_to(self, tensor: Tensor) -> Tensor:
        self.log.append("copy_to")
        return tensor.to_device(self.underlying)

    def copy_from(self, value: Tensor, device: Device | None) -> Tensor:
        self.log.append("copy_from")
        return value

    def execute(self, op: DeviceOp, inputs: list[Tensor]) -> Sequence[Tensor]:
        self.log.append(op.name)
        return op.run(inputs, self.underlying)

    def summarize(self, value: Tensor) -> str:
        return repr(value)
