"""Adds nodes beside one node of a function, with the attrs that follow from their inputs."""

from typing import Any, NamedTuple

import tensorflow as tf

from teletensor_server.engine.nodes import Builder, control_inputs, data_inputs, outputs_of

ON_CPU = "/device:CPU:0"


class Edge(NamedTuple):
    """A value in a function."""

    name: str
    dtype: Any


class Writer:
    """Adds nodes for `node`. They are named after it, so an error is traced to its line."""

    def __init__(self, definitions: Any, function: Any, node: Any) -> None:
        self.node = node
        self._definitions, self._function = definitions, function
        self._builder = Builder(f"{node.name}/gpu{len(function.node_def)}")
        self.earlier = control_inputs(node)  # What a read of its variables has to wait for.

    def input(self, position: int) -> Edge:
        """Returns an input of the node, all of whose inputs must be single tensors."""
        argument = self._definitions[self.node.op].input_arg[position]
        code = argument.type or self.node.attr[argument.type_attr].type
        return Edge(data_inputs(self.node)[position], tf.as_dtype(code))

    def add(self, op: str, *inputs: Edge, after: list[str] | None = None, **attrs: Any) -> Any:
        """Adds a node that waits for the control edges `after`, and returns it."""
        definition = self._definitions[op]
        for argument, edge in zip(definition.input_arg, inputs, strict=False):
            if argument.type_attr:
                attrs[argument.type_attr] = edge.dtype
        edges = [*(each.name for each in inputs), *(after or ())]
        made = self._builder.add(self._function, op, edges, **attrs)
        for attr in definition.attr:
            if attr.name not in made.attr and attr.HasField("default_value"):
                made.attr[attr.name].CopyFrom(attr.default_value)
        return made

    def results(self, made: Any) -> list[Edge]:
        outputs = outputs_of(made, self._definitions[made.op])
        return [Edge(name, tf.as_dtype(code)) for name, code in outputs]

    def op(self, op: str, *inputs: Edge, **attrs: Any) -> Edge:
        """Adds a node, and returns its first result."""
        return self.results(self.add(op, *inputs, **attrs))[0]

    def constant(self, value: Any, dtype: Any = tf.int64) -> Edge:
        return Edge(
            self._builder.constant(self._function, value, dtype=dtype.as_numpy_dtype), dtype
        )

    def cast(self, x: Edge, dtype: Any) -> Edge:
        return x if x.dtype == dtype else self.op("Cast", x, DstT=dtype)

    def reshaped(self, x: Edge, *sizes: Edge | int) -> Edge:
        """Reshapes `x`. Each of `sizes` is a number, or a vector of int64."""
        parts = [each if isinstance(each, Edge) else self.constant([each]) for each in sizes]
        return self.op("Reshape", x, self.joined(*parts))

    def joined(self, *vectors: Edge) -> Edge:
        if len(vectors) == 1:
            return vectors[0]
        axis = self.constant(0, tf.int32)
        made = self.add("ConcatV2", *vectors, axis, N=len(vectors))
        made.attr["Tidx"].type = axis.dtype.as_datatype_enum
        return self.results(made)[0]

    def shape(self, x: Edge) -> Edge:
        """Returns the shape of a tensor or a variable, as int64."""
        if x.dtype == tf.resource:
            return self.op("VariableShape", x, after=self.earlier, out_type=tf.int64)
        return self.op("Shape", x, out_type=tf.int64)

    def cut(self, vector: Edge, start: Edge | int, stop: Edge | int) -> Edge:
        """Returns `vector[start:stop]`. A bound is a number, or an int64 vector of one element."""
        bounds = [x if isinstance(x, Edge) else self.constant([x]) for x in (start, stop, 1)]
        return self.op("StridedSlice", vector, *bounds)
