"""Summing 16-bit gradients in `float32`.

In `bfloat16`, 256 + 1 is 256. So a gradient that is the sum of many parts, as for a row that is
gathered 4,096 times or a bias that is broadcast, would stop growing long before it is complete.
"""

import re

from teletensor._array.rules.ops import cast, signature_of
from teletensor._array.rules.promotion import widened
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle
from teletensor._core.scope import DeviceScope
from teletensor._core.tensor import wrap
from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import encode_attr
from teletensor._wire.dtypes import DType

_HALVES = {dtypes.float16._code, dtypes.bfloat16._code}
# The ops in TensorFlow's gradients that add up a number of elements that grows with the data.
_ACCUMULATING = re.compile(
    "Sum|Mean|AddN|Cumsum|BiasAddGrad|ScatterNd|TensorScatterAdd|Einsum|(Unsorted)?Segment(Sum|Mean)"
    "|SparseSegment.*Grad|(Max|Avg)Pool(3D)?Grad(V2)?|(Depthwise)?Conv.*Backprop.*"
)


class Total:
    """The gradient of one value, which arrives in parts."""

    __slots__ = ("_dtype", "_sum")

    def __init__(self, first: Handle) -> None:
        self._sum, self._dtype = first, first.dtype

    def add(self, part: Handle) -> None:
        """Adds a part. 16-bit parts are summed in `float32`."""
        total = self._sum
        if part.dtype._code in _HALVES:
            with DeviceScope(total.device):
                total, part = (widened(wrap(each))._handle for each in (total, part))
        add = signature_of("AddV2", (part.dtype._code,) * 2)
        self._sum = dispatch(add, (total, part), (total.shape or part.shape,), total.device)[0]

    def result(self) -> Handle:
        """Returns the sum in the first part's dtype. No part may be added after this."""
        if self._sum.dtype is not self._dtype:
            with DeviceScope(self._sum.device):
                self._sum = cast(wrap(self._sum), self._dtype)._handle
        return self._sum


def with_wide_sums(graph: pb.Graph) -> pb.Graph:
    """Returns a gradient's graph with casts around each op that would accumulate in 16 bits."""
    if not any(map(_accumulates_in_half, graph.nodes)):
        return graph
    result = graphs.Rewriter()

    def converted(value: int, dtype: DType) -> int:
        source = result.types[value]
        attrs = [encode_attr("SrcT", dtypes.from_code(source.dtype)), encode_attr("DstT", dtype)]
        output = pb.TensorType(dtype=dtype._code, shape=source.shape)
        return result.add(pb.Node(op="Cast", attrs=attrs, outputs=[output]), [value])[0]

    def replace(node: pb.Node, inputs: list[int]) -> list[int] | None:
        if not _accumulates_in_half(node):
            return None
        half, single = node.outputs[0].dtype, dtypes.float32
        wide = pb.Node(op=node.op, attrs=node.attrs, outputs=node.outputs)
        wide.outputs[0].dtype = single._code
        for attr in wide.attrs:
            attr.types[:] = [single._code if each == half else each for each in attr.types]
        inputs = [converted(x, single) if result.types[x].dtype == half else x for x in inputs]
        return [converted(result.add(wide, inputs)[0], dtypes.from_code(half))]

    return result.rewrite(graph, replace)


def _accumulates_in_half(node: pb.Node) -> bool:
    is_half = len(node.outputs) == 1 and node.outputs[0].dtype in _HALVES
    return is_half and bool(_ACCUMULATING.fullmatch(node.op))
