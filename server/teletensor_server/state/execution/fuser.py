"""Runs an op on large arrays together with the ops behind it: as a chain, or as a statement."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from teletensor._wire.errors import CancelledError
from teletensor_server.engine.host.blocks import WHOLE_ELEMENTS
from teletensor_server.engine.host.chains import Program
from teletensor_server.engine.host.kernel import Array, HostKernel, Kind, Shape
from teletensor_server.engine.kernels import Kernel
from teletensor_server.state.execution import chain as chains
from teletensor_server.state.execution.chain import Chain, Placement, is_a_store, joint_shape
from teletensor_server.state.execution.ops import (
    Op,
    id_of,
    inputs_of,
    place_of,
    release,
    token_of,
)
from teletensor_server.state.execution.run_modes import FUSED, IN_PLACE, Companion
from teletensor_server.state.execution.statement import FEWEST_ELEMENTS, Statement
from teletensor_server.state.execution.window import Window
from teletensor_server.state.memory.metering import Meter
from teletensor_server.state.memory.slots import Slot


class Fuser:
    """Gathers and runs chains and statements for the planner, and adds to its `companions`.

    `run_on_host` runs one op, alone if its last argument is true, and says how it ran.
    """

    def __init__(
        self,
        meter: Meter,
        window: Window,
        events: Counter[str],
        companions: list[Companion],
        run_on_host: Callable[[Op, HostKernel, bool], str],
    ) -> None:
        self._meter, self._window, self._events = meter, window, events
        self._companions, self._run_on_host = companions, run_on_host
        self._plain_until = 0  # The id of the last op of a statement that is going op by op.
        self.timed = False

    def run(self, op: Op, host: HostKernel, arrays: list[Array], alone: bool) -> str | None:
        """Runs `op` in a chain or a statement, and says how it ran.

        It returns None if it has left the op to be run on its whole arrays.
        """
        shape = _shape_for_a_plan(host, arrays)
        if (size := math.prod(shape)) <= WHOLE_ELEMENTS:
            may_start = size >= FEWEST_ELEMENTS and host.operation and not alone
            return FUSED if may_start and self._run_statement(op, shape) else None
        chain = Chain()
        if (node := chain.node_for(op)) is None:
            return None
        chain.add(node)
        try:
            return self._run_chain(chain, alone)
        finally:
            self._window.close()

    def _run_statement(self, first: Op, shape: Shape) -> bool:
        """Runs `first` and the ops that join it as one routine, and says whether it did."""
        if id_of(first) <= self._plain_until:
            return False
        statement, window = Statement(shape), self._window
        if not (self._meter.engine.fuses and statement.add(first)):
            return False
        window.open()
        try:
            write = self._complete(statement)
            others = statement.ops[1:] + ([write] if write else [])
            self._plain_until, start = id_of(statement.ops[-1]), time.perf_counter_ns()
            if not (others and statement.run(self._meter, write)):
                return False
        except Exception:  # Nothing has been written, and one by one they may fit.
            self._events["fusion failed"] += 1
            return False
        finally:
            window.close()
        share = (time.perf_counter_ns() - start) // (1 + len(others))
        for op in others:
            release(inputs_of(op))
            self._companions.append(Companion(op, FUSED, share))
        self._events["fused"] += 1 + len(others)
        return True

    def _complete(self, statement: Statement) -> Op | None:
        """Adds the ops that can join, and returns the write that ends them, if it has taken one."""
        window, place = self._window, place_of(statement.ops[0])
        while len(statement.ops) < chains.MAX_OPS:
            if (op := window.peek()) is None:
                # It waits for the rest, as each part of a statement would need its own routine.
                if window.is_at_marker or not window.wait(statement.ops[-1], fits=True):
                    break
                continue
            kernel, where, inputs, _, _, _, _ = op
            if where is not place or (host := kernel.host) is None or not kernel.plain:
                break
            if host.operation:
                if not (window.take(op) and statement.add(op)):
                    break
            elif host.kind is not Kind.VIEW:
                is_last = is_a_store(op) and statement.can_end_with(op) and window.take(op)
                return op if is_last else None
            elif not (_is_brief(kernel, inputs) and window.take(op) and self._run_early(op, host)):
                break
        return None

    def _run_early(self, op: Op, host: HostKernel) -> bool:
        """Runs a brief op that has been taken from the window, or else gives it back."""
        start = time.perf_counter_ns()
        try:
            how = self._run_on_host(op, host, True)
        except Exception:
            self._window.give_back_last()
            return False
        release(inputs_of(op))
        self._companions.append(Companion(op, how, time.perf_counter_ns() - start))
        return True

    def _run_chain(self, chain: Chain, alone: bool) -> str:
        """Grows a chain of one op as far as it will go, runs it, and says how it ran."""
        window, first = self._window, chain.nodes[0]
        grows = self._meter.engine.fuses and not alone
        window.open()
        while True:
            if grows:
                self._extend(chain)
                grows = not chain.end_at_reduction(window.peek())
            placement = chain.place(window if grows else None, reuses=not alone)
            size = sum(map(chain.result_bytes, placement.fresh))
            last, room = chain.nodes[-1].op, self._meter.account.room
            if alone or not size or not window.wait_to_save(last, size, room):
                break
        if placement.store is not None and not window.take(placement.store.op):
            placement = chain.place(None, reuses=True)
        is_fused, built = len(chain.nodes) > 1 or placement.store is not None, None
        if is_fused:
            with contextlib.suppress(Exception):
                built = self._build(chain, placement)
            if built is None:
                # One by one they may fit, and otherwise the error goes to the op that is to blame.
                self._events["fusion failed"] += 1
                chain.shorten(1)
                placement, is_fused = chain.place(None, reuses=True), False
        program, memory = built or self._build(chain, placement)
        token, start = token_of(first.op), time.perf_counter_ns()
        try:
            program.run(lambda: token.cancelled and is_fused, timed=self.timed)
        except Exception as error:
            if isinstance(error, CancelledError):
                raise
            self._events["fusion failed"] += 1
            # An input may have been written over, so no other kernel must be tried on it.
            raise MemoryError(f"a block of it could not be computed: {error!r}") from None
        self._deliver(chain, placement, memory)
        if not is_fused:
            return IN_PLACE if placement.reusing else first.step.kernel.library
        self._note_fused(chain, placement, time.perf_counter_ns() - start)
        return FUSED

    def _extend(self, chain: Chain) -> None:
        """Adds the ops that can join, and first runs the views and scalars that they need."""
        window, place = self._window, place_of(chain.nodes[0].op)
        while len(chain.nodes) < chains.MAX_OPS and (op := window.peek()) is not None:
            kernel, where, inputs, *_ = op
            if where is not place or kernel.host is None or not kernel.plain:
                return
            try:
                node = chain.node_for(op)
            except Exception:  # It will have its error in its own turn.
                return
            if not ((node or _is_brief(kernel, inputs)) and window.take(op)):
                return
            if node is not None:
                chain.add(node)
            elif not self._run_early(op, kernel.host):
                return

    def _build(self, chain: Chain, placement: Placement) -> tuple[Program, dict[Slot, Slot]]:
        """Allocates the results and makes the program, which is all that can fail.

        It also returns, for each output, the slot in whose memory it is to be.
        """
        memory = {node.output: donor for node, donor in placement.reusing}
        for _, step, output in placement.fresh:
            shape = tuple(1 if axis in step.axes else n for axis, n in enumerate(chain.shape))
            order = tuple(range(len(shape))) if step.axes else chain.order
            memory[output] = self._meter.allocate(shape, step.kernel.dtype, order)
        for _, step, output in chain.nodes:
            step.out = memory[output].array if output in memory else None
        if placement.store is not None:
            placement.store.value.step.out = placement.store.region
        steps = [node.step for node in chain.nodes]
        return Program(self._meter.engine.cores, steps, chain.shape, chain.order), memory

    @staticmethod
    def _deliver(chain: Chain, placement: Placement, memory: dict[Slot, Slot]) -> None:
        """Gives the chain's outputs their values, once it has run."""
        for _, step, output in chain.nodes:
            if (owner := memory.get(output)) is None:
                output.succeed(None)  # Nothing will read it.
            elif step.axes:
                output.share(owner, owner.array.reshape(chain.result_shape(step)))
            else:
                output.share(owner, owner.array)
        if placement.store is not None:
            _, _, (base, *_), output, *_ = placement.store.op
            output.share(base, base.array)

    def _note_fused(self, chain: Chain, placement: Placement, nanoseconds: int) -> None:
        """Records the ops that ran with the first, and splits the time as their steps took it."""
        total = sum(node.step.nanoseconds for node in chain.nodes) or 1
        ran = [(op, nanoseconds * step.nanoseconds // total) for op, step, _ in chain.nodes[1:]]
        if placement.store is not None:
            ran.append((placement.store.op, 0))
        for op, share in ran:
            release(inputs_of(op))
            self._companions.append(Companion(op, FUSED, share))
        self._events["fused"] += 1 + len(ran)


def _shape_for_a_plan(host: HostKernel, arrays: list[Array]) -> Shape:
    """Returns the shape that a chain or a statement would cover if it began here, or `()`."""
    first: Shape = arrays[0].shape
    if host.by_vector is not None:
        larger = max(arrays[:2], key=np.size)
        return larger.shape if larger.size >= chains.BLOCKED_PRODUCT else ()
    if host.kind is not Kind.MAP:
        return first if host.kind is Kind.REDUCE else ()
    if len(arrays) < 3 and arrays[-1].shape in (first, (), first[-1:]):
        return first
    return joint_shape([each.shape for each in arrays])


def _is_brief(kernel: Kernel, inputs: list[Slot]) -> bool:
    """Whether it can run now, and takes next to no time or memory."""
    for slot in inputs:
        if not slot.ok:
            return False
    kind = kernel.host and kernel.host.kind
    if kind is Kind.VIEW:
        return True
    # Bounds that are tensors are packed for each slice and write.
    is_cheap = kind is Kind.MAP or kernel.op == "Pack"
    return is_cheap and math.prod(slot.count for slot in inputs) <= WHOLE_ELEMENTS
