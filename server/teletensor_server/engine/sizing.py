"""Works out how large an op's results will be before it runs, so that memory can be reserved."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import decode_shape
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, describe
from teletensor_server.engine.graph_tasks import infer_shapes
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.views import ALIASES, VIEWS

# Inputs that give a result's shape, and those whose values multiply its size.
SHAPE_INPUTS = {"dense_shape", "dims", "image_size", "input_sizes", "output_shape", "shape"}
FACTOR_INPUTS = {
    *("crop_size", "depth", "fft_length", "k", "multiples", "nbins", "num", "num_cols"),
    *("num_results", "num_rows", "num_samples", "num_segments", "paddings", "size"),
}
_BROADCASTING = re.compile(
    "Add(V2)?|Sub|Mul(NoNan)?|(Real|Floor|Truncate)?(Div|Mod)|DivNoNan|Pow|M(ax|in)imum|Atan2|"
    "SquaredDifference|(Not)?Equal|(Less|Greater)(Equal)?|Logical(And|Or)|Bitwise.*|"
    "(Left|Right)Shift|Complex|X(divy|logy|log1py)|Igammac?|Zeta|Polygamma|NextAfter|SelectV2"
)
_PRODUCTS = re.compile("Einsum|Conv.*|Depthwise.*|GatherNd|.*Solve")
_SQUARING = re.compile("(Matrix)?Diag(V.)?|Qr|Svd|Extract.*Patches")
_MAX_CACHED = 256
_MAX_CONSTANT = 128  # Elements of an integer input that inference is told.
_OVERFLOWED = 1 << 62

_Values = Sequence[EagerTensor]


class Sizer:
    """Estimates the bytes of one op's results from its inputs.

    `guess` is quick, and errs on the large side. `infer` takes about a millisecond.
    """

    def __init__(
        self,
        engine: Engine,
        signature: pb.Signature,
        definition: Any,
        attrs: dict[str, Any],
        output_types: list[int],
    ) -> None:
        self._engine = engine
        self._op = op = signature.op
        self._attrs = attrs
        self._node = pb.Node(op=op, attrs=[each for each in signature.attrs if not each.funcs])
        self._inferred: dict[Any, int] = {}
        itemsizes = [dtypes.from_code(code).itemsize for code in output_types]
        self.itemsize = 0 if op in ALIASES | VIEWS else max(itemsizes, default=0)
        self._names = [arg.name for arg in definition.input_arg]
        # Whether the results have at most as many elements as the inputs' counts multiplied.
        self.bounded = True
        self._elements: Callable[[_Values], int] = self._total
        if _BROADCASTING.fullmatch(op):
            self._elements = self._broadcast
        elif re.fullmatch("(Batch)?MatMul(V.)?", op):
            self._elements = self._matmul
        elif op in ("Gather", "GatherV2", "ResourceGather"):
            self._elements = self._gather
        elif op == "Where":
            self._elements = lambda values: self._total(values) * len(private.shape_of(values[0]))
        elif _PRODUCTS.fullmatch(op):
            self._elements = lambda values: math.prod(map(private.count_of, values))
        if op == "Range":
            self._elements, self.bounded = self._range, False
        elif _SQUARING.fullmatch(op):
            self._elements, self.bounded = lambda values: self._total(values) ** 2, False
        elif (
            (SHAPE_INPUTS | FACTOR_INPUTS).intersection(self._names)
            and len(self._names) == signature.inputs
            and op not in ALIASES | VIEWS
        ):
            self._elements, self.bounded = self._by_value, False

    def guess(self, values: _Values) -> int:
        """Returns a generous estimate, or 0 if the inputs are malformed."""
        if not self.itemsize:
            return 0
        try:
            return self._elements(values) * self.itemsize
        except (ValueError, IndexError, TypeError, ArithmeticError):  # The kernel will say why.
            return 0

    def infer(self, values: _Values) -> int:
        """Returns the size that TensorFlow's shape inference gives, or 0 if it cannot tell."""
        if self._op == "ResourceGather":  # A handle tells inference nothing.
            return self.guess(values)
        if self._op == "Where":  # Counting is quick, and takes no memory.
            count = int(np.count_nonzero(private.view(values[0])))
            return count * len(private.shape_of(values[0])) * self.itemsize
        key = tuple(map(_input_key, values))
        if key not in self._inferred:
            if len(self._inferred) >= _MAX_CACHED:
                self._inferred.clear()
            self._inferred[key] = self._ask_tensorflow(values, key)
        return self._inferred.get(key, 0)

    def _ask_tensorflow(self, values: _Values, key: Any) -> int:
        inputs = [
            graphs.placeholder_node(dtype, shape)
            if data is None
            else graphs.constant_node(np.asarray(private.view(value)), dtype)
            for value, (dtype, shape, data) in zip(values, key, strict=True)
        ]
        try:
            graph = graphs.one_op(inputs, self._op, self._node.attrs)
            outputs = infer_shapes(self._engine, graph).nodes[0].outputs
        except Exception as error:
            return _OVERFLOWED if "overflow" in str(error) else 0
        return sum(map(declared_bytes, outputs))

    @staticmethod
    def _total(values: _Values) -> int:
        """Counts the elements of all the inputs."""
        # Reducing an empty axis leaves as many elements as the other axes have.
        return sum(
            private.count_of(value) or math.prod(n or 1 for n in private.shape_of(value))
            for value in values
        )

    @staticmethod
    def _broadcast(values: _Values) -> int:
        return _broadcast_count(list(map(private.shape_of, values)))

    def _matmul(self, values: _Values) -> int:
        a, b = map(private.shape_of, values)
        attrs = self._attrs
        rows = a[-1] if attrs.get("transpose_a") or attrs.get("adj_x") else a[-2]
        columns = b[-2] if attrs.get("transpose_b") or attrs.get("adj_y") else b[-1]
        return _broadcast_count([a[:-2], b[:-2]]) * rows * columns

    def _gather(self, values: _Values) -> int:
        source, indices, *axis = values
        shape = private.shape_of(source)
        if self._op == "ResourceGather":
            attrs = ("out_type", dtypes.int64._code)
            (dims,) = self._engine.runtime.execute(
                source.device, "VariableShape", [source], attrs, 1
            )
            shape = tuple(private.view(dims).tolist())
        length = shape[int(private.view(axis[0])) if axis else 0]
        batches = math.prod(shape[: max(self._attrs.get("batch_dims", 0), 0)])
        return math.prod(shape) // length // batches * private.count_of(indices)

    @staticmethod
    def _range(values: _Values) -> int:
        start, limit, delta = (float(private.view(value)) for value in values)
        return max(int((limit - start) / delta), 0) + 1

    def _by_value(self, values: _Values) -> int:
        """Bounds the elements of a result whose shape, or a factor of it, is an input's value."""
        largest = factor = 1
        for name, value in zip(self._names, values, strict=True):
            count = private.count_of(value)
            if name in SHAPE_INPUTS and count <= _MAX_CONSTANT:
                count = math.prod(map(int, np.ravel(private.view(value))))
            elif name in FACTOR_INPUTS and count <= _MAX_CONSTANT:
                factor *= math.prod(abs(int(n)) + 1 for n in np.ravel(private.view(value)))
            largest = max(largest, count)
        return largest * factor * (factor if "num_rows" in self._names else 1)


