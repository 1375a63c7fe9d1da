"""Fourier transforms with NumPy's `out`, and over two axes."""

from typing import Any

from teletensor._array import fourier
from teletensor._array.destinations import into
from teletensor._array.fourier import Lengths
from teletensor._core.tensor import Tensor
from teletensor._numpy.keywords import (
    extended,
)


def fft2(
    a: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    """Computes `fftn`, by default over the last two axes."""
    return into("fft2", out, fourier.fftn(a, s, axes, norm))


def ifft2(
    a: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    """Computes `ifftn`, by default over the last two axes."""
    return into("ifft2", out, fourier.ifftn(a, s, axes, norm))


def rfft2(
    a: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    """Computes `rfftn`, by default over the last two axes."""
    return into("rfft2", out, fourier.rfftn(a, s, axes, norm))


def irfft2(
    a: Any, s: Lengths = None, axes: Lengths = (-2, -1), norm: str | None = None, out: Any = None
) -> Tensor:
    """Computes `irfftn`, by default over the last two axes."""
    return into("irfft2", out, fourier.irfftn(a, s, axes, norm))


fft = extended(fourier.fft, out=True)
fftn = extended(fourier.fftn, out=True)
hfft = extended(fourier.hfft, out=True)
ifft = extended(fourier.ifft, out=True)
ifftn = extended(fourier.ifftn, out=True)
ihfft = extended(fourier.ihfft, out=True)
irfft = extended(fourier.irfft, out=True)
irfftn = extended(fourier.irfftn, out=True)
rfft = extended(fourier.rfft, out=True)
rfftn = extended(fourier.rfftn, out=True)


__all__ = [
    "fft",
    "fft2",
    "fftn",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftn",
]
