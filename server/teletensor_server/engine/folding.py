"""Folds the transposes in a traced function into the products that read them."""

from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import encode_attr

_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
_COMPLEX = (dtypes.complex64._code, dtypes.complex128._code)  # A batch's flags conjugate these.


def with_folded_transposes(original: pb.Graph) -> pb.Graph:
    """Returns the graph with each product reading a transpose's input, and a flag set instead.

    TensorFlow then leaves out a transpose that nothing else reads.
    """
    ops = {node.op for node in original.nodes}
    if "Transpose" not in ops or ops.isdisjoint(_FLAGS):
        return original
    graph = graphs.Rewriter()

    def replace(node: pb.Node, inputs: list[int]) -> list[int] | None:
        if node.op not in _FLAGS or len(inputs) != 2 or len(node.outputs) != 1:
            return None
        if node.op != "MatMul" and node.outputs[0].dtype in _COMPLEX:
            return None
        attrs = {attr.name: attr for attr in node.attrs}
        for position, flag in enumerate(_FLAGS[node.op]):
            maker = graph.makers[inputs[position]]
            if _swaps_last_axes(graph, maker):
                inputs[position] = maker.inputs[0]
                attrs[flag] = encode_attr(flag, not (flag in attrs and any(attrs[flag].bools)))
        folded = pb.Node(op=node.op, attrs=attrs.values(), outputs=node.outputs, site=node.site)
        return graph.add(folded, inputs)

    return graph.rewrite(original, replace)


def _swaps_last_axes(graph: graphs.Rewriter, node: pb.Node) -> bool:
    if node.op != "Transpose" or len(node.inputs) != 2:
        return False
    if not graphs.is_readable_constant(order := graph.makers[node.inputs[1]]):
        return False
    axes = graphs.constant_value(order)[0].ravel().tolist()
    rank = len(axes)
    return bool(axes == [*range(rank - 2), rank - 1, rank - 2])
