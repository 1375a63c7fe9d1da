"""Notices runs of ops that come again and again, and has XLA compile each in the background.

Until a run's program is ready, and whenever it fails, its ops are planned as usual. A program is
kept only if it turns out to be faster.
"""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from teletensor._wire import graphs
from teletensor_server.engine import private
from teletensor_server.engine.engine import explain
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import Cancellation, EagerTensor
from teletensor_server.engine.resources import Resources
from teletensor_server.engine.traced import Traced
from teletensor_server.state.execution.chain import count_uses
from teletensor_server.state.execution.ops import (
    Op,
    id_of,
    inputs_of,
    place_of,
    release,
    target_of,
)
from teletensor_server.state.execution.window import Window
from teletensor_server.state.journal import CallSite
from teletensor_server.state.memory.metering import Meter, size_of
from teletensor_server.state.memory.slots import Numbers, Slot

_SHORTEST, _LONGEST = 4, 512
# A loop on small arrays is taken several turns at a time, so that this many ops pay for a call.
_SMALL_RUN, _SMALL_ELEMENTS = 96, 1 << 14
_MAX_MISSES = 64  # New runs in a row from one line, as where each turn takes another slice.
_BUILD_AFTER = 3  # Times that a run has come.
_MAX_KNOWN, _MAX_BUILT = 1024, 64
_log = logging.getLogger(__name__)
_building = threading.Lock()  # One at a time in the process, so that cores are left for ops.


_Origin = tuple[Kernel, CallSite]


def _origin_of(op: Op) -> _Origin:
    """Returns its kernel and its line, by which the same op is known in each turn of a loop."""
    kernel, _, _, _, _, site, _ = op
    return kernel, site


class _Program(NamedTuple):
    function: Traced
    positions: list[int]  # In the run, of the ops whose results it gives.


@dataclass(eq=False)
class _Run:
    """What is known of a run: ops with the same kernels, wiring, shapes and fixed inputs."""

    seen: int = 0
    seconds: float = math.inf  # The least that it has taken op by op.
    results: set[int] = field(default_factory=set)  # The positions of those that have outlived it.
    size: int = 0  # Of those results.
    is_building: bool = False
    program: _Program | None = None
    slow_calls: int = 0
    is_given_up: bool = False


@dataclass
class _Trial:
    """A run that is being timed as it goes op by op."""

    run: _Run
    started: float
    results: list[Slot]


