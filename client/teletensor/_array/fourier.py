"""Discrete Fourier transforms. `norm` is "backward", "ortho" or "forward", as in NumPy."""

from collections.abc import Sequence
from typing import Any

from teletensor._array import elementwise
from teletensor._array.creation import DeviceLike, create
from teletensor._array.joining import concat, roll
from teletensor._array.rules.conversion import as_tensor
from teletensor._array.rules.ops import cast, composite, constant, known_shape, known_size, op
from teletensor._array.rules.promotion import complex_of, inexact, real_of, widened
from teletensor._array.rules.shapes import (
    Axes,
    integer,
    integers,
    read_axes,
    read_axis,
    within_limit,
)
from teletensor._array.rules.sizes import filled, iota, larger, moved, reshaped, sizes, static
from teletensor._array.slicing import along
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError

Lengths = Sequence[int] | None

# The power of the length that a forward transform is scaled by. An inverse one gets -1 less that.
_EXPONENTS = {"backward": 0.0, None: 0.0, "ortho": -0.5, "forward": -1.0}


def _length(x: Tensor, axis: int) -> int:
    """Returns the size of an axis. It waits if only the worker knows it."""
    size = known_size(x, axis)
    return x.shape[axis] if size is None else size


def _resized(x: Tensor, size: int) -> Tensor:
    """Cuts `x` or pads it with zeros, to `size` along its last axis."""
    length = sizes(x)[-1]
    if static([length]) == (size,):
        return x
    x = concat([x, filled([*sizes(x)[:-1], larger(size - length, 0)], 0, x.dtype)], axis=-1)
    return reshaped(along(x, -1, None, size), [*sizes(x)[:-1], size])


def _transform(name: str, kernel: str, x: Tensor, n: int | None, axis: int, norm: Any) -> Tensor:
    """Runs the one-dimensional transform `kernel` along `axis`, and scales it as `norm` says."""
    if norm not in _EXPONENTS:
        raise InvalidArgumentError(
            f'{name}: norm must be "backward", "ortho" or "forward", not {norm!r}'
        )
    x = widened(inexact(name, as_tensor(x), real=kernel == "RFFT"))
    axis = read_axis(name, axis, x.ndim)
    x = moved(x if kernel == "RFFT" else cast(x, complex_of(x.dtype)), axis, -1)
    if n is None:
        n = 2 * (_length(x, -1) - 1) if kernel == "IRFFT" else _length(x, -1)
    if (n := integer(name, "n", n)) < 1:
        raise InvalidArgumentError(f"{name}: the length must be at least 1, not {n}")
    within_limit(name, "the length", n, bits=32)
    batch, half, length = (known_shape(x) or ())[:-1], n // 2 + 1, constant([n], dtypes.int32)
    if kernel == "RFFT":
        x = op(kernel, _resized(x, n), length, shape=(*batch, half), Tcomplex=complex_of(x.dtype))
    elif kernel == "IRFFT":
        x = op(kernel, _resized(x, half), length, shape=(*batch, n), Treal=real_of(x.dtype))
    else:
        x = op(kernel, _resized(x, n), shape=(*batch, n))
    # The inverse kernels have divided by the length already.
    exponent = -_EXPONENTS[norm] if kernel.startswith("I") else _EXPONENTS[norm]
    return moved(x * n**exponent if exponent else x, -1, axis)


def _lengths_and_axes(
    name: str, x: Tensor, s: Lengths, axes: Lengths
) -> list[tuple[int | None, int]]:
    """Returns the length and the axis of each one-dimensional transform."""
    lengths = None if s is None else integers(name, "a length", s)
    if axes is None:
        axes = range(x.ndim) if lengths is None else range(-len(lengths), 0)
    found = [read_axis(name, axis, x.ndim) for axis in integers(name, "axis", axes)]
    if lengths is None:
        return [(None, axis) for axis in found]
    if len(lengths) != len(found):
        raise InvalidArgumentError(f"{name}: s and axes differ in length: {s} and {axes}")
    return [
        (_length(x, axis) if n == -1 else n, axis) for n, axis in zip(lengths, found, strict=True)
    ]