def _broadcast_count(shapes: list[tuple[int, ...]]) -> int:
    if len(shapes) == 2 and shapes[0][max(len(shapes[0]) - len(shapes[1]), 0) :] == shapes[1]:
        return math.prod(shapes[0])  # The common cases: one shape, a bias or a scalar.
    count = 1
    for axis in range(1, max(map(len, shapes)) + 1):
        count *= max(shape[-axis] for shape in shapes if len(shape) >= axis)
    return count


def _input_key(value: EagerTensor) -> tuple[dtypes.DType, tuple[int, ...], bytes | None]:
    """Returns what inference is told of an input: its dtype, its shape and, if small, its bytes."""
    dtype, shape = describe(value)
    told = dtype in (dtypes.int32, dtypes.int64) and math.prod(shape) <= _MAX_CONSTANT
    told |= shape == () and dtype in (dtypes.float32, dtypes.float64)
    return dtype, shape, np.asarray(private.view(value)).tobytes() if told else None


def declared_bytes(output: pb.TensorType) -> int:
    """Returns the bytes of a value of this type, or 0 if a dimension is unknown."""
    shape = decode_shape(output.shape)
    if shape is None or not dtypes.is_known(output.dtype):
        return 0
    return math.prod(dim or 0 for dim in shape) * dtypes.from_code(output.dtype).itemsize


def function_bytes(graph: pb.Graph) -> int:
    """Returns what a call needs at once: all its results, or the largest value in any branch."""
    sizes = [
        0
        if node.op in ("Placeholder", "ReadVariableOp", *ALIASES, *VIEWS)
        else declared_bytes(output)
        for node in graph.nodes
        for output in node.outputs
    ]
    results = sum(sizes[index] for index in set(graph.results))
    if graph.compile:  # XLA may never make the others.
        return results
    inner = (each for node in graph.nodes for attr in node.attrs for each in attr.funcs)
    return max([results, *sizes, *map(function_bytes, inner)])
