"""Convolutions, pools, and the ops that rearrange an image's blocks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras.src.backend.common import (
    backend_utils,
    standardize_data_format,
)

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
)
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    floats,
)
from teletensor import Tensor

_CONVOLUTIONS = tt.nn.conv1d, tt.nn.conv2d, tt.nn.conv3d
_TRANSPOSES = tt.nn.conv_transpose1d, tt.nn.conv_transpose2d, tt.nn.conv_transpose3d


def _channels_last(inputs: Any, data_format: str | None) -> Tensor:
    x = convert_to_tensor(inputs)
    if x.ndim not in (3, 4, 5):
        raise ValueError(f"the inputs must have 1, 2 or 3 spatial axes, not shape {x.shape}")
    return tt.moveaxis(x, 1, -1) if _is_first(data_format) else x


def _in_format(x: Tensor, data_format: str | None) -> Tensor:
    return tt.moveaxis(x, -1, 1) if _is_first(data_format) else x


def _is_first(data_format: str | None) -> bool:
    return bool(standardize_data_format(data_format) == "channels_first")


def _per_axis(value: Any, count: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * count


def conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x, kernel = _channels_last(inputs, data_format), convert_to_tensor(kernel)
    groups, spare = divmod(x.shape[-1], kernel.shape[-2])
    if spare:
        raise ValueError(
            "The number of input channels must be evenly divisible by the kernel's: "
            f"{x.shape[-1]} and {kernel.shape[-2]}"
        )
    result = _CONVOLUTIONS[x.ndim - 3](x, kernel, strides, padding, dilation_rate, groups=groups)
    return _in_format(result, data_format)


def depthwise_conv(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x, kernel = convert_to_tensor(inputs), convert_to_tensor(kernel)
    backend_utils.check_conv_input_channels(x, kernel, standardize_data_format(data_format))
    one_each = tt.reshape(kernel, (*kernel.shape[:-2], 1, -1))
    return conv(x, one_each, strides, padding, data_format, dilation_rate)


def separable_conv(
    inputs: Any,
    depthwise_kernel: Any,
    pointwise_kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x = depthwise_conv(inputs, depthwise_kernel, strides, padding, data_format, dilation_rate)
    return conv(x, pointwise_kernel, data_format=data_format)


def conv_transpose(
    inputs: Any,
    kernel: Any,
    strides: Any = 1,
    padding: str = "valid",
    output_padding: Any = None,
    data_format: str | None = None,
    dilation_rate: Any = 1,
) -> Tensor:
    x, kernel = convert_to_tensor(inputs), convert_to_tensor(kernel)
    data_format = standardize_data_format(data_format)
    backend_utils.check_conv_transpose_input_channels(x, kernel, data_format)
    # Keras says how much the spread-out input is padded, of which `reach` would cut nothing off.
    pads = backend_utils.compute_conv_transpose_padding_args_for_jax(
        x.shape, kernel.shape, strides, padding, output_padding, dilation_rate
    )
    gaps = _per_axis(dilation_rate, len(pads))
    reaches = [(size - 1) * gap for size, gap in zip(kernel.shape, gaps, strict=False)]
    cuts = [(n - before, n - after) for n, (before, after) in zip(reaches, pads, strict=True)]
    result = _TRANSPOSES[x.ndim - 3](
        _channels_last(x, data_format),
        kernel,
        strides,
        [(before, max(after, 0)) for before, after in cuts],
        gaps,
        output_padding=[max(-after, 0) for _, after in cuts],
    )
    return _in_format(result, data_format)


def _pool(*by_rank: Function) -> Function:
    def call(
        inputs: Any,
        pool_size: Any,
        strides: Any = None,
        padding: str = "valid",
        data_format: str | None = None,
    ) -> Tensor:
        x = _channels_last(inputs, data_format)
        return _in_format(by_rank[x.ndim - 3](x, pool_size, strides, padding), data_format)

    return call


max_pool = _pool(tt.nn.max_pool1d, tt.nn.max_pool2d, tt.nn.max_pool3d)
average_pool = _pool(tt.nn.avg_pool1d, tt.nn.avg_pool2d, tt.nn.avg_pool3d)


def _adaptive_pool(inputs: Any, output_size: Any, data_format: str | None, is_mean: bool) -> Tensor:
    """Pools one axis at a time. A window shorter than the others repeats its last element."""
    x = _channels_last(inputs, data_format)
    for axis, count in enumerate(_per_axis(output_size, x.ndim - 2), 1):
        edges = np.arange(count + 1) * x.shape[axis] / count
        starts, ends = np.floor(edges[:-1, None]).astype(int), np.ceil(edges[1:, None]).astype(int)
        places = starts + np.arange((ends - starts).max())
        windows = tt.take(tt.moveaxis(x, axis, -1), np.minimum(places, ends - 1), -1)
        if is_mean:
            pooled = tt.sum(windows * cast((places < ends) / (ends - starts), x.dtype), -1)
        else:
            pooled = tt.max(windows, -1)
        x = tt.moveaxis(pooled, -1, axis)
    return _in_format(x, data_format)


def adaptive_average_pool(inputs: Any, output_size: Any, data_format: str | None = None) -> Tensor:
    return _adaptive_pool(floats(inputs), output_size, data_format, is_mean=True)


def adaptive_max_pool(inputs: Any, output_size: Any, data_format: str | None = None) -> Tensor:
    return _adaptive_pool(inputs, output_size, data_format, is_mean=False)


def _patch_pixels(
    size: Sequence[int], kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Any:
    """Numbers the pixel at each place of each patch, as (places, patches). Padding is -1."""
    lines = []
    options = (_per_axis(each, 2) for each in (kernel_size, dilation, padding, stride))
    for length, extent, gap, margin, step in zip(size, *options, strict=True):
        starts = np.arange(-margin, length + margin - (extent - 1) * gap, step)
        places = np.arange(extent)[:, None] * gap + starts
        lines.append(np.where(places < length, places, -1))
    rows, columns = lines[0][:, None, :, None], lines[1][None, :, None, :]
    numbers = np.where((rows < 0) | (columns < 0), -1, rows * size[1] + columns)
    return numbers.reshape(len(lines[0]) * len(lines[1]), -1)


def unfold(
    input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    x = convert_to_tensor(input)
    pixels = _patch_pixels(x.shape[2:], kernel_size, dilation, padding, stride)
    ending_in_zero = tt.pad(tt.reshape(x, (*x.shape[:2], -1)), [(0, 0), (0, 0), (0, 1)])
    return tt.reshape(tt.take(ending_in_zero, pixels, -1), (x.shape[0], -1, pixels.shape[1]))


def fold(
    x: Any, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Tensor:
    x, size = convert_to_tensor(x), _per_axis(output_size, 2)
    pixels = _patch_pixels(size, kernel_size, dilation, padding, stride)
    patches = tt.transpose(tt.reshape(x, (x.shape[0], -1, *pixels.shape)), (2, 3, 0, 1))
    sums = tt.nn.segment_sum(patches, tt.asarray(pixels), math.prod(size))
    return tt.reshape(tt.moveaxis(sums, 0, -1), (x.shape[0], -1, *size))


def depth_to_space(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    x, n = _channels_last(x, data_format), block_size
    batch, height, width, _ = x.shape
    if _is_first(data_format):  # There a block's channels are consecutive.
        blocks = tt.moveaxis(tt.reshape(x, (batch, height, width, -1, n, n)), 3, -1)
    else:
        blocks = tt.reshape(x, (batch, height, width, n, n, -1))
    images = tt.reshape(tt.swapaxes(blocks, 2, 3), (batch, height * n, width * n, -1))
    return _in_format(images, data_format)


def space_to_depth(x: Any, block_size: int, data_format: str = "channels_last") -> Tensor:
    x, n = _channels_last(x, data_format), block_size
    batch, height, width, _ = x.shape
    blocks = tt.swapaxes(tt.reshape(x, (batch, height // n, n, width // n, n, -1)), 2, 3)
    blocks = tt.moveaxis(blocks, -1, 3) if _is_first(data_format) else blocks
    return _in_format(tt.reshape(blocks, (*blocks.shape[:3], -1)), data_format)


__all__ = [
    "adaptive_average_pool",
    "adaptive_max_pool",
    "average_pool",
    "conv",
    "conv_transpose",
    "depth_to_space",
    "depthwise_conv",
    "fold",
    "max_pool",
    "separable_conv",
    "space_to_depth",
    "unfold",
]
