"""Resizing images."""

from teletensor._array.nn.activations import real_float
from teletensor._array.nn.windows import PerAxis, checked_axes, per_axis
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, constant, op
from teletensor._array.rules.sizes import iota, sizes, vector
from teletensor._array.slicing import gathered
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

# Each method's own op, if it has one, and its kernel's name for the general op.
_METHODS = {
    "bilinear": ("ResizeBilinear", "triangle"),
    "bicubic": ("ResizeBicubic", "keyscubic"),
    "lanczos3": (None, "lanczos3"),
    "lanczos5": (None, "lanczos5"),
}


@composite
def resize(
    images: Tensor, /, size: PerAxis, method: str = "bilinear", *, antialias: bool = False
) -> Tensor:
    """Resamples images to the height and width `size`, as `tf.image.resize` does.

    `method` is "nearest", which keeps the dtype, or "bilinear", "bicubic", "lanczos3" or
    "lanczos5", which work in `float32`. With `antialias` those average all that they shrink.
    """
    images, wanted = as_tensor(images), per_axis("resize", "size", size, 2)
    batch, *_, channels = checked_axes("resize", images, 2, "batch, {}, channels")
    space = sizes(images)[1:3]
    if method == "nearest":
        for axis, (old, new) in enumerate(zip(space, wanted, strict=True), 1):
            images = gathered(images, (2 * iota(new) + 1) * old // (2 * new), axis)
        return images
    if method not in _METHODS:
        raise InvalidArgumentError(
            f"resize: method must be one of {['nearest', *_METHODS]}, not {method!r}"
        )
    images, (own_op, kernel) = real_float("resize", images), _METHODS[method]
    inputs = cast(images, dtypes.float32), constant(wanted, dtypes.int32)
    shape = (batch, *wanted, channels)
    if own_op and not antialias:
        return cast(op(own_op, *inputs, shape=shape, half_pixel_centers=True), images.dtype)
    scales = constant(wanted, dtypes.float32) / cast(vector(space), dtypes.float32)
    shift = constant([0, 0], dtypes.float32)
    attrs = {"kernel_type": kernel, "antialias": bool(antialias)}
    return cast(op("ScaleAndTranslate", *inputs, scales, shift, shape=shape, **attrs), images.dtype)


__all__ = ["resize"]