class Compiler:
    """Finds the repeated runs among one executor's ops, and runs them as XLA programs.

    `events` counts the ops that were fused, and the fused runs that failed.
    """

    def __init__(
        self, meter: Meter, resources: Resources, window: Window, events: Counter[str]
    ) -> None:
        self._meter, self._resources, self._window, self._events = meter, resources, window, events
        self._runs: dict[Any, _Run] = {}
        self._built = 0
        self._starts: set[_Origin] = set()  # The kernels and lines that runs begin with.
        self._misses: Counter[_Origin] = Counter()
        self._skipped: set[_Origin] = set()  # Looking at their ops would only cost time.
        self._pass_until = 0  # The id of the last op of the run that is going op by op.
        self._trial: _Trial | None = None

    def run(self, first: Op, read_early: list[Op]) -> list[Op] | None:
        """Runs `first` and the ops behind it as one program, and returns those others.

        None if it has no program for them. Either way it may have run the `read_early` ops.
        """
        if id_of(first) <= self._pass_until:
            return None
        self._end_trial()
        if _origin_of(first) in self._skipped or not _can_compile(first):
            return None
        ops, is_whole = self._gather(first, read_early)
        self._pass_until = id_of(ops[-1])
        described = _describe(ops) if is_whole and len(ops) >= _SHORTEST else None
        if described is not None and self._run_compiled(ops, *described):
            return ops[1:]
        return None

    def _gather(self, first: Op, read_early: list[Op]) -> tuple[list[Op], bool]:
        """Takes one turn of a loop from the window. It also says whether all of it had come."""
        window, ops, start = self._window, [first], _origin_of(first)
        is_large = any(
            slot.ok and _SMALL_ELEMENTS < slot.count < Slot.count for slot in inputs_of(first)
        )
        enough = _SHORTEST if is_large else _SMALL_RUN
        window.open()
        while len(ops) < _LONGEST:
            if (op := window.peek()) is None:
                if window.is_at_marker or window.is_awaited(ops[-1]):
                    break
                if not window.wait(ops[-1], fits=True):
                    return ops, False
                continue
            origin = _origin_of(op)
            begins_turn = origin == start or origin in self._starts
            if (begins_turn and len(ops) >= enough) or place_of(op) is not place_of(first):
                break
            if _can_compile(op):
                if not window.take(op):
                    return ops, False
                ops.append(op)
            elif not self._read_variable(op, read_early):
                break
        return ops, True

    def _read_variable(self, op: Op, read_early: list[Op]) -> bool:
        """Runs `op` at once if it reads a variable, and says whether it did.

        No op in a run updates a variable, so a read among them may as well come first.
        """
        kernel, place, inputs, extras, _, _, token = op
        if kernel.op != "ReadVariableOp" or not inputs[0].ok:
            return False
        if not (all(slot.done for slot in extras.after) and self._window.take(op)):
            return False
        try:
            self._meter.run_and_keep(kernel, place, inputs, extras.outputs, token.kernels)
        except Exception:  # It will have its error in its own turn.
            self._window.give_back_last()
            return False
        extras.finished.succeed(None)
        release(inputs)
        read_early.append(op)
        return True

    def _run_compiled(self, ops: list[Op], key: Any, arguments: list[Slot]) -> bool:
        """Calls the run's program if it has one. Otherwise it times the run, or starts a build."""
        start = _origin_of(ops[0])
        if (run := self._runs.get(key)) is None:
            self._forget_if_full()
            run = self._runs[key] = _Run()
            self._misses[start] += 1
        else:
            del self._misses[start]
        if run.is_given_up or self._misses[start] > _MAX_MISSES:
            self._skipped.update(_origin_of(op) for op in ops)
            return False
        uses = count_uses(ops)
        outputs = [*map(target_of, ops)]
        results = {number for number, slot in enumerate(outputs) if slot.holds > uses[slot]}
        run.seen += 1
        if run.seen == 2:
            self._starts.add(start)
        if run.program is not None and results.issubset(run.program.positions):
            return self._call(run, ops, arguments)
        # A result that seemed to outlive the run at first may only have had its free come late.
        run.results = results if run.program is None else results | run.results
        fits = run.size < self._meter.account.room / 4
        if run.seen >= _BUILD_AFTER and results and fits and not run.is_building:
            self._start_building(run, ops, arguments)
        else:
            self._trial = _Trial(run, time.perf_counter(), [outputs[each] for each in results])
        return False

    def _forget_if_full(self) -> None:
        if len(self._runs) >= _MAX_KNOWN:
            self._runs = {key: run for key, run in self._runs.items() if run.seen >= _BUILD_AFTER}
            if len(self._runs) >= _MAX_KNOWN // 2:
                self._runs, self._built = {}, 0
            for table in (self._starts, self._misses, self._skipped):
                table.clear()

    def _end_trial(self) -> None:
        trial, self._trial = self._trial, None
        if trial is not None:
            trial.run.seconds = min(trial.run.seconds, time.perf_counter() - trial.started)
            trial.run.size = sum(size_of(self._meter.engine, slot) for slot in trial.results)

    def _tensors(self, arguments: Sequence[Slot]) -> list[EagerTensor]:
        return [slot.value for slot in self._meter.for_tensorflow(arguments)]

    def _start_building(self, run: _Run, ops: list[Op], arguments: list[Slot]) -> None:
        """Compiles the run on a thread of its own, unless another is being compiled."""
        if self._built >= _MAX_BUILT or not _building.acquire(blocking=False):
            return
        try:
            positions, device = sorted(run.results), place_of(ops[0]).local
            graph, tensors = _graph(ops, arguments, positions), self._tensors(arguments)
        except Exception as error:
            _building.release()
            self._give_up(run, error)
            return

        def build() -> None:
            try:
                function = Traced(self._meter.engine, self._resources, graph, lone_op=True)
                self._meter.engine.own_functions.add(function)
                function.call.run(device, tensors, Cancellation())  # This has XLA compile it.
                run.program = _Program(function, positions)
            except Exception as error:
                self._give_up(run, error)
            finally:
                run.is_building = False
                _building.release()

        self._built += 1
        run.is_building = True
        threading.Thread(target=build, name="compiler", daemon=True).start()

    def _give_up(self, run: _Run, error: Exception) -> None:
        _log.info("a run of ops could not be compiled: %s", explain(error).message)
        self._events["fusion failed"] += 1
        run.program, run.is_given_up = None, True

    def _call(self, run: _Run, ops: list[Op], arguments: list[Slot]) -> bool:
        """Runs `ops` by their program, and says whether it did. A slow program is dropped."""
        assert run.program is not None
        (function, positions), meter, started = run.program, self._meter, time.perf_counter()
        _, place, _, _, _, _, token = ops[0]
        if run.size > meter.account.room_in(meter.engine.gpus.memory_at(place.local)):
            return False
        try:
            values = function.call.run(place.local, self._tensors(arguments), token.kernels)
            charges = [meter.admit_tensor(value, meter.engine.size_of(value)) for value in values]
        except Exception as error:
            if not (token.cancelled or isinstance(error, MemoryError)):
                self._give_up(run, error)
            return False
        made = dict(zip(positions, zip(values, charges, strict=True), strict=True))
        for number, (_, _, _, output, *_) in enumerate(ops):
            if number in made:
                meter.fill(output, *made[number])
            else:
                output.succeed(None)  # Nothing will read it.
        # XLA copies all of an array to write one row of it, for instance.
        run.slow_calls = run.slow_calls + 1 if time.perf_counter() - started > run.seconds else 0
        if run.slow_calls >= _BUILD_AFTER:
            run.program, run.is_given_up = None, True
        self._events["fused"] += len(ops)
        return True


