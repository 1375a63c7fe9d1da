"""The checks that a function cannot make for itself, made on its arguments before it is called.

Those are the checks of handles, and in a function that XLA compiles, all checks.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire.errors import Error
from teletensor._wire.graphs import Shape
from teletensor_server.engine import private, xla_marks
from teletensor_server.engine.guards import handles, table
from teletensor_server.engine.guards.edges import Edges
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.guards.guard import Check, Guard, Shapes, Values, measure
from teletensor_server.engine.guards.in_graphs import guarded_nodes
from teletensor_server.engine.nodes import callees_of, data_inputs, node_of
from teletensor_server.engine.private import EagerTensor, Runtime

_MAX_DEPTH = 24


class _OfHandles(NamedTuple):
    guard: Guard
    check: handles.HandleCheck
    arguments: Sequence[int]

    def run(self, runtime: Runtime, given: Sequence[EagerTensor]) -> None:
        self.check(runtime, self.guard.attrs, [given[n] for n in self.arguments])


class _OfTensors(NamedTuple):
    guard: Guard
    check: Check
    arguments: Mapping[int, int]  # For each of the op's inputs that is an argument, which one.
    shapes: Shapes
    values: Values

    def run(self, runtime: Runtime, given: Sequence[EagerTensor]) -> None:
        tensors = {n: given[argument] for n, argument in self.arguments.items()}
        shapes = {n: measure(runtime, tensors[n]) for n in self.check.measures if n in tensors}
        values = {n: np.asarray(private.view(tensors[n])) for n in self.check.reads if n in tensors}
        self.guard.apply(self.check, {**self.shapes, **shapes}, {**self.values, **values})


class ArgumentChecks:
    """For the FunctionDef `name`. `traced` has the shapes that a trace found."""

    def __init__(
        self, guards: Guards, functions: Mapping[str, Any], name: str, traced: Mapping[str, Shape]
    ) -> None:
        self._guards, self._functions, self._traced = guards, functions, traced
        self._compiled = xla_marks.compiled_functions(functions)
        self._seen: set[tuple[Any, ...]] = set()
        count = len(functions[name].signature.input_arg)
        self._checks = list(self._find(name, range(count), depth=0, certain=True))
        del self._functions, self._seen

    def run(self, runtime: Runtime, arguments: Sequence[EagerTensor]) -> None:
        for each in self._checks:
            try:  # It is quicker than `naming`, and a training step has a check for each variable.
                each.run(runtime, arguments)
            except Error as error:
                raise type(error)(f"{each.guard.node.op}: {error}") from None

    def _find(
        self, name: str, passed: Sequence[int | None], depth: int, certain: bool
    ) -> Iterator[_OfHandles | _OfTensors]:
        """`passed` says which of our arguments each of this function's is, if any.

        Unless it is `certain` to run, its values may be bad, and only its handles are checked.
        """
        if depth > _MAX_DEPTH or (name, certain, *passed) in self._seen:
            return
        self._seen.add((name, certain, *passed))
        function = self._functions[name]
        names = (arg.name for arg in function.signature.input_arg)
        numbers = dict(zip(names, passed, strict=False))
        edges = Edges(function.node_def, self._guards.definitions, self._traced)

        def arguments_of(node: Any) -> list[int | None]:
            return [numbers.get(edges.source(edge)) for edge in data_inputs(node)]

        for node in function.node_def:
            is_call = xla_marks.is_call(self._functions, node)
            if is_call or node.op in xla_marks.CONTROL:
                given = arguments_of(node)[xla_marks.CONTROL.get(node.op, 0) :]
                for callee in callees_of(self._functions, node):
                    yield from self._find(callee, given, depth + 1, certain and is_call)
            elif node.op in self._guards.definitions and (check := handles.check_for(node.op)):
                guard = self._guards.in_graph(node)
                typed = zip(arguments_of(node), guard.types, strict=False)
                opaque = [argument for argument, code in typed if code in handles.OPAQUE]
                if None not in opaque:
                    yield _OfHandles(guard, check, [n for n in opaque if n is not None])
        if name in self._compiled and certain:
            # XLA may never make a large value that is only a step on the way.
            results = {node_of(edges.source(edge)) for edge in function.ret.values()}
            nodes = (n for n in function.node_def if n.name in results or table.conditions_of(n.op))
            for node, guard, shapes, values in guarded_nodes(self._guards, nodes, edges):
                found = {n: each for n, each in enumerate(arguments_of(node)) if each is not None}
                for each in guard.checks:
                    if {*each.measures} <= {*shapes, *found} and {*each.reads} <= {*values, *found}:
                        yield _OfTensors(guard, each, found, shapes, values)
