"""Writes queued ops as nodes of a graph for XLA, for a context that lets the worker compile.

XLA checks no index and no divisor, so only ops that no value can make fail are here.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import encode_attr
from teletensor._wire.dtypes import DType

# Adds an op to a graph, given the numbers of its inputs and the integers of its instruction.
AddToGraph = Callable[[graphs.Rewriter, Sequence[int], Sequence[int]], int]

_ALWAYS = re.compile(
    "Add(V2|N)?|Sub|Mul|Neg|Abs|Sign|Square|M(ax|in)imum|(Not)?Equal|(Less|Greater)(Equal)?|"
    "Logical.*|Bitwise.*|Invert|SelectV2|Cast|Real|Imag|Conj|Complex(Abs)?|Identity|Snapshot|"
    "StopGradient|Reshape|ExpandDims|Squeeze|Transpose|ReverseV2|StridedSlice|ConcatV2|Pack|"
    "BroadcastTo|Fill|(Zeros|Ones)Like|Sum|Mean|Any|All|(Batch)?MatMul(V2)?|BiasAdd(Grad)?"
)
_OF_FLOATS = re.compile(
    "RealDiv|Reciprocal|Pow|R?[Ss]qrt|Exp(m1)?|Log(1p)?|A?([Ss]in|[Cc]os|[Tt]an)h?|Atan2|Erfc?|"
    "Floor|Ceil|Rint|Is(Nan|Inf|Finite)|Sigmoid|Relu|(Log)?Softmax|Max|Min|SquaredDifference|"
    "(Relu|Tanh|Sigmoid|Sqrt|Rsqrt)Grad"
)
# The inputs whose values XLA must know. They have to be constants.
_FIXED_INPUTS = {"shape", "dims", "dim", "perm", "axis", "begin", "end", "strides"}
_FIXED_INPUTS |= {"reduction_indices"}


def fixed_inputs(definition: Any, count: int) -> list[int]:
    """Returns the positions, among an op's `count` inputs, of those whose values XLA must know."""
    names = [arg.name for arg in definition.input_arg]
    # From the back, since a list of tensors comes before an axis.
    pairs = zip(reversed(range(count)), reversed(names), strict=False)
    return [position for position, name in pairs if name in _FIXED_INPUTS]


def plain_node(signature: pb.Signature, result: DType, given: DType) -> AddToGraph | None:
    """Returns what adds one of TensorFlow's ops to a graph, or None if it may not be compiled.

    The op has one result, whose dtype is `result`. `given` is the dtype of its first input.
    """
    is_inexact = given._kind in ("float", "complex")
    if not (_ALWAYS.fullmatch(signature.op) or (is_inexact and _OF_FLOATS.fullmatch(signature.op))):
        return None
    node = pb.Node(
        op=signature.op, attrs=signature.attrs, outputs=[graphs.tensor_type(result, None)]
    )
    return lambda graph, inputs, _: graph.add(node, inputs)[0]


def _add(
    graph: graphs.Rewriter, op: str, inputs: Sequence[int], result: DType, **attrs: Any
) -> int:
    encoded = [encode_attr(name, value) for name, value in attrs.items()]
    node = pb.Node(op=op, attrs=encoded, outputs=[graphs.tensor_type(result, None)])
    return graph.add(node, inputs)[0]


def _integers(graph: graphs.Rewriter, values: Any) -> int:
    return graph.add(graphs.constant_node(np.array(values, np.int64), dtypes.int64))[0]


def _bounds(graph: graphs.Rewriter, box: Sequence[int]) -> tuple[list[int], dict[str, Any]]:
    """Returns the inputs and attrs of the StridedSlice that takes a box.

    A box has a start, a stop and a step for each item of an index. A step of 0 means a new axis if
    the stop is set, and otherwise the integer `start`. In a slice, a negative stop is an open end.
    """
    masks = {"end_mask": 0, "new_axis_mask": 0, "shrink_axis_mask": 0}
    rows = []
    for item, at in enumerate(range(0, len(box), 3)):
        start, stop, step = box[at : at + 3]
        rows.append((start, stop, step) if step else (start, start + 1, 1))
        if not step:
            masks["new_axis_mask" if stop else "shrink_axis_mask"] |= 1 << item
        elif stop < 0:
            masks["end_mask"] |= 1 << item
    columns = [_integers(graph, column) for column in zip(*rows, strict=True)]
    return columns, {"Index": dtypes.int64, **masks}


def box_reader(dtype: DType) -> AddToGraph:
    """Returns what adds `x[box]` to a graph."""

    def add(graph: graphs.Rewriter, inputs: Sequence[int], box: Sequence[int]) -> int:
        bounds, attrs = _bounds(graph, box)
        return _add(graph, "StridedSlice", [inputs[0], *bounds], dtype, T=dtype, **attrs)

    return add


def box_writer(dtype: DType) -> AddToGraph:
    """Returns what adds a copy of `x` with `x[box] = value` to a graph."""

    def add(graph: graphs.Rewriter, inputs: Sequence[int], box: Sequence[int]) -> int:
        (whole, value), (bounds, attrs) = inputs, _bounds(graph, box)
        part = box_reader(dtype)(graph, inputs, box)  # XLA's kernel does not broadcast.
        shape = _add(graph, "Shape", [part], dtypes.int32, T=dtype)
        value = _add(graph, "BroadcastTo", [value, shape], dtype, T=dtype)
        operands = [whole, *bounds, value]
        return _add(graph, "TensorStridedSliceUpdate", operands, dtype, T=dtype, **attrs)

    return add


def multiplier(dtype: DType) -> AddToGraph:
    """Returns what adds `a @ b` to a graph. The instruction's integers are the operands' ranks."""

    def add(graph: graphs.Rewriter, inputs: Sequence[int], ranks: Sequence[int]) -> int:
        operands, added = list(inputs), []
        for number, axis in ((0, -2), (1, -1)):
            if ranks[number] == 1:
                given = [operands[number], _integers(graph, axis)]
                operands[number] = _add(
                    graph, "ExpandDims", given, dtype, T=dtype, Tdim=dtypes.int64
                )
                added.append(axis)
        product = _add(graph, "BatchMatMulV2", operands, dtype, T=dtype)
        if not added:
            return product
        return _add(graph, "Squeeze", [product], dtype, T=dtype, squeeze_dims=tuple(added))

    return add
