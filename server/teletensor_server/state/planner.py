"""Plans and runs the op at the front of a queue, with any behind it that are better run with it.

One op alone is the shortest plan. Whatever the plan, each op gives the same bits: what the window
holds and what is alive decide only which memory is used, and which values never exist in full.
"""

import contextlib
import math
import time
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire.errors import CancelledError
from teletensor_server.engine.host.blocks import WHOLE_ELEMENTS
from teletensor_server.engine.host.chains import Program
from teletensor_server.engine.host.kernel import (
    Array,
    HostKernel,
    Kind,
    NeedsContiguous,
    Shape,
    is_dense,
    order_of,
)
from teletensor_server.state import chain as chains
from teletensor_server.state.buffers import TRACKED_BYTES, overlap
from teletensor_server.state.chain import Chain, Placement, is_a_store, joint_shape, may_overwrite
from teletensor_server.state.compiler import Compiler
from teletensor_server.state.metering import Meter
from teletensor_server.state.native_ops import NativeKernel
from teletensor_server.state.ops import Op, outputs_of, release
from teletensor_server.state.slots import Slot
from teletensor_server.state.statement import FEWEST_ELEMENTS, Statement
from teletensor_server.state.window import Window

# How an op ran, for a profile. Otherwise it is the name of its kernel's library.
VIEW, COPY, IN_PLACE = "view", "copy", "in place"
FUSED, XLA, TENSORFLOW = "fused", "XLA", "TensorFlow"

# A slice up to this size is copied, so that it neither keeps its source nor holds up writes to it.
_COPIED_SLICE_BYTES = 16 << 10
_WORTH_A_WAIT = 1 << 20  # Bytes of new memory that later news might save.
_SMALL = TRACKED_BYTES // 16  # No array of so few elements is ever written over.
_MAP, _VIEW, _REDUCE, _WRITE = Kind.MAP, Kind.VIEW, Kind.REDUCE, Kind.WRITE


class Companion(NamedTuple):
    """An op from the window that ran with the first."""

    op: Op
    how: str
    nanoseconds: int


