"""Indices and slice bounds that are integer scalars on the worker, and the checks on them."""

import math
from dataclasses import dataclass

from teletensor._array.rules.broadcasting import select
from teletensor._array.rules.ops import cast, constant, goes_to_xla, ints, known_shape, op, require
from teletensor._array.rules.sizes import Size, flattened, scalar
from teletensor._array.slicing import FARTHEST
from teletensor._core.dispatch import current_handler
from teletensor._core.formulas import Formula, formula_of
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidIndexError, InvalidTypeError


@dataclass(frozen=True, eq=False)
class Window:
    """A slice with a tensor among its bounds or as its step. Each is a size, or None."""

    start: Size
    stop: Size
    step: Size

    def tensors(self) -> list[Tensor]:
        """Returns those of its start, stop and step that are tensors."""
        return [each for each in (self.start, self.stop, self.step) if isinstance(each, Tensor)]


def position(value: Tensor, what: str = "a slice's bound") -> Size:
    """Reads an integer scalar as it is now: an int if the client knows it, or an int64 tensor."""
    if value.dtype._kind not in ("int", "uint") or value.ndim:
        raise InvalidTypeError(
            f"{what} must be an integer scalar, not a {value.dtype} tensor of shape "
            f"{known_shape(value)}"
        )
    value = snapshot(value)
    if value._handle.value is not None:
        return int(value._handle.value)
    if value.dtype is dtypes.uint64:  # The cast would make a huge one negative.
        value = op("Minimum", value, constant(FARTHEST, dtypes.uint64), shape=())
    return wrap(cast(value, dtypes.int64)._handle)


def _formula(value: Size) -> Formula:
    return formula_of(value._handle) if isinstance(value, Tensor) else Formula(value)


def limits(value: Size) -> tuple[float, float]:
    """Returns the known lower and upper bound of an integer. Those of an array are infinite."""
    if isinstance(value, Tensor) and known_shape(value) != ():
        return -math.inf, math.inf
    return _formula(value).limits()


def is_inside(start: Size, extent: int, size: Size) -> bool:
    """Returns whether `extent` elements from `start` on are sure to lie inside an axis."""
    least, most = limits(start)
    return not isinstance(size, Tensor) and least >= 0 and most + extent <= size


def fixed_extent(window: Window, size: int | None) -> int | None:
    """Returns `stop - start` if the window's size is to be known while tracing, or else None.

    NumPy cuts short a window that runs past an end, so in general only the worker knows its size.
    A single element is taken to be there, and so is any window under XLA, which needs all sizes.
    """
    if window.start is None or window.stop is None or isinstance(window.step, Tensor):
        return None
    extent, unknowns = _formula(window.stop).plus(_formula(window.start), -1)
    if unknowns or window.step < 0 or not 0 < extent <= (FARTHEST if size is None else size):
        return None
    is_sure = size is not None and is_inside(window.start, extent, size)
    return extent if is_sure or extent == 1 or goes_to_xla() else None


def counted_from_front(indices: Tensor, size: Size) -> Tensor:
    """Adds `size` to the negative indices, unless there are known to be none."""
    return indices if limits(indices)[0] >= 0 else select(indices < 0, indices + size, indices)


def counted_for_gather(indices: Tensor, size: Size) -> Tensor:
    """Does `counted_from_front`, but makes an index from before the start one past the end.

    A gather's gradient passes over an index that is still negative, and refuses a large one.
    """
    front = counted_from_front(indices, size)
    if front is indices or not current_handler().lowering.differentiable:
        return front
    return select(front < 0, -indices, front)


def checked_indices(indices: Tensor, axis: int, size: Size) -> Tensor:
    """Counts int64 indices from the front, and has the worker check that they are in range.

    XLA's kernels check none themselves.
    """
    if is_inside(indices, 1, size):
        return indices
    front = counted_from_front(indices, size)
    message = f"an index is out of range for {_describe(axis, size)}"
    return _require_fit(front, (front >= 0) & (front < size), size, message)


def checked_start(window: Window, extent: int, axis: int, size: Size) -> Tensor:
    """Counts a window's start from the front, and has the worker check that the window fits.

    One that NumPy would cut short is an error.
    """
    start = scalar(window.start)
    if is_inside(start, extent, size):
        return start
    fits = (start >= 0) & (start <= size - extent)
    if limits(start)[0] < 0:
        fits = fits | ((start >= -size) & (start < -extent))
    message = (
        f"a slice of length {extent} at a traced position does not fit in {_describe(axis, size)}. "
        "For one that may be shorter, bound its stop with tt.minimum"
    )
    return _require_fit(counted_from_front(start, size), fits, size, message)


def _describe(axis: int, size: Size) -> str:
    return f"axis {axis}" if isinstance(size, Tensor) else f"axis {axis} of size {size}"


def _require_fit(indices: Tensor, fits: Tensor, size: Size, message: str) -> Tensor:
    """Returns `indices`, or an `IndexError` in their place unless all of `fits` holds."""
    if known_shape(fits) != ():
        fits = op("All", flattened(fits), ints(0), shape=())
    if goes_to_xla():  # It goes on after a failed check, and skips a write that is past the end.
        indices = op("SelectV2", fits, indices, scalar(size), shape=known_shape(indices))
    return require(indices, fits, message, InvalidIndexError)
