"""The worker's own array ops: what TensorFlow has no op for, or takes several ops to do.

They run only on a CPU. Errors, profiles and the op policy know each by the name of the TensorFlow
op that it stands in for.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from teletensor_server.engine import compilable
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.host import histograms, linalg, masks, sorting, table
from teletensor_server.engine.host.kernel import Array, HostKernel, Kind
from teletensor_server.engine.host.reductions import Reducer
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import EagerTensor

Numbers = Sequence[int]


@lru_cache(maxsize=1024)
def key_of(numbers: tuple[int, ...]) -> tuple[Any, ...]:
    """Makes NumPy's key from a start, a stop and a step for each item. See docs/protocol.md."""
    key: list[Any] = []
    words = iter(numbers)
    for start in words:
        stop, step = next(words), next(words)
        if step:
            key.append(slice(start, None if stop < 0 else stop, step))
        else:
            key.append(None if stop else start)
    key.append(...)  # So that even one element is a view.
    return tuple(key)


def _read(array: Array, numbers: Numbers) -> Array:
    return array[key_of((*numbers,))]


def _write(array: Array, value: Array, numbers: Numbers) -> tuple[Any, Array]:
    return key_of((*numbers,)), value


def _select(engine: Engine, array: Array, mask: Array) -> Array:
    return masks.select(engine.cores, array, mask)


def _product(engine: Engine, a: Array, b: Array, ranks: Numbers) -> Array:
    return table.multiply(engine, a, b)


def _product_size(a: Array, b: Array, ranks: Numbers) -> int:
    return linalg.product_size(a, b)


def _sort(array: Array, numbers: Numbers) -> Array:
    return sorting.sort(array, numbers[0], bool(numbers[1]))


def _argsort(array: Array, numbers: Numbers) -> Array:
    return sorting.argsort(array, numbers[0], bool(numbers[1]))


def _histogram(engine: Engine, array: Array, edges: Array, weights: Array = None) -> Array:
    return histograms.histogram(engine.cores, array, edges, weights)


class _ArrayOp(NamedTuple):
    """One row of the table of array ops."""

    stands_for: str
    inputs: tuple[int, ...]  # How many it may have.
    kind: Kind
    run: Callable[..., Any]
    size: Callable[..., int] | None = None
    outputs: int = 1
    takes_engine: bool = False  # As the first argument of `run`.
    in_graph: Callable[[DType], compilable.AddToGraph] | None = None


_WRITE = _ArrayOp(
    "TensorStridedSliceUpdate", (2,), Kind.WRITE, _write, in_graph=compilable.box_writer
)
_OPS = {
    "Read": _ArrayOp("StridedSlice", (1,), Kind.VIEW, _read, in_graph=compilable.box_reader),
    "Write": _WRITE,
    "Assign": _WRITE,
    "Mask": _ArrayOp("GatherV2", (2,), Kind.WHOLE, _select, masks.selected_size, takes_engine=True),
    "WriteMask": _ArrayOp("TensorScatterUpdate", (3,), Kind.WRITE, masks.store),
    "MatMul": _ArrayOp(
        "MatMul",
        (2,),
        Kind.WHOLE,
        _product,
        _product_size,
        takes_engine=True,
        in_graph=compilable.multiplier,
    ),
    "Sort": _ArrayOp("TopKV2", (1,), Kind.WHOLE, _sort, lambda array, _: array.nbytes),
    "ArgSort": _ArrayOp("TopKV2", (1,), Kind.WHOLE, _argsort, lambda array, _: 8 * array.size),
    "UniqueCounts": _ArrayOp("TopKV2", (1,), Kind.WHOLE, sorting.unique_counts, outputs=2),
    "Histogram": _ArrayOp(
        "UnsortedSegmentSum",
        (2, 3),
        Kind.WHOLE,
        _histogram,
        histograms.scratch_size,
        takes_engine=True,
    ),
}
_QUICK = {"Read", "Write", "Assign", "MatMul"}


class ArrayKernel(Kernel):
    """The kernel of an `Array.*` op, which has only a host kernel."""

    in_tensorflow = False

    def __init__(self, engine: Engine, signature: pb.Signature) -> None:
        name = signature.op.removeprefix("Array.")
        op = _OPS.get(name)
        codes = [code for attr in signature.attrs if attr.name == "T" for code in attr.types]
        if not op or signature.inputs not in op.inputs or signature.outputs != op.outputs:
            raise NotFoundError("there is no such op of this arity")
        if len(codes) != 1 or (dtype := dtypes.from_code(codes[0])).name not in table.ANY:
            raise InvalidArgumentError("its attr T must be a dtype of numbers")
        engine.screen.policy.check(op.stands_for)
        super().__init__(op.stands_for, signature.inputs, signature.outputs)
        run, by_vector = partial(op.run, engine) if op.takes_engine else op.run, None
        if name == "MatMul" and dtype.name in table.FLOAT:
            adder = Reducer(np.add, dtype.dtype, mean=False, keep=False)
            by_vector = HostKernel(Kind.REDUCE, adder, dtype.dtype)
        self.add_to_graph = op.in_graph(dtype) if op.in_graph else None
        self.host = HostKernel(
            op.kind, run, dtype.dtype, exact=op.run is _write, size=op.size, by_vector=by_vector
        )
        self.plain, self.quick, self.repeatable = op.outputs == 1, name in _QUICK, True
        self.is_write = name == "Assign"

    def run(self, device: str, inputs: list[EagerTensor], canceller: Any) -> list[EagerTensor]:
        raise UnimplementedError("this form of it runs only on a CPU")
