"""Steps of a plan that the client carries out itself, as no op of TensorFlow's does them."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from teletensor._array.rules.ops import axis_operand, signature_of
from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Constant, Handle, Shape, literal
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._remote.tensors.collecting import collect
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._sharding.regions import Bounds, Region, shape_of, slices
from teletensor._sharding.tilings import Grid
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType


class Driver:
    """Runs an op by calling `run(executor, inputs)`. Its outputs are at `homes`."""

    def __init__(
        self, homes: Sequence[Any], run: Callable[[Any, Sequence[Handle]], Sequence[Handle]]
    ) -> None:
        self.homes, self.run = homes, run


def drive(
    name: str,
    grid: Grid,
    driver: Driver,
    inputs: Sequence[Tensor],
    shapes: Sequence[Shape],
    gradient: Any = None,
) -> list[Tensor]:
    """Queues an op that `driver` runs, whose outputs have its inputs' dtype."""
    outputs: tuple[DType, ...] = (inputs[0].dtype,) * len(shapes)
    signature = Signature(name, {}, len(inputs), outputs, gradient=gradient, driver=driver)
    return list(map(wrap, dispatch(signature, [x._handle for x in inputs], shapes, grid)))


def cut_on_host(grid: Grid, x: Tensor, region: Region) -> Tensor:
    """Returns a region of an array that is in the client's memory, so that only that is sent."""
    key = slices(region)

    def run(_: Any, inputs: Sequence[Handle]) -> list[Handle]:
        (array,) = inputs
        return [literal(cast(Any, array.value)[key], array.dtype)]

    driver = Driver([grid._context.host_device], run)
    return drive("CutOnHost", grid, driver, [x], [shape_of(region)])[0]


def mirrored(grid: Grid, x: Tensor, device: Device) -> Tensor:
    """Returns a copy of an ordinary tensor on another worker, which is kept for its next use."""

    def run(executor: Any, inputs: Sequence[Handle]) -> list[Handle]:
        signature = signature_of("Identity", (inputs[0].dtype._code,))
        worker = cast(RemoteDevice, device)
        return [worker._reach(inputs[0], signature, executor, is_expected=True)]

    return drive("Mirror", grid, Driver([device], run), [x], [x._handle.shape])[0]


def collected(
    grid: Grid,
    devices: Sequence[Device],
    values: Sequence[Tensor],
    shapes: Sequence[Shape],
    combine: str | int,
    cut: tuple[int, Bounds] | None = None,
) -> list[Tensor]:
    """Gives each of `devices`, which are on different workers, something of all their `values`.

    `combine` is an op to fold over them, or an axis to join them along. With `cut`, a dimension and
    its bounds, each device takes only its own block of every value.
    """
    code, constant = values[0].dtype._code, None
    if isinstance(combine, str):
        signature = signature_of(combine, (code, code))
    else:
        signature = signature_of("ConcatV2", ((code,) * len(values), dtypes.int32._code))
        constant = cast(Constant, axis_operand(combine)._handle)
    parts: list[pb.Part | None] = [None] * len(devices)
    if cut is not None:
        dim, bounds = cut
        parts = [pb.Part(axis=dim, start=bounds[i], stop=bounds[i + 1]) for i in range(len(parts))]

    def run(executor: Any, inputs: Sequence[Handle]) -> Sequence[Handle]:
        return collect(executor, cast(Any, devices), inputs, signature, constant, parts, shapes)

    return drive("Collect", grid, Driver(devices, run), values, shapes)
