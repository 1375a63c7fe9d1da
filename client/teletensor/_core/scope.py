"""What `with` blocks have set for this thread or task, and the default context."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from teletensor._core.device import Backend, Device
from teletensor._wire.errors import FailedPreconditionError, InvalidTypeError, UnknownDeviceError

if TYPE_CHECKING:
    from teletensor._core.dispatch import Handler


class Scope(NamedTuple):
    context: Backend | None = None
    device: Device | str | None = None
    executor: Any = None
    handler: "Handler | None" = None
    outer: "Scope | None" = None


_scope = ContextVar("teletensor_scope", default=Scope())  # noqa: B039  It is immutable.
current_scope = _scope.get


def enter_scope(**changes: Any) -> None:
    scope = _scope.get()
    _scope.set(scope._replace(outer=scope, **changes))


def leave_scope() -> None:
    _scope.set(_scope.get().outer or Scope())


@contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    enter_scope(**changes)
    try:
        yield
    finally:
        leave_scope()


class _Contexts:
    def __init__(self) -> None:
        self.open: list[Backend] = []  # The newest is last.
        # Opens the context that the environment names, if it names one.
        self.connect_by_default: Callable[[], Backend | None] = lambda: None
        self.connecting = threading.Lock()


contexts = _Contexts()


def default_context() -> Backend:
    scope = _scope.get()
    if isinstance(scope.device, Device):
        return scope.device._context
    if scope.context is not None:
        return scope.context
    for newest in contexts.open[-1:]:
        return newest
    with contexts.connecting:
        context = contexts.open[-1] if contexts.open else contexts.connect_by_default()
    if context is None:
        raise FailedPreconditionError(
            'no context is open: call tt.connect("HOST:PORT") for a running worker or tt.local() '
            "to start one here, or set TELETENSOR_CLUSTER"
        )
    return context


def check_device_type(device: object) -> None:
    if not isinstance(device, Device | str):
        raise InvalidTypeError(f"a device is a name or one of ctx.devices, not {device!r}")


class DeviceScope:
    """What `device` returns. It can be entered many times, from any thread."""

    def __init__(self, device: Device | str | None) -> None:
        self._device = device

    def __enter__(self) -> None:
        scope = _scope.get()
        _scope.set(Scope(scope.context, self._device, scope.executor, scope.handler, scope))

    def __exit__(self, *exc_info: object) -> None:
        leave_scope()


def device(name: Device | str | None) -> DeviceScope:
    """Runs the ops of a `with` block on a device, in this thread or task.

    `name` is a device, or any part of a device's name such as `"/job:worker/task:1"`, which
    selects the first match. `None` lifts an outer scope.
    """
    if name is not None:
        check_device_type(name)
    if isinstance(name, str):
        try:
            default_context()._find_device(name)
        except UnknownDeviceError:
            # The block's ops may take tensors of an older context, and then run there.
            if not any(_has_device(context, name) for context in contexts.open):
                raise
    return DeviceScope(name)


def _has_device(context: Backend, name: str) -> bool:
    try:
        context._find_device(name)
    except UnknownDeviceError:
        return False
    return True
