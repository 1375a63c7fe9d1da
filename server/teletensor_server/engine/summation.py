"""Computes long sums and means with an error of a few roundings, along any axes.

TensorFlow adds most terms one after another, so the error grows with their number, and a `float32`
total stops growing at 2**24 times a term. Here a long axis is first folded: short runs of its terms
are summed, at TensorFlow's speed and into a small temporary. Single precision is then finished in
double, and double is folded again and again, which makes a tree like NumPy's.

The steps follow from the dtype, the shape and the axes alone. They are written once, against
`Steps`, so that an eager op and a node of a function give the same bits.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from teletensor._wire import dtypes, graphs, worker_pb2 as pb
from teletensor._wire.attrs import decode_shape, encode_attr
from teletensor._wire.dtypes import DType
from teletensor_server.engine import private
from teletensor_server.engine.private import EagerTensor

_DOUBLE = {dtypes.float32: dtypes.float64, dtypes.complex64: dtypes.complex128}
_SINGLE = {double: single for single, double in _DOUBLE.items()}
# The most terms that TensorFlow's own kernel adds as well as NumPy does: when they are side by
# side in memory, when they are along one other axis, and when they are along several.
_SHORT_ROW, _SHORT_COLUMN, _SHORT_SCATTERED = 512, 256, 64
# How many terms a fold may add, best first. Along a row, each lane of a vector adds only a few.
_ROW_FOLDS = (*range(128, 257), *range(127, 15, -1))
_COLUMN_FOLDS = (*range(16, 7, -1), *range(17, 33))
_SMALL_ELEMENTS = 1 << 15  # A copy in double precision costs less than the ops of a fold.

Value = Any  # An eager tensor, or a value's number in a graph.


class Steps(Protocol):
    """Runs ops at once, or adds them to a graph."""

    def op(self, name: str, inputs: Sequence[Value], result: DType, **attrs: Any) -> Value: ...

    def constant(self, value: Any, dtype: DType) -> Value: ...


class LongSum(NamedTuple):
    """The plan for one sum.

    In `dims`, neighbouring axes that are both summed, or both kept, are merged into one.
    """

    dims: tuple[int, ...]
    summed: tuple[int, ...]
    result: tuple[int, ...]  # Its shape, with a 1 for each axis that is summed.
    kept: tuple[int, ...]  # The same, without those.


def is_sum(op: str, dtype: int) -> bool:
    """Returns whether this module handles the op: a Sum or a Mean in single or double precision."""
    return op in ("Sum", "Mean") and any(each._code == dtype for each in (*_DOUBLE, *_SINGLE))


@lru_cache(maxsize=4096)
def long_sum(shape: tuple[int, ...], given: tuple[int, ...]) -> LongSum | None:
    """Plans a sum along the axes `given`.

    It returns None if TensorFlow's kernel will do, or has an error to give.
    """
    if 0 in shape or not all(-len(shape) <= axis < len(shape) for axis in given):
        return None
    axes = {axis % len(shape) for axis in given}
    real = [(axis in axes, size) for axis, size in enumerate(shape) if size > 1]
    groups = itertools.groupby(real, itemgetter(0))
    runs = [(is_summed, [size for _, size in run]) for is_summed, run in groups]
    dims = tuple(math.prod(sizes) for _, sizes in runs)
    summed = tuple(axis for axis, (is_summed, _) in enumerate(runs) if is_summed)
    if len(summed) > 1:
        short = _SHORT_SCATTERED
    else:
        short = _SHORT_ROW if summed == (len(dims) - 1,) else _SHORT_COLUMN
    if len(axes) < len(given) or math.prod(dims[axis] for axis in summed) <= short:
        return None
    result = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return LongSum(dims, summed, result, tuple(n for i, n in enumerate(shape) if i not in axes))


class _SumWriter:
    """Spells out one `Sum` or `Mean` as steps."""

    def __init__(self, steps: Steps, op: str, dtype: DType, keep_dims: bool) -> None:
        self._steps, self._op, self._dtype, self._keep_dims = steps, op, dtype, keep_dims

    def with_plan(self, x: Value, plan: LongSum) -> Value:
        """Sums `x`, whose shape is known."""
        dims, dtype = list(plan.dims), self._dtype
        terms = math.prod(dims[axis] for axis in plan.summed)
        if dtype in _DOUBLE:
            if math.prod(dims) > _SMALL_ELEMENTS:
                x = self._fold_longest(x, dims, plan.summed)
            x, dtype = self._cast(x, dtype, _DOUBLE[dtype]), _DOUBLE[dtype]
        else:
            while math.prod(dims[axis] for axis in plan.summed) > _COLUMN_FOLDS[0]:
                x = self._fold_longest(x, dims, plan.summed)
        x = self._sum(self._reshape(x, dims, dtype), plan.summed, dtype)
        if self._op == "Mean":
            x = self._steps.op("RealDiv", [x, self._steps.constant(terms, dtype)], dtype, T=dtype)
        x = self._cast(x, dtype, self._dtype)
        return self._reshape(x, plan.result if self._keep_dims else plan.kept, self._dtype)

    def without_plan(self, x: Value, axes: Value, index: DType) -> Value:
        """Sums `x` in a function that does not know its sizes. It takes full-size temporaries."""
        op, dtype = self._steps.op, self._dtype

        def reduce(terms: Value, of: DType) -> Value:
            return op(self._op, [terms, axes], of, T=of, Tidx=index, keep_dims=self._keep_dims)

        if double := _DOUBLE.get(dtype):
            return self._cast(reduce(self._cast(x, dtype, double), double), double, dtype)
        # The leading 24 bits of each term add up almost exactly, and the rest are too small for
        # their own rounding to matter. An infinite or huge term spoils that, and gives NaN.
        high = self._cast(self._cast(x, dtype, _SINGLE[dtype]), _SINGLE[dtype], dtype)
        low = op("Sub", [x, high], dtype, T=dtype)
        total = op("AddV2", [reduce(high, dtype), reduce(low, dtype)], dtype, T=dtype)
        is_number = op("Equal", [total, total], dtypes.bool, T=dtype)
        return op("SelectV2", [is_number, total, reduce(x, dtype)], dtype, T=dtype)

    def _fold_longest(self, x: Value, dims: list[int], summed: Sequence[int]) -> Value:
        """Shortens the longest of the summed axes, in `x` and in `dims`."""
        axis, dtype = max(summed, key=dims.__getitem__), self._dtype
        before, length, after = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
        folds = _ROW_FOLDS if after == 1 else _COLUMN_FOLDS
        if length <= folds[0]:
            fold = length
        else:  # Best is one that leaves nothing over.
            fold = next((n for n in folds if not length % n), folds[0])
        count, left_over = divmod(length, fold)
        dims[axis] = count + left_over
        if left_over:
            # With nothing before the axis, these slices copy almost nothing.
            x = self._reshape(x, [length * after] if before == 1 else [before, -1], dtype)
            cut, rank = count * fold * after, 2 if before > 1 else 1
            x, rest = self._slice(x, rank, 0, cut), self._slice(x, rank, cut, left_over * after)
        split = [before * count, fold] if after == 1 else [before, fold, count * after]
        x = self._sum(self._reshape(x, split, dtype), [1], dtype)
        if not left_over and dtype in _SINGLE and count > 1:
            # XLA would merge this sum with the next into one long one, unless an op lies between.
            inputs = [self._reshape(x, [before, count, after], dtype), self._ints([1])]
            return self._steps.op("ReverseV2", inputs, dtype, T=dtype, Tidx=dtypes.int64)
        if not left_over:
            return x
        parts = [self._reshape(each, [before, -1], dtype) for each in (x, rest)]
        return self._steps.op(
            "ConcatV2", [*parts, self._ints(1)], dtype, T=dtype, N=2, Tidx=dtypes.int64
        )

    def _ints(self, values: int | Sequence[int]) -> Value:
        return self._steps.constant(
            values if isinstance(values, int) else tuple(values), dtypes.int64
        )

    def _slice(self, x: Value, rank: int, start: int, size: int) -> Value:
        bounds = [self._ints([0, start][-rank:]), self._ints([-1, size][-rank:])]
        return self._steps.op("Slice", [x, *bounds], self._dtype, T=self._dtype, Index=dtypes.int64)

    def _reshape(self, x: Value, dims: Sequence[int], dtype: DType) -> Value:
        return self._steps.op("Reshape", [x, self._ints(dims)], dtype, T=dtype, Tshape=dtypes.int64)

    def _sum(self, x: Value, axes: Sequence[int], dtype: DType) -> Value:
        return self._steps.op("Sum", [x, self._ints(axes)], dtype, T=dtype, Tidx=dtypes.int64)

    def _cast(self, x: Value, source: DType, dtype: DType) -> Value:
        return x if source is dtype else self._steps.op("Cast", [x], dtype, SrcT=source, DstT=dtype)


Execute = Callable[[str, str, Sequence[EagerTensor], tuple[Any, ...], int], list[EagerTensor]]


class _EagerSteps:
    """Runs each step at once, as an eager op."""

    def __init__(self, execute: Execute, device: str) -> None:
        self._execute, self._device = execute, device

    def op(self, name: str, inputs: Sequence[Value], result: DType, **attrs: Any) -> Value:
        flat = tuple(part for key, v in attrs.items() for part in (key, getattr(v, "_code", v)))
        return self._execute(self._device, name, inputs, flat, 1)[0]

    def constant(self, value: Any, dtype: DType) -> Value:
        return _eager_constant(value, dtype)


@lru_cache(maxsize=1024)
def _eager_constant(value: Any, dtype: DType) -> EagerTensor:
    return private.make_tensor(np.array(value, dtype.dtype), "/device:CPU:0")


def plan_for(inputs: Sequence[EagerTensor]) -> LongSum | None:
    """Returns `long_sum`'s plan for the inputs of an op that `is_sum`."""
    x, axes = inputs
    if private.count_of(x) <= _SHORT_SCATTERED or len(private.shape_of(axes)) > 1:
        return None
    return long_sum(private.shape_of(x), tuple(private.view(axes).ravel().tolist()))


