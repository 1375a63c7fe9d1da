"""Converts TensorFlow's graphs to ours: an imported GraphDef, or a traced gradient."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.attrs import split_kind
from teletensor._wire.errors import Error, InvalidArgumentError, UnimplementedError
from teletensor._wire.graphs import Shape, constant_node, placeholder_node, tensor_type
from teletensor_server.engine import private
from teletensor_server.engine.catalog import convert_attr
from teletensor_server.engine.engine import Engine

_MAX_FOLDED = 128  # Elements. A larger constant is cheaper to compute than to send.
_SHAPE_OPS: dict[str, Any] = {"Shape": list, "ShapeN": list, "Size": np.prod, "Rank": len}


def _dtype(tensor: Any) -> dtypes.DType:
    return dtypes.from_code(tensor.dtype.base_dtype.as_datatype_enum)


def _shape(tensor: Any) -> Shape:
    return None if tensor.shape.rank is None else tuple(tensor.shape.as_list())


def output_types(op: Any) -> list[pb.TensorType]:
    """Returns the dtype and the inferred shape of each output of a `tf.Operation`."""
    return [tensor_type(_dtype(each), _shape(each)) for each in op.outputs]


class _GraphWriter:
    """Builds our graph node by node. It knows tensors by name, since `==` on them is an op."""

    def __init__(self, engine: Engine) -> None:
        self.graph = pb.Graph()
        self.numbers: dict[str, int] = {}
        self._count = 0
        self._engine = engine

    def add(self, node: pb.Node, outputs: Sequence[Any]) -> None:
        """Appends `node`, whose values stand for TensorFlow's tensors `outputs`."""
        self.graph.nodes.append(node)
        for tensor in outputs:
            self.numbers[tensor.name] = self._count
            self._count += 1

    def node_for(self, op: Any, inputs: Sequence[Any]) -> pb.Node:
        """Converts a `tf.Operation`. Its `inputs` must have been added already."""
        definition = self._engine.catalog.definitions.get(op.type)
        if (
            definition is None
            or any("func" in attr.type for attr in definition.attr)
            or any(arg.is_ref for arg in definition.output_arg)
            or op.type in ("Switch", "Merge", "Enter")
        ):
            raise UnimplementedError(f"it has a {op.type} op ({op.name}), which is not supported")
        node = pb.Node(op=op.type, inputs=[self.numbers[each.name] for each in inputs])
        given = op.node_def.attr
        for attr in definition.attr:
            if attr.name in given:
                node.attrs.append(convert_attr(given[attr.name], *split_kind(attr.type)))
                node.attrs[-1].name = attr.name
        node.outputs.extend(output_types(op))
        return node


def from_graph_def(engine: Engine, serialized: bytes) -> pb.Graph:
    """Checks a serialized GraphDef against the op policy, and converts it."""
    with tf.Graph().as_default() as graph:
        try:
            graph_def = tf.compat.v1.GraphDef.FromString(serialized)
            engine.screen.check_graph_def(graph_def)
            tf.graph_util.import_graph_def(graph_def, name="")
        except Error:
            raise
        except Exception as error:
            raise InvalidArgumentError(
                f"not a GraphDef that TensorFlow can import: {error}"
            ) from None
    writer = _GraphWriter(engine)
    for op in graph.get_operations():
        node = writer.node_for(op, op.inputs)
        node.name = op.name
        writer.add(node, op.outputs)
    if not writer.graph.nodes:
        raise InvalidArgumentError("the GraphDef has no nodes")
    return writer.graph


def simplified(engine: Engine, arguments: Sequence[Any], results: Sequence[Any]) -> pb.Graph:
    """Returns a graph that computes `results` from `arguments`, which are symbolic tensors.

    Arithmetic on known shapes is done already, and ops that change nothing are left out. A result
    of None becomes the number -1.
    """
    ops = arguments[0].graph.get_operations()
    given = {each.name for each in arguments if each.op.type != "Const"}
    known: dict[str, Any] = {}  # The values of tensors that are constant, by name.
    aliases: dict[str, Any] = {}  # For the result of an op that changes nothing, its input.
    for op in ops:
        if not any(each.name in given for each in op.outputs):
            inputs = [aliases.get(each.name, each) for each in op.inputs]
            values = [known.get(each.name) for each in inputs]
            if folded := _fold(engine, op, inputs, values):
                known.update(zip((each.name for each in op.outputs), folded, strict=True))
            elif _changes_nothing(op, inputs, values):
                aliases[op.outputs[0].name] = inputs[0]

    results = [each if each is None else aliases.get(each.name, each) for each in results]
    needed = {each.name for each in results if each is not None}
    computed = set()
    for op in reversed(ops):
        if any(
            t.name in needed and t.name not in given and t.name not in known for t in op.outputs
        ):
            computed.add(op.name)
            needed |= {aliases.get(each.name, each).name for each in op.inputs}

    writer = _GraphWriter(engine)
    for each in arguments:
        writer.add(placeholder_node(_dtype(each), _shape(each)), [each])
    for op in ops:
        if op.name in computed:
            writer.add(writer.node_for(op, [aliases.get(t.name, t) for t in op.inputs]), op.outputs)
        for each in op.outputs:
            if each.name in needed and each.name not in writer.numbers:
                writer.add(constant_node(known[each.name], _dtype(each)), [each])
    writer.graph.results.extend(-1 if t is None else writer.numbers[t.name] for t in results)
    return writer.graph


def _fold(engine: Engine, op: Any, inputs: list[Any], values: list[Any]) -> list[Any] | None:
    """Returns the values of an op's outputs, if they are small and can be known now."""
    if op.type == "Const":
        return [tf.make_ndarray(op.get_attr("value"))]
    if op.type in _SHAPE_OPS and all(each.shape.is_fully_defined() for each in inputs):
        dtype = op.outputs[0].dtype.as_numpy_dtype
        return [np.array(_SHAPE_OPS[op.type](each.shape.as_list()), dtype) for each in inputs]
    small = all((each.shape.num_elements() or 0) <= _MAX_FOLDED for each in op.outputs)
    if (
        not (inputs and op.outputs and small)
        or op.op_def.is_stateful
        or any(v is None for v in values)
    ):
        return None
    names = [name for name in op.node_def.attr if not name.startswith("_")]
    attrs = tuple(part for name in names for part in (name, op.get_attr(name)))
    try:
        tensors = [private.make_tensor(np.asarray(value), engine.host) for value in values]
        outputs = engine.runtime.execute(engine.host, op.type, tensors, attrs, len(op.outputs))
        folded = [engine.elements(tensor, _dtype(tensor)) for tensor in outputs]
    except Exception:  # Then it runs with the rest, and fails there if it must.
        return None
    return folded if all(each.size <= _MAX_FOLDED for each in folded) else None


def _changes_nothing(op: Any, inputs: list[Any], values: list[Any]) -> bool:
    if op.type == "Sum" and values[1] is not None:
        return bool(values[1].size == 0)
    if op.type in ("Reshape", "BroadcastTo") and values[1] is not None:
        return bool(_shape(inputs[0]) == tuple(values[1].tolist()))
    return bool(op.type == "Identity")
