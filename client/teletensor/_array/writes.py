"""Writes to a tensor. Both `x[key] = value` and the in-place operators end in `perform`.

A value on a worker never changes. So a write computes a new value of the whole base from its old
one, and points the base at that. The worker reuses the old value's memory if nothing else needs it.
Only a variable is assigned in place.

A write that fails must leave the tensor as it was. So a write that could fail is *guarded*: the
worker is told to put the old value in place of the failed one.
"""

import threading
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any, NamedTuple, cast

from teletensor._array.rules.ops import goes_to_xla, op, ops
from teletensor._array.rules.sizes import filled, sizes
from teletensor._array.updates import InPlace, own_copy
from teletensor._array.views import (
    AnyCut,
    View,
    base_of,
    free_old_views,
    read_through,
    write_through,
)
from teletensor._core.device import Device
from teletensor._core.dispatch import VariableHandle, current_handler, direct_device
from teletensor._core.handle import SMALL_BYTES, Handle
from teletensor._core.handler import Handler
from teletensor._core.scope import DeviceScope, current_scope
from teletensor._core.tensor import Tensor, move, wrap
from teletensor._remote.link.ids import new_id
from teletensor._wire import dtypes

_PIECES_OF_AN_UPDATE = 64

Change = Callable[[Tensor], Tensor]  # From a tensor's old value to its new one.


class Writer:
    """The state that all writes to one base share. `writer_of` gives it."""

    __slots__ = ("guarded", "handler", "lock")

    # Queues some steps as a single op on a device. The package `_tracing` sets it.
    as_one_op: Callable[[Device, Callable[[], object]], None]

    def __init__(self) -> None:
        # Two threads that start from the same old value would each undo the other's write.
        self.lock = threading.RLock()
        self.guarded = False  # A write to it may have failed, so the worker must know of the next.
        self.handler: Handler | None = None  # As it was at the last write.


_writer_creation = threading.Lock()


def writer_of(base: Tensor) -> Writer:
    """Returns the `Writer` of `base`, which is made at the first call."""
    try:
        writer: Writer = base._writer
    except AttributeError:
        with _writer_creation:
            writer = base._writer = getattr(base, "_writer", None) or Writer()
    return writer


def is_shared(x: Tensor) -> bool:
    """Returns whether `x` is a variable that other clients may be updating."""
    handle = x._handle
    return isinstance(handle, VariableHandle) and handle.resource.variable.shared


class Write(NamedTuple):
    """A write to be performed: how it changes a value, and how it may fail."""

    change: Change
    operand: Any  # The right-hand side. If it has failed, so does the tensor.
    # For a write to a part: given a tensor of False, it sets that part to True. If it is None, the
    # whole is changed, and the new value depends on the old.
    mark_written: Change | None = None
    risky: bool = False  # Whether data can make it fail, as an index on the worker can.

    def guard(self, old: Handle, new: Handle, first_id: int) -> None:
        """Tells the worker to keep `old` if the ops from `first_id` on fail to make `new`."""
        operand = self.operand._handle if isinstance(self.operand, Tensor) else None
        cast(Device, new.device)._guard_write(old, new, operand, first_id)


def perform(x: Tensor, write: Write) -> None:
    """Gives `x` the value `write.change(x)`. Its base, and that one's other views, follow."""
    base = base_of(x)
    writer = writer_of(base)
    with writer.lock:
        if base._handle.is_variable:
            _write_variable(x, base, write)
        else:
            _write_tensor(x, base, write, writer)


def _cuts_to(x: Tensor, base: Tensor) -> list[AnyCut]:
    return [] if x is base else cast(View, x)._cuts()


def _write_tensor(x: Tensor, base: Tensor, write: Write, writer: Writer) -> None:
    """Writes to `x`, whose base is not a variable, by pointing the base at a new value."""
    scope = current_scope()
    old, handler, first_id = base._handle, current_handler(), new_id()
    handler.check_write(old)
    if old.device is not None and old.device._divides_work:
        # Each of a mesh's devices must have the old value to go back to, and may not yet.
        base._handle = old = move(old, old.home)
    changed = write.change(x)._handle
    if changed.device is not x.device and changed.device is not None:
        changed.device._before_leaving(changed, "assignment")
    new = part = move(changed, x._handle.home)
    cuts = _cuts_to(x, base)
    if cuts:
        home = old.home
        if scope.device is None and part.device is old.device:
            new = move(write_through(wrap(old), cuts, wrap(part))._handle, home)
        else:
            with DeviceScope(home if home._runs_ops else part.device):
                new = move(write_through(wrap(old), cuts, wrap(part))._handle, home)
    # Memory is never refused for a small tensor, and telling the worker costs as much as an op.
    is_risky = write.risky or (cuts and any(cut.risky for cut in cuts))
    if writer.guarded or is_risky or not 0 < old.known_bytes <= SMALL_BYTES:
        writer.guarded = True
        write.guard(old, new, first_id)
    base._handle = new
    writer.handler = handler.as_it_is_now()
    if cuts:
        x._handle = part
    handler.finish_write(old, new, part, partial(free_old_views, base))


