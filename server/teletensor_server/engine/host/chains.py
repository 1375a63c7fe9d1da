"""Runs elementwise steps and reductions over large arrays, one block at a time.

A value that is not wanted in the end only ever exists as one block. A single step runs on the
same blocks as it would in any chain, so the bits of a result do not depend on its company.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from teletensor._wire.errors import CancelledError
from teletensor_server.engine.host.blocks import Cores
from teletensor_server.engine.host.kernel import Array, HostKernel, Kind, Shape, aligned
from teletensor_server.engine.host.reductions import Reducer, Tally


@dataclass(slots=True, eq=False)
class Step:
    kernel: HostKernel
    inputs: list[Any]  # Arrays, and earlier steps.
    axes: Shape = ()  # Of a reduction, whose `out` has a 1 for each of these.
    out: Array | None = None  # Where its value goes, if that is wanted.
    nanoseconds: int = 0  # On all cores together, if the chain is timed.


def _copy(source: Array, out: Array) -> None:
    out[...] = source


class Program:
    """Steps whose values all have `shape`, and lie in memory with their axes in `order`.

    Making one touches no `out`, and running it can fail only if the machine has no memory left.
    """

    def __init__(self, cores: Cores, steps: Sequence[Step], shape: Shape, order: Shape) -> None:
        self._cores, self._given_shape, self._order = cores, shape, order
        self._shape = tuple(shape[axis] for axis in order)
        self._parts = cores.parts(self._shape)
        # A block's values are numbered. Each is a scalar, a cut of an array, or in scratch memory.
        self._values: list[Array] = []
        self._arrays: list[tuple[int, Array]] = []
        self._scratch: dict[int, np.dtype[Any]] = {}
        self._calls: list[tuple[Step, Callable[..., Any] | Tally, list[int], int]] = []
        self._write(steps)

    def _add(self, array: Array | None = None) -> int:
        number = len(self._values)
        self._values.append(array)
        if array is not None and array.ndim:
            if array.shape != self._given_shape:
                array = np.broadcast_to(array, self._given_shape)
            self._arrays.append((number, array.transpose(self._order)))
        return number

    def _write(self, steps: Sequence[Step]) -> None:
        last_reader = {id(each): step for step in steps for each in step.inputs}
        numbers: dict[int, int] = {}
        spare: list[int] = []
        for step in steps:
            for each in step.inputs:
                if id(each) not in numbers:
                    numbers[id(each)] = self._add(each)
            inputs = [numbers[id(each)] for each in step.inputs]
            done = {numbers[id(each)] for each in step.inputs if last_reader[id(each)] is step}
            spare += done & self._scratch.keys()
            if step.kernel.kind is Kind.REDUCE:
                self._calls.append((step, self._tally(step), inputs, -1))
                if id(step) in last_reader:
                    numbers[id(step)] = self._add(step.out)
                continue
            out = step.out
            direct = out is not None and (
                step.kernel.exact or out.transpose(self._order).flags.c_contiguous
            )
            number = self._add(out) if direct else self._take_scratch(spare, step.kernel.dtype)
            numbers[id(step)] = number
            self._calls.append((step, step.kernel.run, inputs, number))
            if out is not None and not direct:
                self._calls.append((step, _copy, [number], self._add(out)))

    def _take_scratch(self, spare: list[int], dtype: np.dtype[Any]) -> int:
        for number in reversed(spare):
            if self._scratch[number] == dtype:
                spare.remove(number)
                return number
        self._scratch[number := self._add()] = dtype
        return number

    def _tally(self, step: Step) -> Tally:
        assert step.out is not None
        axes = tuple(sorted(map(self._order.index, step.axes)))
        reducer, out = cast(Reducer, step.kernel.run), step.out.transpose(self._order)
        return Tally(reducer, self._shape, axes, out, len(self._parts))

    def run(self, is_cancelled: Callable[[], bool], *, timed: bool) -> None:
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
                for step, call, inputs, out in self._calls:
                    start = timed and time.perf_counter_ns()
                    if isinstance(call, Tally):
                        call.add(part, block, *map(values.__getitem__, inputs))
                    else:
                        call(*map(values.__getitem__, inputs), out=values[out])
                    if timed:
                        step.nanoseconds += time.perf_counter_ns() - start

        self._cores.share(run_part, len(self._parts), math.prod(self._shape) * len(self._calls))
        for _, call, _, _ in self._calls:
            if isinstance(call, Tally):
                call.finish()
