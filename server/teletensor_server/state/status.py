"""Sums up what contexts hold, for the Status and Evict calls."""

from collections.abc import Iterable
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor_server.engine.engine import Engine
from teletensor_server.state.context import Context
from teletensor_server.state.memory.metering import size_of
from teletensor_server.state.memory.slots import Slot


class Usage(NamedTuple):
    """A number of tensors, and their bytes together with what any resources among them hold."""

    tensors: int
    bytes: int
    spilled: int = 0  # The part of `bytes` that is on disk.


def usage_of(engine: Engine, slots: Iterable[Slot]) -> Usage:
    """Measures the values in `slots`. One that is in several of them counts once."""
    done = {id(_value_of(slot)): slot for slot in slots if slot.ok or slot.stored}.values()
    held = {slot.contents for slot in done if slot.contents is not None}
    held = {each for each in held if each.kept is None or each.kept.lost is None}
    inside = sum(each.charge.size if each.charge else each.declared for each in held)
    away = [each.kept.away for each in held if each.kept is not None]
    stored = [slot.stored for slot in filter(None, (*done, *away))]
    size = sum(size_of(engine, slot) for slot in done) + inside
    return Usage(len(done), size, sum(each.disk_bytes for each in filter(None, stored)))


def _value_of(slot: Slot) -> object:
    return slot.stored or (slot.tensor if slot.array is None else slot.array)


def status_of(context: Context) -> pb.ContextStatus:
    """Describes one context. It measures every tensor, so it is slow where there are many."""
    usage = usage_of(context.engine, context.handles.held())
    return pb.ContextStatus(
        context=context.identity.number,
        user=context.identity.user,
        client=context.identity.client,
        live_tensors=usage.tensors,
        live_bytes=usage.bytes,
        spilled_bytes=usage.spilled,
        connected=context.connected,
        silent_seconds=context.lease.silence,
        path=context.path,
    )
