"""Convolutions in one, two and three dimensions, and their transposes.

TensorFlow's CPU kernels, or their gradients, lack groups and most dilations. Those are made here of
plain convolutions.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from teletensor._array.joining import concat
from teletensor._array.nn.activations import real_float
from teletensor._array.nn.windows import (
    Margins,
    Padding,
    PerAxis,
    Windows,
    checked_axes,
    margin_table,
    padded,
    per_axis,
    read_padding,
)
from teletensor._array.rules.ops import axis_operand, cast, composite, ints, known_shape, op, ops
from teletensor._array.rules.promotion import promoted
from teletensor._array.rules.shapes import count, differ, integers
from teletensor._array.rules.sizes import filled, moved, reshaped, sizes, static, vector, with_axis
from teletensor._array.slicing import Span, along, sliced, with_slice
from teletensor._core.dispatch import current_handler
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError

_INPUT = "batch, {}, channels"


def _operands(name: str, x: Any, filters: Any) -> list[Tensor]:
    return [real_float(name, each) for each in promoted(name, x, filters)]


def _extents(kernel: Sequence[int | None], gaps: Sequence[int]) -> list[int | None]:
    """Returns how much of the input a dilated filter spans."""
    return [(size - 1) * gap + 1 if size else size for size, gap in zip(kernel, gaps, strict=True)]


def _convolve(
    rank: int,
    x: Tensor,
    filters: Tensor,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    groups: int,
) -> Tensor:
    """Checks the arguments of a convolution in `rank` dimensions, and runs it."""
    name = f"conv{rank}d"
    x, filters = _operands(name, x, filters)
    _, *space, channels = checked_axes(name, x, rank, _INPUT)
    *kernel, inputs, outputs = checked_axes(name, filters, rank, "{}, inputs, outputs")
    if not count(name, "groups", groups) or (outputs or 0) % groups:
        raise InvalidArgumentError(f"{name}: {groups} groups do not divide {outputs} outputs")
    if differ(channels, inputs and inputs * groups):
        grouped = f", in {groups} groups" if groups > 1 else ""
        raise InvalidArgumentError(
            f"{name}: channels differ: {known_shape(x)} and {known_shape(filters)}{grouped}"
        )
    gaps = per_axis(name, "dilations", dilations, rank)
    windows = Windows(
        _extents(kernel, gaps),
        per_axis(name, "strides", strides, rank),
        read_padding(name, padding, rank),
    )
    windows.counts(name, space)  # Only a check.
    if rank > 1:
        return _dilated(x, filters, windows, gaps, groups)
    rows = _dilated(
        with_axis(x, 1), with_axis(filters, 0), windows.as_one_row(), (1, *gaps), groups
    )
    return _without_rows(rows)


def _without_rows(x: Tensor) -> Tensor:
    """Takes the height of 1 away from images."""
    batch, _, length, channels = known_shape(x) or (None,) * 4
    return op("Squeeze", x, shape=(batch, length, channels), squeeze_dims=(1,))


def _dilated(
    x: Tensor, filters: Tensor, windows: Windows, gaps: Sequence[int], groups: int
) -> Tensor:
    """Convolves with gaps between the filters' elements."""
    if max(gaps) == 1:
        return _grouped(x, filters, windows, groups)
    if len(gaps) == 2 and groups == 1 and not current_handler().lowering.differentiable:
        return _kernel("Conv2D", x, filters, windows, dilations=(1, *gaps, 1))
    # The elements that a filter meets together become an example of their own.
    batch, *space, channels = sizes(x)
    margins, spare, steps, counts = [], [], [], []
    for size, (before, after), gap, extent in zip(
        space, windows.margins(space), gaps, windows.extents, strict=True
    ):
        extra = -(size + before + after) % gap
        margins.append((before, after + extra))
        spare.append((0, extra))
        steps.append((size + before + after + extra) // gap)
        counts.append(size + before + after - extent + 1)
    dense = Windows(static(sizes(filters)[:-2]), [1] * len(gaps), "VALID")
    if x.device._divides_work:  # These two ops interleave the examples, which undoes their split.
        result = _grouped(_pulled_apart(padded(x, margins), gaps), filters, dense, groups)
        wanted = (Span(), *(Span(stop=each) for each in counts))
        return _strided(sliced(_put_together(result, gaps), wanted), windows)
    shape = static([batch * math.prod(gaps), *steps, channels])
    apart = op("SpaceToBatchND", x, ints(gaps), margin_table(margins), shape=shape)
    result = _grouped(apart, filters, dense, groups)
    shape = static([batch, *counts, sizes(filters)[-1]])
    return _strided(
        op("BatchToSpaceND", result, ints(gaps), margin_table(spare), shape=shape), windows
    )


def _pulled_apart(x: Tensor, gaps: Sequence[int]) -> Tensor:
    """Makes examples of the elements that lie `gaps` apart, in the order of the batch."""
    batch, *space, channels = x.shape
    steps = [size // gap for size, gap in zip(space, gaps, strict=True)]
    x = reshaped(x, [batch, *itertools.chain(*zip(steps, gaps, strict=True)), channels])
    for axis in range(1, len(gaps) + 1):
        x = moved(x, 2 * axis, axis)
    return reshaped(x, [batch * math.prod(gaps), *steps, channels])


def _put_together(x: Tensor, gaps: Sequence[int]) -> Tensor:
    """Undoes `_pulled_apart`."""
    examples, *steps, channels = x.shape
    batch = examples // math.prod(gaps)
    x = reshaped(x, [batch, *gaps, *steps, channels])
    for axis in range(len(gaps), 0, -1):
        x = moved(x, axis, 2 * axis)
    return reshaped(x, [batch, *(n * gap for n, gap in zip(steps, gaps, strict=True)), channels])


def _strided(x: Tensor, windows: Windows) -> Tensor:
    """Picks the windows at each stride from the result of all."""
    if max(windows.strides) == 1:
        return x
    return sliced(x, (Span(), *(Span(step=each) for each in windows.strides)))


def _grouped(x: Tensor, filters: Tensor, windows: Windows, groups: int) -> Tensor:
    """Convolves each group of channels with its own filters."""
    is_image = len(windows.strides) == 2
    if groups == 1:
        return _kernel("Conv2D" if is_image else "Conv3D", x, filters, windows)
    *kernel, inputs, outputs = sizes(filters)
    if is_image and static([inputs]) == (1,):
        return _depthwise(x, reshaped(filters, [*kernel, groups, outputs // groups]), windows)
    pairs = zip(_channel_groups(x, groups), _channel_groups(filters, groups), strict=True)
    return concat([_grouped(*pair, windows, 1) for pair in pairs], axis=-1)


def _channel_groups(x: Tensor, groups: int) -> list[Tensor]:
    *others, channels = sizes(x)
    shapes = [static([*others, channels // groups])] * groups
    return ops("Split", axis_operand(len(others)), x, shapes=shapes, num_split=groups)


def _depthwise(x: Tensor, filters: Tensor, windows: Windows) -> Tensor:
    """Convolves each channel of images alone. The kernel takes one stride for both axes."""
    down, across = windows.strides
    if known_shape(x) and static(sizes(x))[1] == 1:
        return _kernel("DepthwiseConv2dNative", x, filters, windows._replace(strides=[across] * 2))
    if down == across:
        return _kernel("DepthwiseConv2dNative", x, filters, windows)
    x = padded(x, windows.margins(sizes(x)[1:-1]))
    return _strided(_depthwise(x, filters, Windows(windows.extents, (1, 1), "VALID")), windows)


def _kernel(name: str, x: Tensor, filters: Tensor, windows: Windows, **attrs: Any) -> Tensor:
    """Queues one of TensorFlow's convolutions."""
    if name == "Conv3D" and not isinstance(windows.padding, str):
        x, windows = padded(x, windows.padding), windows._replace(padding="VALID")
    unknown = (None,) * (len(windows.strides) + 2)
    batch, *space, _ = known_shape(x) or unknown
    *_, inputs, outputs = known_shape(filters) or unknown
    if name == "DepthwiseConv2dNative":
        outputs = inputs and outputs and inputs * outputs
    shape = (batch, *windows.counts(name, space), outputs)
    return op(name, x, filters, shape=shape, **windows.attrs(), **attrs)


def _spread_out(filters: Tensor, gaps: Sequence[int]) -> Tensor:
    """Puts zeros in the gaps between the elements of filters."""
    if max(gaps) == 1:
        return filters
    *kernel, outputs, inputs = sizes(filters)
    zeros = filled([*_extents(kernel, gaps), outputs, inputs], 0, filters.dtype)
    return with_slice(zeros, tuple(Span(step=gap) for gap in gaps), filters)


def _crops(extents: Sequence[int], strides: Sequence[int], padding: str | Margins) -> Margins:
    """Returns how much a transpose cuts from each end of its full result, or if negative, adds."""
    if not isinstance(padding, str):
        return padding
    overlaps = [extent - stride for extent, stride in zip(extents, strides, strict=True)]
    if padding == "VALID":
        return [(0, min(each, 0)) for each in overlaps]
    return [(max(each, 0) // 2, each - max(each, 0) // 2) for each in overlaps]


def _convolve_transposed(
    rank: int,
    x: Tensor,
    filters: Tensor,
    strides: PerAxis,
    padding: Padding,
    dilations: PerAxis,
    output_padding: PerAxis,
) -> Tensor:
    """Checks the arguments of a transposed convolution in `rank` dimensions, and runs it."""
    name = f"conv_transpose{rank}d"
    x, filters = _operands(name, x, filters)
    channels = checked_axes(name, x, rank, _INPUT)[-1]
    if differ(channels, checked_axes(name, filters, rank, "{}, outputs, inputs")[-1]):
        raise InvalidArgumentError(
            f"{name}: channels differ: {known_shape(x)} and {known_shape(filters)}"
        )
    steps = per_axis(name, "strides", strides, rank)
    added = [
        count(name, "output_padding", n) for n in integers(name, "output_padding", output_padding)
    ]
    if len(added) not in (1, rank):
        raise InvalidArgumentError(
            f"{name}: output_padding has {len(added)} sizes, for {rank} axes"
        )
    filters = _spread_out(filters, per_axis(name, "dilations", dilations, rank))
    crops = _crops(filters.shape[:-2], steps, read_padding(name, padding, rank))
    if rank == 1:
        result = _without_rows(_full_transpose(with_axis(x, 1), with_axis(filters, 0), (1, *steps)))
    else:
        result = _full_transpose(x, filters, steps)
    ends = [after - n for (_, after), n in zip(crops, added * (rank // len(added)), strict=True)]
    result = padded(result, [(0, max(-after, 0)) for after in ends])
    for axis, ((before, _), after) in enumerate(zip(crops, ends, strict=True), 1):
        if before or after > 0:
            result = along(result, axis, before, -after if after > 0 else None)
    return result


def _full_transpose(x: Tensor, filters: Tensor, strides: Sequence[int]) -> Tensor:
    """Adds up a copy of the filters for each element of `x`, and cuts nothing off."""
    batch, *space, _ = sizes(x)
    *kernel, outputs, _ = sizes(filters)
    full = [(n - 1) * step + k for n, step, k in zip(space, strides, kernel, strict=True)]
    dims = [batch, *full, outputs]
    name = "Conv2DBackpropInput" if len(space) == 2 else "Conv3DBackpropInputV2"
    attrs = Windows(kernel, strides, "VALID").attrs()
    return op(name, cast(vector(dims), dtypes.int32), filters, x, shape=static(dims), **attrs)


@composite
def conv1d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    *,
    groups: int = 1,
) -> Tensor:
    """Does as `conv2d`, for sequences and filters of shape (length, inputs, outputs)."""
    return _convolve(1, x, filters, strides, padding, dilations, groups)


@composite
def conv2d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    *,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates images with filters of shape (height, width, inputs, outputs).

    `padding` is "valid", "same", or the number of zeros on each side: one for all, or for each axis
    one or a pair. With `groups`, the channels and the outputs are each cut into so many runs, and
    `inputs` is the channels of one run.
    """
    return _convolve(2, x, filters, strides, padding, dilations, groups)


@composite
def conv3d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    *,
    groups: int = 1,
) -> Tensor:
    """Does as `conv2d`, for volumes, with a depth before the height."""
    return _convolve(3, x, filters, strides, padding, dilations, groups)


@composite
def conv_transpose1d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    *,
    output_padding: PerAxis = 0,
) -> Tensor:
    """Does as `conv_transpose2d`, for sequences and filters (length, outputs, inputs)."""
    return _convolve_transposed(1, x, filters, strides, padding, dilations, output_padding)


@composite
def conv_transpose2d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    *,
    output_padding: PerAxis = 0,
) -> Tensor:
    """Applies the transpose of a `conv2d`, whose filters are (height, width, outputs, inputs) here.

    With "same", each size is multiplied by its stride. A `padding` in numbers is cut from the
    result's sides, and `output_padding` lengthens its ends.
    """
    return _convolve_transposed(2, x, filters, strides, padding, dilations, output_padding)


@composite
def conv_transpose3d(
    x: Tensor,
    filters: Tensor,
    /,
    strides: PerAxis = 1,
    padding: Padding = "valid",
    dilations: PerAxis = 1,
    *,
    output_padding: PerAxis = 0,
) -> Tensor:
    """Does as `conv_transpose2d`, for volumes, with a depth before the height."""
    return _convolve_transposed(3, x, filters, strides, padding, dilations, output_padding)


__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]
