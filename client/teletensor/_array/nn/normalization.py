"""Layer, RMS and batch normalization. Their statistics are taken in at least `float32`."""

from typing import Any

from teletensor._array import elementwise as xp, reductions
from teletensor._array.nn.activations import real_float
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, op
from teletensor._array.rules.promotion import for_statistics, widened
from teletensor._array.rules.shapes import Axes, incompatible, read_axes, read_axis
from teletensor._array.rules.sizes import reshaped, sizes
from teletensor._array.variable import Variable
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


@composite
def rsqrt(x: Tensor, /) -> Tensor:
    """Returns `1 / sqrt(x)`."""
    x = real_float("rsqrt", x)
    return cast(op("Rsqrt", widened(x), shape=known_shape(x)), x.dtype)


def _over_root_mean_square(x: Tensor, axis: Axes, eps: float) -> Tensor:
    return x * rsqrt(reductions.mean(xp.square(x), axis, keepdims=True) + eps)


def _check_axes(name: str, x: Tensor, axis: Axes) -> None:
    if known_shape(x) is not None:
        read_axes(name, axis, x.ndim)


@composite
def layer_norm(
    x: Tensor, /, weight: Any = None, bias: Any = None, *, axis: Axes = -1, eps: float = 1e-5
) -> Tensor:
    """Scales `x` to mean 0 and variance 1 along `axis`, multiplies by `weight` and adds `bias`."""
    x, wanted = for_statistics("layer_norm", as_tensor(x), real=True)
    _check_axes("layer_norm", x, axis)
    centred = x - reductions.mean(x, axis, keepdims=True)
    result = cast(_over_root_mean_square(centred, axis, eps), wanted)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


@composite
def rms_norm(x: Tensor, /, weight: Any = None, *, axis: Axes = -1, eps: float = 1e-5) -> Tensor:
    """Scales `x` so that its squares have mean 1 along `axis`, and multiplies by `weight`."""
    x, wanted = for_statistics("rms_norm", as_tensor(x), real=True)
    _check_axes("rms_norm", x, axis)
    result = cast(_over_root_mean_square(x, axis, eps), wanted)
    return result if weight is None else result * weight


@composite
def batch_norm(
    x: Tensor,
    /,
    mean: Any = None,
    variance: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    training: bool = False,
    momentum: float = 0.99,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Scales each channel to mean 0 and variance 1, multiplies by `weight` and adds `bias`.

    The channels are along `axis`, and each other argument is a vector of them. With `training` the
    statistics are those of `x`. Then `mean` and `variance`, if given, are variables that keep a
    running average, as Keras's do: `momentum` of the old value, and the rest from this batch.
    """
    x, wanted = for_statistics("batch_norm", as_tensor(x), real=True)
    axis = read_axis("batch_norm", axis, x.ndim)
    channels = sizes(x)[axis]

    def per_channel(what: str, value: Any) -> Tensor:
        vector = cast(as_tensor(value), x.dtype)
        if incompatible(known_shape(vector), (known_shape(x) or ())[axis : axis + 1]):
            raise InvalidArgumentError(
                f"batch_norm: {what} has shape {known_shape(vector)}, for {channels} channels"
            )
        return reshaped(vector, [channels, *[1] * (x.ndim - 1 - axis)])

    scale, offset = (
        None if value is None else per_channel(what, value)
        for what, value in (("weight", weight), ("bias", bias))
    )
    if training:
        if not all(each is None or isinstance(each, Variable) for each in (mean, variance)):
            raise InvalidTypeError("batch_norm: to train, mean and variance are variables, or None")
        others = [each for each in range(x.ndim) if each != axis]
        centre = reductions.mean(x, others)
        centred = x - per_channel("mean", centre)
        spread = reductions.mean(xp.square(centred), others)
        for running, new in ((mean, centre), (variance, spread)):
            if running is not None:
                running.assign(widened(running) * momentum + new * (1 - momentum))
    elif mean is None or variance is None:
        raise InvalidArgumentError("batch_norm: give mean and variance, or training=True")
    else:
        centred, spread = x - per_channel("mean", mean), variance
    factor = rsqrt(per_channel("variance", spread) + eps)
    result = centred * (factor if scale is None else factor * scale)
    return cast(result if offset is None else result + offset, wanted)


__all__ = ["batch_norm", "layer_norm", "rms_norm", "rsqrt"]
