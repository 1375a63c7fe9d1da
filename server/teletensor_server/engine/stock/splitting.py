"""Splits a function that uses other tasks into parts, each a plain function for one task.

TensorFlow's own workers join the parts with _Send and _Recv nodes. Here the worker that was called
passes on each part's results, and drives any loop or branch that spans tasks. So the other tasks
need only run a function and answer, which stock servers, clients and our workers all do.
"""

import graphlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorflow.core.framework import function_pb2

from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from teletensor_server.engine import foreign
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.nodes import data_inputs, node_of, outputs_of


class _ControlOp(NamedTuple):
    """How an op runs functions."""

    kind: str
    attrs: tuple[str, ...]  # Those that name the functions.
    skipped: int  # How many of its first inputs it does not pass on.


_CONTROL = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), _ControlOp("call", ("f",), 0)),
    **dict.fromkeys(("If", "StatelessIf"), _ControlOp("if", ("else_branch", "then_branch"), 1)),
    **dict.fromkeys(("Case", "StatelessCase"), _ControlOp("case", ("branches",), 1)),
    **dict.fromkeys(("While", "StatelessWhile"), _ControlOp("while", ("cond", "body"), 0)),
}
_MAX_DEPTH = 64

Homes = tuple[str | None, ...]  # For each value that is a resource, its device.


def task_of(device: str) -> str:
    """Returns the job, replica and task in a device's full name."""
    return device.partition("/device:")[0]


@dataclass(eq=False)
class Part:
    """A plain function that runs on one task. `inputs` and `outputs` are edges of the original."""

    device: str
    inputs: list[str]
    outputs: list[str]
    name: str
    functions: dict[str, Any]  # Its own, and those that it calls.
    prepared: Any = None  # For whoever runs it to set.

    def serialized(self) -> tuple[bytes, bytes]:
        """Returns its FunctionDef, and a library of the functions that it calls."""
        others = [each for name, each in self.functions.items() if name != self.name]
        library = function_pb2.FunctionDefLibrary(function=others)
        return self.functions[self.name].SerializeToString(), library.SerializeToString()


@dataclass(eq=False)
class Control:
    """A node whose functions span tasks, so that the called worker has to drive it.

    `kind` is "call", "if", "case" or "while". `plans` has a plan for each of its functions: for an
    "if" the else branch comes first, and for a "while" the condition.
    """

    kind: str
    inputs: list[str]
    outputs: list[str]
    plans: list["Plan"]


@dataclass(eq=False)
class Plan:
    """The steps that run one function across tasks. `arguments` and `results` are its edges."""

    arguments: list[str]
    results: list[str]
    result_homes: Homes = ()
    tasks: set[str] = field(default_factory=set)
    # The steps of a stage need only those of earlier stages.
    stages: list[list[Part | Control]] = field(default_factory=list)


class _Member(NamedTuple):
    """A node of a part, and the device that it runs on."""

    node: Any
    device: str


def identity_part(device: str, dtype: int) -> Part:
    """Returns a part that gives its input back. Running it on a task fetches a tensor."""
    function = function_pb2.FunctionDef(ret={"y": "x"})
    function.signature.name = name = f"teletensor_fetch_{dtype}"
    function.signature.input_arg.add(name="x", type=dtype)
    function.signature.output_arg.add(name="y", type=dtype)
    return Part(device, ["x"], ["y"], name, {name: function})


