"""Turns TensorFlow 1's reference variables into resource variables, which can be freed.

A reference starts at a variable's node, and flows through control flow and through updates, which
give it out again. Each such node, a carrier, keeps its name and carries a handle instead. Any other
node that took a reference gets a read of that handle.

TensorFlow 1 does not copy a variable to read it: `Identity`, `Switch` and `Enter` give the
variable's own memory, and an op sees what that holds when it runs. So where a signature updates a
variable, those ops are carriers too, and each read waits until its user is ready to run.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import variable_pb2

from teletensor._wire.errors import UnimplementedError
from teletensor._wire.summary import printable
from teletensor_server.engine.meta_graphs import tensor_names
from teletensor_server.engine.nodes import control_inputs, data_inputs, node_of

COLLECTIONS = ("variables", "trainable_variables", "local_variables")

_VARIABLES = {"Variable", "VariableV2"}
_PASSING_ON = {"RefEnter", "RefExit", "RefIdentity", "RefMerge", "RefNextIteration", "RefSwitch"}
_SHARING_MEMORY = {"Enter", "Identity", "Switch"}
# The other ops that take a reference have a twin whose name starts with "Resource".
_TWINS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
}
_RESOURCE = tf.resource.as_datatype_enum


def convert(meta_graph: Any, definitions: Mapping[str, Any], served: Container[str]) -> None:
    """Converts the variables of a MetaGraphDef in place, with its signatures and collections.

    Args:
        definitions: Each op's OpDef, by name.
        served: The names of the nodes that a signature may run.
    """
    converter = _Converter(meta_graph, definitions, served)
    converter.rewrite_nodes()
    if not converter.dtypes:
        return
    for signature in meta_graph.signature_def.values():
        converter.rewrite_outputs(signature)
    for key in meta_graph.collection_def.keys() & COLLECTIONS:
        listed = meta_graph.collection_def[key].bytes_list.value
        listed[:] = map(converter.as_resource_variable, list(listed))


class _Converter:
    """Rewrites the nodes of one graph so that they carry handles in place of references."""

    def __init__(
        self, meta_graph: Any, definitions: Mapping[str, Any], served: Container[str]
    ) -> None:
        """Finds the carriers, and changes nothing yet."""
        self._nodes = meta_graph.graph_def.node
        self._definitions = definitions
        self._ops = {node.name: node.op for node in self._nodes}
        self._users: dict[str, list[tuple[Any, int]]] = defaultdict(list)  # With which input.
        for node in self._nodes:
            for position, edge in enumerate(data_inputs(node)):
                if self._could_be_reference(edge):
                    self._users[node_of(edge)].append((node, position))
        # A signature's input replaces its node, which therefore cannot be a carrier.
        self._fed = {
            node_of(place.get())
            for signature in meta_graph.signature_def.values()
            for info in signature.inputs.values()
            for place in tensor_names(info)
        }
        self.dtypes: dict[str, int] = {}  # Of each carrier's variable.
        self._changing: set[str] = set()  # The carriers of variables that a signature updates.
        self._reshaped: set[str] = set()  # The variables to which one may give another shape.
        for node in self._nodes:
            if node.op in _VARIABLES:
                self._follow_variable(node, served)

    def _follow_variable(self, variable: Any, served: Container[str]) -> None:
        """Records a variable's carriers, and whether a signature updates or reshapes it."""
        carriers = self._carriers_of(variable, _PASSING_ON)
        updates = [
            user
            for name in carriers
            for user, position in self._users[name]
            if user.name in served and position in self._references_of(user) and self._twin(user)
        ]
        if any(each.op != "IsVariableInitialized" for each in updates):
            carriers = self._carriers_of(variable, _PASSING_ON | _SHARING_MEMORY)
            self._changing |= carriers
        if any(each.op == "Assign" and not _keeps_shape(each) for each in updates):
            self._reshaped.add(variable.name)
        self.dtypes |= dict.fromkeys(carriers, variable.attr["dtype"].type)

    def _carriers_of(self, variable: Any, passing_on: Container[str]) -> set[str]:
        """Returns the names of the nodes that a reference reaches through `passing_on`."""
        found, waiting = {variable.name}, [variable.name]
        while waiting:
            for user, position in self._users[waiting.pop()]:
                if user.name in found or user.name in self._fed or self._feeds_loop_value(user):
                    continue
                passes = user.op in passing_on or self._gives_reference_back(user)
                if passes and (position == 0 or user.op == "RefMerge"):
                    found.add(user.name)
                    waiting.append(user.name)
        return found

    def _feeds_loop_value(self, node: Any) -> bool:
        """Returns whether a node feeds a loop's plain Merge.

        Such a node must give a value, as no read may come between it and the merge.
        """
        return node.op in ("Enter", "RefEnter", "RefNextIteration") and any(
            user.op == "Merge" for user, _ in self._users[node.name]
        )

    def _could_be_reference(self, edge: str) -> bool:
        """Rules out the second output of a merge, which only tells which input it took."""
        return not (edge.endswith(":1") and self._ops.get(node_of(edge)) == "RefMerge")

    def _is_handle(self, edge: str) -> bool:
        return node_of(edge) in self.dtypes and self._could_be_reference(edge)

    def _references_of(self, node: Any) -> list[int]:
        """Returns the positions of a node's inputs that must be variables.

        A reference of a fixed type is a table or a queue, and does not count.
        """
        if node.op == "RefMerge":
            return list(range(len(data_inputs(node))))
        arguments = self._definitions[node.op].input_arg if node.op in self._definitions else ()
        return [number for number, each in enumerate(arguments) if each.is_ref and each.type_attr]

    def _twin(self, node: Any) -> Any:
        """Returns the OpDef of the op that does the same to a resource variable, or None."""
        name = _TWINS.get(node.op, f"Resource{node.op}")
        return self._definitions.get(name) if self._references_of(node) else None

    def _gives_reference_back(self, node: Any) -> bool:
        return self._twin(node) is not None and self._definitions[node.op].output_arg[0].is_ref

    def rewrite_nodes(self) -> None:
        """Makes each carrier carry a handle, and gives every other user a read of it."""
        for node in list(self._nodes):
            if node.op in _PASSING_ON and node.name not in self.dtypes:
                node.op = node.op.removeprefix("Ref")
            inputs = data_inputs(node)
            references = self._references_of(node)
            twin = self._twin(node)
            if references and not (
                (twin is not None or node.op in _PASSING_ON)
                and all(n < len(inputs) and self._is_handle(inputs[n]) for n in references)
            ):
                raise UnimplementedError(
                    f"its node {printable(node.name)} ({node.op}) uses a reference of TensorFlow 1 "
                    "in a way that resource variables cannot. Export it with resource variables, "
                    "or freeze them into constants"
                )
            carries = node.name in self.dtypes
            self._read_inputs(node, skip=references or ([0] if carries else []))
            if node.op in _VARIABLES:
                self._become_handle(node)
            elif twin is not None:
                self._become_twin(node, twin)
            elif carries:
                node.op = node.op.removeprefix("Ref")
                node.attr["T"].type = _RESOURCE
                node.attr.pop("_output_shapes", None)

    def _read_inputs(self, node: Any, skip: Container[int]) -> None:
        """Gives `node` a read in place of each handle among its inputs, but for those in `skip`."""
        inputs, controls = data_inputs(node), control_inputs(node)
        for position, edge in enumerate(inputs):
            if position in skip or not self._is_handle(edge):
                continue
            after = [] if node.op == "Merge" else controls  # A merge needs only one of its inputs.
            if node.op != "Merge" and node_of(edge) in self._changing:
                after = after + inputs
            node.input[position] = self._read(f"{node.name}/teletensor_read{position}", edge, after)

    def _read(self, name: str, handle: str, after: Iterable[str] = ()) -> str:
        """Adds a node that reads `handle` once the nodes of the edges `after` have run."""
        waits = sorted({node_of(edge) for edge in after} - {node_of(handle)})
        inputs = [handle, *(f"^{each}" for each in waits)]
        read = self._nodes.add(name=name, op="ReadVariableOp", input=inputs)
        read.attr["dtype"].type = self.dtypes[node_of(handle)]
        return name

    def _become_handle(self, node: Any) -> None:
        """Turns a variable's node into a VarHandleOp."""
        shape = node.attr["shape"].shape
        # The oldest op cannot tell a scalar from an unknown shape.
        if node.name in self._reshaped or (node.op == "Variable" and not shape.dim):
            shape.Clear()
            shape.unknown_rank = True
        node.op = "VarHandleOp"
        for name in set(node.attr) - {"dtype", "shape"}:
            del node.attr[name]

    def _become_twin(self, node: Any, twin: Any) -> None:
        """Turns a node into its twin.

        Updates of resource variables have no output, so a second node passes the handle on.
        """
        attrs = {name: node.attr[name] for name in node.attr}
        if "T" in attrs:
            attrs["dtype"] = attrs["T"]
        if node.op == "Assign":
            attrs["validate_shape"] = tf.compat.v1.AttrValue(b=_keeps_shape(node))
        attrs = {each.name: attrs[each.name] for each in twin.attr if each.name in attrs}
        made = tf.compat.v1.NodeDef(name=node.name, op=twin.name, input=node.input, attr=attrs)
        if self._gives_reference_back(node):
            made.name += "/teletensor_update"
            self._nodes.append(made)
            inputs = [node.input[0], f"^{made.name}"]
            made = tf.compat.v1.NodeDef(name=node.name, op="Identity", input=inputs)
            made.attr["T"].type = _RESOURCE
        node.CopyFrom(made)

    def rewrite_outputs(self, signature: Any) -> None:
        """Makes each output that is a variable give the value that the whole call leaves in it."""
        places = [place for info in signature.outputs.values() for place in tensor_names(info)]
        outputs = [place.get() for place in places]
        for place, edge in zip(places, outputs, strict=True):
            if ":" in edge and self._is_handle(edge):  # With no colon, it names an op to run.
                after = outputs if node_of(edge) in self._changing else ()
                name = f"{node_of(edge)}/teletensor_output{len(self._nodes)}"
                place.set(self._read(name, edge, after) + ":0")

    def as_resource_variable(self, serialized: bytes) -> bytes:
        """Rewrites the VariableDef from which the loader makes a variable's Python object."""
        about = variable_pb2.VariableDef.FromString(serialized)
        if self._ops.get(name := node_of(about.variable_name)) in _VARIABLES:
            about.snapshot_name = self._read(f"{name}/teletensor_value{len(self._nodes)}", name)
            about.snapshot_name += ":0"
            about.is_resource = True
        return bytes(about.SerializeToString())


def _keeps_shape(assign: Any) -> bool:
    return "validate_shape" not in assign.attr or bool(assign.attr["validate_shape"].b)
