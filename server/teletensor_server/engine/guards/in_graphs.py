"""Decides which nodes of TensorFlow's graphs need a guard.

A node whose conditions are met by what is known beforehand (attrs, constants and traced shapes) is
left as it is. Any other is checked each time that it runs.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from teletensor._wire import dtypes
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor._wire.graphs import Shape
from teletensor_server.engine import private, xla_marks
from teletensor_server.engine.guards import table
from teletensor_server.engine.guards.adder import GuardAdder
from teletensor_server.engine.guards.conditions import Kind
from teletensor_server.engine.guards.edges import Edges, dims_of
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.guards.guard import Check, Guard, Shapes, Values, growth
from teletensor_server.engine.nodes import data_inputs

_MODEST_GROWTH = 1 << 17  # Constant sizes that grow a result by less are not worth a callback.
_MODEST_ELEMENTS = 1 << 21


class Refusal(Exception):
    """Carries one of our errors out of a callback.

    TensorFlow passes on only its text, so that names the error's class.
    """


class GraphGuards:
    """Adds guards to graphs, and answers the callback by which they check their inputs."""

    def __init__(self, guards: Guards) -> None:
        self._guards = guards
        # The callback keeps nothing for any one graph, as a dataset outlives its function.
        self._callback = self._check_inputs
        self._token = private.register_callback(self._callback).encode()

    def is_guard(self, node: Any) -> bool:
        """Returns whether a node is a guard's callback, as a serialized dataset may have."""
        return bool(node.op == "PyFunc" and node.attr["token"].s == self._token)

    def guard_functions(self, functions: Mapping[str, Any], traced: Mapping[str, Shape]) -> None:
        """Guards FunctionDefs, which must be all that any of them calls.

        XLA takes no callback, so a compiled function is only held to what is known beforehand.
        """
        compiled = xla_marks.compiled_functions(functions)
        for name, function in functions.items():
            _check_calls(function, functions)
            shapes = traced or _argument_shapes(function)
            edges = Edges(function.node_def, self._guards.definitions, shapes)
            if name in compiled:
                self._refuse_known(function.node_def, edges)
            else:
                self._protect(function.node_def, edges, in_function=True, name_op=not traced)

    def guard_uncompiled(
        self, functions: Mapping[str, Any], were_compiled: set[str], traced: Mapping[str, Shape]
    ) -> None:
        """Guards those of `were_compiled` that are now to run without XLA."""
        for name in were_compiled - xla_marks.compiled_functions(functions):
            nodes, shapes = functions[name].node_def, traced or _argument_shapes(functions[name])
            edges = Edges(nodes, self._guards.definitions, shapes)
            self._protect(nodes, edges, in_function=True, name_op=not traced)

    def guard_nodes(self, nodes: Any) -> None:
        """Guards the nodes of a GraphDef that is to run."""
        edges = Edges(nodes, self._guards.definitions, {})
        self._protect(nodes, edges, in_function=False, name_op=True)

    def check_known(self, nodes: Any) -> None:
        """Checks what is known beforehand of a graph that is only to be looked at.

        A shape function can abort too.
        """
        self._refuse_known(nodes, Edges(nodes, self._guards.definitions, {}))

    def _refuse_known(self, nodes: Any, edges: Edges) -> None:
        """Raises if a node's attrs, or its inputs that are known, break a condition."""
        for node, guard, shapes, values in guarded_nodes(self._guards, nodes, edges):
            with naming(node.op):
                _apply_known(guard, {}, {}, tuple(Kind))
                _apply_known(guard, shapes, values, (Kind.RULE, Kind.SINGLE))

    def _protect(self, nodes: Any, edges: Edges, *, in_function: bool, name_op: bool) -> None:
        """Adds to each node the cheapest guard that is enough for it.

        An error need not `name_op` if it is traced back to that op, as in our own functions.
        """
        for node, guard, shapes, values in list(guarded_nodes(self._guards, nodes, edges)):
            inputs, adder = data_inputs(node), GuardAdder(nodes, node, guard, in_function)
            if node.op in table.OVERWRITTEN:
                adder.copy_input(guard.inputs[table.OVERWRITTEN[node.op]][0])
            with naming(node.op):  # A kernel reads its attrs when it is made, even if unused.
                _apply_known(guard, {}, {}, tuple(Kind))
            try:
                left = _apply_known(guard, shapes, values, tuple(Kind))
            except Error:  # It is to fail only if it runs, as its branch may never be taken.
                adder.add_callback(self._token, name_op=name_op)
                continue
            singles = [check for check in left if check.condition.kind is Kind.SINGLE]
            others = (check for check in left if check.condition.kind is not Kind.SINGLE)
            if all(has_sane_sizes(check, inputs, values, edges) for check in others):
                adder.require_scalars(n for check in singles for n in check.measures)
            else:
                adder.add_callback(self._token, name_op=name_op)

    def _check_inputs(self, texts: Any, *given: Any) -> list[Any]:
        """Checks one node's inputs as a graph runs. This is the callback.

        It gets the serialized node and its label, the inputs' shapes, and then the values that the
        guard reads. It returns the shapes.
        """
        serialized, label = texts
        guard = self._guards.parse(serialized)
        shapes = list(given[: len(guard.types)])
        values = dict(zip(guard.reads, map(np.asarray, given[len(shapes) :]), strict=True))
        for n, value in values.items():  # A folded Shape is what was inferred, and may be wrong.
            shapes[n] = np.array(value.shape, np.int64)
        try:
            guard.check({n: tuple(shapes[n].tolist()) for n in guard.measures}, values)
        except Error as error:
            raise Refusal(f"{type(error).__name__}: {label.decode()}{error}") from None
        return [each.copy() for each in shapes]