def _transform_axes(
    name: str, kernel: str, x: Tensor, s: Lengths, axes: Lengths, norm: Any
) -> Tensor:
    """Runs a transform over several axes, as a one-dimensional transform along each."""
    x = as_tensor(x)
    plan = _lengths_and_axes(name, x, s, axes)
    steps = [("IFFT" if kernel.startswith("I") else "FFT", *step) for step in plan]
    if "R" in kernel:
        if not plan:
            raise InvalidArgumentError(f"{name}: needs at least one axis")
        # The real transform is along the last axis: first going forward, and last going back.
        steps[-1] = (kernel, *plan[-1])
    for step_kernel, n, axis in steps if kernel.startswith("I") else reversed(steps):
        x = _transform(name, step_kernel, x, n, axis, norm)
    return x


def _opposite_norm(norm: Any) -> Any:
    """Returns the `norm` that scales an inverse transform as `norm` scales a forward one."""
    return {"backward": "forward", None: "forward", "forward": "backward"}.get(norm, norm)


@composite
def fft(
    x: Tensor, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Tensor:
    """Returns the Fourier transform along `axis`, of `x` cut or padded to length `n`."""
    return _transform("fft", "FFT", x, n, axis, norm)


@composite
def fftn(
    x: Tensor, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Tensor:
    """Returns the Fourier transform along `axes`, or all, of `x` cut or padded to lengths `s`."""
    return _transform_axes("fftn", "FFT", x, s, axes, norm)


@composite
def ifft(
    x: Tensor, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Tensor:
    """Computes the inverse of `fft`."""
    return _transform("ifft", "IFFT", x, n, axis, norm)


@composite
def ifftn(
    x: Tensor, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Tensor:
    """Computes the inverse of `fftn`."""
    return _transform_axes("ifftn", "IFFT", x, s, axes, norm)


@composite
def rfft(
    x: Tensor, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Tensor:
    """Returns the transform of real input, without its negative frequencies."""
    return _transform("rfft", "RFFT", x, n, axis, norm)


@composite
def rfftn(
    x: Tensor, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Tensor:
    """Returns the transform of real input, without the last axis's negative frequencies."""
    return _transform_axes("rfftn", "RFFT", x, s, axes, norm)


@composite
def irfft(
    x: Tensor, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Tensor:
    """Computes the inverse of `rfft`. `n` is the length of the result."""
    return _transform("irfft", "IRFFT", x, n, axis, norm)


@composite
def irfftn(
    x: Tensor, /, s: Lengths = None, axes: Lengths = None, norm: str | None = "backward"
) -> Tensor:
    """Computes the inverse of `rfftn`. `s` has the lengths of the result."""
    return _transform_axes("irfftn", "IRFFT", x, s, axes, norm)


@composite
def hfft(
    x: Tensor, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Tensor:
    """Returns the real transform of a signal with Hermitian symmetry, given its first half."""
    return _transform("hfft", "IRFFT", elementwise.conj(x), n, axis, _opposite_norm(norm))


@composite
def ihfft(
    x: Tensor, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Tensor:
    """Computes the inverse of `hfft`."""
    return elementwise.conj(_transform("ihfft", "RFFT", x, n, axis, _opposite_norm(norm)))


def _frequencies(name: str, n: int, d: float, dtype: Any, device: DeviceLike) -> Tensor:
    """Implements "fftfreq" or "rfftfreq", as `name` says."""
    if (n := integer(name, "n", n)) < 1:
        raise InvalidArgumentError(f"{name}: the length must be at least 1, not {n}")

    def make(default_float: DType) -> Tensor:
        cycles = iota(n // 2 + 1) if name == "rfftfreq" else (iota(n) + n // 2) % n - n // 2
        wanted = default_float if dtype is None else as_dtype(dtype)
        return cast(cast(cycles, dtypes.float64) / (n * d), wanted)

    return create(device, make)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Returns the frequency of each element of `fft`, for `n` samples `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Tensor:
    """Returns the frequency of each element of `rfft`, for `n` samples `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(name: str, x: Tensor, axes: Axes | None, direction: int) -> Tensor:
    x = as_tensor(x)
    found = read_axes(name, axes, x.ndim)
    return roll(x, [direction * (_length(x, axis) // 2) for axis in found], found)


@composite
def fftshift(x: Tensor, /, axes: Axes | None = None) -> Tensor:
    """Moves the zero frequency to the middle."""
    return _shifted("fftshift", x, axes, 1)


@composite
def ifftshift(x: Tensor, /, axes: Axes | None = None) -> Tensor:
    """Moves the zero frequency back to the start, which undoes `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)


__all__ = ["fftfreq", "fftshift", "ifftshift", "rfftfreq"]
