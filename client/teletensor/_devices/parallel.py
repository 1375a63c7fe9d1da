"""`tt.ParallelDevice`: several devices, driven as one.

A parallel tensor's payload is a handle for each component. Packing and unpacking are ops, so that
tapes and traces see them, but the client runs them itself, through the drivers at the end.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from teletensor._array.creation import zeros_like
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import axis_operand, ints, known_shape, ops
from teletensor._array.rules.shapes import read_axis
from teletensor._autodiff.rules import ForwardOp
from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Constant, Handle, Shape, Symbol, VariableInfo
from teletensor._core.placement import resolve
from teletensor._core.scope import DeviceScope
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, copy_signature, move, wrap
from teletensor._devices.custom import CustomDevice, CustomHandle, DeviceOp
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


class ParallelDevice(CustomDevice):
    """Inside `with parallel:`, or given its tensors, each op runs on every one of `devices`.

    Python and NumPy values are replicated. Other tensors come and go through `pack`, `replicate`,
    `split` and `unpack`, which tapes and traced functions follow.
    """

    _type = "PARALLEL"

    def __init__(self, devices: Sequence[Device | str]) -> None:
        if isinstance(devices, str | Device) or not (devices := list(devices)):
            raise InvalidArgumentError("ParallelDevice takes a list of one or more devices")
        given = next((each._context for each in devices if isinstance(each, Device)), None)
        self._components = tuple(resolve(each, given) for each in devices)
        for each in self._components:
            if not each._runs_ops or isinstance(each, ParallelDevice):
                raise InvalidArgumentError(f"ParallelDevice: {each} cannot be a component")
        self._join(self._components[0]._context)
        self._signatures: dict[tuple[Any, ...], Signature] = {}  # Of the ops that have drivers.
        self._leaders: dict[str, ParallelDevice] = {}  # See `collectives.py`.

    @property
    def devices(self) -> list[Device]:
        """The components."""
        return list(self._components)

    def pack(self, tensors: Sequence[Any]) -> Tensor:
        """Makes a parallel tensor of one tensor for each component, copied there if need be."""
        if isinstance(tensors, Tensor):
            raise InvalidTypeError("pack takes a list of tensors; for one, use replicate or split")
        if len(tensors := list(tensors)) != len(self._components):
            raise InvalidArgumentError(
                f"pack: {len(tensors)} tensors for {len(self._components)} components"
            )
        with DeviceScope(None):
            parts = [
                asarray(each, device=device)._handle.current()
                for each, device in zip(tensors, self._components, strict=True)
            ]
        if len(kinds := {each.dtype for each in parts}) > 1:
            raise InvalidTypeError(f"pack: the dtypes differ: {', '.join(sorted(map(str, kinds)))}")
        signature = self._signature("Pack", parts[0].dtype)
        return wrap(dispatch(signature, parts, [common_shape(parts)], self)[0])

    def unpack(self, x: Tensor) -> list[Tensor]:
        """Returns the components of `x`, each on its own device."""
        if not isinstance(x, Tensor) or x.device is not self:
            where = f"it is on {x.device}" if isinstance(x, Tensor) else f"not {type(x).__name__}"
            raise InvalidArgumentError(f"unpack takes a tensor on {self}; {where}")
        shapes = [known_shape(x)] * len(self._components)
        signature = self._signature("Unpack", x.dtype)
        return list(map(wrap, dispatch(signature, [x._handle], shapes, self)))

    def replicate(self, x: Any) -> Tensor:
        """Makes a parallel tensor with `x` on every component."""
        if not isinstance(x, Tensor):
            return asarray(x, device=self)
        return self.pack(spread(wrap(x._handle), self._components))

    def split(self, x: Any, axis: int = 0) -> Tensor:
        """Cuts `x` along `axis` into a part for each component, as `numpy.array_split` does."""
        count = len(self._components)
        if isinstance(x, np.ndarray):  # Each part goes straight to its worker.
            return self.pack(np.array_split(x, count, read_axis("split", axis, x.ndim)))
        with DeviceScope(None):
            x = as_tensor(x)
            return self.pack(cut_into(x, even_sizes(x, count, axis), axis))

    def replica_id(self) -> Tensor:
        """Makes a parallel tensor that is 0 on the first component, 1 on the second, and so on."""
        return self.pack(range(len(self._components)))

    def copy_to(self, tensor: Tensor) -> Any:
        raise InvalidArgumentError(
            f"a tensor on {tensor.device} cannot be used on the parallel device {self}: move it "
            "there with parallel.replicate, parallel.split or parallel.pack"
        )

    def copy_from(self, value: Any, device: Device | None) -> Tensor:
        raise InvalidArgumentError(
            f"a tensor on the parallel device {self} has a value for each component, and none to "
            "fetch, copy or branch on: take them with parallel.unpack(x)"
        )

    def execute(self, op: DeviceOp, inputs: list[Any]) -> Sequence[Any]:
        handles = [CustomHandle(self, each, each[0].dtype, None) for each in inputs]
        outputs = self._execute(None, op._signature, handles, op.output_shapes)
        return [cast(CustomHandle, each).payload for each in outputs]

    def summarize(self, value: Any) -> str:
        pairs = zip(self._components, value, strict=True)
        rows = (f'"{device}": {self._context.summarize(part)}' for device, part in pairs)
        return "{" + ",\n        ".join(rows) + "}"

    def _execute(
        self, executor: Any, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Sequence[Handle]:
        if signature.driver is not None:
            return signature.driver.run(executor, inputs)
        # Plain loops: this runs for every op, and comprehensions and `zip` would double its cost.
        made: list[Handle] = []
        given: Any = inputs
        for index, device in enumerate(self._components):
            row: list[Handle] = []
            for each in given:
                if type(each) is Constant:
                    row.append(each)
                elif each.device is self and type(each) is CustomHandle:
                    row.append(each.payload[index])
                else:
                    row.append(self._parts_of_input(each)[index])
            made += device._execute(executor, signature, row, shapes)
        types = signature.outputs
        if len(types) == 1:
            return (CustomHandle(self, made, types[0], shapes[0]),)
        return [
            CustomHandle(self, made[number :: len(types)], dtype, shapes[number])
            for number, dtype in enumerate(types)
        ]

    def _parts_of_input(self, handle: Handle) -> Sequence[Handle]:
        """Returns what each component takes for an op's input. The host's data goes to all."""
        if handle.device is self and type(handle) is CustomHandle:
            return handle.payload  # type: ignore[no-any-return]
        if isinstance(handle, Symbol):
            raise handle.no_value()
        if handle.device is None or not handle.device._runs_ops:
            return [handle] * len(self._components)
        return cast(Sequence[Handle], self.copy_to(wrap(handle)))  # It raises, with advice.

    def _put(self, executor: Any, array: Array, dtype: DType) -> Handle:
        parts = tuple(device._put(executor, array, dtype) for device in self._components)
        handle = CustomHandle(self, parts, dtype, array.shape)
        handle.value = parts[0].value  # Shape rules and gradients look at small integers.
        return handle

    def _learn_shape(self, handle: Handle) -> None:
        if isinstance(handle, CustomHandle):
            shapes = [wrap(part).shape for part in handle.payload]
            handle.shape = common_shape(handle.payload)
            if handle.shape is None:
                raise InvalidArgumentError(f"the components have no rank in common: {shapes}")

    def _parts(self, handle: Handle) -> Sequence[Handle]:
        return getattr(handle, "payload", ())

    def _members(self) -> Sequence[Device]:
        return self._components

    def _resource(self, parts: Sequence[Handle], about: VariableInfo) -> Handle:
        """Makes the resource of one variable out of a variable on each component."""
        handle = CustomHandle(self, tuple(parts), dtypes.resource, ())
        handle.variable = about
        return handle

    def _signature(self, name: str, dtype: DType) -> Signature:
        """Returns the signature of the "Pack" or "Unpack" op for a dtype."""
        if (signature := self._signatures.get((name, dtype))) is None:
            count = len(self._components)
            driver = _Pack(self) if name == "Pack" else _Unpack(self)
            inputs, outputs = (count, 1) if name == "Pack" else (1, count)
            signature = self._signatures[name, dtype] = Signature(
                f"Parallel{name}",
                {},
                inputs,
                (dtype,) * outputs,
                gradient=driver.gradient,
                driver=driver,
            )
        return signature


class _Pack:
    """The driver of the op that makes a parallel tensor of its components."""

    def __init__(self, parallel: ParallelDevice) -> None:
        self.homes: Sequence[Device] = [parallel]
        self._parallel = parallel

    def run(self, executor: Any, inputs: Sequence[Handle]) -> Sequence[Handle]:
        for each in inputs:
            if isinstance(each, Symbol):
                raise each.no_value()
        return [CustomHandle(self._parallel, tuple(inputs), inputs[0].dtype, common_shape(inputs))]

    def gradient(self, op: ForwardOp, gradient: Tensor) -> list[Tensor]:
        return self._parallel.unpack(gradient)


class _Unpack:
    """The driver of the op that takes a parallel tensor apart."""

    def __init__(self, parallel: ParallelDevice) -> None:
        self.homes: Sequence[Device] = parallel.devices
        self._parallel = parallel

    def run(self, executor: Any, inputs: Sequence[Handle]) -> Sequence[Handle]:
        # Copies, which share the memory, so that a tape can tell them from what was packed.
        copy = copy_signature(inputs[0].dtype)
        return [
            device._execute(executor, copy, [part], [part.shape])[0]
            for device, part in zip(
                self.homes, self._parallel._parts_of_input(inputs[0]), strict=True
            )
        ]

    def gradient(self, op: ForwardOp, *gradients: Tensor | None) -> list[Tensor]:
        with DeviceScope(None):
            pairs = zip(gradients, op.outputs, strict=True)
            return [self._parallel.pack([zeros_like(y) if dy is None else dy for dy, y in pairs])]


def common_shape(parts: Sequence[Handle]) -> Shape:
    """Returns the shape that `parts` share, with None for a size or rank in which they differ."""
    shapes = [part.shape for part in parts if part.shape is not None]
    if shapes and shapes.count(shapes[0]) == len(parts):
        return shapes[0]
    if len(shapes) < len(parts) or len(set(map(len, shapes))) > 1:
        return None
    return tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True))


def spread(x: Tensor, devices: Sequence[Device]) -> list[Tensor]:
    """Copies `x` to each of `devices`. It crosses to each worker only once."""
    near = {x.device.address_space: x._handle}
    copies = []
    for device in devices:
        copies.append(move(near.get(device.address_space, x._handle), device))
        near.setdefault(device.address_space, copies[-1])
    return list(map(wrap, copies))


def even_sizes(x: Tensor, count: int, axis: int) -> tuple[int, ...]:
    """Returns the sizes of `count` parts of `x` along `axis`. The first take what is left over."""
    if x.ndim == 0:
        raise InvalidArgumentError("a scalar cannot be split")
    axis, shape = read_axis("split", axis, x.ndim), x.shape
    if shape[axis] is None:
        raise InvalidArgumentError(f"cannot split axis {axis} of {shape}, whose size is not known")
    least, left_over = divmod(shape[axis], count)
    return (least + 1,) * left_over + (least,) * (count - left_over)


def cut_into(x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
    """Cuts `x` into parts of these sizes along `axis`."""
    axis, shape = read_axis("split", axis, x.ndim), x.shape
    shapes = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
    return ops("SplitV", x, ints(sizes), axis_operand(axis), shapes=shapes, num_split=len(sizes))
