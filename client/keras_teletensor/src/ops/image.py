"""Image ops. Each works on a batch with its channels last, which `_Images` makes of any input."""

from collections.abc import Sequence
from typing import Any

from keras.src.backend.common import (
    standardize_data_format,
)

import teletensor as tt
from keras_teletensor.src.ops.sampling import (
    check_choice,
    sample,
    scale_and_translate as scale_and_translate,
)
from keras_teletensor.src.random import normal
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    floats,
    promoted_tensors,
    widened,
)
from teletensor import Tensor

_INTERPOLATIONS = ("nearest", "bilinear")
_RESIZE_METHODS = ("bilinear", "nearest", "lanczos3", "lanczos5", "bicubic")
_LUMA = (0.2989, 0.587, 0.114)


class _Images:
    """One image or several, in either data format, as a `batch` with its channels last."""

    def __init__(self, images: Any, data_format: str | None) -> None:
        x = convert_to_tensor(images)
        if x.ndim not in (3, 4):
            raise ValueError(
                "Invalid images rank: expected rank 3 (single image) or rank 4 (batch of images), "
                f"not shape {x.shape}"
            )
        self._is_single = x.ndim == 3
        self._is_first = standardize_data_format(data_format) == "channels_first"
        x = x[None] if self._is_single else x
        self.batch = tt.moveaxis(x, 1, -1) if self._is_first else x

    def like(self, batch: Tensor) -> Tensor:
        """Gives a result the input's rank and format."""
        x = tt.moveaxis(batch, 3, 1) if self._is_first else batch
        return x[0] if self._is_single else x

    def with_dtype_like(self, batch: Tensor) -> Tensor:
        return self.like(cast(batch, self.batch.dtype))

    def planes(self) -> tuple[Tensor, ...]:
        """Returns the three channels of float images."""
        if not tt.isdtype(self.batch.dtype, "real floating"):
            raise ValueError(f"Invalid images dtype: expected float dtype, not {self.batch.dtype}")
        if self.batch.shape[-1] != 3:
            raise ValueError(f"Input images must have 3 channels, not {self.batch.shape[-1]}")
        return tt.unstack(widened(self.batch), axis=-1)

    def grid(self) -> tuple[Tensor, Tensor]:
        """Returns each pixel's row and column, which broadcast against (batch, height, width)."""
        rows, columns = (tt.arange(size, dtype="float32") for size in self.batch.shape[1:3])
        return rows[:, None], columns

    def sampled(
        self, rows: Tensor, columns: Tensor, interpolation: str, fill_mode: str, fill_value: Any
    ) -> Tensor:
        """Returns images whose pixels come from these coordinates."""
        check_choice("interpolation", interpolation, _INTERPOLATIONS)
        coordinates = tt.arange(self.batch.shape[0])[:, None, None], rows, columns
        is_linear = interpolation == "bilinear"
        return self.like(sample(self.batch, coordinates, is_linear, fill_mode, fill_value))


def rgb_to_grayscale(images: Any, data_format: str | None = None) -> Tensor:
    given = _Images(images, data_format)
    channels = given.batch.shape[-1]
    if channels not in (1, 3):
        raise ValueError(
            f"Invalid channel size: expected 3 (RGB) or 1 (Grayscale). The images have {channels}."
        )
    x = widened(floats(given.batch))
    return given.with_dtype_like(x if channels == 1 else x @ cast(_LUMA, x.dtype)[:, None])


def rgb_to_hsv(images: Any, data_format: str | None = None) -> Tensor:
    given = _Images(images, data_format)
    red, green, blue = given.planes()
    value = tt.maximum(tt.maximum(red, green), blue)
    chroma = value - tt.minimum(tt.minimum(red, green), blue)
    unit = tt.where(chroma > 0, chroma, 1)
    sixths = tt.where(value == green, (blue - red) / unit + 2, (red - green) / unit + 4)
    sixths = tt.where(value == red, (green - blue) / unit, sixths)
    saturation = tt.where(value > 0, chroma / tt.where(value > 0, value, 1), 0)
    return given.with_dtype_like(tt.stack([sixths / 6 % 1, saturation, value], axis=-1))


