"""Queuing several ops as one, so that no other client's update comes between them."""

from collections.abc import Callable
from functools import lru_cache

from teletensor._array.writes import Writer
from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch
from teletensor._core.scope import scoped
from teletensor._core.signature import Signature
from teletensor._tracing.compiled import call_signature
from teletensor._tracing.program import Program
from teletensor._tracing.trace import Trace
from teletensor._wire.dtypes import DType


def as_one_op(device: Device, steps: Callable[[], object]) -> None:
    """Traces `steps`, which have effects and no result, and calls them as a function."""
    trace = Trace()
    with scoped(handler=trace, device=device):
        steps()
    # Constants are arguments too, so that `v *= rate` is the same function for every rate.
    made = {each for node in trace.nodes for each in node.outputs}
    inputs = list({each: None for node in trace.nodes for each in node.inputs if each not in made})
    graph = Program(inputs, trace.nodes, ()).message().SerializeToString()
    dispatch(_signature(graph, tuple(each.dtype for each in inputs)), inputs, (), device)


@lru_cache(maxsize=256)
def _signature(graph: bytes, inputs: tuple[DType, ...]) -> Signature:
    """Caches the call's signature, so that a worker is sent each function only once."""
    return call_signature(graph, inputs, (), effect=True)


Writer.as_one_op = as_one_op
