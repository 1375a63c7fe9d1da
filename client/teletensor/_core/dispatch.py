"""The one function that every op goes through, and where it places them."""

from collections.abc import Callable, Sequence
from typing import Any

from teletensor._core.device import Backend, Device
from teletensor._core.handle import Constant, Handle, Shape, Symbol
from teletensor._core.scope import check_device_type, current_scope, default_context
from teletensor._core.signature import Signature
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError


class Handler:
    """Takes the ops of a scope. Unless it ends the chain, it passes them on to `outer`."""

    def __init__(self, outer: "Handler | None") -> None:
        self.outer = outer
        self.tracing: bool = outer is not None and outer.tracing  # Ops are noted, and not run.
        self.for_xla: bool = outer is not None and outer.for_xla  # XLA is to compile them.

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        if self.outer is not None:
            return self.outer.run(signature, inputs, shapes, device)
        target = place(signature.op, inputs, device)
        return target._execute(current_scope().executor, signature, inputs, shapes)

    def check_write(self, handle: Handle) -> None:
        """Raises unless the tensor with this handle may be given a new value."""
        if self.outer is not None:
            self.outer.check_write(handle)

    def as_it_is_now(self) -> "Handler":
        """A handler that will take an op later as this one would now."""
        return self

    def note_write(self, old: Handle, new: Handle, part: Handle) -> None:
        """A tensor went from `old` to `new`, through a view or itself, whose value is `part`."""
        if self.outer is not None:
            self.outer.note_write(old, new, part)


class VariableHandle(Handle):
    """A variable where a value is expected. Each op that takes it reads it afresh."""

    __slots__ = ("choose", "read", "resource")

    def __init__(self, resource: Handle, read: Signature) -> None:
        self.resource, self.read = resource, read
        self.device, self.ref = resource.device, resource.ref
        self.dtype, self.shape, *_ = resource.variable
        self.value = self.mirrors = None
        # For a packed variable: gives the one to use on a device.
        self.choose: Callable[[Device | str | None], VariableHandle] | None = None

    def current(self) -> Handle:
        if self.choose is not None:
            return self.choose(current_scope().device).current()
        return dispatch(self.read, (self.resource,), (self.shape,), self.device)[0]


_STAND_INS = (VariableHandle, Symbol)


def _is_packed(handle: Handle) -> bool:
    return type(handle) is VariableHandle and handle.choose is not None


def _read_variables(op: str, inputs: Sequence[Any], device: Device | str | None) -> list[Handle]:
    for handle in inputs:
        if type(handle) is VariableHandle and handle.choose is not None:
            target = place(op, inputs, device)
            inputs = [each.choose(target) if _is_packed(each) else each for each in inputs]
            break
    return [each.current() for each in inputs]


def dispatch(
    signature: Signature,
    inputs: Sequence[Handle],
    shapes: Sequence[Shape],
    device: Device | str | None = None,
) -> Sequence[Handle]:
    """Queues an op. `shapes` is what the caller knows of each output."""
    scope = current_scope()
    if device is None:
        device = scope.device
    # The common case: the inputs are all on one device, and no other is asked for.
    shared, mixed = None, False
    for handle in inputs:
        if type(handle) is VariableHandle:
            return dispatch(
                signature, _read_variables(signature.op, inputs, device), shapes, device
            )
        home = handle.device
        if home is not shared and home is not None:
            mixed |= shared is not None
            shared = home
    if scope.handler is not None:
        return scope.handler.run(signature, inputs, shapes, device)
    if (
        shared is None
        or mixed
        or not shared._runs_ops
        or (device is not None and device is not shared)
    ):
        shared = place(signature.op, inputs, device)
    return shared._execute(scope.executor, signature, inputs, shapes)


def direct_device(inputs: Sequence[Handle]) -> Device | None:
    """The device that an op on `inputs` would go straight to, if that has the array ops."""
    scope, device = current_scope(), inputs[0].device
    if scope.handler is not None or device is None or not device._has_array_ops:
        return None
    for handle in inputs:
        kind = type(handle)
        if (handle.device is not device and kind is not Constant) or kind is Symbol:
            return None
        if kind is VariableHandle and _is_packed(handle):
            return None
    wanted = scope.device
    if wanted is None or wanted is device or resolve(wanted, device._context) is device:
        return device
    return None


def dispatch_direct(
    signature: Signature | None, inputs: Sequence[Handle], shape: Shape, numbers: Sequence[int]
) -> Handle | None:
    """Queues one of a worker's own array ops. None if it cannot, or there is no `signature`."""
    scope, device = current_scope(), inputs[0].device
    if signature is None or device is None or not device._has_array_ops or scope.handler:
        return None
    is_usual = scope.device is None or scope.device is device
    for handle in inputs:
        kind = type(handle)
        if kind in _STAND_INS or (handle.device is not device and kind is not Constant):
            is_usual = False
    if not is_usual:
        if direct_device(inputs) is None:
            return None
        inputs = [each.current() for each in inputs]
    return device._execute(scope.executor, signature, inputs, (shape,), numbers)[0]  # type: ignore[call-arg]


def place(op: str, inputs: Sequence[Handle], wanted: Device | str | None) -> Device:
    """With its resource; else on `wanted`; else on an input's custom device; else with its largest
    input; else on the default."""
    context: Backend | None = None
    pinned: Device | None = None
    custom: Device | None = None
    for handle in inputs:
        device = handle.device
        if device is None:
            continue
        if context is not None and device._context is not context:
            raise InvalidArgumentError(
                f"{op}: its inputs belong to two different contexts; "
                "move one with tt.asarray(x.numpy(), device=y.device)"
            )
        context = device._context
        if handle.dtype is dtypes.resource and pinned is None:
            pinned = device
        if device._is_custom and op != "ParallelPack":
            if custom is not None and device is not custom:
                raise InvalidArgumentError(
                    f"{op}: its inputs are on two custom devices, {custom} and {device}"
                )
            custom = device
    if pinned is not None:
        return pinned
    if wanted is not None:
        return resolve(wanted, context)
    if custom is not None:
        return custom
    largest, most = None, -2
    for handle in inputs:
        if handle.device is not None and handle.device._runs_ops:
            size = -1 if _is_packed(handle) else handle.known_bytes  # It is wherever the op is.
            if size > most:
                largest, most = handle.device, size
    return largest or (context or default_context()).default_device


def resolve(device: Device | str, context: Backend | None = None) -> Device:
    """The device that a name selects, in `context` or else the default one."""
    if isinstance(device, str):
        return (context or default_context())._find_device(device)
    check_device_type(device)
    if context is not None and device._context is not context:
        raise InvalidArgumentError(f"{device} belongs to a different context than the tensor")
    return device
