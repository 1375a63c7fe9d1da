"""`tt.grad` and `tt.value_and_grad`: gradients as functions."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import known_shape, op
from teletensor._autodiff.rules import is_differentiable
from teletensor._autodiff.tape import GradientTape
from teletensor._core.nest import map_leaves
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def _as_source(value: Any) -> Tensor:
    """Gives a value a handle of its own, so that one value passed twice gets two gradients."""
    x = as_tensor(value)
    if not is_differentiable(x.dtype):
        raise InvalidTypeError(f"cannot differentiate with respect to {x.dtype}; give floats")
    return op("Identity", x, shape=known_shape(x))


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0
) -> Callable[..., Any]:
    """Returns a function that gives `function`'s result, and the gradient of its sum.

    The gradient is with respect to the argument at `argnums`, which may be a nest. A sequence of
    positions gives a tuple of gradients.
    """
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= each < len(args) for each in positions):
            raise InvalidArgumentError(f"grad: argnums is {argnums}, for {len(args)} arguments")
        given = list(args)
        for position in positions:
            given[position] = map_leaves(_as_source, given[position])
        sources = tuple(given[position] for position in positions)
        with GradientTape() as tape:
            tape.watch(sources)
            value = function(*given, **kwargs)
        gradients = tape.gradient(value, sources)
        return value, gradients[0] if isinstance(argnums, int) else gradients

    return run


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Returns a function that gives the gradient of the sum of `function`'s result.

    `argnums` is as for `value_and_grad`.
    """
    both = value_and_grad(function, argnums)
    return wraps(function)(lambda *args, **kwargs: both(*args, **kwargs)[1])
