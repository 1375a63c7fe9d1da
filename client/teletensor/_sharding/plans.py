"""Plans: the ops on ordinary devices that one op on a mesh comes to.

A rule is run once on symbols, and its ops are recorded. After that the same op on inputs that lie
the same way costs only the replay, and a traced function is made by joining its ops' plans.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from teletensor._core.device import Device
from teletensor._core.handle import Handle, Shape, Symbol, new_local_ref
from teletensor._core.signature import Signature
from teletensor._sharding.tilings import Grid, ShardedHandle, Tiling
from teletensor._wire.dtypes import DType

_new = object.__new__


class Step(NamedTuple):
    """One op of a plan. Values are numbered: the inputs' parts, constants, and then results."""

    device: Device
    signature: Signature
    inputs: tuple[int, ...]
    shapes: Sequence[Shape]
    last_uses: tuple[int, ...]  # Dropped after it, so that a worker can reuse their memory.


class Output(NamedTuple):
    """One of the op's outputs, with the numbers of its parts."""

    home: Tiling | Grid
    parts: tuple[int, ...]
    dtype: DType
    shape: Shape
    value: Any


class Plan(NamedTuple):
    """What a rule did."""

    grid: Grid
    constants: list[Handle]
    steps: list[Step]
    outputs: list[Output]
    gathers: list[tuple[str, int]]  # What to warn of: the op, and the bytes.
    devices: list[Any]  # Of the ordinary inputs. The plan's key has their ids.

    @property
    def homes(self) -> list[Device]:
        return [each.home for each in self.outputs]

    def replay(self, executor: Any, values: list[Any]) -> list[Handle]:
        """Queues the steps, given the inputs' parts, and returns the outputs."""
        grid, constants, steps, outputs, _, _ = self
        values += constants
        for device, signature, inputs, shapes, last_uses in steps:
            values += device._execute(executor, signature, [values[i] for i in inputs], shapes)
            for number in last_uses:
                values[number] = None
        made: list[Handle] = []
        for home, parts, dtype, shape, value in outputs:
            # Every op on a mesh comes this way, so this spells out `ShardedHandle()`.
            handle = _new(ShardedHandle)
            handle.home, handle.parts = home, [values[number] for number in parts]
            handle.device = grid
            handle.dtype, handle.shape, handle.value = dtype, shape, value
            handle.mirrors, handle.ref = None, new_local_ref()
            made.append(handle)
        return made


class Recorded(NamedTuple):
    """One op that a rule queued on symbols."""

    device: Device
    signature: Signature
    inputs: Sequence[Handle]
    outputs: Sequence[Symbol]


def make_plan(
    grid: Grid,
    arguments: Sequence[Handle],
    ops: Sequence[Recorded],
    results: Sequence[ShardedHandle],
    gathers: list[tuple[str, int]],
) -> Plan:
    """Numbers the values of the `ops` that `results` need, and of those that have effects."""
    live = {part for each in results for part in each.parts}
    needed: list[tuple[Recorded, set[Handle]]] = []  # Each with the values that it uses last.
    for each in reversed(ops):
        if each.signature.effect or not live.isdisjoint(each.outputs) or _takes_resource(each):
            needed.append((each, set(each.inputs) - live))
            live.update(each.inputs)
    needed.reverse()
    made = [symbol for each, _ in needed for symbol in each.outputs]
    constants = list(live - {*arguments, *made})
    numbers = {value: number for number, value in enumerate([*arguments, *constants, *made])}
    steps = [
        Step(
            each.device,
            each.signature,
            tuple(numbers[value] for value in each.inputs),
            [symbol.shape for symbol in each.outputs],
            tuple(numbers[x] for x in last_uses if numbers[x] >= len(numbers) - len(made)),
        )
        for each, last_uses in needed
    ]
    outputs = [
        Output(x.home, tuple(numbers[part] for part in x.parts), x.dtype, x.shape, x.value)
        for x in results
    ]
    return Plan(grid, constants, steps, outputs, gathers, [each.device for each in arguments])


def _takes_resource(op: Recorded) -> bool:
    is_read = op.signature.op == "ReadVariableOp"
    return not is_read and any(each.dtype.name == "resource" for each in op.inputs)
