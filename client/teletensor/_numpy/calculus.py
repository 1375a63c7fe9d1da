"""Differences, integrals, interpolation and convolution of sampled functions."""

import math
from collections.abc import Iterator
from typing import Any

from teletensor._array import (
    creation,
    data_types,
    elementwise as ew,
    joining,
    rearranging,
    reductions,
    sorting,
)
from teletensor._array.linalg.matmul import matmul
from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import (
    cast,
    composite,
)
from teletensor._array.rules.promotion import (
    inexact,
    is_scalar,
    promoted,
    widened,
)
from teletensor._array.rules.shapes import (
    Axes,
    integer,
    read_axes,
    read_axis,
)
from teletensor._array.rules.sizes import (
    flattened,
    moved,
)
from teletensor._array.slicing import along
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    along_axis,
    as_default,
    check_casting,
    check_choice,
    conjugated,
    doubles,
    is_inexact,
    operand,
    precise,
)
from teletensor._numpy.shaping import sliding_window_view
from teletensor._wire.errors import (
    InvalidArgumentError,
    InvalidTypeError,
)


def _slopes(f: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Returns the derivative along the first axis. `spacing` is a number, or each gap's width."""
    is_even = is_scalar(spacing) or spacing.ndim == 0

    def gap(start: int, stop: int | None) -> Any:
        return spacing if is_even else along_axis(spacing[start:stop], 0, f.ndim)

    if is_even:
        inside = (f[2:] - f[:-2]) / (2.0 * spacing)
    else:
        left, right = gap(0, -1), gap(1, None)
        inside = (
            -right / (left * (left + right)) * f[:-2]
            + (right - left) / (left * right) * f[1:-1]
            + left / (right * (left + right)) * f[2:]
        )
    if edge_order == 1:
        first, last = (f[1:2] - f[:1]) / gap(0, 1), (f[-1:] - f[-2:-1]) / gap(-1, None)
    else:
        first = _slope_at_end(f[:1], f[1:2], f[2:3], gap(0, 1), gap(1, 2))
        last = -_slope_at_end(f[-1:], f[-2:-1], f[-3:-2], gap(-1, None), gap(-2, -1))
    return cast(joining.concat([first, inside, last]), f.dtype)


def _slope_at_end(end: Tensor, near: Tensor, far: Tensor, first: Any, second: Any) -> Tensor:
    """Returns the slope at `end` of the parabola through three points, with these gaps."""
    both = first + second
    slope: Tensor = end * (-(first + both) / (first * both)) + near * (both / (first * second))
    return ew.subtract(slope, far * (first / (second * both)))


@composite
def gradient(f: Any, *varargs: Any, axis: Axes | None = None, edge_order: int = 1) -> Any:
    """Estimates the derivative along each axis, from central differences.

    `varargs` has the spacing for all axes, or for each its spacing or its coordinates.
    """
    x = inexact("gradient", as_tensor(f))
    axes, spacings = read_axes("gradient", axis, x.ndim), list(map(operand, varargs)) or [1.0]
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidTypeError(f"gradient: needs one spacing, or one for each of {len(axes)} axes")
    check_choice("gradient", "edge_order", integer("gradient", "edge_order", edge_order), (1, 2))
    results = []
    for each, spacing in zip(axes, spacings, strict=True):
        if (size := x.shape[each]) <= edge_order:
            raise InvalidArgumentError(f"gradient: needs over {edge_order} elements, not {size}")
        if isinstance(spacing, Tensor) and spacing.ndim:
            if spacing.shape != (size,):
                raise InvalidArgumentError(
                    f"gradient: needs {size} coordinates, not {spacing.shape}"
                )
            spacing = reductions.diff(spacing if is_inexact(spacing) else doubles(spacing))
        results.append(moved(_slopes(moved(x, each, 0), spacing, edge_order), 0, each))
    return results[0] if len(results) == 1 else tuple(results)


@composite
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Tensor:
    """Integrates along `axis` by the trapezoid rule, at the points `x` or at steps of `dx`."""
    y = as_tensor(y)
    axis, widths = read_axis("trapezoid", axis, y.ndim), operand(dx)
    if x is not None:
        x = as_tensor(x)
        widths = (
            along_axis(reductions.diff(x), axis, y.ndim)
            if x.ndim == 1
            else reductions.diff(x, axis=axis - y.ndim)
        )
    return reductions.sum(widths * (along(y, axis, 1) + along(y, axis, None, -1)) / 2.0, axis)


@composite
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Tensor:
    """Returns the differences of neighbours in the flattened tensor, between any given ends."""
    x = flattened(as_tensor(ary))
    parts = [
        flattened(precise(each)) for each in (to_begin, x[1:] - x[:-1], to_end) if each is not None
    ]
    for each in parts:
        check_casting("ediff1d", each.dtype, x.dtype, "same_kind")
    return joining.concat([cast(each, x.dtype) for each in parts])


@composite
def unwrap(
    p: Any, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi
) -> Tensor:
    """Adds multiples of `period`, so that no step along `axis` is over half of that."""
    x = as_tensor(p)
    x, axis = cast(x, data_types.result_type(x, period)), read_axis("unwrap", axis, x.ndim)
    steps, half = reductions.diff(x, axis=axis), period / 2 if is_inexact(x) else period // 2
    wrapped = (steps + half) % period - half
    if 2 * half == period:
        wrapped = select((wrapped == -half) & (steps > 0), half, wrapped)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    later = along(x, axis, 1) + reductions.cumsum(
        select(is_small, 0, wrapped - steps), axis, x.dtype
    )
    return joining.concat([along(x, axis, 0, 1), later], axis)


@composite
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: float | None = None
) -> Tensor:
    """Interpolates linearly at `x` between the points `(xp, fp)`, where `xp` rises."""
    at, knots, values = doubles(x), doubles(xp), doubles(fp)
    if knots.ndim != 1 or knots.shape != values.shape or not (knots.size or not at.size):
        raise InvalidArgumentError(
            f"interp: xp and fp need one length, over 0, and have {knots.shape} and {values.shape}"
        )
    if period == 0:
        raise InvalidArgumentError("interp: the period cannot be zero")
    if not knots.size:
        return as_default(at, x, xp, fp)
    if period is not None:
        at, knots, left, right = at % abs(period), knots % abs(period), None, None
        order = sorting.argsort(knots)
        knots, values = knots[order], values[order]
        knots = joining.concat([knots[-1:] - abs(period), knots, knots[:1] + abs(period)])
        values = joining.concat([values[-1:], values, values[:1]])
    below = ew.maximum(sorting.searchsorted(knots, at, "right") - 1, 0)
    above = ew.minimum(below + 1, len(knots) - 1)
    start, stop, low, high = knots[below], knots[above], values[below], values[above]
    slope = (high - low) / select(above == below, 1, stop - start)
    result = slope * (at - start) + low
    # Beside an infinity that gives NaN, and NumPy then tries from the other end.
    result = select(ew.isnan(result), slope * (at - stop) + high, result)
    result = select((at == start) | (ew.isnan(result) & (low == high) & ~ew.isnan(at)), low, result)
    result = ew.where(at < knots[0], values[0] if left is None else left, result)
    return as_default(
        ew.where(at > knots[-1], values[-1] if right is None else right, result), x, xp, fp
    )


