"""Checks a function's arguments before it is called, where it cannot check them itself.

Those are the checks of handles, and in a function that XLA compiles, all checks.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire.errors import Error
from teletensor._wire.graphs import Shape
from teletensor_server.engine import private, xla_marks
from teletensor_server.engine.guards import handles, table
from teletensor_server.engine.guards.conditions import Kind
from teletensor_server.engine.guards.edges import Edges
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.guards.formulas import Formulas, Scope
from teletensor_server.engine.guards.guard import Check, Guard, Shapes, Values, measure
from teletensor_server.engine.guards.in_graphs import guarded_nodes, has_sane_sizes
from teletensor_server.engine.nodes import callees_of, data_inputs, node_of
from teletensor_server.engine.private import EagerTensor, Runtime

_MAX_DEPTH = 24
_MAX_FOLLOWED = 1024  # Calls whose computed arguments are followed, as each is a search of its own.


class _HandleCheck(NamedTuple):
    """A check of one node's handles, which are the call's arguments at these positions."""

    guard: Guard
    check: handles.HandleCheck
    arguments: Sequence[int]

    def run(self, runtime: Runtime, given: Sequence[EagerTensor]) -> None:
        self.check(runtime, self.guard.attrs, [given[n] for n in self.arguments])


class _TensorCheck(NamedTuple):
    """A condition of one compiled node, on inputs that are known or follow from the arguments."""

    guard: Guard
    check: Check
    formulas: Formulas
    numbers: Mapping[int, int]  # The formula of each input that is not known beforehand.
    shapes: Shapes
    values: Values

    def run(self, runtime: Runtime, given: Sequence[EagerTensor]) -> None:
        found: dict[int, EagerTensor | None] = dict(enumerate(given))
        tensors = {n: self.formulas.evaluate(runtime, k, found) for n, k in self.numbers.items()}
        if any(each is None for each in tensors.values()):
            return
        shapes = {n: measure(runtime, tensors[n]) for n in self.check.measures if n in tensors}
        values = {n: np.asarray(private.view(tensors[n])) for n in self.check.reads if n in tensors}
        self.guard.apply(self.check, {**self.shapes, **shapes}, {**self.values, **values})


class _Reach(Enum):
    """How sure a function is to run in a call, and so what is checked of it."""

    CERTAIN = auto()  # Everything.
    COMPILED = auto()  # Its handles and its memory, which XLA sets aside for every branch and loop.
    POSSIBLE = auto()  # Its handles, as its values may be bad when it does not run.


class ArgumentChecks:
    """The checks to make before each call of the FunctionDef `name`.

    `traced` has the shapes that a trace found.
    """

    def __init__(
        self, guards: Guards, functions: Mapping[str, Any], name: str, traced: Mapping[str, Shape]
    ) -> None:
        self._guards, self._functions, self._traced = guards, functions, traced
        self._compiled = xla_marks.compiled_functions(functions)
        self._seen: set[tuple[Any, ...]] = set()
        count = len(functions[name].signature.input_arg)
        self._formulas = Formulas(guards, functions, count)
        self._checks = list(self._find(name, range(count), 0, _Reach.CERTAIN))
        del self._functions, self._seen

    def run(self, runtime: Runtime, arguments: Sequence[EagerTensor]) -> None:
        """Raises unless the function may be called with `arguments`."""
        for each in self._checks:
            try:  # It is quicker than `naming`, and a training step has a check for each variable.
                each.run(runtime, arguments)
            except Error as error:
                raise type(error)(f"{each.guard.node.op}: {error}") from None

    def _find(
        self, name: str, passed: Sequence[int | None], depth: int, reach: _Reach
    ) -> Iterator[_HandleCheck | _TensorCheck]:
        """Yields the checks of the function `name`, and of all that it calls.

        `passed` has the formula of each of its arguments that has one.
        """
        if depth > _MAX_DEPTH or (name, reach, *passed) in self._seen:
            return
        self._seen.add((name, reach, *passed))
        function = self._functions[name]
        names = (arg.name for arg in function.signature.input_arg)
        edges = Edges(function.node_def, self._guards.definitions, self._traced)
        scope = Scope(self._formulas, edges, dict(zip(names, passed, strict=False)))
        is_compiled = name in self._compiled and reach is not _Reach.POSSIBLE
        for node in function.node_def:
            is_call = xla_marks.is_call(self._functions, node)
            if is_call or node.op in xla_marks.CONTROL:
                if is_call:
                    inner = reach
                elif is_compiled:  # It is a branch or a loop, which may not run.
                    inner = _Reach.COMPILED
                else:
                    inner = _Reach.POSSIBLE
                follows = self._compiled and len(self._seen) < _MAX_FOLLOWED
                inputs = data_inputs(node)[xla_marks.CONTROL.get(node.op, 0) :]
                given = list(map(scope.formula if follows else scope.argument, inputs))
                for callee in callees_of(self._functions, node):
                    yield from self._find(callee, given, depth + 1, inner)
            elif node.op in self._guards.definitions and (check := handles.check_for(node.op)):
                guard = self._guards.in_graph(node)
                typed = zip(data_inputs(node), guard.types, strict=False)
                opaque = [scope.argument(edge) for edge, code in typed if code in handles.OPAQUE]
                if None not in opaque:
                    yield _HandleCheck(guard, check, [n for n in opaque if n is not None])
        if is_compiled:
            yield from self._tensor_checks(function, edges, scope, reach)

    def _tensor_checks(
        self, function: Any, edges: Edges, scope: Scope, reach: _Reach
    ) -> Iterator[_TensorCheck]:
        """Yields the checks of a compiled function's nodes whose inputs can be worked out."""
        # XLA may never make a large value that is only a step on the way.
        results = {node_of(edges.source(edge)) for edge in function.ret.values()}
        nodes = (n for n in function.node_def if n.name in results or table.conditions_of(n.op))
        for node, guard, shapes, values in guarded_nodes(self._guards, nodes, edges):
            inputs = data_inputs(node)
            for check in guard.checks:
                if reach is _Reach.COMPILED and check.condition.kind is not Kind.COST:
                    continue
                unknown = ({*check.measures} - {*shapes}) | ({*check.reads} - {*values})
                is_computed = any(scope.argument(inputs[n]) is None for n in unknown)
                if is_computed and has_sane_sizes(check, inputs, values, edges):
                    continue
                found = {n: k for n in unknown if (k := scope.formula(inputs[n])) is not None}
                if found.keys() == unknown:
                    yield _TensorCheck(guard, check, self._formulas, found, shapes, values)
