"""Runs elementwise steps and reductions over large arrays, one block at a time.

A value that is not wanted in the end only ever exists as one block. A single step runs on the
same blocks as it would in any chain, so the bits of a result do not depend on its company.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from teletensor._wire.errors import CancelledError
from teletensor_server.engine.host import routines
from teletensor_server.engine.host.blocks import Block, Cores
from teletensor_server.engine.host.elementwise import is_square
from teletensor_server.engine.host.kernel import Array, HostKernel, Kind, Shape, aligned
from teletensor_server.engine.host.reductions import Reducer, Tally
from teletensor_server.engine.host.routine_code import Formula


@dataclass(slots=True, eq=False)
class Step:
    """One op of a chain: an elementwise map or a reduction."""

    kernel: HostKernel
    inputs: list[Any]  # Arrays, and earlier steps.
    axes: Shape = ()  # Of a reduction, whose `out` has a 1 for each of these.
    operation: str = ""  # Its name in a routine, if it can be in one.
    out: Array | None = None  # Where its value goes, if that is wanted.
    nanoseconds: int = 0  # On all cores together, if the chain is timed.


def map_step(kernel: HostKernel, inputs: list[Any]) -> Step:
    """Returns the step for an elementwise kernel."""
    if kernel.operation == "Square" and len(inputs) == 2:  # It is a power.
        is_two = type(inputs[1]) is not Step and is_square(inputs[1])
        return Step(kernel, inputs, (), "Square" if is_two else "")
    return Step(kernel, inputs, (), kernel.operation)


def _as_formula(steps: Sequence[Step], results: Sequence[Step]) -> tuple[Formula, list[Any]]:
    """Returns the steps as a routine's formula, and what they read from outside."""
    made = set(map(id, steps))
    inputs = {id(each): each for step in steps for each in step.inputs if id(each) not in made}
    numbers = {key: number for number, key in enumerate(inputs)}
    numbers |= {id(step): -number for number, step in enumerate(steps, 1)}
    number_of = numbers.__getitem__
    ops = [
        (step.operation, step.kernel.dtype, (*map(number_of, map(id, step.inputs)),))
        for step in steps
    ]
    dtypes = [x.kernel.dtype if type(x) is Step else x.dtype for x in inputs.values()]
    return Formula((*dtypes,), (*ops,), (*map(number_of, map(id, results)),)), [*inputs.values()]


class _Call(NamedTuple):
    """One call to make on each block. `inputs` and `out` are the numbers of its values."""

    step: Step
    run: Callable[..., Any] | Tally
    inputs: list[int]
    out: int


class _Stage(NamedTuple):
    """Calls in a row. A routine may do them all at once, on the values with these numbers."""

    calls: list[_Call]
    formula: Formula | None = None
    values: Sequence[int] = ()


def _copy(source: Array, out: Array) -> None:
    out[...] = source


