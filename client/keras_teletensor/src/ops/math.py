"""Segments, the top k, Fourier transforms and special functions."""

from typing import Any

import numpy as np

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    Function,
    on_floats,
    on_pair,
)
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    floats,
    promoted_tensors,
    widened,
)
from teletensor import Tensor

erf = on_floats(tt.special.erf)
erfc = on_floats(tt.special.erfc)
erfinv = on_floats(tt.special.erfinv)
logsumexp = on_floats(tt.special.logsumexp)
lgamma = on_floats(tt.special.gammaln)
rsqrt = on_floats(tt.nn.rsqrt)
gammainc = on_pair(tt.special.gammainc, to_float=True)

# The share of a window that is constant. The rest is a cosine.
_WINDOWS = {"hann": 0.5, "hamming": 0.54}


def _by_segment(function: Function) -> Function:
    def call(data: Any, segment_ids: Any, num_segments: Any = None, sorted: bool = False) -> Any:
        ids = convert_to_tensor(segment_ids)
        count = int(tt.max(ids)) + 1 if num_segments is None else num_segments
        return function(convert_to_tensor(data), ids, count)

    return call


segment_sum = _by_segment(tt.nn.segment_sum)
segment_prod = _by_segment(tt.nn.segment_prod)
segment_max = _by_segment(tt.nn.segment_max)
segment_min = _by_segment(tt.nn.segment_min)


def top_k(x: Any, k: int, sorted: bool = True, is_stable: bool = True) -> tuple[Tensor, Tensor]:
    values, indices = tt.nn.top_k(convert_to_tensor(x), k)
    return values, cast(indices, "int32")


def in_top_k(targets: Any, predictions: Any, k: int) -> Tensor:
    scores = convert_to_tensor(predictions)
    own = tt.take_along_axis(scores, cast(targets, "int64")[..., None], -1)
    return (tt.count_nonzero(scores > own, axis=-1) < k) & tt.isfinite(own[..., 0])


def logdet(x: Any) -> Tensor:
    return tt.linalg.slogdet(floats(x)).logabsdet


def cdist(x: Any, y: Any) -> Tensor:
    x, y = promoted_tensors(x, y, to_float=True)
    if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1]:
        raise ValueError(f"cdist: needs rank >= 2 and one last dimension: {x.shape} and {y.shape}")
    return cast(tt.linalg.vector_norm(x[..., :, None, :] - y[..., None, :, :], axis=-1), x.dtype)


def _get_complex_tensor_from_tuple(x: Any) -> Tensor:
    """Joins the real and imaginary parts, which is how Keras passes complex numbers."""
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise ValueError(f"Input `x` should be a tuple of two tensors, real and imaginary: {x}")
    real, imaginary = map(convert_to_tensor, x)
    if real.shape != imaginary.shape:
        raise ValueError(
            "Both the real and imaginary parts should have the same shape: "
            f"{real.shape} and {imaginary.shape}"
        )
    if not all(tt.isdtype(each.dtype, "real floating") for each in (real, imaginary)):
        raise ValueError(
            "At least one tensor in input `x` is not of type float: "
            f"{real.dtype} and {imaginary.dtype}"
        )
    return widened(real) + widened(imaginary) * 1j


def _on_parts(transform: Function) -> Function:
    def call(x: Any) -> tuple[Tensor, Tensor]:
        result = transform(_get_complex_tensor_from_tuple(x))
        return tt.real(result), tt.imag(result)

    return call


fft = _on_parts(tt.fft.fft)
fft2 = _on_parts(tt.fft.fft2)
ifft2 = _on_parts(tt.fft.ifft2)


def rfft(x: Any, fft_length: int | None = None) -> tuple[Tensor, Tensor]:
    result = tt.fft.rfft(floats(x), n=fft_length)
    return tt.real(result), tt.imag(result)


def irfft(x: Any, fft_length: int | None = None) -> Tensor:
    return tt.fft.irfft(_get_complex_tensor_from_tuple(x), n=fft_length)


def _frame_positions(frames: int, length: int, stride: int) -> Tensor:
    return tt.arange(frames)[:, None] * stride + tt.arange(length)


def extract_sequences(x: Any, sequence_length: int, sequence_stride: int) -> Tensor:
    x = convert_to_tensor(x)
    frames = max((x.shape[-1] - sequence_length) // sequence_stride + 1, 0)
    return tt.take(x, _frame_positions(frames, sequence_length, sequence_stride), -1)


def _window(window: Any, length: int, fft_length: int, dtype: Any) -> Tensor:
    """Returns a window of `length`, in the middle of `fft_length` zeros. None is flat all over."""
    if window is None:
        return tt.ones(fft_length, dtype)
    if isinstance(window, str):
        if window not in _WINDOWS:
            raise ValueError(
                f"If a string is passed to `window`, it must be one of {list(_WINDOWS)}: {window!r}"
            )
        level = _WINDOWS[window]
        window = level - (1 - level) * np.cos(2 * np.pi * np.arange(length) / length)
        window = window if length > 1 else np.ones(1)
    weights = cast(window, dtype)
    if weights.shape != (length,):
        raise ValueError(f"The shape of `window` must be equal to [{length}], not {weights.shape}")
    before = (fft_length - length) // 2
    return tt.pad(weights, (before, fft_length - length - before))


def stft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> tuple[Tensor, Tensor]:
    x = convert_to_tensor(x)
    if x.dtype.name not in ("float32", "float64"):
        raise TypeError(f"Invalid input type. stft takes `float32` or `float64`, not {x.dtype}")
    if fft_length < sequence_length:
        raise ValueError(
            f"`fft_length` must equal or larger than `sequence_length`: {fft_length} and "
            f"{sequence_length}"
        )
    weights = _window(window, sequence_length, fft_length, x.dtype)
    if center:
        x = tt.pad(x, [(0, 0)] * (x.ndim - 1) + [(fft_length // 2,) * 2], "reflect")
    return rfft(extract_sequences(x, fft_length, sequence_stride) * weights)


def istft(
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    """Adds the frames up where they overlap, with weights that undo the window."""
    frames = irfft(x, fft_length)
    if window is not None:
        weights = _window(window, sequence_length, fft_length, frames.dtype)
        phases = tt.arange(fft_length) % sequence_stride
        frames = frames * weights / tt.nn.segment_sum(weights**2, phases, sequence_stride)[phases]
    positions = _frame_positions(frames.shape[-2], fft_length, sequence_stride)
    total = fft_length + sequence_stride * (frames.shape[-2] - 1)
    signal = tt.nn.segment_sum(tt.moveaxis(frames, (-2, -1), (0, 1)), positions, total)
    margin = fft_length // 2 if center else 0
    return tt.moveaxis(
        signal[margin : total - margin if length is None else margin + length], 0, -1
    )
