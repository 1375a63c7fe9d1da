"""The two steps that collectives are made of, on a parallel tensor with one component a worker.

In both, each component gets something of every other. Where workers can do that themselves, it is
one op, and the client's work grows only with their number. Otherwise it is made of plain copies.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, cast

from teletensor._array.elementwise import where
from teletensor._array.joining import concat
from teletensor._array.reductions import cumsum
from teletensor._array.rules import kernels
from teletensor._array.rules.ops import axis_operand, known_shape, op as one_op, signature_of
from teletensor._autodiff.rules import ForwardOp
from teletensor._core.device import Device
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Constant, Handle, Shape
from teletensor._core.scope import DeviceScope
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._devices.custom import CustomHandle
from teletensor._devices.parallel import ParallelDevice, common_shape, cut_into
from teletensor._remote.tensors.collecting import can_collect, collect
from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType

COMBINE = {"sum": kernels.ADD, "min": kernels.MINIMUM, "max": kernels.MAXIMUM}
_MAX_SIGNATURES = 1024

Sizes = tuple[int, ...]  # Of each component's part, along one axis.


def reduce(x: Tensor, op: str, axis: int = 0, sizes: Sizes | None = None) -> Tensor:
    """Gives each component the `op` of them all, or with `sizes`, its own part of that.

    They are combined in one order everywhere, so that all get the same bits.
    """
    parallel = cast(ParallelDevice, x.device)
    if COMBINE[op].op_for(x.dtype) and can_collect(parallel._components):
        return _run(_Reduce, x, op, axis, sizes)
    parts = parallel.unpack(x)
    rows = [[each] * len(parts) if sizes is None else cut_into(each, sizes, axis) for each in parts]
    return _with_copies(parallel, rows, functools.partial(functools.reduce, COMBINE[op].apply))


def gather(x: Tensor, axis: int, sizes: Sizes | None) -> Tensor:
    """Gives each component them all, joined along `axis`. `sizes` are theirs, if known."""
    parallel = cast(ParallelDevice, x.device)
    if can_collect(parallel._components):
        return _run(_Gather, x, "concat", axis, sizes)
    parts = parallel.unpack(x)
    rows = [[each] * len(parts) for each in parts]
    return _with_copies(parallel, rows, functools.partial(concat, axis=axis))


def _with_copies(
    parallel: ParallelDevice, rows: list[list[Tensor]], combine: Callable[[list[Tensor]], Tensor]
) -> Tensor:
    """Copies a column of `rows` to each component, and combines it there."""
    results = []
    for column, home in zip(zip(*rows, strict=True), parallel.devices, strict=True):
        with DeviceScope(home):
            results.append(combine([each.to_device(home) for each in column]))
    return parallel.pack(results)


def _run(kind: type["_Exchange"], x: Tensor, op: str, axis: int, sizes: Sizes | None) -> Tensor:
    parallel, handle = cast(ParallelDevice, x.device), x._handle
    key = (kind, handle.dtype, op, axis, sizes)
    signature = parallel._signatures.get(key)
    if signature is None:
        if len(parallel._signatures) >= _MAX_SIGNATURES:
            parallel._signatures.clear()
        driver = kind(parallel, handle.dtype, op, axis, sizes)
        signature = parallel._signatures[key] = Signature(
            kind.name, {}, 1, (handle.dtype,), gradient=driver.gradient, driver=driver
        )
    shape = cast(_Exchange, signature.driver).common_shape(known_shape(x))
    return wrap(dispatch(signature, (handle,), (shape,), parallel)[0])


def _with_size(shape: Shape, axis: int, size: int | None) -> Shape:
    return None if shape is None else (*shape[:axis], size, *shape[axis + 1 :])


class _Exchange:
    """The driver of an op in which workers collect from each other."""

    name: str
    _signature: Signature  # What each worker runs,
    _constant: Constant | None = None  # with this last input,
    _parts: Sequence[pb.Part | None]  # on this part of each component.

    def __init__(
        self, parallel: ParallelDevice, dtype: DType, op: str, axis: int, sizes: Sizes | None
    ) -> None:
        self.homes: Sequence[Device] = [parallel]
        self._parallel, self._op, self._axis, self._sizes = parallel, op, axis, sizes
        self._parts = [None] * len(parallel._components)

    def run(self, executor: Any, inputs: Sequence[Handle]) -> Sequence[Handle]:
        parallel = self._parallel
        values, devices = parallel._parts_of_input(inputs[0]), cast(Any, parallel._components)
        shapes = self.shapes(values)
        made = collect(
            executor, devices, values, self._signature, self._constant, self._parts, shapes
        )
        return [CustomHandle(parallel, made, made[0].dtype, common_shape(made))]

    def common_shape(self, given: Shape) -> Shape:
        """Returns what the results' shapes share, from what the components' do."""
        raise NotImplementedError

    def shapes(self, values: Sequence[Handle]) -> Sequence[Shape]:
        """Returns each result's shape."""
        raise NotImplementedError

    def gradient(self, op: ForwardOp, gradient: Tensor) -> list[Tensor]:
        raise NotImplementedError


