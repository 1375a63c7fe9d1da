"""Finds what is known of the values in a graph before it runs."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from teletensor._wire.graphs import Shape
from teletensor_server.engine.nodes import data_inputs, node_of, outputs_of

# What these give is the size of a tensor that exists. A gradient keeps such sizes in the last two.
_MEASURING = {"Shape", "ShapeN", "Size", "Rank", "VariableShape", "TensorListElementShape"}
_MEASURING |= {"TensorListPopBack", "OptionalGetValue"}
_SAME_VALUE = {"Identity", "Enter"}


class Edges:
    """Looks up the edges of a function or a GraphDef. `traced` has the shapes from a trace."""

    def __init__(
        self, nodes: Iterable[Any], definitions: Mapping[str, Any], traced: Mapping[str, Shape]
    ) -> None:
        self._nodes = {node.name: node for node in nodes}
        self._definitions, self._traced = definitions, traced

    def node(self, edge: str) -> Any:
        """Returns the node that gives `edge`, or None for an argument."""
        return self._nodes.get(node_of(edge))

    def source(self, edge: str) -> str:
        """Returns the edge that `edge` is a mere copy of, or else `edge` itself."""
        for _ in self._nodes:  # A malformed graph could go round for ever.
            node = self._nodes.get(node_of(edge))
            if node is None or node.op not in _SAME_VALUE or not node.input:
                break
            edge = node.input[0]
        return edge

    def values(self, edges: Sequence[str], positions: Iterable[int]) -> dict[int, Any]:
        """Returns, by position, the values of those `edges` at `positions` that are constants."""
        found = {}
        for position in positions:
            node = self._nodes.get(node_of(self.source(edges[position])))
            if node is not None and node.op == "Const" and "value" in node.attr:
                with contextlib.suppress(TypeError, ValueError):  # TensorFlow will say why.
                    found[position] = np.asarray(tf.make_ndarray(node.attr["value"].tensor))
        return found

    def shapes(self, edges: Sequence[str], positions: Iterable[int]) -> dict[int, Any]:
        """Returns, by position, the shapes of those `edges` at `positions` that are fully known."""
        found = {position: self._shape(self.source(edges[position])) for position in positions}
        return {n: shape for n, shape in found.items() if shape is not None and None not in shape}

    def _shape(self, edge: str) -> Shape:
        node = self._nodes.get(node_of(edge))
        if node is not None and node.op == "Const" and "value" in node.attr:
            return dims_of(node.attr["value"].tensor.tensor_shape)
        if node is None or edge in self._traced:
            return self._traced.get(edge)
        if node.op == "Placeholder" and "shape" in node.attr:
            return dims_of(node.attr["shape"].shape)
        if "_output_shapes" in node.attr and node.op in self._definitions:
            names = (name for name, _ in outputs_of(node, self._definitions[node.op]))
            declared = zip(names, node.attr["_output_shapes"].list.shape, strict=False)
            return next((dims_of(shape) for name, shape in declared if name == edge), None)
        return None

    def follow_from_shapes(self, edges: Iterable[str]) -> bool:
        """Returns whether `edges` follow from only the sizes of tensors and small constants."""
        waiting, seen = list(map(node_of, edges)), set()
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            node = self._nodes.get(name)
            if node is not None and node.op == "Const":
                value = self.values([name], [0]).get(0)
                if value is None or value.dtype.kind not in "bif" or not _is_small(value):
                    return False
            elif node is None or not data_inputs(node):
                return False
            elif node.op not in _MEASURING:
                waiting += map(node_of, data_inputs(node))
        return True


def _is_small(value: Any) -> bool:
    return bool(np.all(np.abs(value.astype(np.float64)) <= 1 << 16))


def dims_of(proto: Any) -> Shape:
    """Converts a TensorShapeProto to a tuple, with None for what is unknown."""
    if proto.unknown_rank:
        return None
    return tuple(None if dim.size < 0 else dim.size for dim in proto.dim)
