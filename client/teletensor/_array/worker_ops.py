"""The worker's own array ops, each of which takes the place of several of TensorFlow's.

Only a CPU has them, and tapes, traces and custom devices do not know them. So each function here
gives None where it cannot be used, and its caller has another way.
"""

from collections.abc import Sequence
from functools import cache

from teletensor._core.dispatch import direct_device, dispatch_direct
from teletensor._core.handle import Shape
from teletensor._core.scope import current_scope
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire.dtypes import DType, from_code


@cache
def _signature(
    name: str, code: int, inputs: int, output_codes: tuple[int, ...], immediates: int
) -> Signature | None:
    """Returns the signature of `Array.name`, or None if the dtype is not a number's."""
    dtype, outputs = from_code(code), tuple(map(from_code, output_codes))
    if not dtype._has_kernels:
        return None
    return Signature(f"Array.{name}", {"T": dtype}, inputs, outputs, immediates=immediates)


def worker_op(
    name: str,
    *inputs: Tensor,
    shape: Shape,
    dtype: DType | None = None,
    numbers: Sequence[int] = (),
) -> Tensor | None:
    """Queues the worker's op `Array.name` and returns its result, or None if it cannot be used.

    The result has `dtype`, or else that of the first input. `numbers` go in the op's own
    instruction.
    """
    handles = [each._handle for each in inputs]
    given = handles[0].dtype._code
    signature = _signature(
        name, given, len(handles), (dtype._code if dtype else given,), len(numbers)
    )
    made = dispatch_direct(signature, handles, shape, numbers)
    return None if made is None else wrap(made)


def worker_ops(
    name: str, x: Tensor, shapes: Sequence[Shape], dtypes: tuple[DType, ...]
) -> list[Tensor] | None:
    """Queues an op as `worker_op` does, for one with a single input and several results."""
    signature = _signature(name, x.dtype._code, 1, tuple(each._code for each in dtypes), 0)
    if signature is None or (device := direct_device([x._handle])) is None:
        return None
    outputs = device._execute(current_scope().executor, signature, [x._handle.current()], shapes)
    return list(map(wrap, outputs))


def is_planned(x: Tensor) -> bool:
    """Returns whether ops on `x` go straight to a planner, which fuses away their temporaries."""
    return direct_device([x._handle]) is not None
