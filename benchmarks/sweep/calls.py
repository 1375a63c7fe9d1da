"""One call of an op, and the ways in which a worker can be made to run it.

It goes beneath `tt.raw_ops`, which takes no functions as attrs.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import teletensor as tt
from teletensor._core.attr_values import read_attr
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, literal
from teletensor._core.opdefs import OpDef, bind
from teletensor._core.signature import Signature
from teletensor._core.tensor import wrap
from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import FunctionAttr


@dataclass(frozen=True)
class Data:
    """An input that the client can write down."""

    array: Any
    dtype: dtypes.DType

    def but(self, array: Any) -> "Data":
        return Data(np.asarray(array, self.array.dtype), self.dtype)


# An input is data, a function that makes a resource or a variant, or a list of those.
Arguments = dict[str, Any]


def _handle(given: Data | Callable[[], tt.Tensor]) -> Handle:
    return literal(given.array, given.dtype) if isinstance(given, Data) else given()._handle


def _prepare(op: OpDef, arguments: Arguments) -> tuple[Signature, list[Handle]]:
    codes: list[Any] = []
    handles: list[Handle] = []
    for arg in op.inputs:
        given = arguments[arg.name]
        group = list(map(_handle, given if isinstance(given, list) else [given]))
        handles += group
        found = tuple(each.dtype._code for each in group)
        codes.append(found if isinstance(given, list) else found[0])
    attrs = tuple(
        (attr.name, given if "func" in attr.kind else read_attr(op.name, attr, given))
        for attr in op.settable.values()
        if (given := arguments.get(attr.name)) is not None
    )
    return bind(op, tuple(codes), attrs), handles


def _eagerly(signature: Signature, inputs: Sequence[Handle]) -> list[tt.Tensor]:
    return list(map(wrap, dispatch(signature, inputs, (None,) * len(signature.outputs))))


def _with_constants(signature: Signature, inputs: Sequence[Handle]) -> list[tt.Tensor]:
    """The worker infers shapes for the trace, and TensorFlow folds the constants."""
    if any(attr.funcs for attr in signature.message.attrs):
        return _with_arguments(signature, inputs)  # A trace takes only functions that it has made.
    return list(tt.function(lambda: _eagerly(signature, inputs))())


_calls: dict[Signature, Signature] = {}


def _with_arguments(signature: Signature, inputs: Sequence[Handle]) -> list[tt.Tensor]:
    """In a function that knows nothing of its inputs' shapes or values until it is called."""
    if signature not in _calls:
        nodes = [graphs.placeholder_node(each.dtype, None) for each in inputs]
        outputs = [graphs.tensor_type(dtype, None) for dtype in signature.outputs]
        graph = graphs.one_op(nodes, signature.op, signature.message.attrs, outputs)
        attrs: dict[str, Any] = {
            "f": function_of(graph),
            "Tin": tuple(each.dtype for each in inputs),
            "Tout": signature.outputs,
        }
        _calls[signature] = Signature(graphs.CALL, attrs, len(inputs), signature.outputs)
    return _eagerly(_calls[signature], inputs)


def function_of(graph: pb.Graph) -> FunctionAttr:
    return FunctionAttr(graph.SerializeToString())


WAYS = {"eager": _eagerly, "arguments": _with_arguments, "constants": _with_constants}


def run(op: OpDef, arguments: Arguments, way: str) -> list[tt.Tensor]:
    """Queues the op. A dataset does its work only when it is read, so its start is read too."""
    signature, inputs = _prepare(op, arguments)
    results = WAYS[way](signature, inputs)
    if re.fullmatch(r".*Dataset(V\d)?", op.name) and signature.outputs == (dtypes.variant,):
        shapes = arguments.get("output_shapes") or [None] * 3
        types = arguments.get("output_types") or [tt.int64] * len(shapes)
        element = {"output_types": types, "output_shapes": shapes}
        iterator = tt.raw_ops.AnonymousIteratorV3(**element)
        tt.raw_ops.MakeIterator(dataset=results[0], iterator=iterator)
        results += [
            tt.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **element) for _ in "12"
        ]
    return results
