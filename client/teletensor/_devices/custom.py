"""Devices whose ops a program defines."""

import itertools
from collections.abc import Sequence
from typing import Any, Self

from teletensor._core.device import Backend, Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, Shape, Symbol, new_local_ref
from teletensor._core.raw_ops import written_attrs
from teletensor._core.scope import Block, default_context, enter_scope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, move, wrap
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError

_ordinals = itertools.count()


class CustomHandle(Handle):
    """A tensor's handle on a custom device. `payload` is the value that the device chose."""

    __slots__ = ("payload",)

    device: "CustomDevice"

    def __init__(self, device: "CustomDevice", payload: Any, dtype: DType, shape: Shape) -> None:
        self.device, self.payload, self.dtype, self.shape = device, payload, dtype, shape
        self.value = self.mirrors = None
        self.ref = new_local_ref()


class DeviceOp:
    """An op that a `CustomDevice` is asked to execute."""

    def __init__(self, signature: Signature, shapes: Sequence[Shape]) -> None:
        self._signature = signature
        self.name = signature.op
        self.output_dtypes = signature.outputs
        self.output_shapes = tuple(shapes)  # None for what the client cannot tell.

    @property
    def attrs(self) -> dict[str, Any]:
        if self.name.endswith("PartitionedCall"):  # Its function has no written form.
            return {}
        return written_attrs(self._signature)

    def run(self, inputs: Sequence[Tensor], device: Device | str | None = None) -> list[Tensor]:
        """Queues this op on other tensors, and returns its outputs."""
        handles = [each._handle for each in inputs]
        return list(map(wrap, dispatch(self._signature, handles, self.output_shapes, device)))

    def __repr__(self) -> str:
        return f"<DeviceOp {self.name}>"


class CustomDevice(Device, Block):
    """A device defined by its methods. Each of its tensors stands for a *value* of its choosing.

    `ctx.register_device` names it. One that is used before that joins the default context under a
    name of its own. Its methods run outside any tape, trace or device scope.
    """

    _is_custom = True
    _type = "CUSTOM"

    def __init__(self) -> None:
        pass

    def copy_to(self, tensor: Tensor) -> Any:
        """Makes the value for a tensor from elsewhere. The program's data comes on the host."""
        raise UnimplementedError(f"{type(self).__name__} has no copy_to")

    def copy_from(self, value: Any, device: Device | None) -> Tensor:
        """Makes an ordinary tensor of `value`. It is wanted on `device`, or anywhere for None."""
        raise UnimplementedError(f"{type(self).__name__} has no copy_from")

    def execute(self, op: DeviceOp, inputs: list[Any]) -> Sequence[Any]:
        """Runs `op` on a value for each input, and returns a value for each output."""
        raise UnimplementedError(f"{type(self).__name__} has no execute")

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Makes one tensor of this device out of several others, usually through `tensor`."""
        raise UnimplementedError(f"{type(self).__name__} has no pack")

    def summarize(self, value: Any) -> str:
        """Returns what `repr` shows of a tensor."""
        plain = self.copy_from(value, None)._handle
        return self._context.summarize(plain)

    def tensor(self, value: Any, dtype: Any, shape: Sequence[int | None] | None = None) -> Tensor:
        """Makes a tensor on this device that stands for `value`."""
        known = None if shape is None else tuple(shape)
        return wrap(CustomHandle(self, value, dtypes.as_dtype(dtype), known))

    def value(self, tensor: Tensor) -> Any:
        """Returns what a tensor on this device stands for."""
        handle = tensor._handle.current() if isinstance(tensor, Tensor) else None
        if isinstance(handle, Symbol):
            raise handle.no_value()
        if not isinstance(handle, CustomHandle) or handle.device is not self:
            raise InvalidArgumentError(f"{tensor!r:.200} is not a tensor on {self}")
        return handle.payload

    def __enter__(self) -> Self:
        enter_scope(device=self)
        return self

    def __getattr__(self, name: str) -> Any:
        """Joins the default context when an unregistered device first needs a name."""
        if name not in ("_context", "_name", "_parsed"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        with scoped(device=None):
            self._join(default_context())
        return vars(self)[name]

    def _join(self, context: Backend) -> None:
        """Registers this device with `context`, under a name that no other has."""
        space = context.host_device.address_space
        context.adopt(self, f"{space}/device:{self._type}:{1000 + next(_ordinals)}")

    def _execute(
        self, executor: Any, signature: Signature, inputs: Sequence[Handle], shapes: Sequence[Shape]
    ) -> Sequence[Handle]:
        if signature.driver is not None:
            return signature.driver.run(executor, inputs)
        with scoped(handler=None, device=None, executor=executor):
            values = [self._value_of(each) for each in inputs]
            if not signature.copies or inputs[0].device is self:
                values = self._checked(signature, self.execute(DeviceOp(signature, shapes), values))
        return [
            CustomHandle(self, *each)
            for each in zip(values, signature.outputs, shapes, strict=True)
        ]

    def _checked(self, signature: Signature, results: Any) -> list[Any]:
        """Raises unless what `execute` returned has a value for each output."""
        count = len(signature.outputs)
        if results is None and not count:
            results = ()
        if not isinstance(results, list | tuple) or len(results) != count:
            raise InvalidTypeError(
                f"{type(self).__name__}.execute must return a list of {count} for {signature.op}"
            )
        return list(results)

    def _value_of(self, handle: Handle) -> Any:
        """Returns this device's value for an input, through `copy_to` if it is from elsewhere."""
        if isinstance(handle, Symbol):
            raise handle.no_value()
        if isinstance(handle, CustomHandle):
            if handle.device is self:
                return handle.payload
            handle = handle.device._plain(handle, None)
        if handle.device is None and handle.value is not None:
            handle = self._context.host_device._put(None, handle.value, handle.dtype)
        return self.copy_to(wrap(handle))

    def _put(self, executor: Any, array: Array, dtype: DType) -> Handle:
        with scoped(handler=None, device=None, executor=executor):
            return CustomHandle(
                self, self._value_of(Handle(None, dtype, array)), dtype, array.shape
            )

    def _plain(self, handle: Handle, device: Device | None) -> Handle:
        if not isinstance(handle, CustomHandle):
            return handle
        with scoped(handler=None, device=None):
            found = self.copy_from(handle.payload, device)
            if not isinstance(found, Tensor) or found.device is self:
                raise InvalidTypeError(
                    f"{type(self).__name__}.copy_from must give another's tensor"
                )
            plain = found.device._plain(found._handle.current(), device)
            return plain if device is None else move(plain, device)

    def _learn_shape(self, handle: Handle) -> None:
        if isinstance(handle, CustomHandle):
            with scoped(handler=None, device=None):
                shape = getattr(handle.payload, "shape", None)
                handle.shape = tuple(
                    wrap(self._plain(handle, None)).shape if shape is None else shape
                )

    def _summarize(self, handle: Handle) -> str:
        if not isinstance(handle, CustomHandle):
            return "<traced>"
        try:
            with scoped(handler=None, device=None):
                return str(self.summarize(handle.payload))
        except Exception as error:  # Printing never raises.
            return f"<{type(error).__name__}: {error}>"

    def _parts(self, handle: Handle) -> Sequence[Handle]:
        payload = getattr(handle, "payload", None)
        return [payload._handle] if isinstance(payload, Tensor) else []
