"""Turns a traced run of ops on a mesh into functions on its devices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from teletensor._core.device import Device
from teletensor._core.handle import Constant, Handle, Symbol
from teletensor._core.tensor import copy_signature, move
from teletensor._remote.link.ids import new_id
from teletensor._sharding.plans import Plan
from teletensor._sharding.regions import view_of
from teletensor._sharding.spans import note_one_op
from teletensor._sharding.tilings import Grid, ShardedHandle, Tiling
from teletensor._tracing.compiled import Compiled
from teletensor._tracing.program import Program
from teletensor._tracing.trace import Node
from teletensor._wire import dtypes


class MeshFunction:
    """Runs a program as a few calls on each device. Its ops on the mesh all have plans."""

    def __init__(self, grid: Grid, program: Program, *, jit_compile: bool) -> None:
        self._grid = grid
        self._homes = [each.home for each in program.arguments]
        parts: dict[Handle, Sequence[Handle]] = {x: _symbols_for(x) for x in program.arguments}
        arguments = [part for each in program.arguments for part in parts[each]]
        given, nodes = set(parts), []
        for node in program.nodes:
            inputs = [parts.get(x) or _embedded_parts(x) for x in node.inputs]
            if node.expansion is None:
                steps, made = _taken_along(node, inputs)
            else:
                values = [part for its in inputs for part in its]
                steps, made = _nodes_of(cast(Plan, node.expansion), node, values)
            nodes += steps
            parts |= {x: its for x, its in zip(node.outputs, made, strict=True) if x not in given}
        self._results = [(x.home, x.dtype, x.shape) for x in program.results]
        results = [part for each in program.results for part in parts[each]]
        local = Program(arguments, _in_few_runs(nodes), results).pruned()
        self._compiled = Compiled(local, jit_compile=jit_compile)

    def __call__(self, values: Sequence[Handle]) -> list[Handle]:
        parts: list[Handle] = []
        for value, home in zip(values, self._homes, strict=True):
            if isinstance(home, Tiling):
                parts += cast(
                    ShardedHandle, value if value.home is home else move(value, home)
                ).parts
            else:
                parts.append(value)
        before = new_id()
        made = iter(self._compiled(parts))
        results: list[Handle] = []
        note_one_op(self._grid, before)
        for home, dtype, shape in self._results:
            if isinstance(home, Tiling):
                own = [next(made) for _ in home._members()]
                results.append(ShardedHandle(home, own, dtype, shape))
            else:
                results.append(next(made))
        return results


def _symbols_for(handle: Handle) -> list[Handle]:
    """Makes a symbol for each part of an argument. An ordinary one stands for itself."""
    home, dtype = handle.home, handle.dtype
    if not isinstance(home, Tiling):
        return [handle]
    devices = home._members()
    shapes = [()] * len(devices) if dtype is dtypes.resource else home.shapes
    return [
        Symbol(None, "shard", *each)
        for each in zip(devices, [dtype] * len(devices), shapes, strict=True)
    ]


def _embedded_parts(handle: Handle) -> list[Handle]:
    """Returns the parts of a small value that the client knows, as constants."""
    value: Any = handle.value
    if not isinstance(home := handle.home, Tiling):
        return [Constant(handle.dtype, value)]
    return [Constant(handle.dtype, view_of(value, region)) for region in home.regions]


def _nodes_of(
    plan: Plan, node: Node, values: list[Handle]
) -> tuple[list[Node], list[Sequence[Handle]]]:
    """Returns a node for each step of a plan, and the parts of each of its outputs."""
    values, nodes = [*values, *plan.constants], []
    for device, signature, inputs, shapes, _ in plan.steps:
        homes = signature.driver.homes if signature.driver else [device] * len(shapes)
        described = zip(homes, signature.outputs, shapes, strict=True)
        outputs = [Symbol(None, node.name, *each) for each in described]
        given = [values[number] for number in inputs]
        nodes.append(Node(node.name, signature, given, outputs, device, node.site))
        values += outputs
    return nodes, [[values[number] for number in each.parts] for each in plan.outputs]


def _taken_along(
    node: Node, inputs: list[Sequence[Handle]]
) -> tuple[list[Node], list[Sequence[Handle]]]:
    """Does what `_nodes_of` does for an op on an ordinary device, which takes replicas."""
    nodes, given, device = [], [], node.device
    for original, replicas in zip(node.inputs, inputs, strict=True):
        only = original.home.only if isinstance(original.home, Tiling) else 0
        own = (
            replicas[only]
            if only is not None
            else next((x for x in replicas if x.device is device), replicas[0])
        )
        if isinstance(original.home, Tiling) and own.device not in (device, None):
            copy = Symbol(None, node.name, device, own.dtype, own.shape)
            nodes.append(
                Node(node.name, copy_signature(own.dtype), [own], [copy], device, node.site)
            )
            own = copy
        given.append(own)
    return [*nodes, replace(node, inputs=given)], [[each] for each in node.outputs]


def _in_few_runs(nodes: list[Node]) -> list[Node]:
    """Reorders nodes so that each device has long runs, as each run becomes one call.

    A node's *stage* is the number of exchanges between devices that must come before it. A device's
    own nodes keep their order, and so do the updates of its variables.
    """
    ready: dict[
        Handle, tuple[int, Device | None]
    ] = {}  # Each value's stage, and who can use it then.
    latest: dict[Device, int] = {}
    devices: dict[Device, int] = {}
    keys = []
    for node in nodes:
        runner = None if node.signature.driver else node.device
        made = (ready[x] for x in node.inputs if x in ready)
        stage = max((at if by is runner or by is None else at + 1 for at, by in made), default=0)
        if runner is not None:
            stage = latest[runner] = max(stage, latest.get(runner, 0))
        ready |= dict.fromkeys(node.outputs, (stage, runner))
        # What the client drives comes first in its stage.
        keys.append((stage, -1 if runner is None else devices.setdefault(runner, len(devices))))
    # A worker folds a transpose into a product in the same call, and would otherwise copy it.
    first_uses: dict[Handle, tuple[int, int]] = {}
    for index, node in reversed(list(enumerate(nodes))):
        if node.signature.op == "Transpose":
            use = first_uses.get(node.outputs[0])
            keys[index] = use if use and use[1] == keys[index][1] else keys[index]
        first_uses |= {x: min(first_uses.get(x, keys[index]), keys[index]) for x in node.inputs}
    return [node for _, node in sorted(zip(keys, nodes, strict=True), key=lambda pair: pair[0])]