class Program:
    """A chain's steps, made ready to run block by block.

    Their values all have `shape`, and lie in memory with their axes in `order`. Making one touches
    no `out`, and running it can fail only if the machine has no memory left.
    """

    def __init__(self, cores: Cores, steps: Sequence[Step], shape: Shape, order: Shape) -> None:
        self._cores, self._given_shape, self._order = cores, shape, order
        self._shape = tuple(shape[axis] for axis in order)
        self._parts, self._work = cores.parts(self._shape), math.prod(shape) * len(steps)
        # A block's values are numbered. Each is a scalar, a cut of an array, or in scratch memory.
        self._values: list[Array] = []
        self._arrays: list[tuple[int, Array]] = []
        self._scratch: dict[int, np.dtype[Any]] = {}
        self._numbers: dict[int, int] = {}  # By the id of each step and array.
        self._free_scratch: list[int] = []
        self._last_reader = {id(each): step for step in steps for each in step.inputs}
        groups = itertools.groupby(steps, lambda step: bool(step.operation))
        self._stages = [self._stage(list(group)) for _, group in groups]

    def _add_value(self, array: Array | None = None) -> int:
        """Numbers a new value: an array from outside, or else one in scratch memory."""
        number = len(self._values)
        self._values.append(array)
        if array is not None and array.ndim:
            if array.shape != self._given_shape:
                array = np.broadcast_to(array, self._given_shape)
            self._arrays.append((number, array.transpose(self._order)))
        return number

    def _stage(self, steps: list[Step]) -> _Stage:
        """Plans steps in a row, of which either all or none can be in a routine."""
        calls = [call for step in steps for call in self._calls_for(step)]
        if len(steps) == 1 or not steps[0].operation:
            return _Stage(calls)
        kept = [
            call
            for call in calls
            if call.out not in self._scratch
            or self._last_reader.get(id(call.step), call.step) not in steps
        ]
        formula, inputs = _as_formula(steps, [call.step for call in kept])
        values = [self._numbers[id(each)] for each in inputs] + [call.out for call in kept]
        return _Stage(calls, formula, values)

    def _calls_for(self, step: Step) -> list[_Call]:
        """Chooses where a step's value goes, and returns the calls that put it there."""
        numbers, last_reader = self._numbers, self._last_reader
        for each in step.inputs:
            if id(each) not in numbers:
                numbers[id(each)] = self._add_value(each)
        inputs = [numbers[id(each)] for each in step.inputs]
        done = {numbers[id(each)] for each in step.inputs if last_reader[id(each)] is step}
        self._free_scratch += done & self._scratch.keys()
        kernel, out = step.kernel, step.out
        if kernel.kind is Kind.REDUCE:
            if id(step) in last_reader:
                numbers[id(step)] = self._add_value(out)
            return [_Call(step, self._tally(step), inputs, -1)]
        # NumPy picks its loops by strides, which must not show in a rounding, here or in a reader.
        is_exact = (kernel.exact or step.operation) and id(step) not in last_reader
        direct = out is not None and (is_exact or out.transpose(self._order).flags.c_contiguous)
        number = numbers[id(step)] = (
            self._add_value(out) if direct else self._take_scratch(kernel.dtype)
        )
        calls = [_Call(step, kernel.run, inputs, number)]
        if out is not None and not direct:
            calls.append(_Call(step, _copy, [number], self._add_value(out)))
        return calls

    def _take_scratch(self, dtype: np.dtype[Any]) -> int:
        """Returns the number of a value in scratch memory, reusing one that is done with."""
        for number in reversed(self._free_scratch):
            if self._scratch[number] == dtype:
                self._free_scratch.remove(number)
                return number
        self._scratch[number := self._add_value()] = dtype
        return number

    def _tally(self, step: Step) -> Tally:
        assert step.out is not None
        axes = tuple(sorted(map(self._order.index, step.axes)))
        reducer, out = cast(Reducer, step.kernel.run), step.out.transpose(self._order)
        return Tally(reducer, self._shape, axes, out, len(self._parts))

    def run(self, is_cancelled: Callable[[], bool], *, timed: bool) -> None:
        """Runs the steps on all cores, and fills each one's `out`."""

        def run_part(part: int) -> None:
            values, blocks, shape = self._values.copy(), self._parts[part], None
            largest = (math.prod(self._parts[0][0].shape),)
            scratch = [(number, aligned(largest, dtype)) for number, dtype in self._scratch.items()]
            for block in blocks:
                if is_cancelled():
                    raise CancelledError("cancelled")
                if block.shape != shape:
                    count = math.prod(shape := block.shape)
                    for number, memory in scratch:
                        values[number] = memory[:count].reshape(shape)
                for number, array in self._arrays:
                    values[number] = array[block.cuts]
                for stage in self._stages:
                    _run_stage(stage, values, part, block, timed)

        self._cores.share(run_part, len(self._parts), self._work)
        for stage in self._stages:
            for call in stage.calls:
                if isinstance(call.run, Tally):
                    call.run.finish()


def _run_stage(stage: _Stage, values: list[Array], part: int, block: Block, timed: bool) -> None:
    """Runs a stage on one block: as a routine if there is one yet, or else call by call."""
    start = time.perf_counter_ns() if timed else 0
    if stage.formula is not None:
        arrays = [np.asarray(values[number]) for number in stage.values]
        if routines.run(stage.formula, arrays, block.shape):
            if timed:
                for call in stage.calls:
                    call.step.nanoseconds += (time.perf_counter_ns() - start) // len(stage.calls)
            return
    for step, run, inputs, out in stage.calls:
        if isinstance(run, Tally):
            run.add(part, block, *map(values.__getitem__, inputs))
        else:
            run(*map(values.__getitem__, inputs), out=values[out])
        if timed:
            end = time.perf_counter_ns()
            step.nanoseconds, start = step.nanoseconds + end - start, end