def updated_in_pieces(x: Tensor, update: Callable[[Tensor, Any], object], other: Any) -> bool:
    """Runs `update(x, other)` a few rows at a time, for a variable too large to be held twice.

    `other` must be a number, or broadcast along the first axis. If it is not, or if `x` needs no
    such care, this does nothing and returns False.
    """
    handle = x._handle
    if not handle.is_variable or direct_device([handle]) is None or is_shared(x):
        return False
    if not isinstance(other, Tensor | Number):
        return False
    rank = other.ndim if isinstance(other, Tensor) else 0
    if rank >= x.ndim or not 0 < x.device._memory_limit < 3 * handle.known_bytes:
        return False
    other = other.copy() if isinstance(other, Tensor) else other  # It may be a view of `x`.
    step = -(-len(x) // _PIECES_OF_AN_UPDATE)
    with writer_of(x).lock:
        for start in range(0, len(x), step):
            update(x[start : start + step], other)
    return True


def _write_variable(x: Tensor, variable: Tensor, write: Write) -> None:
    """Writes to `x`, which is `variable` or a view of it. A shared one is updated atomically."""
    cuts, scope = _cuts_to(x, variable), current_scope()
    follows_op, is_one_op = variable._handle.follows_op, current_handler().lowering.as_function
    update = partial(_update_variable, x, variable, write)
    with DeviceScope(scope.device if follows_op else variable.device):
        if is_shared(variable) and write.mark_written is None and not (follows_op or is_one_op):
            # No other client's update may come between its read and its write.
            Writer.as_one_op(variable.device, update)
            part = read_through(wrap(variable._handle), cuts) if cuts else variable
        else:
            first_id, (old, part) = new_id(), update()
            if cuts:  # A failed assignment leaves the variable as it was, and so must the view be.
                write.guard(old._handle, part._handle, first_id)
        if cuts:
            x._handle = move(part._handle, x.device)


def stop_sharing(part: View) -> None:
    """Copies a view that is about to be written to its own base, if that could be done in place.

    A slice may share the memory of its base, and TensorFlow would then copy all of the base.
    """
    held, _ = part._held  # Not `_handle`, which would cut it again.
    if current_handler().could_write_under(held, base_of(part)._handle):
        part._handle = own_copy(part)._handle


def _update_variable(x: Tensor, variable: Tensor, write: Write) -> tuple[Tensor, Tensor]:
    """Queues the ops of a write to a variable. Returns the value of `x` before and after."""
    cuts, handle = _cuts_to(x, variable), cast(VariableHandle, variable._handle)
    is_partial = bool(cuts or write.mark_written) and variable.ndim > 0
    # XLA updates a variable in place by itself.
    in_place = is_partial and not handle.follows_op and not goes_to_xla()
    if in_place:
        whole: Tensor = InPlace(variable)
    else:
        whole = wrap(handle) if cuts else variable
    old = read_through(whole, cuts)  # A view is a snapshot, and must not bring old values back.
    if in_place and cuts and not is_shared(variable):  # A shared one's reads are copies already.
        # No slice of the variable may be alive when it is changed, or all of it would be copied.
        old = own_copy(old)
        x._handle = move(old._handle, x.device)
    new = write.change(old)
    updated = write_through(whole, cuts, new)
    if in_place and updated is whole:
        return old, new
    if is_shared(variable) and is_partial:
        untouched = filled(sizes(variable), False, dtypes.bool)
        if write.mark_written is None:
            written = filled(sizes(old), True, dtypes.bool)
        else:
            written = write.mark_written(filled(sizes(old), False, dtypes.bool))
        _store_part(variable, updated, write_through(untouched, cuts, written))
    else:
        variable._handle = updated._handle
    return old, new


def _store_part(variable: Tensor, updated: Tensor, mask: Tensor) -> None:
    """Assigns `updated` to a shared variable, but only where `mask` is true.

    Assigning all of it would undo what other clients have done to the rest.
    """
    where = op("Where", mask, shape=(None, variable.ndim))
    parts = op("GatherNd", updated, where, shape=(None,))
    resource: Handle = cast(VariableHandle, variable._handle).resource
    ops("ResourceScatterNdUpdate", wrap(resource), where, parts, shapes=[], use_locking=True)
