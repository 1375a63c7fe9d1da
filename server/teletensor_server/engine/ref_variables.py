"""Turns TensorFlow 1's reference variables into resource variables, which can be freed."""

from collections.abc import Mapping
from typing import Any

from tensorflow.core.framework import variable_pb2

from teletensor._wire.errors import UnimplementedError
from teletensor._wire.summary import printable
from teletensor_server.engine.nodes import control_inputs, data_inputs, node_of

COLLECTIONS = ("variables", "trainable_variables", "local_variables")
_UPDATES = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
}
_PASSING_ON = {"RefEnter", "RefExit", "RefIdentity", "RefMerge", "RefNextIteration", "RefSwitch"}


def convert(meta_graph: Any, definitions: Mapping[str, Any]) -> None:
    """Every node keeps its name and its value, so signatures and the saver need no change."""
    nodes = meta_graph.graph_def.node
    originals = list(nodes)
    handles = {
        n.name: _add_handle(nodes, n) for n in originals if n.op in ("Variable", "VariableV2")
    }
    if not handles:
        return
    for node in originals:
        target = handles.get(node_of(next(iter(data_inputs(node)), "")))
        if node.name in handles:
            _become_read(node, handles[node.name], control_inputs(node))
        elif target is not None and node.op == "IsVariableInitialized":
            node.op, node.input[0] = "VarIsInitializedOp", target.name
            node.ClearField("attr")
        else:
            updates = target is not None and node.op in _UPDATES
            _read_inputs(nodes, node, handles, first=int(updates))
            if target is not None and updates:
                _split_update(nodes, node, target)
            elif node.op in _PASSING_ON:
                node.op = node.op.removeprefix("Ref")
    _check_none_left(originals, definitions)
    for key in meta_graph.collection_def.keys() & COLLECTIONS:
        listed = meta_graph.collection_def[key].bytes_list.value
        listed[:] = [_as_resource(each, handles) for each in listed]


def _add_handle(nodes: Any, variable: Any) -> Any:
    handle = nodes.add(name=f"{variable.name}/teletensor_handle", op="VarHandleOp")
    for name in ("dtype", "shape"):
        handle.attr[name].CopyFrom(variable.attr[name])
    if variable.op == "Variable" and not variable.attr["shape"].shape.dim:
        handle.attr["shape"].shape.unknown_rank = True  # That op cannot tell this from a scalar.
    return handle


def _become_read(node: Any, handle: Any, after: list[str]) -> None:
    node.op, node.input[:] = "ReadVariableOp", [handle.name, *after]
    node.ClearField("attr")
    node.attr["dtype"].CopyFrom(handle.attr["dtype"])


def _read_inputs(nodes: Any, node: Any, handles: Mapping[str, Any], first: int) -> None:
    """A reference is read when its user runs, so each read waits for what that waits for."""
    for position, edge in list(enumerate(data_inputs(node)))[first:]:
        if (handle := handles.get(node_of(edge))) is not None:
            read = nodes.add(name=f"{node.name}/teletensor_read{position}")
            _become_read(read, handle, control_inputs(node))
            node.input[position] = read.name


def _split_update(nodes: Any, node: Any, handle: Any) -> None:
    update = nodes.add(name=f"{node.name}/teletensor_update", op=_UPDATES[node.op])
    update.input[:] = [handle.name, *node.input[1:]]
    update.attr["dtype"].CopyFrom(handle.attr["dtype"])
    _become_read(node, handle, [f"^{update.name}"])


def _check_none_left(nodes: list[Any], definitions: Mapping[str, Any]) -> None:
    for node in nodes:
        arguments = definitions[node.op].input_arg if node.op in definitions else ()
        # A reference of fixed type is the name of an old table or queue, and no variable.
        if any(each.is_ref and each.type_attr for each in arguments):
            raise UnimplementedError(
                f"its node {printable(node.name)} ({node.op}) needs a reference variable of "
                "TensorFlow 1. Export it with resource variables, or freeze them into constants"
            )


def _as_resource(serialized: bytes, handles: Mapping[str, Any]) -> bytes:
    about = variable_pb2.VariableDef.FromString(serialized)
    if (handle := handles.get(node_of(about.variable_name))) is not None:
        about.snapshot_name, about.variable_name = about.variable_name, f"{handle.name}:0"
        about.is_resource = True
    return bytes(about.SerializeToString())
