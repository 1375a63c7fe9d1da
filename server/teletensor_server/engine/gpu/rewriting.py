"""Changes a function so that it runs on a GPU, and gives what it would on a CPU."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from teletensor._wire.graphs import Shape
from teletensor_server.engine import private, xla_marks
from teletensor_server.engine.gpu.checks import add_checks, needs_checks
from teletensor_server.engine.gpu.placing import Site, has_kernel, site_of, variable_dtype
from teletensor_server.engine.gpu.writer import ON_CPU, Edge, Writer
from teletensor_server.engine.nodes import callees_of, data_inputs, redirect

LONGEST_INT32 = (1 << 31) - 1
_INT32, _INT64 = tf.int32.as_datatype_enum, tf.int64.as_datatype_enum
# The attr that gives the dtype of an op's axis, and which input that is.
_AXES = dict.fromkeys(("ArgMax", "ArgMin"), ("Tidx", 1))


class Fallbacks(NamedTuple):
    """What a GPU leaves to the CPU, of an op or a function."""

    ops: frozenset[str] = frozenset()
    # It copies a variable to the host and back, so another client's update could be lost between.
    moves_variables: bool = False


def needs_rewriting(node: Any, definitions: Mapping[str, Any]) -> bool:
    """Whether an eager op has to run as a function, so that `rewrite` can change it."""
    site = site_of(node, definitions)
    if site is Site.CPU:
        return _narrowed(node) is not None
    return site is Site.CPU_WITH_VARIABLES or (site is Site.GPU and needs_checks(node))


def fallbacks_of(
    functions: Mapping[str, Any], root: str, definitions: Mapping[str, Any]
) -> Fallbacks:
    """Finds what of the function `root` would run on the CPU, if XLA did not compile it."""
    sites = [
        (node.op, site_of(_narrowed(node) or node, definitions))
        for _, node in _nodes_of(functions, root)
        if node.op not in functions and node.op != "Const"
    ]
    return Fallbacks(
        frozenset(op for op, site in sites if site in (Site.CPU, Site.CPU_WITH_VARIABLES)),
        any(site is Site.CPU_WITH_VARIABLES for _, site in sites),
    )


def rewrite(
    functions: Mapping[str, Any],
    root: str,
    definitions: Mapping[str, Any],
    shapes: Mapping[str, Shape],
) -> None:
    """Changes the function `root`, and those that it runs. `shapes` are what is known, by edge."""
    compiled = xla_marks.compiled_functions(functions)
    for name, node in list(_nodes_of(functions, root)):
        if xla_marks.is_call(functions, node):
            continue
        function = functions[name]
        writer = Writer(definitions, function, node)
        if name in compiled:
            add_checks(writer, is_compiled=True)
        elif node.op in xla_marks.CONTROL:
            # As one node it runs on one device. As plain nodes, each can be placed by itself.
            node.attr["_lower_using_switch_merge"].b = True
        else:
            if site_of(node, definitions) is Site.CPU:
                _narrow(writer, function, shapes)
            site = site_of(node, definitions)
            if site is Site.GPU:
                add_checks(writer, is_compiled=False)
            elif site is Site.CPU_WITH_VARIABLES:
                _move_variables(writer, function, definitions[node.op])
            else:
                node.device = ON_CPU


def _nodes_of(functions: Mapping[str, Any], root: str) -> Iterator[tuple[str, Any]]:
    """Yields the nodes that a call of `root` runs itself, each with its function's name.

    A dataset's functions are not among them: they run on the CPU with their dataset.
    """
    seen, waiting = {root}, [root]
    while waiting:
        for node in functions[name := waiting.pop()].node_def:
            yield name, node
            if node.op in xla_marks.CONTROL or node.op in functions:
                callees = set(callees_of(functions, node)) - seen
                seen |= callees
                waiting += callees


def _narrowed(node: Any) -> Any:
    """Returns the node with int32 in place of an int64, if only that has a GPU kernel."""
    attr = "index_type" if node.op == "TopKV2" else _AXES.get(node.op, ("",))[0]
    if attr not in node.attr or node.attr[attr].type != _INT64 or has_kernel(node):
        return None
    copy = type(node).FromString(node.SerializeToString())
    copy.attr[attr].type = _INT32
    return copy if has_kernel(copy) else None


def _narrow(writer: Writer, function: Any, shapes: Mapping[str, Shape]) -> None:
    """Does to a node what `_narrowed` shows, with casts so that its neighbours see no change."""
    node = writer.node
    if _narrowed(node) is None:
        return
    if node.op in _AXES:
        attr, position = _AXES[node.op]
        node.input[position] = writer.cast(writer.input(position), tf.int32).name
        node.attr[attr].type = _INT32
    elif max(filter(None, shapes.get(node.input[0]) or ()), default=0) <= LONGEST_INT32:
        node.attr["index_type"].type = _INT32  # The kernel refuses rows that are too long for it.
        readers, indices = list(function.node_def), writer.results(node)[1]
        redirect(function, readers, indices.name, writer.cast(indices, tf.int64).name)


def _move_variables(writer: Writer, function: Any, definition: Any) -> None:
    """Has a node work on the CPU, on copies of its variables, which are then written back."""
    node, followers = writer.node, list(function.node_def)
    dtype, node.device = tf.as_dtype(variable_dtype(node)), ON_CPU
    copies: dict[Edge, Edge] = {}
    for position, argument in enumerate(definition.input_arg):
        if argument.type != tf.resource.as_datatype_enum:
            continue
        variable = Edge(data_inputs(node)[position], tf.resource)
        if variable not in copies:
            made = writer.add(
                "VarHandleOp", dtype=dtype, shared_name=private.ANONYMOUS_NAME.decode()
            )
            made.device, made.attr["shape"].shape.unknown_rank = ON_CPU, True
            (copies[variable],) = writer.results(made)
            value = writer.op("ReadVariableOp", variable, after=writer.earlier, dtype=dtype)
            node.input.append("^" + writer.add("AssignVariableOp", copies[variable], value).name)
        node.input[position] = copies[variable].name
    if "Gather" in node.op:  # It only reads.
        return
    ended, stores = f"^{node.name}", []
    for variable, copy in copies.items():
        value = writer.op("ReadVariableOp", copy, after=[ended], dtype=dtype)
        stores.append("^" + writer.add("AssignVariableOp", variable, value).name)
    stored = writer.add("NoOp", after=stores).name
    for follower in followers:
        follower.input[:] = [f"^{stored}" if edge == ended else edge for edge in follower.input]
    for key in [key for key, target in function.control_ret.items() if target == node.name]:
        function.control_ret[key] = stored
