"""The largest value and the mean of each window, in one, two and three dimensions."""

from teletensor._array.nn.activations import real_float
from teletensor._array.nn.windows import (
    Padding,
    PerAxis,
    Windows,
    checked_axes,
    padded,
    per_axis,
    read_padding,
)
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, known_shape, op
from teletensor._array.rules.promotion import widened
from teletensor._array.rules.sizes import filled, reshaped, sizes
from teletensor._core.tensor import Tensor


def _pool(
    kind: str, rank: int, x: Tensor, ksize: PerAxis, strides: PerAxis | None, padding: Padding
) -> Tensor:
    """Checks the arguments of a "max" or "avg" pool in `rank` dimensions, and runs it."""
    name = f"{kind}_pool{rank}d"
    x = as_tensor(x) if kind == "max" else real_float(name, x)
    extents = per_axis(name, "ksize", ksize, rank)
    _, *space, _ = checked_axes(name, x, rank, "batch, {}, channels")
    steps = extents if strides is None else per_axis(name, "strides", strides, rank)
    windows = Windows(extents, steps, read_padding(name, padding, rank))
    windows.counts(name, space)  # Only a check.
    pool_images = _largest if kind == "max" else _mean
    if rank == 2:
        return pool_images(x, windows)

    def some(axes: slice) -> Windows:
        padding = windows.padding if isinstance(windows.padding, str) else windows.padding[axes]
        return Windows(extents[axes], steps[axes], padding)

    # A volume's windows can be taken slice by slice and then across them. The kernels for images
    # have more dtypes than those for volumes.
    batch, depth, *rest = sizes(x)
    if rank == 3:
        x = pool_images(reshaped(x, [batch * depth, *rest]), some(slice(1, 3)))
        rest = sizes(x)[1:]
    features = rest[0] if rank == 1 else rest[0] * rest[1] * rest[2]
    rows = pool_images(reshaped(x, [batch, 1, depth, features]), some(slice(1)).as_one_row())
    return reshaped(rows, [batch, sizes(rows)[2], *rest])


def _kernel(name: str, x: Tensor, windows: Windows) -> Tensor:
    batch, *space, channels = known_shape(x) or (None,) * 4
    shape = (batch, *windows.counts(name, space), channels)
    return op(name, x, shape=shape, ksize=(1, *windows.extents, 1), **windows.attrs())


def _largest(x: Tensor, windows: Windows) -> Tensor:
    return _kernel("MaxPool", x, windows)


def _mean(x: Tensor, windows: Windows) -> Tensor:
    """Returns each window's mean, in which the padding does not count."""
    if isinstance(windows.padding, str):
        return cast(_kernel("AvgPool", widened(x), windows), x.dtype)
    inside = filled([1, *sizes(x)[1:3], 1], 1, widened(x).dtype)
    means, shares = (
        _mean(padded(each, windows.padding), windows._replace(padding="VALID"))
        for each in (widened(x), inside)
    )
    return cast(means / shares, x.dtype)


@composite
def max_pool1d(
    x: Tensor, /, ksize: PerAxis = 2, strides: PerAxis | None = None, padding: Padding = "valid"
) -> Tensor:
    """Does as `max_pool2d`, for sequences."""
    return _pool("max", 1, x, ksize, strides, padding)


@composite
def max_pool2d(
    x: Tensor, /, ksize: PerAxis = 2, strides: PerAxis | None = None, padding: Padding = "valid"
) -> Tensor:
    """Returns the largest value in each window. By default the windows do not overlap."""
    return _pool("max", 2, x, ksize, strides, padding)


@composite
def max_pool3d(
    x: Tensor, /, ksize: PerAxis = 2, strides: PerAxis | None = None, padding: Padding = "valid"
) -> Tensor:
    """Does as `max_pool2d`, for volumes."""
    return _pool("max", 3, x, ksize, strides, padding)


@composite
def avg_pool1d(
    x: Tensor, /, ksize: PerAxis = 2, strides: PerAxis | None = None, padding: Padding = "valid"
) -> Tensor:
    """Does as `avg_pool2d`, for sequences."""
    return _pool("avg", 1, x, ksize, strides, padding)


@composite
def avg_pool2d(
    x: Tensor, /, ksize: PerAxis = 2, strides: PerAxis | None = None, padding: Padding = "valid"
) -> Tensor:
    """Returns each window's mean, in which padding does not count. By default none overlap."""
    return _pool("avg", 2, x, ksize, strides, padding)


@composite
def avg_pool3d(
    x: Tensor, /, ksize: PerAxis = 2, strides: PerAxis | None = None, padding: Padding = "valid"
) -> Tensor:
    """Does as `avg_pool2d`, for volumes."""
    return _pool("avg", 3, x, ksize, strides, padding)


__all__ = ["avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]
