"""Reads tensors between their elements, for the ops that warp and scale images."""

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from functools import partial, reduce
from typing import Any

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
)
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    floats,
    widened,
)
from teletensor import Tensor

_FILL_MODES = ("constant", "nearest", "wrap", "mirror", "reflect")


def check_choice(what: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(
            f"Invalid value for argument `{what}`. It is one of {list(choices)}, not {value!r}"
        )


def _folded(index: Tensor, size: int, fill_mode: str) -> Any:
    """Brings indices that are outside an axis into it."""
    if fill_mode == "wrap":
        return index % size
    if fill_mode == "reflect":  # The edge is repeated.
        return tt.minimum(index % (2 * size), (-1 - index) % (2 * size))
    if fill_mode == "mirror" and size > 1:
        return tt.minimum(index % (2 * size - 2), -index % (2 * size - 2))
    return tt.clip(index, 0, size - 1)


def _neighbours(place: Tensor, is_linear: bool) -> list[tuple[Tensor, Any]]:
    """Returns the indices that a coordinate lies between, each with its weight."""
    if tt.isdtype(place.dtype, "integral"):
        return [(cast(place, "int64"), 1)]
    if not is_linear:
        return [(cast(tt.trunc(place + tt.sign(place) / 2), "int64"), 1)]
    below = tt.floor(place)
    index = cast(below, "int64")
    return [(index, 1 - (place - below)), (index + 1, place - below)]


def sample(
    x: Tensor, coordinates: Sequence[Tensor], is_linear: bool, fill_mode: str, fill_value: Any
) -> Tensor:
    """Interpolates `x` at coordinates on its leading axes. Any further axes are carried along."""
    check_choice("fill_mode", fill_mode, _FILL_MODES)
    values = widened(floats(x))
    carried = (..., *[None] * (x.ndim - len(coordinates)))
    terms = []
    for corner in itertools.product(*(_neighbours(each, is_linear) for each in coordinates)):
        pairs = list(zip((index for index, _ in corner), x.shape, strict=False))
        term = values[tuple(_folded(index, size, fill_mode) for index, size in pairs)]
        if fill_mode == "constant":
            is_inside = reduce(operator.and_, ((n >= 0) & (n < size) for n, size in pairs))
            term = tt.where(is_inside[carried], term, cast(fill_value, term.dtype))
        weight = math.prod(weight for _, weight in corner)
        terms.append(term * cast(weight, term.dtype)[carried])
    result = sum(terms[1:], start=terms[0])
    return cast(tt.round(result) if tt.isdtype(x.dtype, "integral") else result, x.dtype)


def _triangle(distance: Tensor) -> Any:
    return tt.nn.relu(1 - distance)


def _cubic(distance: Tensor) -> Any:
    """Keys's kernel, with a = -0.5."""
    near = 1 + distance**2 * (1.5 * distance - 2.5)
    far = -0.5 * (distance - 1) * (distance - 2) ** 2
    return tt.where(distance < 1, near, tt.where(distance < 2, far, 0))


def _lanczos(radius: int, distance: Tensor) -> Any:
    return tt.where(distance < radius, tt.sinc(distance) * tt.sinc(distance / radius), 0)


_KERNELS: dict[str, Function] = {
    **dict.fromkeys(("linear", "bilinear", "trilinear"), _triangle),
    **dict.fromkeys(("cubic", "bicubic", "tricubic"), _cubic),
    "lanczos3": partial(_lanczos, 3),
    "lanczos5": partial(_lanczos, 5),
}


def scale_and_translate(
    images: Any,
    output_shape: Sequence[int],
    scale: Any,
    translation: Any,
    spatial_dims: Sequence[int],
    method: str,
    antialias: bool = True,
) -> Tensor:
    """Multiplies each spatial axis by a matrix of weights."""
    check_choice("method", method, _KERNELS)
    given = convert_to_tensor(images)
    x = widened(floats(given))
    scale, translation = cast(scale, x.dtype), cast(translation, x.dtype)
    for number, axis in enumerate(spatial_dims):
        old, new = (tt.arange(dims[axis], dtype=x.dtype) + 0.5 for dims in (x.shape, output_shape))
        sources = (new - translation[number]) / scale[number]
        sharpness = tt.minimum(scale[number], 1) if antialias else 1
        weights = _KERNELS[method](abs(old[:, None] - sources) * sharpness)
        totals = tt.sum(weights, 0)
        is_inside = (sources >= 0) & (sources <= x.shape[axis]) & (abs(totals) > 1e-4)
        weights = tt.where(is_inside, weights / tt.where(is_inside, totals, 1), 0)
        x = tt.moveaxis(tt.moveaxis(x, axis, -1) @ weights, -1, axis)
    if tt.isdtype(given.dtype, "integral"):
        x = tt.clip(tt.round(x), cast(tt.min(given), x.dtype), cast(tt.max(given), x.dtype))
    return cast(x, given.dtype)