class Splitter:
    """Plans the functions of one call.

    `choose` takes the device that a node asks for and the default one, and gives a full name.
    """

    def __init__(
        self, engine: Engine, functions: Mapping[str, Any], choose: Callable[[str, str], str]
    ) -> None:
        self._definitions = engine.catalog.registered
        self._functions, self._choose = functions, choose
        self._plans: dict[tuple[str, Homes, str], Plan] = {}
        self._depth = 0

    def leaves(self, device: str) -> bool:
        """Returns whether any node asks for a task other than that of `device`."""
        wishes = {node.device for each in self._functions.values() for node in each.node_def}
        return any(task_of(self._choose(wish, device)) != task_of(device) for wish in wishes)

    def plan(self, name: str, homes: Homes, device: str) -> Plan:
        """Returns the plan for calling `name` on `device`, with its resources at `homes`."""
        if (key := (name, homes, device)) not in self._plans:
            self._depth += 1
            if self._depth > _MAX_DEPTH:
                raise UnimplementedError(f"{name} spans tasks, and calls itself or nests too deep")
            self._plans[key] = self._plan(self._functions[name], homes, device)
            self._depth -= 1
        return self._plans[key]

    def _plan(self, function: Any, given: Homes, default: str) -> Plan:
        """Gives each node a device and a stage, and groups those that share a task and stage.

        A node's stage is one later than that of each input from another owner.
        """
        signature = function.signature
        if len(given) != len(signature.input_arg):
            raise InvalidArgumentError(f"{signature.name} takes {len(signature.input_arg)} inputs")
        results = [function.ret[arg.name] for arg in signature.output_arg]
        plan = Plan([arg.name for arg in signature.input_arg], results)
        types = {arg.name: arg.type for arg in signature.input_arg}
        homes = dict(zip(plan.arguments, given, strict=True))
        constants: dict[str, Any] = {}  # Each part gets its own copy.
        places: dict[str, tuple[int, str]] = {}  # Each node's stage, and its task or its own name.
        groups: dict[tuple[int, str], list[_Member]] = defaultdict(list)  # By stage and task.
        controls: dict[tuple[int, str], Control] = {}
        for node in _in_order(function):
            outputs = dict(outputs_of(node, self._definition(node.op)))
            types |= outputs
            if node.op == "Const" and not node.input and f"{node.name}:output:0" not in results:
                constants[node.name] = node
                continue
            inputs = data_inputs(node)
            device, control = self._place(node, tuple(map(homes.get, inputs)), default)
            made: Sequence[str | None] = [device] * len(outputs)
            if control is not None:
                control.inputs, control.outputs = inputs, list(outputs)
                made = control.plans[-1].result_homes
                plan.tasks.update(*(each.tasks for each in control.plans))
            else:
                plan.tasks.add(task_of(device))
            for (edge, dtype), home in zip(outputs.items(), made, strict=True):
                homes[edge] = home if dtype == dtypes.resource._code else None
            owner = node.name if control else task_of(device)
            earlier = (places[name] for name in map(node_of, node.input) if name in places)
            stage = max((n if other == owner else n + 1 for n, other in earlier), default=0)
            if control is not None:
                stage = max(stage, 1)
                controls[stage, owner] = control
                wanted = [constants[n] for n in map(node_of, inputs) if n in constants]
                groups[0, task_of(default)] += [_Member(each, default) for each in wanted]
            else:
                groups[stage, owner].append(_Member(node, device))
            places[node.name] = stage, owner
        plan.result_homes = tuple(map(homes.get, results))
        self._make_steps(plan, groups, controls, constants, types)
        return plan

    def _make_steps(
        self,
        plan: Plan,
        groups: dict[tuple[int, str], list[_Member]],
        controls: dict[tuple[int, str], Control],
        constants: dict[str, Any],
        types: dict[str, int],
    ) -> None:
        """Makes a part of each group, and fills `plan.stages`."""
        needed = {*plan.results, *(edge for each in controls.values() for edge in each.inputs)}
        for members in groups.values():
            inside = {node.name for node, _ in members} | constants.keys()
            edges = (edge for node, _ in members for edge in data_inputs(node))
            needed.update(edge for edge in edges if node_of(edge) not in inside)
        stages: dict[int, list[Part | Control]] = defaultdict(list)
        for (stage, _), members in groups.items():
            if members:
                stages[stage].append(self._part(members, constants, types, needed))
        for (stage, _), control in controls.items():
            stages[stage].append(control)
        plan.stages = [stages[number] for number in sorted(stages)]

    def _definition(self, op: str) -> Any:
        if op in self._functions:
            return self._functions[op].signature
        if op not in self._definitions:
            raise NotFoundError(f"Op type not registered {op!r}")
        return self._definitions[op]

    def _place(self, node: Any, homes: Homes, default: str) -> tuple[str, Control | None]:
        """Returns a node's device and, if it runs functions that span tasks, what to drive."""
        device = self._choose(node.device, default)
        resources = sorted(set(filter(None, homes)))
        if node.op in _CONTROL or node.op in self._functions:
            kind, attrs, skipped = _CONTROL.get(node.op, _ControlOp("call", (), 0))
            names = [f.name for key in attrs for f in foreign.references({key: node.attr[key]})]
            plans = [self.plan(name, homes[skipped:], device) for name in names or [node.op]]
            tasks = set(map(task_of, resources)).union(*(each.tasks for each in plans))
            if len(tasks) > 1:
                return device, Control(kind, [], [], plans)
            return self._choose(min(tasks, default=""), device), None
        if len(set(map(task_of, resources))) > 1:
            raise InvalidArgumentError(f"{node.op} ({node.name}) has resources on {resources}")
        elsewhere = resources and task_of(resources[0]) != task_of(device)
        if elsewhere and any(True for _ in foreign.references(node.attr)):
            raise UnimplementedError(
                f"the function of {node.op} cannot use a resource on another task, {resources[0]}"
            )
        return (resources[0] if resources else device), None

    def _part(
        self,
        members: list[_Member],
        constants: dict[str, Any],
        types: dict[str, int],
        needed: set[str],
    ) -> Part:
        """Builds the function of one group. It gives those of its edges that are `needed`."""
        function, device = function_pb2.FunctionDef(), members[0].device
        signature = function.signature
        own = {member.node.name: member for member in members}
        outputs = [edge for edge in types if edge in needed and node_of(edge) in own]
        used = (node_of(edge) for node, _ in members for edge in data_inputs(node))
        own |= {name: _Member(constants[name], device) for name in used if name in constants}
        arguments: dict[str, str] = {}
        for node, place in own.values():
            function.node_def.append(node)
            copy = function.node_def[-1]
            copy.device, copy.input[:] = place, []
            copy.attr.pop("_class", None)  # It may name a node of another part.
            for edge in node.input:
                if node_of(edge) in own:
                    copy.input.append(edge)
                elif not edge.startswith("^"):
                    copy.input.append(arguments.setdefault(edge, f"part_input_{len(arguments)}"))
            if self._definition(node.op).is_stateful or node.op in self._functions:
                signature.is_stateful = True
                signature.control_output.append(effect := f"effect_{len(function.control_ret)}")
                function.control_ret[effect] = node.name
        for edge, name in arguments.items():
            signature.input_arg.add(name=name, type=types[edge])
        for number, edge in enumerate(outputs):
            signature.output_arg.add(name=f"part_{number}", type=types[edge])
            function.ret[f"part_{number}"] = edge
        digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
        signature.name = name = f"teletensor_part_{digest[:32]}"
        callees = foreign.needed_functions(self._functions, function.node_def)
        return Part(device, list(arguments), outputs, name, callees | {name: function})


def _in_order(function: Any) -> list[Any]:
    """Returns the nodes that a function's results and effects need, each after its inputs."""
    nodes = {node.name: node for node in function.node_def}
    sources: dict[str, list[str]] = {}
    waiting = [node_of(edge) for edge in (*function.ret.values(), *function.control_ret.values())]
    while waiting:
        if (name := waiting.pop()) in nodes and name not in sources:
            if nodes[name].op in ("Switch", "Merge", "Enter"):
                raise UnimplementedError("a function with TensorFlow 1's control flow spans tasks")
            sources[name] = [each for each in map(node_of, nodes[name].input) if each in nodes]
            waiting += sources[name]
    ordered = graphlib.TopologicalSorter(dict(sorted(sources.items()))).static_order()
    return [nodes[name] for name in ordered]
