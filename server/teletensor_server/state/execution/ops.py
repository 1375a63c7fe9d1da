"""An op, as it waits in an executor's queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.journal import CallSite
from teletensor_server.state.memory.places import Place
from teletensor_server.state.memory.slots import Slot


@dataclass(slots=True)
class OpExtras:
    """What an op that is not plain carries in place of its one output."""

    outputs: Sequence[Slot]
    after: Sequence[Slot]  # The ends of other executors' earlier ops on the same variables.
    finished: Slot  # Succeeds when the op ends, even if the op fails.


@dataclass(slots=True)
class Marker:
    """Something other than an op that waits its turn. Cancelling does not drop it."""

    action: Callable[[], object] | None = None
    credit: int = 0
    # The instruction that it serves, as its opcode and operand, for a snapshot of the queue.
    purpose: tuple[int, Any] | None = None


# Kernel, place, inputs, target, id, site, token. The target of a plain op (see `Kernel.plain`) is
# the slot of its one output, and that of any other op is its `OpExtras`.
# It is a bare tuple because one is made for every op. Unpack it, or take one field with these.
Op = tuple[Kernel, Place, list[Slot], Any, int, CallSite, CancelToken]

kernel_of: Callable[[Op], Kernel] = itemgetter(0)
place_of: Callable[[Op], Place] = itemgetter(1)
inputs_of: Callable[[Op], list[Slot]] = itemgetter(2)
target_of: Callable[[Op], Any] = itemgetter(3)
id_of: Callable[[Op], int] = itemgetter(4)
token_of: Callable[[Op], CancelToken] = itemgetter(6)


def release(inputs: Sequence[Slot]) -> None:
    """Gives up an op's hold on each of its inputs, once it will no longer read them."""
    for slot in inputs:
        slot.holds -= 1


def outputs_of(target: Slot | OpExtras) -> Sequence[Slot]:
    """Returns an op's output slots, given its target."""
    return target.outputs if isinstance(target, OpExtras) else (target,)
