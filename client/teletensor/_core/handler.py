"""Handlers: the modes, such as a tape or a trace, that stand between an op and its device.

A scope has a chain of handlers, innermost first. The last is always the eager one in `dispatch.py`,
which runs ops. Code outside a handler never asks which ones are in the chain. It calls one of the
methods below on `current_handler()`, and each mode answers for itself. So a new mode is a subclass
that overrides the methods it cares about, and the rest pass outward.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from teletensor._core.device import Device
from teletensor._core.handle import Handle, Shape
from teletensor._core.signature import Signature

_T = TypeVar("_T")


class Lowering(NamedTuple):
    """What will become of ops, for an array function that can be made of different ones."""

    differentiable: bool = False  # Their gradients may be taken, and so must be exact.
    as_function: bool = False  # They reach the worker together, as one op that TensorFlow plans.
    for_xla: bool = False  # XLA compiles that function.


class Handler:
    """Takes the ops of a scope, and by default passes each on to `outer`."""

    def __init__(self, outer: "Handler") -> None:
        self.outer = outer
        self.lowering: Lowering = outer.lowering._replace(differentiable=True)

    def run(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device | str | None,
    ) -> Sequence[Handle]:
        """Takes one op, and returns its outputs."""
        return self.outer.run(signature, inputs, shapes, device)

    def request(
        self,
        signature: Signature,
        inputs: Sequence[Handle],
        shapes: Sequence[Shape],
        device: Device,
        executor: Any,
    ) -> Sequence[Handle]:
        """Takes a request, such as opening a file. It has no gradient, and is never replayed."""
        return self.outer.request(signature, inputs, shapes, device, executor)

    def call(self, whole: Callable[[], _T], op_by_op: Callable[[], _T]) -> _T:
        """Calls a traced function in one of two ways. A handler must see each op, by default."""
        return op_by_op()

    def check_immediate(self, complaint: str) -> None:
        """Raises `complaint` if ops are put off, for a step that must happen in order with them."""
        self.outer.check_immediate(complaint)

    def copy_on_host(self, handle: Handle) -> Handle:
        """The handle for a copy of the client's own data.

        No op makes that copy, so a handler can follow the value only if it keeps its handle.
        """
        return handle

    def check_write(self, handle: Handle) -> None:
        """Raises unless the tensor with this handle may be given a new value."""
        self.outer.check_write(handle)

    def could_write_under(self, view: Handle, base: Handle) -> bool:
        """Whether TensorFlow might write to `base` in place while `view` shares its memory."""
        return self.outer.could_write_under(view, base)

    def finish_write(
        self, old: Handle, new: Handle, part: Handle, free_old_views: Callable[[], None]
    ) -> None:
        """Hears that a tensor went from `old` to `new`, through itself or a view, now `part`.

        `free_old_views` is for the eager handler alone, as others may yet need those values.
        """
        self.outer.finish_write(old, new, part, lambda: None)

    def may_update_view(self, view: Handle, base: Handle) -> bool:
        """Whether it should see the ops that cut a view, last `view`, out of its new `base`."""
        return self.outer.may_update_view(view, base)

    def watches(self, handle: Handle) -> bool:
        """Whether an op that takes this value now may be asked for its gradient."""
        return self.outer.watches(handle)

    def as_it_is_now(self) -> "Handler | None":
        """A handler that will take an op later as this one would now. None if any will do."""
        return self