@contextmanager
def naming(op: str) -> Iterator[None]:
    """Starts any error with the name of `op`, since a graph has many."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{op}: {error}") from None


def guarded_nodes(
    guards: Guards, nodes: Iterable[Any], edges: Edges
) -> Iterator[tuple[Any, Guard, Shapes, Values]]:
    """Yields each node that has conditions, with its guard and what is known of its inputs."""
    for node in nodes:
        if node.op in guards.definitions and table.conditions_in_graphs(node.op):
            guard, inputs = guards.in_graph(node), data_inputs(node)
            if len(inputs) == len(guard.types):  # TensorFlow refuses any other.
                # The traced shape of a variable's handle is not the variable's.
                tensors = (n for n in guard.measures if guard.types[n] != dtypes.resource._code)
                yield node, guard, edges.shapes(inputs, tensors), edges.values(inputs, guard.reads)


def _apply_known(
    guard: Guard, shapes: Shapes, values: Values, kinds: Container[Kind]
) -> list[Check]:
    """Makes the checks of these kinds for which enough is known, and returns the others."""
    left = []
    for check in guard.checks:
        known = shapes.keys() >= {*check.measures} and values.keys() >= {*check.reads}
        if known and check.condition.kind in kinds:
            guard.apply(check, shapes, values)
        else:
            left.append(check)
    return left


def has_sane_sizes(check: Check, inputs: list[str], values: Values, edges: Edges) -> bool:
    """Returns whether a check can be left out, since it only bounds sizes that are harmless.

    Those are modest constants, or come from real tensors.
    """
    if check.condition.per_element:
        shapes = edges.shapes(inputs, check.reads).values()
        return len(shapes) == len(check.reads) and sum(map(math.prod, shapes)) <= _MODEST_ELEMENTS
    constants = {n: values[n] for n in check.reads if n in values}
    return (
        check.condition.of_sizes
        and bool(check.reads)
        and growth(constants) < _MODEST_GROWTH
        and edges.follow_from_shapes(inputs[n] for n in check.reads if n not in values)
    )


def _check_calls(function: Any, functions: Mapping[str, Any]) -> None:
    """Refuses a call whose attrs promise the wrong number of results: too few would abort."""
    for node in function.node_def:
        callee = functions.get(node.attr["f"].func.name) if node.op in xla_marks.CALLS else None
        if callee is not None and "Tout" in node.attr:
            given, wanted = len(callee.signature.output_arg), len(node.attr["Tout"].list.type)
            if given != wanted:
                raise InvalidArgumentError(f"{node.op}: f gives {given} results, not {wanted}")


def _argument_shapes(function: Any) -> dict[str, Shape]:
    """Returns the shapes of a function's arguments, as TensorFlow's own tracing declares them."""
    return {
        arg.name: dims_of(shape)
        for number, arg in enumerate(function.signature.input_arg)
        if number in function.arg_attr and "_output_shapes" in function.arg_attr[number].attr
        for shape in function.arg_attr[number].attr["_output_shapes"].list.shape[:1]
    }
