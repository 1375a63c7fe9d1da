"""Programs that TensorFlow gets wrong on a GPU, unless the worker steps in.

Each runs on the current device, and returns what is wrong, or "" if nothing is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import teletensor as tt
from teletensor._cli.doctor.families import difference

_WRITES = 100_000  # Enough for many of a GPU's threads to race.


def _refuses(program: Callable[[], Any], error: type[Exception]) -> str:
    try:
        value = tt.fetch(program())
    except error:
        return ""
    return f"gives {np.ravel(value)[:8].tolist()} in place of an error"


def dataset() -> str:
    """Runs the ops that `from_tf` would, which itself needs TensorFlow on the client."""
    ops = tt.raw_ops
    spec = {"output_types": [tt.int64], "output_shapes": [()]}
    iterator = ops.AnonymousIteratorV3(**spec)
    start, stop, step = map(tt.asarray, (5, 8, 1))
    ops.MakeIterator(
        dataset=ops.RangeDataset(start=start, stop=stop, step=step, **spec), iterator=iterator
    )
    optionals = [ops.IteratorGetNextAsOptional(iterator=iterator, **spec) for _ in range(3)]
    doubled = [2 * ops.OptionalGetValue(optional=each, **spec)[0] for each in optionals]
    return difference(tt.fetch(doubled), [10, 12, 14])


def complex_variable() -> str:
    variable = tt.Variable(np.array([1 + 2j], np.complex64))
    variable.assign_add(variable * 1j)
    return difference(variable.numpy(), [-1 + 3j])


def bfloat16_optimizer() -> str:
    variables = [tt.Variable(tt.ones(4, dtype=tt.bfloat16)) for _ in range(2)]
    for variable, optimizer in zip(
        variables, (tt.optim.SGD(0.25), tt.optim.Adam(0.25)), strict=True
    ):
        optimizer.apply([tt.ones_like(variable)], [variable])
    return difference(tt.fetch(variables), np.full((2, 4), 0.75), 0.01)


def integers_in_control_flow() -> str:
    @tt.function
    def program(x: tt.Tensor) -> Any:
        largest = tt.cond(x[0] > 0, lambda: tt.argmax(x), lambda: tt.argmin(x))
        return largest + tt.fori_loop(0, x[0], lambda _, order: tt.argsort(order), x)

    values = np.array([3, 9, 1, 4])
    return difference(program(tt.asarray(values)).numpy(), 1 + np.argsort(values))


def text() -> str:
    words = tt.asarray(["tele", "tensor", "é"])[tt.asarray([2, 0])]
    got = words.numpy().tolist()
    return "" if got == ["é".encode(), b"tele"] else f"gives {got}"


def _too_far() -> tt.Tensor:
    """Indices that the worker computes. The client would itself refuse those that it knows."""
    return tt.arange(1, 10, 8)


def bad_read() -> str:
    return _refuses(lambda: tt.arange(1.0, 5.0)[_too_far()], IndexError)


def bad_write() -> str:
    x = tt.arange(1.0, 5.0)

    def write() -> tt.Tensor:
        x[_too_far()] = -1.0
        return x

    return _refuses(write, IndexError) or difference(x.numpy(), [1, 2, 3, 4])


def repeated_writes() -> str:
    places, values = np.arange(_WRITES) % 7, np.arange(_WRITES, dtype=np.float32)
    x, wanted = tt.zeros(7, dtype=tt.float32), np.zeros(7)
    x[tt.asarray(places)], wanted[places] = tt.asarray(values), values
    return difference(x.numpy(), wanted)


def division_by_zero() -> str:
    return _refuses(
        lambda: tt.asarray([7, 8]) // tt.asarray([1, 0]), tt.errors.InvalidArgumentError
    )


def float32_precision() -> str:
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    return difference((tt.asarray(a) @ tt.asarray(b)).numpy(), a.astype(float) @ b, 2e-5)


def too_large(limit: int) -> str:
    """Asks for more than the device's limit, which takes nothing from its other users."""
    return _refuses(
        lambda: tt.ones(limit // 4 + 1, dtype=tt.float32).sum(), tt.errors.ResourceExhaustedError
    )


# A worker from before GPUs were supported loses all its clients' tensors to these.
CRASHING: dict[str, Callable[[], str]] = {
    "iterating over a dataset": dataset,
    "updating a complex variable": complex_variable,
}
OTHERS: dict[str, Callable[[], str]] = {
    "strings": text,
    "optimizers on bfloat16": bfloat16_optimizer,
    "argmax and argsort in control flow": integers_in_control_flow,
    "reading at a bad index": bad_read,
    "writing at a bad index": bad_write,
    "writing at repeated indices": repeated_writes,
    "integer division by zero": division_by_zero,
}
