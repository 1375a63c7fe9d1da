"""Elementwise ops on arrays that fit a core's cache, and the write that ends them, as one routine.

It is what a line such as `b[1:-1] = (a[:-2] + a[2:]) / 2` comes to. Planning a `Chain` would cost
more than it saves at these sizes, so this takes only what is quick to judge. Its results have the
same bits and strides as the ops would give one by one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor_server.engine.host import routines
from teletensor_server.engine.host.elementwise import is_square
from teletensor_server.engine.host.kernel import Array, Shape, is_row_major
from teletensor_server.engine.host.routine_code import Formula
from teletensor_server.state.execution.chain import (
    base_of,
    count_uses,
    joint_shape,
    may_overwrite,
    region_for,
)
from teletensor_server.state.execution.ops import (
    Op,
    target_of,
)
from teletensor_server.state.memory.buffers import is_same_view, overlap
from teletensor_server.state.memory.metering import Meter
from teletensor_server.state.memory.slots import Slot

FEWEST_ELEMENTS = 1 << 15  # With fewer, the ops take less time one by one than judging them does.


def _is_two(exponent: Slot) -> bool:
    return exponent.ok and is_square(exponent.as_array())


class Statement:
    """Gathers elementwise ops whose results all have `shape`, and runs them as one routine."""

    def __init__(self, shape: Shape) -> None:
        self.ops: list[Op] = []
        self._shape = shape
        # In a formula, inputs count up from 0 and results down from -1.
        self._numbers: dict[Slot, int] = {}
        self._inputs: list[Slot] = []
        # For each op: its operation, its dtype and the numbers of its operands.
        self._formula: list[tuple[str, np.dtype[Any], tuple[int, ...]]] = []
        self._region: Array = None  # Where the last op writes, if it is a write.

    def add(self, op: Op) -> bool:
        """Adds an op that has an `operation`, if it can join."""
        kernel, _, inputs, output, _, _, _ = op
        host, numbers, shape = kernel.host, self._numbers, self._shape
        assert host is not None
        is_whole, is_alike = False, True
        for slot in inputs:
            if numbers.get(slot, 0) < 0:
                is_whole = True
            elif not slot.ok:
                return False
            elif (given := slot.as_array().shape) == shape:
                is_whole = True
            elif given:
                is_alike = False
        if not (is_whole and is_alike) and not self._broadcasts(inputs):
            return False
        if host.operation == "Square" and len(inputs) == 2 and not _is_two(inputs[1]):
            return False
        for slot in inputs:
            if slot not in numbers:
                numbers[slot] = len(self._inputs)
                self._inputs.append(slot)
        self._formula.append((host.operation, host.dtype, (*map(numbers.__getitem__, inputs),)))
        self.ops.append(op)
        numbers[output] = -len(self.ops)
        return True

    def _broadcasts(self, inputs: Sequence[Slot]) -> bool:
        """Whether `inputs` broadcast to exactly the statement's shape."""
        shapes = [slot.as_array().shape if slot.ok else self._shape for slot in inputs]
        try:
            return joint_shape(shapes) == self._shape
        except ValueError:  # It will have its error in its own turn.
            return False

    def can_end_with(self, write: Op) -> bool:
        """Whether the last result can go straight to where this op would store it."""
        base, value = base_of(write), target_of(self.ops[-1])
        uses = count_uses([*self.ops, write])
        region = region_for(write, value, self._shape, uses)
        if region is None:
            return False
        for slot in self._inputs:
            is_near = slot.buffer is base.buffer and overlap(slot.array, region)
            if is_near and not is_same_view(slot.array, region):
                return False
        if not may_overwrite(base, region, uses):
            return False
        self._region = region
        return True

    def run(self, meter: Meter, write: Op | None) -> bool:
        """Gives every op its value, or none, and says which. `write` has passed `can_end_with`."""
        ops, shape, numbers = self.ops, self._shape, self._numbers
        uses = count_uses([*ops, write] if write else ops)
        outputs = [*map(target_of, ops)]
        kept = [output for output in outputs if output.holds > uses.get(output, 0)]
        arrays = [np.asarray(slot.as_array()) for slot in self._inputs]
        if not (kept or write) or not all(map(is_row_major, arrays)):
            return False
        order, results = tuple(range(len(shape))), [*map(numbers.__getitem__, kept)]
        memory = []
        for number in results:
            _, dtype, _ = self._formula[-1 - number]
            memory.append(meter.allocate(shape, dtype, order))
        targets = [each.array for each in memory]
        if write:
            results.append(-len(ops))
            targets.append(self._region)
        formula = Formula((*[each.dtype for each in arrays],), (*self._formula,), (*results,))
        if not routines.run(formula, arrays + targets, shape):
            return False
        for output, owner in zip(kept, memory, strict=True):
            output.share(owner, owner.array)
        for output in outputs:
            if not output.ok:
                output.succeed(None)  # Nothing will read it.
        if write:
            base = base_of(write)
            target_of(write).share(base, base.array)
        return True
