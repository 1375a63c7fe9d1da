"""The shape of a run of ops: its kernels, how they feed each other, and which results outlive it.

Matching has to cost far less than an op, so it compares whole tuples and has no loop over ops.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from sys import getrefcount
from typing import Any, NamedTuple

from teletensor_server.engine import private
from teletensor_server.engine.fused import Fused
from teletensor_server.engine.summation import LongSum
from teletensor_server.state.ops import Op, outputs_of
from teletensor_server.state.slots import Slot

_watchers = attrgetter("watchers")


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda items: tuple(items[n] for n in positions)


class Match(NamedTuple):
    arguments: tuple[Slot, ...]
    outputs: list[Slot]


class Pattern:
    """Outputs are numbered by their ops. An op's further outputs follow all of those."""

    function: Fused | None

    def __init__(self, ops: Sequence[Op]) -> None:
        self.kernels = tuple(op[0] for op in ops)
        self.places = tuple(op[1] for op in ops)
        self.detailed = [n for n, kernel in enumerate(self.kernels) if not kernel.plain]
        outputs = self._outputs([op[3] for op in ops])
        numbers = {id(slot): number for number, slot in enumerate(outputs)}
        inputs = list(chain.from_iterable(op[2] for op in ops))
        firsts: dict[int, int] = {}  # Where each argument first comes among the inputs.
        for position, slot in enumerate(inputs):
            if id(slot) not in numbers:
                firsts.setdefault(id(slot), position)
        numbers |= {key: len(outputs) + number for number, key in enumerate(firsts)}
        self._wiring = [numbers[id(slot)] for slot in inputs]
        self._uses = Counter(self._wiring)
        self._arguments, self._sources = _picker(list(firsts.values())), _picker(self._wiring)
        types = list(chain.from_iterable(kernel.input_types for kernel in self.kernels))
        self.argument_types = [types[position] for position in firsts.values()]
        self.made = [[numbers[id(slot)] for slot in outputs_of(op[3])] for op in ops]
        self._count = len(outputs)
        sizing = (numbers[id(op[2][n])] for op in ops for n in op[0].sizing_inputs)
        self._sizing = _picker(sorted({number - len(outputs) for number in sizing}))
        self._order = list(chain.from_iterable(self.made))
        self._viewed = {  # For each output that may share another's memory, that one.
            number: numbers[id(op[2][op[0].source])]
            for op, made in zip(ops, self.made, strict=True)
            for number in made
            if op[0].is_view and op[0].source is not None
        }
        self.key = (self.kernels, self.places, tuple(self._wiring))
        self.live: list[int] = []
        self.keep([])

    def _outputs(self, targets: Iterable[Any]) -> list[Slot]:
        outputs = list(targets)
        for number in self.detailed:
            outputs[number], *more = outputs[number].outputs
            outputs += more
        return outputs

    def keep(self, more: Iterable[int]) -> None:
        """Adds to the outputs that its function has to give. A view's source bears its charge."""
        live = {*self.live, *more}
        for number in reversed(self._order):
            if number in live and number in self._viewed:
                live.add(self._viewed[number])
        self.live = [number for number in self._order if number in live]
        dead = [number for number in self._order if number not in live]
        self._dead = _picker(dead)
        self._dead_numbers = dead
        # Its op's, the list of outputs, the tuple picked from that, and getrefcount's argument.
        self._references = tuple(4 + self._uses[number] for number in dead)
        self.function = None

    def match(self, ops: Sequence[Op]) -> Match | None:
        """For ops whose kernels are the pattern's."""
        _, places, inputs, targets, _, _, _ = zip(*ops, strict=True)
        outputs, given = self._outputs(targets), tuple(chain.from_iterable(inputs))
        arguments = self._arguments(given)
        same = places == self.places and self._sources((*outputs, *arguments)) == given
        return Match(arguments, outputs) if same else None

    def escaped(self, match: Match) -> list[int]:
        """The outputs that its function would not give, and that something else may yet read.

        A handle, a later op and an export each hold the slot, so its references tell.
        """
        dead = self._dead(match.outputs)
        references = tuple(map(getrefcount, dead))
        if references == self._references and not any(map(_watchers, dead)):
            return []
        about = zip(self._dead_numbers, references, self._references, dead, strict=True)
        return [number for number, found, own, slot in about if found != own or slot.watchers]

    def sizes(self, match: Match) -> tuple[Any, ...] | None:
        """All that decides how large its results are. None if an argument has no value."""
        try:
            shapes = [
                private.shape_of(slot.value)
                if slot.contents is None
                else (id(slot.contents), slot.contents.declared)
                for slot in match.arguments
            ]
        except AttributeError:
            return None
        constants = [slot.constant for slot in self._sizing(match.arguments)]
        return None if None in constants else (*shapes, *constants)

    def build(self, engine: Any, sums: Mapping[int, LongSum]) -> Fused:
        count = len(self.argument_types)
        order = {n: count + place for place, n in enumerate(self._order)}
        inputs = (order.get(number, number - self._count) for number in self._wiring)
        steps = [(each, [next(inputs) for _ in range(each.inputs)]) for each in self.kernels]
        return Fused(engine, self.argument_types, steps, [order[n] for n in self.live], sums)
