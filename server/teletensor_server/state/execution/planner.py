"""Plans and runs the op at the front of a queue, with any behind it that are better run with it.

One op alone is the shortest plan. Whatever the plan, each op gives the same bits: what the window
holds and what is alive decide only which memory is used, and which values never exist in full.
"""

from collections import Counter

import numpy as np

from teletensor._wire.errors import CancelledError
from teletensor._wire.graphs import CALL
from teletensor_server.engine.host.kernel import (
    Array,
    HostKernel,
    Kind,
    NeedsContiguous,
    is_dense,
    order_of,
)
from teletensor_server.state.execution.chain import may_overwrite
from teletensor_server.state.execution.compiler import Compiler
from teletensor_server.state.execution.fuser import Fuser
from teletensor_server.state.execution.native_kernel import NativeKernel
from teletensor_server.state.execution.ops import (
    Op,
    inputs_of,
    outputs_of,
    release,
)
from teletensor_server.state.execution.run_modes import (
    COPY,
    IN_PLACE,
    ON_CPU,
    TENSORFLOW,
    VIEW,
    XLA,
    Companion,
)
from teletensor_server.state.execution.statement import FEWEST_ELEMENTS
from teletensor_server.state.execution.window import Window
from teletensor_server.state.memory.buffers import TRACKED_BYTES, is_same_view, overlap
from teletensor_server.state.memory.metering import Meter
from teletensor_server.state.memory.slots import Slot

# A slice up to this size is copied, so that it neither keeps its source nor holds up writes to it.
_COPIED_SLICE_BYTES = 16 << 10
_SMALL = TRACKED_BYTES // 16  # No array of so few elements is ever written over.
_MAP, _VIEW, _WRITE = Kind.MAP, Kind.VIEW, Kind.WRITE


class Planner:
    """Chooses how each of one executor's ops runs: compiled, on the host, or in TensorFlow.

    `events` counts the ops that were fused, and the fused runs that failed.
    """

    def __init__(
        self, meter: Meter, window: Window, events: Counter[str], compiler: Compiler | None = None
    ) -> None:
        self._meter, self._window, self._events, self._compiler = meter, window, events, compiler
        self._has_gpu = meter.engine.has_gpu
        self.companions: list[Companion] = []  # For the caller to count and clear.
        self.fuser = Fuser(meter, window, events, self.companions, self._on_host)

    def run(self, op: Op, alone: bool = False) -> str:
        """Runs an op whose inputs have their values, and says how it ran.

        It may run ops from the window too, and lists those in `companions`. If `alone`, it takes no
        other op and writes over no input.
        """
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
        if place.is_cpu or not (fallen := kernel.fallbacks.ops):
            return TENSORFLOW
        return f"{ON_CPU} for {' '.join(sorted(fallen))}" if kernel.op == CALL else ON_CPU

    def _run_compiled(self, compiler: Compiler, op: Op) -> bool:
        """Runs `op` as the start of an XLA program if there is one, and says whether it did."""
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
            release(inputs_of(each))
            self.companions.append(Companion(each, XLA, 0))  # The first has all of the time.
        return others is not None

    def _on_host(self, op: Op, host: HostKernel, alone: bool) -> str:
        """Runs `op` by its host kernel, and says how. The kernel raises if it declines."""
        _, place, inputs, target, _, _, _ = op
        arrays, bound, kind, meter = [], 1, host.kind, self._meter
        if self._has_gpu:
            inputs = meter.staging.brought(inputs, place.local)
            op = (*op[:2], inputs, *op[3:])
        for slot in inputs:
            arrays.append(slot.as_array() if slot.array is None else slot.array)
            bound *= slot.count
        if kind is _VIEW:
            return self._view(host, inputs[0], arrays, target)
        if kind is _WRITE:
            return self._write(op, host, arrays, alone)
        if bound >= FEWEST_ELEMENTS and (how := self.fuser.run(op, host, arrays, alone)):
            return how
        if kind is _MAP:
            if host.check is not None:
                host.check(arrays[-1])
            donor = _reusable_input(host, inputs, target) if bound > _SMALL and not alone else None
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
        """Runs an op whose result is a view of `source`. A small result is copied."""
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
        """Runs a write, in place if nothing else will read the old values, or else on a copy."""
        _, _, (base, *others), output, _, _, _ = op
        array, meter = arrays[0], self._meter
        key, value = host.run(*arrays)
        if array.nbytes <= TRACKED_BYTES:
            array = np.array(array, order="C")
            array[key] = value
            meter.keep(output, array)
            return COPY
        if base.holds == 1 and not alone and _owns_its_memory(base):  # As in most loops.
            meter.engine.cores.store(array, key, value, is_basic=host.exact)
            output.share(base, array)
            return IN_PLACE
        region, cores = array[key] if host.exact else array, meter.engine.cores
        is_whole = host.exact and region.size == array.size
        # The result has the same strides, whether it is a copy or not.
        dense = is_dense(array)
        if dense and host.exact and value.ndim and is_same_view(value, region):
            output.share(base, array)  # As at the end of `x[key] += y`, it is there already.
            return IN_PLACE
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
        """Whether a write may go in place. It may wait a moment for the frees that allow that."""
        _, _, (base, *others), output, _, _, _ = op
        window = self._window
        if alone:
            return False
        window.open()
        while True:
            uses: dict[Slot, int] = {base: 1}
            write = output.write or window.write_behind(output, base.array.flags.c_contiguous)
            if write is not None:
                uses[write.old] = uses.get(write.old, 0) + 1
            for slot in others:
                uses[slot] = uses.get(slot, 0) + 1
            if may_overwrite(base, region, uses):
                return True
            if not window.wait_to_save(op, base.array.nbytes, self._meter.account.room):
                return False


def _reusable_input(host: HostKernel, inputs: list[Slot], output: Slot) -> Slot | None:
    """Finds an input whose memory can take the result of a map too small for a chain."""
    if not host.exact:
        return None
    for slot in inputs:
        is_written = output.write is not None and output.write.old is slot
        own_holds = 2 if is_written else 1  # This op's, and that of the write that it ends.
        if slot.holds == own_holds and (buffer := slot.buffer) and buffer.has_one_sharer:
            array = slot.array
            if array.dtype == host.dtype and array.nbytes == buffer.size:
                shape = array.shape
                fits = all(
                    (each.count == 1 and each.array.ndim <= 1) or each.array.shape == shape
                    for each in inputs
                )
                if fits and array.flags.c_contiguous and array.ndim:
                    return slot
    return None


def _owns_its_memory(slot: Slot) -> bool:
    return slot.buffer is not None and slot.buffer.has_one_sharer and is_dense(slot.array)
