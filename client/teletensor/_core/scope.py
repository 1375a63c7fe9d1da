"""What `with` blocks have set for this thread or task, and the default context."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ContextDecorator, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, not_
from typing import TYPE_CHECKING, Any

from teletensor._core.device import Backend, Device
from teletensor._core.handle import Handle
from teletensor._core.handler import Handler
from teletensor._wire.errors import FailedPreconditionError, InvalidTypeError, UnknownDeviceError


@dataclass(slots=True, eq=False)
class Scope:
    """The settings inside one block. It never changes once it has been entered."""

    context: Backend | None
    device: Device | str | None
    executor: Any
    handler: Handler | None  # Read it with `dispatch.current_handler`.
    outer: "Scope" = field(init=False, repr=False)


_OUTERMOST = Scope(None, None, None, None)
_OUTERMOST.outer = _OUTERMOST
_scope = ContextVar("teletensor_scope", default=_OUTERMOST)
current_scope = _scope.get


def enter_scope(**changes: Any) -> None:
    """Enters a scope with some fields changed. It is the last step of a `Block`'s `__enter__`.

    Spell the keywords out: Ctrl-C can be raised as a call with `**` returns.
    """
    _enter(changes)


def _enter(changes: dict[str, Any]) -> None:
    outer = _scope.get()
    inner = Scope(outer.context, outer.device, outer.executor, outer.handler)
    inner.outer = outer
    for name, value in changes.items():
        setattr(inner, name, value)
    _set(inner, outer)


def _set(inner: Scope, outer: Scope) -> None:
    try:
        _scope.set(inner)
    except BaseException:  # Ctrl-C is raised as a call returns, and no `__exit__` would follow.
        _scope.set(outer)
        raise


class _Exit:
    """Reading `leave` does `_scope.set(_scope.get().outer)`, and runs no Python code."""

    _steps = map(not_, map(_scope.set, map(attrgetter("outer"), iter(_scope.get, None))))
    leave = property(partial(next, _steps))


class Block:
    """The base of all that enters a scope for the length of a `with` block.

    Ctrl-C can land at the start of any Python function, before its first line. An `__exit__`
    written in Python would then leave the thread in the inner scope for good, so this one is made
    of built-ins. `str.format` is the one that can ignore its arguments, and it returns "" here.
    """

    if TYPE_CHECKING:

        def __exit__(self, *exc_info: object) -> None: ...

    else:
        __exit__ = staticmethod(partial("{0.leave!s:.0}".format, _Exit()))


class scoped(Block, ContextDecorator):
    """Sets some of the fields of `Scope` for a `with` block."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def __enter__(self) -> None:
        _enter(self._changes)


class _Contexts:
    """The process's open contexts."""

    def __init__(self) -> None:
        self.open: list[Backend] = []  # The newest is last.
        # Opens the context that the environment names, if it names one.
        self.connect_by_default: Callable[[], Backend | None] = lambda: None
        self.connecting = threading.Lock()
        # Lets this process's children open a context like this one, and has a child do so.
        self.offer_to_children: Callable[[Backend], None]
        self.connect_as_child: Callable[[], object]
        # Moves tensors to a device of another context.
        self.hand_over: Callable[[Sequence[Handle], Device], list[Handle]]

    def make_default(self, context: Backend) -> None:
        """Has an open context count as the newest."""
        self.open.sort(key=lambda each: each is context)


contexts = _Contexts()


def default_context() -> Backend:
    """The context of the scope's device, or else of the scope, or else the newest."""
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
    """Raises unless `device` is a device or a name."""
    if not isinstance(device, Device | str):
        raise InvalidTypeError(f"a device is a name or one of ctx.devices, not {device!r}")


class DeviceScope(Block):
    """What `device` returns. It can be entered many times, from any thread."""

    def __init__(self, device: Device | str | None) -> None:
        self._device = device

    def __enter__(self) -> None:
        outer = _scope.get()
        inner = Scope(outer.context, self._device, outer.executor, outer.handler)
        inner.outer = outer
        _set(inner, outer)


def device(name: Device | str | None) -> DeviceScope:
    """Runs the ops of a `with` block on a device, in this thread or task.

    `name` is a device, or any part of a device's name such as `"/job:worker/task:1"`, which
    selects the first match. With a mesh or a layout, the block's new tensors are sharded. `None`
    lifts an outer scope.
    """
    if name is not None:
        check_device_type(name)
    if isinstance(name, str):
        try:
            default_context().find_device(name)
        except UnknownDeviceError:
            # The block's ops may take tensors of an older context, and then run there.
            if not any(_has_device(context, name) for context in contexts.open):
                raise
    return DeviceScope(name._as_scope() if isinstance(name, Device) else name)


def init_scope() -> scoped:
    """Runs the ops of a `with` block at once, unseen by any trace, tape or `vmap` around it.

    It is for making state, such as a variable's first value, while a function is being traced.
    """
    return scoped(handler=None)


is_out_of_place = ContextVar("teletensor_out_of_place", default=False)


@contextmanager
def out_of_place() -> Iterator[None]:
    """Makes `x += y` and its like mean `x = x + y` in a `with` block, as in TensorFlow and JAX.

    Other names for the tensor, and its views, then keep their value. Variables still change.
    """
    before = is_out_of_place.set(True)
    try:
        yield
    finally:
        is_out_of_place.reset(before)


def _has_device(context: Backend, name: str) -> bool:
    try:
        context.find_device(name)
    except UnknownDeviceError:
        return False
    return True
