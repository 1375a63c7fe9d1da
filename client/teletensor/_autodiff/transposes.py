"""Gradients of the ops that some of TensorFlow's gradients are made of. `jvp` depends on them.

A resize's gradient is that resize transposed, so its own gradient is the resize.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from teletensor._array.rules.ops import cast, known_shape, op
from teletensor._array.rules.sizes import sizes, vector
from teletensor._autodiff.rules import ForwardOp
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import UnimplementedError

_SETTINGS = ("align_corners", "half_pixel_centers", "kernel_type", "antialias")


def _resized_again(transposed: ForwardOp, incoming: Tensor) -> list[Tensor | None]:
    # The second input only gives a shape. `ScaleAndTranslateGrad` has a scale and a shift too.
    resized, _, *placement = transposed.inputs
    size = cast(vector(sizes(resized)[1:3]), dtypes.int32)
    attrs = {name: value for name, value in transposed.attrs.items() if name in _SETTINGS}
    resize = transposed.name.removesuffix("Grad")
    result = op(resize, incoming, size, *placement, shape=known_shape(resized), **attrs)
    return [result, None, *[None] * len(placement)]


def _missing(transposed: ForwardOp, *_: Tensor | None) -> NoReturn:
    """Stands in where TensorFlow takes such an op for a constant, which would give zeros."""
    raise UnimplementedError(f"{transposed.name} has no gradient, so there is no second derivative")


TRANSPOSES: dict[str, Callable[..., Any]] = dict.fromkeys(
    (
        "ResizeBicubicGrad",
        "ResizeBilinearGrad",
        "ResizeNearestNeighborGrad",
        "ScaleAndTranslateGrad",
    ),
    _resized_again,
) | dict.fromkeys(
    (
        "FakeQuantWithMinMaxArgsGradient",
        "FakeQuantWithMinMaxVarsGradient",
        "FakeQuantWithMinMaxVarsPerChannelGradient",
        "SparseAddGrad",
    ),
    _missing,
)
