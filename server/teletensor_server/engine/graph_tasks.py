"""Does the work on graphs that needs TensorFlow, for clients, which have none.

The tasks are tracing an op's gradient, inferring its shapes, and converting to and from GraphDefs.
"""

import re
from functools import lru_cache
from typing import Any

import tensorflow as tf

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.attrs import decode_shape
from teletensor._wire.errors import (
    Error,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from teletensor._wire.protocol import MAX_MESSAGE_BYTES
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, explain
from teletensor_server.engine.functions import to_graph_def
from teletensor_server.engine.graph_reader import from_graph_def, output_types, simplified

# Their gradient functions take None for a missing gradient, and zeros would cost or mislead.
_TAKE_NONE = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCross", "FusedBatchNorm", "IdentityN")


def run_task(engine: Engine, task: pb.GraphTask) -> pb.Answer:
    """Does one task. If it fails, the answer holds the error."""
    try:
        if task.HasField("gradient"):
            return pb.Answer(graph=_gradient(engine, task.gradient.SerializeToString()))
        if task.HasField("infer_shapes"):
            return pb.Answer(graph=infer_shapes(engine, task.infer_shapes))
        if task.HasField("to_graph_def"):
            data = to_graph_def(engine, task.to_graph_def).SerializeToString()
            answer = pb.Answer(value=pb.Value(data=data))
        else:
            answer = pb.Answer(graph=from_graph_def(engine, task.from_graph_def))
        if answer.ByteSize() > MAX_MESSAGE_BYTES * 3 // 4:
            raise ResourceExhaustedError(f"the graph is too large: {answer.ByteSize()} bytes")
        return answer
    except Exception as error:
        return pb.Answer(value=pb.Value(error=explain(error)))


def _last_op(engine: Engine, graph: pb.Graph) -> Any:
    """Imports `graph` into TensorFlow, and returns the `tf.Operation` of its last node."""
    graph_def = to_graph_def(engine, graph)
    engine.screen.check_graph_def(graph_def)
    with tf.Graph().as_default() as imported:
        tf.graph_util.import_graph_def(graph_def, name="")
    return imported.get_operation_by_name(f"unnamed/{len(graph.nodes) - 1}")


def infer_shapes(engine: Engine, graph: pb.Graph) -> pb.Graph:
    """Returns a graph of one node, with the output types that `graph`'s last node will have."""
    try:
        op = _last_op(engine, graph)
    except ValueError as error:
        reason = re.sub(r" for '\{\{node .*\)'", "", str(error))
        raise InvalidArgumentError(f"{graph.nodes[-1].op}: {reason}") from None
    return pb.Graph(nodes=[pb.Node(op=op.type, outputs=output_types(op))])


@lru_cache(maxsize=2048)
def _gradient(engine: Engine, request: bytes) -> pb.Graph:
    """Returns the graph of an op's gradient, for a serialized `GradientTask`."""
    task = pb.GradientTask.FromString(request)
    node = task.forward.nodes[-1]
    try:
        function = private.gradient_function(node.op)
    except LookupError:
        raise NotFoundError(
            f"{node.op} has no gradient; give it one with register_gradient"
        ) from None
    if function is None:
        return pb.Graph(results=[-1] * len(node.inputs))
    try:
        op = _last_op(engine, task.forward)
        with op.graph.as_default():
            arguments, results = _trace_gradient(function, op, task)
        return simplified(engine, arguments, results)
    except Exception as error:
        problem = type(error) if isinstance(error, Error) else InvalidArgumentError
        raise problem(f"cannot differentiate {node.op}: {error}") from None


def _trace_gradient(function: Any, op: Any, task: pb.GradientTask) -> tuple[list[Any], list[Any]]:
    """Calls TensorFlow's gradient function for `op`, and returns the arguments and the results.

    The arguments are the op's inputs, its outputs, and the gradients of those that have one.
    """
    arguments, incoming = [*op.inputs, *op.outputs], []
    types = task.forward.nodes[-1].outputs
    for output, known, present in zip(op.outputs, types, task.present, strict=True):
        output.set_shape(decode_shape(known.shape))
        if present:
            arguments.append(tf.compat.v1.placeholder(output.dtype, output.shape))
            incoming.append(arguments[-1])
        else:
            is_inexact = output.dtype.is_floating or output.dtype.is_complex
            needs_zeros = is_inexact and not op.type.startswith(_TAKE_NONE)
            incoming.append(tf.zeros_like(output) if needs_zeros else None)
    op.skip_input_indices = {index for index, wanted in enumerate(task.wanted) if not wanted}
    results = function(op, *incoming)
    results = list(results) if isinstance(results, list | tuple) else [results]
    results += [None] * (len(op.inputs) - len(results))
    # Converting makes IndexedSlices dense.
    return arguments, [
        tf.convert_to_tensor(each) if wanted and each is not None else None
        for each, wanted in zip(results, task.wanted, strict=True)
    ]
