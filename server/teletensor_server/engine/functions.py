"""Converts our graphs to TensorFlow's FunctionDefs and GraphDefs."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import function_pb2, graph_pb2, tensor_pb2

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.attrs import (
    FunctionAttr,
    ShapeAttr,
    TensorAttr,
    decode_attr,
    decode_shape,
    split_kind,
)
from teletensor._wire.errors import InvalidArgumentError, NotFoundError
from teletensor._wire.graphs import Shape
from teletensor_server.engine.catalog import SCALAR_FIELDS
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.nodes import outputs_of
from teletensor_server.engine.xla_marks import MUST_COMPILE

# These write over their first input even if it has other readers, so they are given a copy.
OVERWRITE_FIRST_INPUT = {"InplaceAdd", "InplaceSub", "InplaceUpdate"}

_numbers = itertools.count()  # Function names are global to the process.


class Origin(NamedTuple):
    """The op of a function's node, and the line of the user's program that traced it."""

    op: str
    site: pb.Site


def find_op(engine: Engine, op: str) -> Any:
    """Returns the OpDef of an op that the worker offers."""
    definition = engine.catalog.definitions.get(op)
    if definition is None:
        raise NotFoundError(f"TensorFlow {engine.version} has no op {op!r}")
    return definition


def read_attrs(definition: Any, given: Iterable[pb.Attr]) -> dict[str, Any]:
    """Decodes an op's attrs. It raises if one is unknown, or missing and has no default."""
    kinds = {attr.name: attr.type for attr in definition.attr}
    attrs = {}
    for attr in given:
        if attr.name not in kinds:
            raise InvalidArgumentError(f"has no attr {attr.name!r}")
        attrs[attr.name] = decode_attr(attr, kinds[attr.name])
    for attr in definition.attr:
        if attr.name not in attrs and not attr.HasField("default_value"):
            raise InvalidArgumentError(f"attr {attr.name!r} is missing")
    return attrs