def _can_compile(op: Op) -> bool:
    kernel, _, inputs, *_ = op
    if kernel.add_to_graph is None:
        return False
    return all(inputs[position].constant is not None for position in kernel.fixed_inputs)


def _describe(ops: Sequence[Op]) -> tuple[Any, list[Slot]] | None:
    """Returns a key of all that decides the run's program, and the run's arguments.

    It returns None if an argument has no value yet.
    """
    numbers: dict[Slot, int] = {}
    arguments: list[Slot] = []
    key: list[Any] = [place_of(ops[0])]
    for kernel, _, inputs, output, *_ in ops:
        key.append(kernel)
        for position, slot in enumerate(inputs):
            if slot in numbers and position not in kernel.fixed_inputs:
                key.append(numbers[slot])
            elif not slot.ok:
                return None
            elif type(slot) is Numbers:
                key.append(tuple(slot.array))
            elif position in kernel.fixed_inputs:
                _, shape = slot.describe()
                key.append((slot.constant, shape))
            else:
                numbers[slot] = len(numbers)
                arguments.append(slot)
                array = slot.array
                key.append(private.shape_of(slot.tensor) if array is None else array.shape)
        numbers[output] = len(numbers)
    return tuple(key), arguments


def _graph(ops: Sequence[Op], arguments: Sequence[Slot], results: Sequence[int]) -> Any:
    """Builds the graph that computes the results of the ops at the positions `results`."""
    writer = graphs.Rewriter()
    values = {slot: writer.add(graphs.placeholder_node(*slot.describe()))[0] for slot in arguments}
    for kernel, _, inputs, output, *_ in ops:
        given, integers = [], ()
        for position, slot in enumerate(inputs):
            if type(slot) is Numbers:
                integers = slot.array
            elif position in kernel.fixed_inputs:
                dtype, _ = slot.describe()
                given += writer.add(graphs.constant_node(slot.as_array()[...], dtype))
            else:
                given.append(values[slot])
        assert kernel.add_to_graph is not None
        values[output] = kernel.add_to_graph(writer, given, integers)
    writer.graph.results.extend(values[target_of(ops[position])] for position in results)
    writer.graph.compile = True
    return writer.graph
