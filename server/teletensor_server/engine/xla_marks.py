"""Reads and removes the attrs, or *marks*, by which a graph asks for XLA."""

from collections.abc import Iterable, Mapping
from typing import Any

from teletensor_server.engine.nodes import called_by

MUST_COMPILE = "_XlaMustCompile"
# Ops that run their functions as a part of their own run, and how many of their first inputs they
# keep for themselves. Any other, such as a dataset, may run a function later on another thread.
CALLS = {"PartitionedCall": 0, "StatefulPartitionedCall": 0}
LOOPS = {"While": 0, "StatelessWhile": 0}
CONTROL = CALLS | LOOPS | dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), 1)
# They ask for TensorFlow to choose what to compile, which would be out of the worker's sight.
_CLUSTERING = ("_XlaCompile", "_xla_compile_id")
# XLA pads their results to the largest size possible, and many of its ops then take the padding for
# data: `x[mask][-1]`, a roll of it and a second mask all give wrong values, with no error.
_SIZED_BY_VALUES = {"Where", "Unique", "UniqueV2", "DynamicPartition"}


def is_marked(node_or_function: Any) -> bool:
    """Returns whether a NodeDef or a FunctionDef asks to be compiled."""
    attrs = node_or_function.attr
    return MUST_COMPILE in attrs and bool(attrs[MUST_COMPILE].b)


def is_call(functions: Mapping[str, Any], node: Any) -> bool:
    """Returns whether a node is a plain call of a function, and no branch or loop."""
    return node.op in CALLS or node.op in functions


def compiled_functions(functions: Mapping[str, Any]) -> set[str]:
    """Returns the names of all the functions that XLA may be given, with those that they call."""
    marked = {name for name, function in functions.items() if is_marked(function)}
    entering = [
        node
        for name, function in functions.items()
        for node in function.node_def
        if name in marked or is_marked(node)
    ]
    return marked | called_by(functions, entering)


def has_size_from_values(functions: Mapping[str, Any]) -> bool:
    """Returns whether XLA would be given an op whose result's size depends on values."""
    compiled = (functions[name] for name in compiled_functions(functions))
    return any(node.op in _SIZED_BY_VALUES for each in compiled for node in each.node_def)


def unmark(functions: Iterable[Any]) -> bool:
    """Makes `functions` run without XLA. Returns whether that changed anything."""
    holders = [each for function in functions for each in (function, *function.node_def)]
    return _remove(holders, (MUST_COMPILE, *_CLUSTERING))


def unmark_unwatched(functions: Mapping[str, Any], nodes: Iterable[Any] = ()) -> bool:
    """Leaves XLA only where it runs within a call, since its programs are dropped between calls.

    `nodes` are those of a graph that uses `functions`. Returns whether it changed anything.
    """
    nodes = [*nodes, *(node for function in functions.values() for node in function.node_def)]
    deferring = [node for node in nodes if node.op not in CONTROL and node.op not in functions]
    changes = (
        unmark(functions[name] for name in called_by(functions, deferring)),
        _remove([node for node in nodes if not is_call(functions, node)], [MUST_COMPILE]),
        _remove([*functions.values(), *nodes], _CLUSTERING),
    )
    return any(changes)


def _remove(holders: Iterable[Any], names: Iterable[str]) -> bool:
    found = [(each, name) for each in holders for name in names if name in each.attr]
    for holder, name in found:
        del holder.attr[name]
    return bool(found)
