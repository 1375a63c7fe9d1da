"""The one point that every op and request goes through, on its way to handlers and a device."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from teletensor._core.device import Device
from teletensor._core.handle import Constant, Handle, Shape, Symbol
from teletensor._core.handler import Handler, Lowering
from teletensor._core.placement import place, resolve
from teletensor._core.scope import current_scope, scoped
from teletensor._core.signature import Signature

_T = TypeVar("_T")


class _Eager(Handler):
    """The end of every chain of handlers. It hands each op to its device."""

    def __init__(self) -> None:
        self.lowering = Lowering()

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        target = place(signature.op, inputs, device, is_driven=signature.driver is not None)
        return target._execute(current_scope().executor, signature, inputs, shapes)

    def request(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device,
        executor: Any,
    ) -> Sequence[Handle]:
        return device._execute(executor, signature, inputs, shapes)

    def call(self, whole: Callable[[], _T], op_by_op: Callable[[], _T]) -> _T:
        return whole()

    def check_immediate(self, complaint: str) -> None:
        pass

    def copy_on_host(self, handle: Handle) -> Handle:
        assert handle.value is not None
        return Handle(handle.device, handle.dtype, handle.value.copy())  # It may be borrowed.

    def check_write(self, handle: Handle) -> None:
        pass

    def could_write_under(self, view: Handle, base: Handle) -> bool:
        return base.is_variable  # For other tensors, the worker's planner sees to it.

    def finish_write(
        self, old: Handle, new: Handle, part: Handle, free_old_views: Callable[[], None]
    ) -> None:
        free_old_views()

    def may_update_view(self, view: Handle, base: Handle) -> bool:
        return True

    def watches(self, handle: Handle) -> bool:
        return False

    def as_it_is_now(self) -> None:
        return None


# A scope has None in its place, which lets `dispatch` skip a call.
EAGER: Handler = _Eager()


def current_handler() -> Handler:
    """The innermost handler of this thread or task."""
    return current_scope().handler or EAGER


def handled_by(handler: Handler, device: Device) -> scoped:
    """Gives the ops of a `with` block to `handler`, for `device`."""
    return scoped(handler=None if handler is EAGER else handler, device=device)


class VariableHandle(Handle):
    """A variable where a value is expected. Each op that takes it reads it afresh."""

    __slots__ = ("read", "resource")
    is_variable = True

    def __init__(self, resource: Handle, read: Signature) -> None:
        self.resource, self.read = resource, read
        self.device, self.ref = resource.device, resource.ref
        self.dtype, self.shape, *_ = resource.variable
        self.value = self.mirrors = None

    @property
    def home(self) -> Device:
        return self.resource.home

    def current(self) -> Handle:
        return dispatch(self.read, (self.resource,), (self.shape,), self.device)[0]


def _read_variables(op: str, inputs: Sequence[Handle], device: Device | str | None) -> list[Handle]:
    """The inputs, with each variable's value now in its place."""
    for handle in inputs:
        if handle.follows_op:
            target = place(op, inputs, device)
            inputs = [each.part_for(target) for each in inputs]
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
        if handle.is_variable:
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
        return EAGER.run(signature, inputs, shapes, device)
    return shared._execute(scope.executor, signature, inputs, shapes)


def direct_device(inputs: Sequence[Handle]) -> Device | None:
    """The device that can take one of a worker's own array ops on `inputs`, if there is one.

    Handlers know only TensorFlow's ops, so there is none unless the op would go straight to it.
    """
    scope, device = current_scope(), inputs[0].device
    if scope.handler is not None or device is None or not device._has_array_ops:
        return None
    for handle in inputs:
        kind = type(handle)
        if (handle.device is not device and kind is not Constant) or kind is Symbol:
            return None
        if handle.follows_op:
            return None
    wanted = scope.device
    if wanted is None or wanted is device or resolve(wanted, device._context) is device:
        return device
    return None


def dispatch_direct(
    signature: Signature | None, inputs: Sequence[Handle], shape: Shape, numbers: Sequence[int]
) -> Handle | None:
    """Queues one of a worker's own array ops, with `numbers` in its instruction.

    Returns None if there is no `signature` or no `direct_device`. The caller then has another way.
    """
    scope, device = current_scope(), inputs[0].device
    if signature is None or device is None or scope.handler:
        return None
    if not device._has_array_ops:
        return device._try_array_op(signature, inputs, shape, numbers)
    is_usual = scope.device is None or scope.device is device
    for handle in inputs:
        kind = type(handle)
        if (
            kind is Symbol
            or handle.is_variable
            or (handle.device is not device and kind is not Constant)
        ):
            is_usual = False
    if not is_usual:
        if direct_device(inputs) is None:
            return None
        inputs = [each.current() for each in inputs]
    return device._execute(scope.executor, signature, inputs, (shape,), numbers)[0]  # type: ignore[call-arg]


def dispatch_request(
    signature: Signature,
    inputs: Sequence[Handle],
    shapes: Sequence[Shape],
    device: Device,
    executor: Any,
) -> Sequence[Handle]:
    """Queues a request: one of the ops by which a worker serves files, models and sharing."""
    return current_handler().request(signature, inputs, shapes, device, executor)
