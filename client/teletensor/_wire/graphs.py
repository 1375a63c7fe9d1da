"""The parts of a `Graph` message."""

from collections.abc import Iterable, Sequence

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.attrs import ShapeAttr, encode_attr, encode_shape
from teletensor._wire.dtypes import DType

Shape = tuple[int | None, ...] | None

CALL = "StatefulPartitionedCall"  # The op that runs the graph in its attr `f`.


def tensor_type(dtype: DType, shape: Shape) -> pb.TensorType:
    return pb.TensorType(dtype=dtype._code, shape=encode_shape(shape))


def placeholder_node(dtype: DType, shape: Shape) -> pb.Node:
    attrs = [encode_attr("dtype", dtype), encode_attr("shape", ShapeAttr(shape))]
    return pb.Node(op="Placeholder", attrs=attrs, outputs=[tensor_type(dtype, shape)])


def constant_node(array: codec.Array, dtype: DType) -> pb.Node:
    value = pb.Attr(name="value", tensors=[pb.TensorAttr(value=codec.encode_value(array, dtype))])
    outputs = [tensor_type(dtype, array.shape)]
    return pb.Node(op="Const", attrs=[encode_attr("dtype", dtype), value], outputs=outputs)


def constant_value(node: pb.Node) -> tuple[codec.Array, DType]:
    """The inverse of `constant_node`."""
    value = next(attr for attr in node.attrs if attr.name == "value").tensors[0].value
    dtype = dtypes.from_code(value.dtype)
    return codec.decode(value.data, dtype, value.shape), dtype


def one_op(
    inputs: Sequence[pb.Node],
    op: str,
    attrs: Iterable[pb.Attr],
    outputs: Sequence[pb.TensorType] = (),
) -> pb.Graph:
    """A graph of `inputs`, which have an output each, and an op that takes them in order."""
    first = len(inputs)
    node = pb.Node(op=op, attrs=attrs, inputs=range(first), outputs=outputs)
    return pb.Graph(nodes=[*inputs, node], results=range(first, first + len(outputs)))
