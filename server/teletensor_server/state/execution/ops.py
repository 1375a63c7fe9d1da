"""An op, as it waits in an executor's queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.journal import CallSite
from teletensor_server.state.memory.places import Place
from teletensor_server.state.memory.slots import CancelToken, Slot


@dataclass(slots=True)
class Detail:
    """What an op that is not plain needs besides."""

    outputs: Sequence[Slot]
    after: Sequence[Slot]
    finished: Slot


@dataclass(slots=True)
class Marker:
    """Something other than an op that waits its turn. Cancelling does not drop it."""

    action: Callable[[], object] | None = None
    credit: int = 0


# Kernel, place, inputs, outputs, id, site, token. A plain op's outputs are one Slot.
# It is a bare tuple because one is made for every op.
Op = tuple[Kernel, Place, list[Slot], Any, int, CallSite, CancelToken]


def release(inputs: Sequence[Slot]) -> None:
    """Call it once an op will no longer read them."""
    for slot in inputs:
        slot.holds -= 1


def outputs_of(target: Slot | Detail) -> Sequence[Slot]:
    return target.outputs if isinstance(target, Detail) else (target,)