def accurate_execute(execute: Execute, dtype: DType, keep_dims: bool) -> Execute:
    """Returns a stand-in for `Runtime.execute`, for an op that `is_sum`."""

    def run(device: str, op: str, inputs: Sequence[Any], attrs: Any, count: int) -> list[Any]:
        if (plan := plan_for(inputs)) is None:
            return execute(device, op, inputs, attrs, count)
        return [
            _SumWriter(_EagerSteps(execute, device), op, dtype, keep_dims).with_plan(
                inputs[0], plan
            )
        ]

    return run


class _GraphSteps:
    """Adds each step to a graph, with the user's line `site`."""

    def __init__(self, graph: graphs.Rewriter, site: pb.Site) -> None:
        self._graph, self._site = graph, site

    def op(self, name: str, inputs: Sequence[Value], result: DType, **attrs: Any) -> Value:
        encoded = [encode_attr(key, value) for key, value in attrs.items()]
        outputs = [graphs.tensor_type(result, None)]
        node = pb.Node(op=name, attrs=encoded, outputs=outputs, site=self._site)
        return self._graph.add(node, inputs)[0]

    def constant(self, value: Any, dtype: DType) -> Value:
        return self._graph.add(graphs.constant_node(np.array(value, dtype.dtype), dtype))[0]