class Library:
    """Collects the FunctionDefs of one graph: its own, and those in its nodes' attrs.

    `scope_name` takes an op and its `shared_name`, and gives the name to use. `rewrite` is applied
    to each graph before it is converted.
    """

    def __init__(
        self,
        engine: Engine,
        scope_name: Callable[[str, bytes], bytes] | None,
        rewrite: Callable[[pb.Graph], pb.Graph] | None = None,
    ) -> None:
        self.functions: list[function_pb2.FunctionDef] = []  # A callee comes before its caller.
        self.origins: dict[str, Origin] = {}  # By each node's name.
        self.shapes: list[bytes] = []  # What the graph declares of each value. Functions do not.
        self.edge_shapes: dict[str, Shape] = {}  # The same, by the names that its nodes use.
        # The same graph gets the same names for its nodes, so that XLA's work can be shared.
        self._node_numbers = itertools.count()
        self._engine = engine
        self._scope_name = scope_name
        self._rewrite = rewrite

    def define(self, graph: pb.Graph) -> str:
        """Adds `graph` as a function, and returns its name. Stateful ops keep their order."""
        graph = self._rewrite(graph) if self._rewrite else graph
        function = function_pb2.FunctionDef()
        signature = function.signature
        signature.name = f"teletensor_{next(_numbers)}"
        values: list[str] = []
        types: list[int] = []
        last_stateful = ""
        for node in graph.nodes:
            name = f"n{next(self._node_numbers)}"
            types += [output.dtype for output in node.outputs]
            self.shapes += [output.SerializeToString() for output in node.outputs]
            if node.op == "Placeholder":
                signature.input_arg.add(name=name, type=node.outputs[0].dtype)
                values.append(name)
                continue
            inputs = [values[index] for index in node.inputs]
            if node.op in OVERWRITE_FIRST_INPUT:
                copy = function.node_def.add(name=f"{name}_copy", op="DeepCopy", input=inputs[:1])
                copy.attr["T"].type = types[node.inputs[0]]
                inputs[0] = f"{copy.name}:y:0"
            made = function.node_def.add(name=name, op=node.op, input=inputs)
            definition = self.fill(made, node)
            values += (edge for edge, _ in outputs_of(made, definition))
            if len(values) != len(types):
                raise InvalidArgumentError(f"a {node.op} node has the wrong number of outputs")
            self.origins[name] = Origin(node.op, node.site)
            if definition.is_stateful:
                if last_stateful:
                    made.input.append(f"^{last_stateful}")
                last_stateful = name
        declared = (output for node in graph.nodes for output in node.outputs)
        for edge, output in zip(values, declared, strict=True):
            self.edge_shapes[edge] = (
                decode_shape(output.shape) if output.HasField("shape") else None
            )
        for position, index in enumerate(graph.results):
            signature.output_arg.add(name=f"result{position}", type=types[index])
            function.ret[f"result{position}"] = values[index]
        if last_stateful:
            signature.is_stateful = True
            signature.control_output.append("effects")
            function.control_ret["effects"] = last_stateful
        if graph.compile:
            function.attr[MUST_COMPILE].b = True
        self.functions.append(function)
        return str(signature.name)

    def fill(self, made: Any, node: pb.Node) -> Any:
        """Gives the NodeDef `made` the attrs of `node`, and returns its op's definition."""
        definition = find_op(self._engine, node.op)
        attrs = read_attrs(definition, node.attrs)
        for attr in definition.attr:
            if attr.name == "shared_name" and self._scope_name is not None:
                attrs[attr.name] = self._scope_name(node.op, attrs.get(attr.name, b""))
            if attr.name in attrs:
                self._set_attr(made.attr[attr.name], attr.type, attrs[attr.name])
            else:
                made.attr[attr.name].CopyFrom(attr.default_value)
        return definition

    def _set_attr(self, target: Any, kind: str, value: Any) -> None:
        kind, is_list = split_kind(kind)
        field = SCALAR_FIELDS.get(kind, kind)
        if is_list:
            target.list.SetInParent()
            getattr(target.list, field).extend(map(self._graph_form, value))
        elif kind in ("shape", "tensor", "func"):
            getattr(target, field).CopyFrom(self._graph_form(value))
        else:
            setattr(target, field, self._graph_form(value))

    def _graph_form(self, value: Any) -> Any:
        """Converts a decoded attr to what a NodeDef holds. A function is defined on the way."""
        match value:
            case dtypes.DType():
                return value._code
            case ShapeAttr(dims):
                return tf.TensorShape(dims).as_proto()
            case TensorAttr(message):
                return _tensor_proto(pb.TensorAttr.FromString(message))
            case FunctionAttr(message):
                return tf.compat.v1.NameAttrList(name=self.define(pb.Graph.FromString(message)))
        return value


def node_def(engine: Engine, signature: pb.Signature) -> Any:
    """Returns a NodeDef with the op and the attrs of `signature`."""
    made = tf.compat.v1.NodeDef(op=signature.op)
    Library(engine, scope_name=None).fill(made, pb.Node(op=signature.op, attrs=signature.attrs))
    return made


def to_graph_def(engine: Engine, graph: pb.Graph) -> graph_pb2.GraphDef:
    """Converts a graph to a GraphDef, with its functions in the library."""
    library, result = Library(engine, scope_name=None), graph_pb2.GraphDef()
    result.versions.producer = tf.version.GRAPH_DEF_VERSION
    values: list[str] = []
    for number, node in enumerate(graph.nodes):
        name = node.name or f"unnamed/{number}"
        made = result.node.add(name=name, op=node.op, input=[values[i] for i in node.inputs])
        library.fill(made, node)
        values += [f"{name}:{index}" if index else name for index in range(len(node.outputs))]
    result.library.function.extend(library.functions)
    return result


def _tensor_proto(attr: pb.TensorAttr) -> Any:
    if attr.HasField("proto"):
        return tensor_pb2.TensorProto.FromString(attr.proto)
    if attr.HasField("text"):
        return text_format.Parse(attr.text, tensor_pb2.TensorProto())
    dtype = dtypes.from_code(attr.value.dtype)
    array = codec.decode(attr.value.data, dtype, attr.value.shape)
    proto = tensor_pb2.TensorProto(
        dtype=dtype._code, tensor_shape=tf.TensorShape(array.shape).as_proto()
    )
    if dtype is dtypes.string:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = attr.value.data
    return proto