# An op for each element of the kernel is quickest, as the worker fuses them, unless they are many
# and small. Then the windows are multiplied by the kernel.
_MANY_SHIFTS, _FEW_ELEMENTS = 64, 4096
_WINDOW_ELEMENTS = 1 << 22


def _windows(signal: Tensor, width: int) -> Iterator[Tensor]:
    """Yields every stretch of `signal` that has this width, as the rows of small matrices."""
    rows = max(_WINDOW_ELEMENTS // width, 1)
    for start in range(0, len(signal) - width + 1, rows):
        yield sliding_window_view(signal[start : start + rows + width - 1], width)


def _inner_products(signal: Tensor, kernel: Tensor) -> list[Tensor]:
    """Returns the product of `kernel` with each stretch of `signal`, in pieces."""
    width, number = len(kernel), len(signal) - len(kernel) + 1
    if width > _MANY_SHIFTS and number < _FEW_ELEMENTS:
        return [matmul(each, kernel) for each in _windows(signal, width)]
    total = signal[:number] * kernel[0]
    for shift in range(1, width):
        total = total + signal[shift : shift + number] * kernel[shift]
    return [total]


def _edge_products(end: Tensor, kernel: Tensor, margins: tuple[int, int]) -> list[Tensor]:
    """Does the same where the kernel sticks out. A margin of zeros would make NaN of infinities."""
    padded, is_inside = (
        joining.pad(end, margins),
        joining.pad(creation.ones_like(end, bool), margins),
    )
    pairs = zip(_windows(padded, len(kernel)), _windows(is_inside, len(kernel)), strict=True)
    return [reductions.sum(x * select(mask, kernel, 0), 1, x.dtype) for x, mask in pairs]


def _convolved(name: str, a: Tensor, v: Tensor, mode: str, leans_right: bool = False) -> Tensor:
    check_choice(name, "mode", mode, ("full", "same", "valid"))
    a, v = promoted(name, *(each if each.ndim else each[None] for each in (a, v)))
    if (a.ndim, v.ndim) != (1, 1) or not (len(a) and len(v)):
        raise InvalidArgumentError(f"{name}: needs vectors with elements: {a.shape} and {v.shape}")
    signal, kernel = (widened(each) for each in ((v, a) if len(v) > len(a) else (a, v)))
    kernel, edge = kernel[::-1], len(kernel) - 1
    after = {"full": edge, "same": (edge + leans_right) // 2, "valid": 0}[mode]
    before = edge - after if mode == "same" else after
    pieces = [
        *_edge_products(signal[:edge], kernel, (before, 0)),
        *_inner_products(signal, kernel),
        *_edge_products(signal[len(signal) - edge :], kernel, (0, after)),
    ]
    return cast(joining.concat(pieces), a.dtype)


@composite
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """Convolves two vectors. `mode` is "full", "same" or "valid"."""
    return _convolved("convolve", as_tensor(a), as_tensor(v), mode)


@composite
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    """Returns the products of `a` with the conjugate of `v`, at each shift between the two."""
    a, v = as_tensor(a), as_tensor(v)
    return _convolved("correlate", a, rearranging.flip(conjugated(v)), mode, v.size > a.size)


__all__ = ["convolve", "correlate", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]