def add_to_graph(graph: graphs.Rewriter, node: pb.Node, x: int, plan: LongSum) -> int:
    """Adds the steps that stand for `node`, which sums the value `x`."""
    return int(_writer_for(graph, node).with_plan(x, plan))


def _writer_for(graph: graphs.Rewriter, node: pb.Node) -> _SumWriter:
    keep_dims = any(attr.name == "keep_dims" and any(attr.bools) for attr in node.attrs)
    dtype = dtypes.from_code(node.outputs[0].dtype)
    return _SumWriter(_GraphSteps(graph, node.site), node.op, dtype, keep_dims)


def with_accurate_sums(original: pb.Graph) -> pb.Graph:
    """Returns a traced function with those of its sums that may be long spelt out."""
    graph = graphs.Rewriter()

    def replace(node: pb.Node, inputs: list[int]) -> list[int] | None:
        if not _is_sum_node(node):
            return None
        x, axes = inputs
        shape, maker = decode_shape(graph.types[x].shape), graph.makers[axes]
        if shape is not None and graphs.is_readable_constant(maker):
            given = tuple(graphs.constant_value(maker)[0].ravel().tolist())
            # An unknown size is taken to be large, which matters only if it is summed.
            plan = long_sum(tuple(1 << 20 if n is None else n for n in shape), given)
            if plan is None:
                return None
            if None not in shape:
                return [add_to_graph(graph, node, x, plan)]
        index = dtypes.from_code(graph.types[axes].dtype)
        return [_writer_for(graph, node).without_plan(x, axes, index)]

    return graph.rewrite(original, replace) if any(map(_is_sum_node, original.nodes)) else original


def _is_sum_node(node: pb.Node) -> bool:
    fits = len(node.inputs) == 2 and len(node.outputs) == 1
    return fits and is_sum(node.op, node.outputs[0].dtype)