class _Reduce(_Exchange):
    name = "ParallelReduce"

    def __init__(
        self, parallel: ParallelDevice, dtype: DType, op: str, axis: int, sizes: Sizes | None
    ) -> None:
        super().__init__(parallel, dtype, op, axis, sizes)
        self._signature = signature_of(COMBINE[op].op_for(dtype), (dtype._code, dtype._code))
        if sizes is not None:
            bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            self._parts = [pb.Part(axis=axis, start=start, stop=stop) for start, stop in bounds]

    def common_shape(self, given: Shape) -> Shape:
        if (sizes := self._sizes) is None:
            return given
        return _with_size(given, self._axis, sizes[0] if len(set(sizes)) == 1 else None)

    def shapes(self, values: Sequence[Handle]) -> Sequence[Shape]:
        given = common_shape(values)
        if self._sizes is None:
            return [given] * len(values)
        return [_with_size(given, self._axis, size) for size in self._sizes]

    def gradient(self, op: ForwardOp, gradient: Tensor) -> list[Tensor]:
        axis, sizes = self._axis, self._sizes
        with DeviceScope(None):
            total = reduce(gradient, "sum") if sizes is None else gather(gradient, axis, sizes)
            if self._op == "sum":
                return [total]
            # It all goes to the first component that has the extreme value.
            (x,), (y,), rank = op.inputs, op.outputs, self._parallel.replica_id()
            extreme = y if sizes is None else gather(y, axis, sizes)
            first = reduce(where(x == extreme, rank, len(self._parts)), "min")
            return [where(first == rank, total, 0)]


class _Gather(_Exchange):
    name = "ParallelGather"

    def __init__(
        self, parallel: ParallelDevice, dtype: DType, op: str, axis: int, sizes: Sizes | None
    ) -> None:
        super().__init__(parallel, dtype, op, axis, sizes)
        codes = (dtype._code,) * len(parallel._components)
        self._signature = signature_of("ConcatV2", (codes, dtypes.int32._code))
        self._constant = cast(Constant, axis_operand(axis)._handle)

    def common_shape(self, given: Shape) -> Shape:
        return _with_size(given, self._axis, None if self._sizes is None else sum(self._sizes))

    def shapes(self, values: Sequence[Handle]) -> Sequence[Shape]:
        return [self.common_shape(common_shape(values))] * len(values)

    def gradient(self, op: ForwardOp, gradient: Tensor) -> list[Tensor]:
        axis = self._axis
        with DeviceScope(None):
            if self._sizes is not None:
                return [reduce(gradient, "sum", axis, self._sizes)]
            # Only the workers know the sizes, so each cuts its part out of the whole sum.
            (x,), rank = op.inputs, self._parallel.replica_id()
            own = one_op("Shape", x, shape=(x.ndim,), out_type=dtypes.int64)[axis : axis + 1]
            stop = cumsum(gather(own, 0, (1,) * len(self._parts)))[rank]
            key = (*[slice(None)] * axis, slice(stop - own[0], stop))
            return [reduce(gradient, "sum")[key]]