class Planner:
    """`events` counts the ops that were fused, and the fused runs that failed."""

    def __init__(
        self, meter: Meter, window: Window, events: Counter[str], compiler: Compiler | None = None
    ) -> None:
        self._meter, self._window, self._events, self._compiler = meter, window, events, compiler
        self.companions: list[Companion] = []  # For the caller to count and clear.
        self.timed = False
        self._plain_until = 0  # The id of the last op of a statement that is going op by op.
        self.held_nanoseconds = 0  # Spent waiting for more ops, for the caller to clear.

    def run(self, op: Op, alone: bool = False) -> str:
        """Gives values to the outputs of an op whose inputs have theirs, and says how it ran."""
        kernel, place, inputs, target, _, _, token = op
        if self._compiler is not None and not alone and self._run_compiled(self._compiler, op):
            return XLA
        host = kernel.host
        if host is not None and place.is_cpu:
            try:
                return self._on_host(op, host, alone)
            except (MemoryError, CancelledError):
                raise
            except Exception:
                if not kernel.in_tensorflow:
                    raise
        outputs = outputs_of(target)
        if isinstance(kernel, NativeKernel):
            kernel.perform(place.local, inputs, outputs, token)
        else:
            self._meter.run_and_keep(kernel, place, inputs, outputs, token.kernels)
        return TENSORFLOW

    def _run_compiled(self, compiler: Compiler, op: Op) -> bool:
        reads: list[Op] = []
        try:
            others = compiler.run(op, reads)
        except Exception:  # A fault in building a program must cost the context nothing.
            self._events["fusion failed"] += 1
            others = None
        finally:
            self._window.close()
        self.companions += [Companion(each, TENSORFLOW, 0) for each in reads]
        for each in others or ():
            release(each[2])
            self.companions.append(Companion(each, XLA, 0))  # The first has all of the time.
        return others is not None

    def _on_host(self, op: Op, host: HostKernel, alone: bool) -> str:
        _, _, inputs, target, _, _, _ = op
        arrays, bound, kind, meter = [], 1, host.kind, self._meter
        for slot in inputs:
            arrays.append(slot.as_array() if slot.array is None else slot.array)
            bound *= slot.count
        if kind is _VIEW:
            return self._view(host, inputs[0], arrays, target)
        if kind is _WRITE:
            return self._write(op, host, arrays, alone)
        shape = _shape_for_a_plan(host, arrays) if bound >= FEWEST_ELEMENTS else ()
        if shape and math.prod(shape) > WHOLE_ELEMENTS:
            chain = Chain()
            if link := chain.link_for(op):
                chain.add(link)
                try:
                    return self._run_chain(chain, alone)
                finally:
                    self._window.close()
        elif shape and host.operation and not alone and self._run_statement(op, shape):
            return FUSED
        if kind is _MAP:
            if host.check is not None:
                host.check(arrays[-1])
            donor = _spent_input(host, inputs, target) if bound > _SMALL and not alone else None
            if donor is not None:
                target.share(donor, host.run(*arrays, out=donor.array))
                return IN_PLACE
        elif host.size is not None and (size := host.size(*arrays)) >= meter.account.quick:
            meter.admit(size)
        result = host.run(*arrays)
        if type(target) is Slot:
            meter.keep(target, result)
        else:
            meter.keep_all(target.outputs, result if type(result) is tuple else (result,))
        return host.library

    def _view(self, host: HostKernel, source: Slot, arrays: list[Array], output: Slot) -> str:
        try:
            result = host.run(*arrays)
        except NeedsContiguous:
            source = self._meter.contiguous(source)
            output.share(source, host.run(source.array, *arrays[1:]))
            return COPY
        if result.nbytes <= _COPIED_SLICE_BYTES < arrays[0].nbytes or not result.ndim:
            self._meter.keep(output, result.copy() if result.ndim else result[()])
            return COPY
        output.share(source, result)
        return VIEW

    def _write(self, op: Op, host: HostKernel, arrays: list[Array], alone: bool) -> str:
        _, _, (base, *others), output, _, _, _ = op
        array, meter = arrays[0], self._meter
        key, value = host.run(*arrays)
        if array.nbytes <= TRACKED_BYTES:
            array = np.array(array, order="C")
            array[key] = value
            meter.keep(output, array)
            return COPY
        if base.holds == 1 and not alone and _is_all_alone(base):  # As in most loops.
            meter.engine.cores.store(array, key, value, is_basic=host.exact)
            output.share(base, array)
            return IN_PLACE
        region, cores = array[key] if host.exact else array, meter.engine.cores
        is_whole = host.exact and region.size == array.size
        # The result has the same strides, whether it is a copy or not.
        dense = is_dense(array)
        if dense and base.buffer is not None and self._may_write(op, region, alone):
            # NumPy copies a value that overlaps its target, and nothing would count that.
            overlapping = [x.array for x in others if x.buffer is base.buffer]
            reserved = [meter.admit(each.nbytes) for each in overlapping if overlap(each, region)]
            if host.exact or not reserved:
                cores.store(array, key, value, is_basic=host.exact)
                output.share(base, array)
                return IN_PLACE
        order = order_of(array) if dense else tuple(range(array.ndim))
        made = meter.allocate(array.shape, array.dtype, order)
        if not is_whole:
            cores.copy(made.array, array)
        cores.store(made.array, key, value, is_basic=host.exact)
        output.share(made, made.array)
        return COPY

    def _may_write(self, op: Op, region: Array, alone: bool) -> bool:
        base, output, window = op[2][0], op[3], self._window
        if alone:
            return False
        window.open()
        while True:
            uses: dict[Slot, int] = {base: 1}
            write = output.write or self._write_behind(output, base.array)
            if write is not None:
                uses[write.old] = uses.get(write.old, 0) + 1
            for slot in op[2][1:]:
                uses[slot] = uses.get(slot, 0) + 1
            if may_overwrite(base, region, uses):
                return True
            if not self._wait(op, base.array.nbytes):
                return False

    def _write_behind(self, output: Slot, array: Array) -> Any:
        """A write through a transpose or a reshape ends with ops that undo it, and cannot fail."""
        position, reshapes = 0, array.flags.c_contiguous
        while (following := self._window.peek(position)) is not None:
            kernel, _, inputs, result, *_ = following
            reshapes &= kernel.op != "Transpose"
            is_sure = kernel.op == "Transpose" or (kernel.op == "Reshape" and reshapes)
            if not (is_sure and kernel.host and inputs[0] is output):
                break
            if result.write is not None:
                return result.write
            position, output = position + 1, result
        return None

    def _wait(self, last: Op, size: int) -> bool:
        """Waits a moment for news that could save `size` bytes. Returns whether any came."""
        fits = size <= self._meter.account.room
        if fits and size < _WORTH_A_WAIT:
            return False
        return self._hold(last, fits=fits)

    def _hold(self, last: Op, *, fits: bool) -> bool:
        start = time.perf_counter_ns()
        came = self._window.wait(last, fits=fits)
        self.held_nanoseconds += time.perf_counter_ns() - start
        return came

    def _run_statement(self, first: Op, shape: Shape) -> bool:
        if first[4] <= self._plain_until or math.prod(shape) < FEWEST_ELEMENTS:
            return False
        statement, window = Statement(shape), self._window
        if not (self._meter.engine.fuses and statement.add(first)):
            return False
        window.open()
        try:
            write = self._complete(statement)
            others = statement.ops[1:] + ([write] if write else [])
            self._plain_until, start = statement.ops[-1][4], time.perf_counter_ns()
            if not (others and statement.run(self._meter, write)):
                return False
        except MemoryError:  # One by one they may fit.
            return False
        finally:
            window.close()
        share = (time.perf_counter_ns() - start) // (1 + len(others))
        for op in others:
            release(op[2])
            self.companions.append(Companion(op, FUSED, share))
        self._events["fused"] += 1 + len(others)
        return True

    def _complete(self, statement: Statement) -> Op | None:
        """Adds the ops that can join, and returns the write that ends them, if it has taken one."""
        window, place = self._window, statement.ops[0][1]
        while len(statement.ops) < chains.MAX_OPS:
            if (op := window.peek()) is None:
                # It waits for the rest, as each part of a statement would need its own routine.
                if window.is_at_marker or not self._hold(statement.ops[-1], fits=True):
                    break
                continue
            kernel, where, inputs, _, _, _, _ = op
            if where is not place or (host := kernel.host) is None or not kernel.plain:
                break
            if host.operation:
                if not (window.take(op) and statement.add(op)):
                    break
            elif host.kind is not _VIEW:
                is_last = is_a_store(op) and statement.can_end_with(op) and window.take(op)
                return op if is_last else None
            elif not (_is_brief(host, inputs) and window.take(op) and self._run_early(op, host)):
                break
        return None

    def _run_early(self, op: Op, host: HostKernel) -> bool:
        """Runs a brief op that has been taken from the window, or else gives it back."""
        start = time.perf_counter_ns()
        try:
            how = self._on_host(op, host, alone=True)
        except Exception:
            self._window.give_back_last()
            return False
        release(op[2])
        self.companions.append(Companion(op, how, time.perf_counter_ns() - start))
        return True

    def _run_chain(self, chain: Chain, alone: bool) -> str:
        window, first = self._window, chain.links[0]
        grows = self._meter.engine.fuses and not alone
        window.open()
        while True:
            if grows:
                self._extend(chain)
                grows = not chain.end_at_reduction(window.peek())
            placement = chain.place(window.peek() if grows else None, reuses=not alone)
            size = sum(map(chain.result_bytes, placement.fresh))
            if alone or not size or not self._wait(chain.links[-1].op, size):
                break
        if placement.store is not None and not window.take(placement.store.op):
            placement = chain.place(None, reuses=True)
        is_fused, built = len(chain.links) > 1 or placement.store is not None, None
        if is_fused:
            with contextlib.suppress(Exception):
                built = self._build(chain, placement)
            if built is None:
                # One by one they may fit, and otherwise the error goes to the op that is to blame.
                self._events["fusion failed"] += 1
                chain.shorten(1)
                placement, is_fused = chain.place(None, reuses=True), False
        program, memory = built or self._build(chain, placement)
        token, start = first.op[6], time.perf_counter_ns()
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
        window, place = self._window, chain.links[0].op[1]
        while len(chain.links) < chains.MAX_OPS and (op := window.peek()) is not None:
            kernel, where, inputs, *_ = op
            if where is not place or kernel.host is None or not kernel.plain:
                return
            try:
                link = chain.link_for(op)
            except Exception:  # It will have its error in its own turn.
                return
            if not ((link or _is_brief(kernel.host, inputs)) and window.take(op)):
                return
            if link is not None:
                chain.add(link)
            elif not self._run_early(op, kernel.host):
                return

    def _build(self, chain: Chain, placement: Placement) -> tuple[Program, dict[Slot, Slot]]:
        """Does all that can fail. It also gives the slot in whose memory each result is to be."""
        memory = {link.output: donor for link, donor in placement.reusing}
        for _, step, output in placement.fresh:
            shape = tuple(1 if axis in step.axes else n for axis, n in enumerate(chain.shape))
            order = tuple(range(len(shape))) if step.axes else chain.order
            memory[output] = self._meter.allocate(shape, step.kernel.dtype, order)
        for _, step, output in chain.links:
            step.out = memory[output].array if output in memory else None
        if placement.store is not None:
            placement.store.value.step.out = placement.store.region
        steps = [link.step for link in chain.links]
        return Program(self._meter.engine.cores, steps, chain.shape, chain.order), memory

    @staticmethod
    def _deliver(chain: Chain, placement: Placement, memory: dict[Slot, Slot]) -> None:
        for _, step, output in chain.links:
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
        """The run's time is split as the steps' own times were, on all cores together."""
        total = sum(link.step.nanoseconds for link in chain.links) or 1
        ran = [(op, nanoseconds * step.nanoseconds // total) for op, step, _ in chain.links[1:]]
        ran += [(placement.store.op, 0)] if placement.store else []
        for op, share in ran:
            release(op[2])
            self.companions.append(Companion(op, FUSED, share))
        self._events["fused"] += 1 + len(ran)


def _shape_for_a_plan(host: HostKernel, arrays: list[Array]) -> Shape:
    """The shape that a chain or a statement would cover if it began here, or else none."""
    first: Shape = arrays[0].shape
    if host.by_vector is not None:
        larger = max(arrays[:2], key=np.size)
        return larger.shape if larger.size >= chains.BLOCKED_PRODUCT else ()
    if host.kind is not _MAP:
        return first if host.kind is _REDUCE else ()
    if len(arrays) < 3 and arrays[-1].shape in (first, (), first[-1:]):
        return first
    return joint_shape([each.shape for each in arrays])


def _spent_input(host: HostKernel, inputs: list[Slot], output: Slot) -> Slot | None:
    """An input whose memory can take the result of a map that is too small for a chain."""
    for slot in inputs if host.exact else ():
        is_written = output.write is not None and output.write.old is slot
        if slot.holds == 1 + is_written and (buffer := slot.buffer) and buffer.has_one_sharer:
            array = slot.array
            if array.dtype == host.dtype and array.nbytes == buffer.size:
                shape = array.shape
                fits = all(
                    each.count == 1 >= each.array.ndim or each.array.shape == shape
                    for each in inputs
                )
                if fits and array.flags.c_contiguous and array.ndim:
                    return slot
    return None


def _is_all_alone(slot: Slot) -> bool:
    return slot.buffer is not None and slot.buffer.has_one_sharer and is_dense(slot.array)


def _is_brief(host: HostKernel, inputs: list[Slot]) -> bool:
    """Whether it can run now, and takes next to no time or memory."""
    for slot in inputs:
        if not slot.ok:
            return False
    if host.kind is _VIEW:
        return True
    return host.kind is _MAP and math.prod(slot.count for slot in inputs) <= WHOLE_ELEMENTS
