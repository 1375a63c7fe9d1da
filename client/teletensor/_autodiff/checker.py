"""Checking gradients against central differences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from teletensor._array.data_types import finfo
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._autodiff.rules import is_differentiable
from teletensor._autodiff.tape import GradientTape
from teletensor._core.fetch import fetch
from teletensor._core.nest import leaves
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import GradientMismatchError, InvalidArgumentError, InvalidTypeError


@dataclass(frozen=True)
class GradientCheck:
    """The element whose gradient is furthest from its estimate."""

    argument: int
    index: tuple[int, ...]
    analytic: complex
    numeric: complex
    error: float  # The difference, over the estimate's magnitude if that is above 1.

    def __str__(self) -> str:
        return (
            f"argument {self.argument} at index {self.index}: the gradient is {self.analytic:.6g} "
            f"and central differences give {self.numeric:.6g}, an error of {self.error:.2g}"
        )


def check_gradients(
    function: Callable[..., Any], args: Sequence[Any], *, tolerance: float | None = None
) -> GradientCheck:
    """Compares the gradients of `function(*args)` with central differences.

    It returns the worst element, or raises an `AssertionError` that names it if its error is above
    `tolerance`. Floats are widened to 64 bits, unless the function refuses those. The function runs
    twice for each element, so keep the arguments small.
    """
    tensors = [as_tensor(each) for each in (args if isinstance(args, list | tuple) else [args])]
    wide = {"float": dtypes.float64, "complex": dtypes.complex128}
    try:
        widened = [asarray(each, wide.get(each.dtype._kind)) for each in tensors]
        worst, eps = _compare(function, widened)
    except InvalidTypeError:
        worst, eps = _compare(function, tensors)
    if not worst.error <= (max(eps ** (1 / 3), 1e-5) if tolerance is None else tolerance):
        raise GradientMismatchError(f"check_gradients: {worst}")
    return worst


def _compare(function: Callable[..., Any], tensors: list[Tensor]) -> tuple[GradientCheck, float]:
    """Returns the element with the largest error, and the epsilon of the coarsest float in use."""
    values = fetch(tensors)

    def arguments(changed: int = -1, value: Any = None) -> list[Tensor]:
        """Makes fresh tensors of the arguments, with `value` in place of number `changed`."""
        given = [value if i == changed else each for i, each in enumerate(values)]
        return [asarray(each, device=x.device) for each, x in zip(given, tensors, strict=True)]

    def results(given: list[Tensor]) -> list[Tensor]:
        found = map(as_tensor, leaves(function(*given)))
        return [each for each in found if is_differentiable(each.dtype)]

    sources = arguments()
    with GradientTape() as tape:
        tape.watch(sources)
        outputs = results(sources)
    # Unequal weights, since errors could cancel in a plain sum.
    rng = np.random.default_rng(0)
    weights = [_weights(rng, each) for each in outputs]
    analytic = fetch(tape.gradient(outputs, sources, weights))
    eps = max((finfo(x).eps for x in (*outputs, *sources) if is_differentiable(x.dtype)), default=1)

    checks = []
    for position, value in enumerate(values):
        if not is_differentiable(tensors[position].dtype):
            continue
        directions = (1, 1j) if value.dtype.kind == "c" else (1,)
        for index in np.ndindex(value.shape):
            numeric = 0.0
            for direction in directions:
                upper, lower = value.copy(), value.copy()
                step = eps ** (1 / 3) * max(1, abs(value[index])) * direction
                upper[index] += step
                lower[index] -= step
                above, below = fetch([results(arguments(position, end)) for end in (upper, lower)])
                parts = zip(weights, above, below, strict=True)
                change = sum(np.vdot(w, a - b).real for w, a, b in parts)
                numeric += direction * float(change / abs(upper[index] - lower[index]))  # type: ignore[assignment]
            ours = 0.0 if analytic[position] is None else analytic[position][index].item()
            error = abs(ours - numeric) / max(1, abs(numeric))
            checks.append(GradientCheck(position, index, ours, numeric, error))
    if not checks or not outputs:
        raise InvalidArgumentError("check_gradients: needs a float argument and a float result")
    return max(checks, key=lambda check: np.nan_to_num(check.error, nan=np.inf)), eps


def _weights(rng: np.random.Generator, output: Tensor) -> Any:
    """Draws a weight near 1 for each element of `output`."""
    weights = rng.uniform(0.5, 1.5, output.shape) if output.size > 1 else np.ones(output.shape)
    if output.dtype._kind == "complex":
        return weights + 1j * rng.uniform(0.5, 1.5, output.shape)
    return weights
