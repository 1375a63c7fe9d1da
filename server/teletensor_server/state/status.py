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


def usage_of(engine: Engine, slots: Iterable[Slot]) -> Usage:
    """Measures the values in `slots`. One that is in several of them counts once."""
    done = {
        id(slot.tensor if slot.array is None else slot.array): slot for slot in slots if slot.ok
    }.values()
    held = {slot.contents for slot in done if slot.contents is not None}
    inside = sum(each.charge.size if each.charge else each.declared for each in held)
    return Usage(len(done), sum(size_of(engine, slot) for slot in done) + inside)


def status_of(context: Context) -> pb.ContextStatus:
    """Describes one context. It measures every tensor, so it is slow where there are many."""
    usage = usage_of(context.engine, context.handles.held())
    return pb.ContextStatus(
        context=context.identity.number,
        user=context.identity.user,
        client=context.identity.client,
        live_tensors=usage.tensors,
        live_bytes=usage.bytes,
        connected=context.connected,
        silent_seconds=context.lease.silence,
        path=context.path,
    )
