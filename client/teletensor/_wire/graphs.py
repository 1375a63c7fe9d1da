"""Builds and rewrites `Graph` messages.

A graph is a list of nodes in the order in which they run. Their outputs are numbered from 0 in that
order, and a node's inputs and the graph's results are such numbers.
"""

from collections.abc import Callable, Iterable, Sequence

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.attrs import ShapeAttr, encode_attr, encode_shape
from teletensor._wire.dtypes import DType

Shape = tuple[int | None, ...] | None

CALL = "StatefulPartitionedCall"  # The op that runs the graph in its attr `f`.


def tensor_type(dtype: DType, shape: Shape) -> pb.TensorType:
    """Makes the message that describes one output of a node."""
    return pb.TensorType(dtype=dtype._code, shape=encode_shape(shape))


def placeholder_node(dtype: DType, shape: Shape) -> pb.Node:
    """Makes a node that stands for one of the graph's arguments."""
    attrs = [encode_attr("dtype", dtype), encode_attr("shape", ShapeAttr(shape))]
    return pb.Node(op="Placeholder", attrs=attrs, outputs=[tensor_type(dtype, shape)])


def constant_node(array: codec.Array, dtype: DType) -> pb.Node:
    """Makes a `Const` node that holds `array`."""
    value = pb.Attr(name="value", tensors=[pb.TensorAttr(value=codec.encode_value(array, dtype))])
    outputs = [tensor_type(dtype, array.shape)]
    return pb.Node(op="Const", attrs=[encode_attr("dtype", dtype), value], outputs=outputs)


def is_readable_constant(node: pb.Node) -> bool:
    """Whether it is a `Const` in our own encoding. An imported graph's are in TensorFlow's."""
    tensors = (each for attr in node.attrs for each in attr.tensors)
    return node.op == "Const" and all(each.HasField("value") for each in tensors)


def constant_value(node: pb.Node) -> tuple[codec.Array, DType]:
    """Returns the array that a readable `Const` node holds, and its dtype."""
    value = next(attr for attr in node.attrs if attr.name == "value").tensors[0].value
    dtype = dtypes.from_code(value.dtype)
    return codec.decode(value.data, dtype, value.shape), dtype


def one_op(
    inputs: Sequence[pb.Node],
    op: str,
    attrs: Iterable[pb.Attr],
    outputs: Sequence[pb.TensorType] = (),
) -> pb.Graph:
    """Makes a graph of `inputs`, which have an output each, and an op that takes them in order."""
    first = len(inputs)
    node = pb.Node(op=op, attrs=attrs, inputs=range(first), outputs=outputs)
    return pb.Graph(nodes=[*inputs, node], results=range(first, first + len(outputs)))


class Rewriter:
    """Builds a graph from another, node by node. Values go by their numbers in the new graph."""

    def __init__(self) -> None:
        self.graph = pb.Graph()
        self.types: list[pb.TensorType] = []
        self.makers: list[pb.Node] = []  # For each value, the node that gives it.

    def add(self, node: pb.Node, inputs: Sequence[int] = ()) -> list[int]:
        """Adds a copy of `node` that takes `inputs`, and returns its outputs."""
        self.graph.nodes.append(node)
        added = self.graph.nodes[-1]
        added.inputs[:] = inputs
        self.types += added.outputs
        self.makers += [added] * len(added.outputs)
        return list(range(len(self.types) - len(added.outputs), len(self.types)))

    def rewrite(
        self, graph: pb.Graph, replace: Callable[[pb.Node, list[int]], list[int] | None]
    ) -> pb.Graph:
        """Copies `graph`, letting `replace` put other nodes in the place of each.

        `replace` takes a node and its inputs. It adds nodes and returns the values that stand for
        the node's outputs, or returns None to keep the node.
        """
        numbers: list[int] = []  # For each value of the old graph, its number in the new.
        for node in graph.nodes:
            inputs = [numbers[each] for each in node.inputs]
            numbers += replace(node, inputs) or self.add(node, inputs)
        self.graph.results.extend(numbers[each] if each >= 0 else each for each in graph.results)
        self.graph.compile = graph.compile
        return self.graph
