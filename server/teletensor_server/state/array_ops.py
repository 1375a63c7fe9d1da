"""The worker's own array ops: what TensorFlow has no op for, or takes several ops to do.

They run only on a CPU. Errors, profiles and the op policy know each by the name of the TensorFlow
op that it stands in for.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.host import linalg, masks, table
from teletensor_server.engine.host.kernel import Array, HostKernel, Kind
from teletensor_server.engine.kernels import Kernel
from teletensor_server.engine.private import EagerTensor

Numbers = Sequence[int]


def key_of(numbers: Numbers) -> tuple[Any, ...]:
    """NumPy's key, from a start, a stop and a step for each item. See docs/protocol.md."""
    key: list[Any] = []
    for at in range(0, len(numbers), 3):
        start, stop, step = numbers[at : at + 3]
        if step:
            key.append(slice(start, None if stop < 0 else stop, step))
        else:
            key.append(None if stop else start)
    key.append(...)  # So that even one element is a view.
    return tuple(key)


def _read(array: Array, numbers: Numbers) -> Array:
    return array[key_of(numbers)]


def _write(array: Array, value: Array, numbers: Numbers) -> tuple[Any, Array]:
    return key_of(numbers), value


def _kernels(engine: Engine, dtype: np.dtype[Any]) -> dict[str, Callable[[], HostKernel]]:
    return {
        "Read": lambda: HostKernel(Kind.VIEW, _read, dtype),
        "Write": lambda: HostKernel(Kind.WRITE, _write, dtype, exact=True),
        "MatMul": lambda: HostKernel(
            Kind.WHOLE, table.multiplier(engine), dtype, size=linalg.product_size
        ),
        "Mask": lambda: HostKernel(Kind.WHOLE, masks.select, dtype, size=masks.selected_size),
        "WriteMask": lambda: HostKernel(Kind.WRITE, masks.store, dtype),
    }


# The op that each stands in for, and its numbers of inputs and outputs.
_OPS = {
    "Read": ("StridedSlice", 1, 1),
    "Write": ("TensorStridedSliceUpdate", 2, 1),
    "MatMul": ("MatMul", 2, 1),
    "Mask": ("GatherV2", 2, 1),
    "WriteMask": ("TensorScatterUpdate", 3, 1),
}


class ArrayKernel(Kernel):
    in_tensorflow = False

    def __init__(self, engine: Engine, signature: pb.Signature) -> None:
        name = signature.op.removeprefix("Array.")
        op, *arity = _OPS.get(name, ("", -1, -1))
        codes = [code for attr in signature.attrs if attr.name == "T" for code in attr.types]
        if arity != [signature.inputs, signature.outputs] or len(codes) != 1:
            raise InvalidArgumentError("there is no such op of this arity, with one dtype T")
        dtype = dtypes.from_code(codes[0])
        if dtype.name not in table.ANY:
            raise InvalidArgumentError(f"it takes numbers, not {dtype}")
        engine.screen.policy.check(op)
        super().__init__(op, signature.inputs, signature.outputs)
        self.host = _kernels(engine, dtype.dtype)[name]()
        self.plain = self.quick = signature.outputs == 1
        self.itemsize = dtype.itemsize

    def run(self, device: str, inputs: list[EagerTensor], canceller: Any) -> list[EagerTensor]:
        raise UnimplementedError("this form of it runs only on a CPU")
