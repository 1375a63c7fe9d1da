"""Finds the arguments of a function whose values, and not only shapes, XLA compiles into it."""

from collections.abc import Mapping
from typing import Any

from teletensor_server.engine.engine import Engine
from teletensor_server.engine.nodes import callees_of, data_inputs, node_of
from teletensor_server.engine.sizing import FACTOR_INPUTS, SHAPE_INPUTS
from teletensor_server.engine.xla_marks import CONTROL

# The names of the ops' inputs that decide a result's shape, which XLA has to know.
_DECIDING = SHAPE_INPUTS | FACTOR_INPUTS | {"begin", "end", "strides", "start", "limit", "delta"}
_DECIDING |= {"axis", "dim", "dimension", "perm", "reduction_indices", "size_splits", "split_dim"}
_IGNORE_VALUES = {"Shape", "ShapeN", "Size", "Rank"}


def constant_arguments(engine: Engine, functions: Mapping[str, Any], name: str) -> set[int]:
    """Returns the positions of the arguments whose values XLA compiles into the function `name`.

    It may name too many, which only makes the cache count more programs than there are.
    """
    return _search(engine, functions, name, {})


def _search(
    engine: Engine, functions: Mapping[str, Any], name: str, found: dict[str, set[int]]
) -> set[int]:
    """Follows each input that decides a shape back to the arguments. `found` is a memo."""
    if name in found:
        return found[name]
    function, waiting = functions[name], []
    found[name] = set()
    for node in function.node_def:
        inputs = data_inputs(node)
        for callee in callees_of(functions, node):
            given = inputs[CONTROL.get(node.op, 0) :]
            inner = _search(engine, functions, callee, found)
            waiting += [given[position] for position in inner if position < len(given)]
        if (definition := engine.catalog.registered.get(node.op)) is not None:
            # From the back, since a list of tensors comes before an axis.
            pairs = zip(definition.input_arg[::-1], inputs[::-1], strict=False)
            waiting += [edge for arg, edge in pairs if arg.name in _DECIDING]
    nodes = {node.name: node for node in function.node_def}
    needed = set()
    while waiting:
        if (source := node_of(waiting.pop())) not in needed:
            needed.add(source)
            if source in nodes and nodes[source].op not in _IGNORE_VALUES:
                waiting += data_inputs(nodes[source])
    arguments = enumerate(function.signature.input_arg)
    found[name] = {position for position, each in arguments if each.name in needed}
    return found[name]