def hsv_to_rgb(images: Any, data_format: str | None = None) -> Tensor:
    given = _Images(images, data_format)
    hue, saturation, value = (each[..., None] for each in given.planes())
    sixths = (hue * 6 + cast([5, 3, 1], hue.dtype)) % 6
    return given.with_dtype_like(value * (1 - saturation * tt.clip(2 - abs(sixths - 2), 0, 1)))


def _spares(x: Tensor, size: Sequence[int]) -> list[int]:
    """Returns how much longer each side is than `size`'s aspect ratio asks, given the other."""
    height, width = x.shape[1:3]
    ideal = width * size[0] // size[1], height * size[1] // size[0]
    return [own - max(wanted, 1) for own, wanted in zip((height, width), ideal, strict=True)]


def resize(
    images: Any,
    size: Sequence[int],
    interpolation: str = "bilinear",
    antialias: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: str = "constant",
    fill_value: float = 0.0,
    data_format: str | None = None,
) -> Tensor:
    check_choice("interpolation", interpolation, _RESIZE_METHODS)
    check_choice("fill_mode", fill_mode, ["constant"])
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise ValueError("Only one of `pad_to_aspect_ratio` & `crop_to_aspect_ratio` can be `True`")
    if len(size) != 2:
        raise ValueError(f"Argument `size` must be a tuple of two elements, not {size}")
    given, size = _Images(images, data_format), [int(each) for each in size]
    x = given.batch
    if crop_to_aspect_ratio:
        height, width = x.shape[1:3]
        down, across = (max(each, 0) for each in _spares(x, size))
        x = x[:, down // 2 :, across // 2 :][:, : height - down, : width - across]
    elif pad_to_aspect_ratio:
        margins = [(max(-each, 0) // 2,) * 2 for each in _spares(x, size)]
        x = tt.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill_value)
    return given.like(tt.nn.resize(x, size, interpolation, antialias=antialias))


def affine_transform(
    images: Any,
    transform: Any,
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: Any = 0,
    data_format: str | None = None,
) -> Tensor:
    given, numbers = _Images(images, data_format), cast(transform, "float32")
    if numbers.ndim not in (1, 2):
        raise ValueError(f"Invalid transform rank: expected rank 1 or 2, not shape {numbers.shape}")
    if numbers.shape[-1] != 8:
        raise ValueError(f"Invalid transform shape: the last size must be 8, not {numbers.shape}")
    a0, a1, a2, b0, b1, b2, c0, c1 = tt.unstack(tt.reshape(numbers, (-1, 1, 1, 8)), axis=-1)
    y, x = given.grid()
    depth = c0 * x + c1 * y + 1
    rows, columns = (b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth
    return given.sampled(rows, columns, interpolation, fill_mode, fill_value)


def compute_homography_matrix(start_points: Any, end_points: Any) -> Tensor:
    """Solves for the eight numbers of the transform that takes each end point to its start."""
    starts, ends = map(widened, promoted_tensors(start_points, end_points, to_float=True))
    lifted = tt.pad(ends, [(0, 0), (0, 0), (0, 1)], constant_values=1)
    zeros = tt.zeros_like(lifted)
    for_x = tt.concat([lifted, zeros, -starts[..., :1] * ends], axis=-1)
    for_y = tt.concat([zeros, lifted, -starts[..., 1:] * ends], axis=-1)
    wanted = tt.concat([starts[..., :1], starts[..., 1:]], axis=1)
    return tt.linalg.solve(tt.concat([for_x, for_y], axis=1), wanted)[..., 0]


def perspective_transform(
    images: Any,
    start_points: Any,
    end_points: Any,
    interpolation: str = "bilinear",
    fill_value: Any = 0,
    data_format: str | None = None,
) -> Tensor:
    _Images(images, data_format)  # Only a check, which comes before those of the points.
    starts, ends = convert_to_tensor(start_points), convert_to_tensor(end_points)
    for what, points in (("start_points", starts), ("end_points", ends)):
        if points.ndim not in (2, 3) or points.shape[-2:] != (4, 2):
            raise ValueError(f"Invalid {what} shape: expected (4,2) or (N,4,2), not {points.shape}")
    if starts.shape != ends.shape:
        raise ValueError(
            f"start_points and end_points must have the same shape: {starts.shape} and {ends.shape}"
        )
    transform = compute_homography_matrix(*(tt.reshape(x, (-1, 4, 2)) for x in (starts, ends)))
    return affine_transform(images, transform, interpolation, "constant", fill_value, data_format)


def map_coordinates(
    inputs: Any, coordinates: Any, order: int, fill_mode: str = "constant", fill_value: Any = 0.0
) -> Tensor:
    x, places = convert_to_tensor(inputs), convert_to_tensor(coordinates)
    if places.shape[0] != x.ndim:
        raise ValueError(
            f"First dim of `coordinates` must be the same as the rank of `inputs`: {places.shape} "
            f"for {x.shape}"
        )
    if places.ndim < 2:
        raise ValueError(f"Invalid coordinates rank: expected at least rank 2: {places.shape}")
    check_choice("order", order, (0, 1))
    return sample(x, tt.unstack(widened(places)), order == 1, fill_mode, fill_value)


def _filtered(x: Tensor, down: Tensor, across: Tensor, padding: str) -> Tensor:
    """Correlates each channel with one vector down the rows, and with another across them."""
    channels = x.shape[-1]
    for weights in (down[:, None], across[None, :]):
        filters = tt.broadcast_to(weights[..., None, None], (*weights.shape, 1, channels))
        x = tt.nn.conv2d(x, filters, padding=padding, groups=channels)
    return x


def _blurred(x: Tensor, kernel_size: Sequence[int], sigma: Any) -> Tensor:
    x = widened(floats(x))
    sigma = cast(sigma, x.dtype)
    down, across = (
        tt.nn.softmax(-0.5 * ((tt.arange(int(n), dtype=x.dtype) - (int(n) - 1) / 2) / width) ** 2)
        for n, width in zip(kernel_size, tt.unstack(sigma), strict=True)
    )
    return _filtered(x, down, across, "same")


def gaussian_blur(
    images: Any, kernel_size: Any = (3, 3), sigma: Any = (1.0, 1.0), data_format: str | None = None
) -> Tensor:
    given = _Images(images, data_format)
    return given.with_dtype_like(_blurred(given.batch, kernel_size, sigma))


def _blurred_to_three_sigmas(x: Tensor, sigma: Tensor) -> Tensor:
    """Blurs with a banded matrix for each side, so that no size depends on `sigma`'s value."""
    radius, longest = tt.floor(3 * sigma), max(x.shape[1:3])

    def bell(offsets: Tensor) -> Tensor:
        weights = tt.exp(-0.5 * (offsets / tt.maximum(sigma, 1e-6)) ** 2)
        return tt.where(abs(offsets) <= radius, weights, 0)

    total = tt.sum(bell(tt.arange(-longest, longest + 1, dtype=x.dtype)))
    for axis in (1, 2):
        places = tt.arange(x.shape[axis], dtype=x.dtype)
        band = bell(places[:, None] - places) / total
        x = tt.moveaxis(tt.moveaxis(x, axis, -1) @ band, -1, axis)
    return x


def elastic_transform(
    images: Any,
    alpha: Any = 20.0,
    sigma: Any = 5.0,
    interpolation: str = "bilinear",
    fill_mode: str = "reflect",
    fill_value: Any = 0.0,
    seed: Any = None,
    data_format: str | None = None,
) -> Tensor:
    """Moves each pixel by blurred noise."""
    given = _Images(images, data_format)
    noise = normal((*given.batch.shape[:3], 2), 0, sigma, "float32", seed)
    if isinstance(sigma, Tensor):  # As `RandomElasticTransform` draws it.
        noise = _blurred_to_three_sigmas(noise, cast(sigma, "float32"))
    else:
        noise = _blurred(noise, [int(6 * sigma) | 1] * 2, [sigma] * 2)
    shifts = noise * cast(alpha, "float32")
    rows, columns = given.grid()
    coordinates = rows + shifts[..., 1], columns + shifts[..., 0]
    return given.sampled(*coordinates, interpolation, fill_mode, fill_value)


def sobel_edges(images: Any, data_format: str | None = None) -> Tensor:
    given = _Images(images, data_format)
    x = tt.pad(floats(given.batch), [(0, 0), (1, 1), (1, 1), (0, 0)], "reflect")
    slope, smooth = cast([-1, 0, 1], x.dtype), cast([1, 2, 1], x.dtype)
    edges = _filtered(x, slope, smooth, "valid"), _filtered(x, smooth, slope, "valid")
    return given.like(tt.stack(edges, axis=-1))
