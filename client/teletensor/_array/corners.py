"""Ops with gradients of our own, where TensorFlow's is NaN or wrong at zero.

A norm or a deviation has a corner where it is zero, and zero is the gradient that training needs
there, as for `abs`. Each op here is TensorFlow's own, with another gradient.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import cast, constant, known_shape, op
from teletensor._array.rules.sizes import broadcast_op
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

GradientRule = Callable[[Any, Tensor], Any]  # From the forward op and its gradient, to its inputs'.


@cache
def _signature(name: str, dtype: DType, inputs: int, rule: GradientRule) -> Signature:
    attrs: dict[str, Any] = {"T": dtype}
    if name == "Cumprod":
        attrs["Tidx"] = dtypes.int64
    return Signature(name, attrs, inputs, (dtype,), gradient=rule)


def _run(name: str, rule: GradientRule, *inputs: Tensor, shape: Shape) -> Tensor:
    """Queues the op `name`, with `rule` in place of TensorFlow's gradient."""
    signature = _signature(name, inputs[0].dtype, len(inputs), rule)
    return wrap(dispatch(signature, [each._handle for each in inputs], (shape,))[0])


def _one_for_zero(x: Tensor) -> Tensor:
    """Replaces 0 with 1, so that a branch that is not taken is not NaN, at any order."""
    return select(x == 0, 1, x)


def root(x: Tensor) -> Tensor:
    """Returns the square root, with a gradient of 0 at 0."""
    return _run("Sqrt", _root_gradient, x, shape=known_shape(x))


def _root_gradient(forward: Any, gradient: Tensor) -> list[Tensor]:
    (y,) = forward.outputs
    return [select(y == 0, 0, gradient / (2 * _one_for_zero(y)))]


def power(x: Tensor, exponent: float) -> Tensor:
    """Raises numbers that are not negative to a power, with a gradient of 0 at 0."""
    return _run("Pow", _power_gradient, x, constant(exponent, x.dtype), shape=known_shape(x))


def _power_gradient(forward: Any, gradient: Tensor) -> list[Tensor | None]:
    x, exponent = forward.inputs
    slope = exponent * _one_for_zero(x) ** (exponent - 1)
    return [select(x == 0, 0, gradient * slope), None]


def running_product(x: Tensor, axis: Tensor) -> Tensor:
    """Computes `cumprod`, with the right gradient where `x` is 0.

    TensorFlow's gradient divides by `x`, and gives 0 there.
    """
    return _run("Cumprod", _running_product_gradient, x, axis, shape=known_shape(x))


def _running_product_gradient(forward: Any, gradient: Tensor) -> list[Tensor | None]:
    (x, axis), (y,) = forward.inputs, forward.outputs
    if x.dtype._kind == "complex":
        x, y = broadcast_op("Conj", x), broadcast_op("Conj", y)

    def sums(values: Tensor, *, reverse: bool) -> Tensor:
        return op("Cumsum", values, axis, shape=known_shape(x), reverse=reverse)

    # The first zero's gradient is what it would be were that element 1. After it all are 0.
    is_first = (x == 0) & (sums(cast(x == 0, dtypes.int64), reverse=False) == 1)
    without = running_product(select(is_first, 1, x), axis)
    at_zero = sums(gradient * without, reverse=True)
    return [select(is_first, at_zero, sums(gradient * y, reverse=True) / _one_for_zero(x)), None]
