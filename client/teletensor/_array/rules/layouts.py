"""The strides that NumPy would give a tensor. They tell which reshapes are views there.

A worker holds every tensor in row-major order. NumPy does not: `m.T * 2` is stored column by
column, as `m.T` is. A layout is an array with NumPy's strides and no memory, and is never read.
To learn a result's layout, we give NumPy miniatures of the inputs and see what it makes.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from teletensor._core.tensor import Tensor
from teletensor._wire.codec import Array

Order = tuple[int, ...]  # The axes, from the slowest to the fastest.

_MAX_RANK = 12  # A miniature has up to 2**rank elements.


class Strided(Tensor):
    """A tensor with a layout of its own. Any other is in row-major order."""

    __slots__ = ("_layout", "_permuted")

    _layout: Array | None  # None if a size is unknown.
    _permuted: bool

    def __copy__(self) -> Tensor:
        return keeping_order(self.copy(), self)


@lru_cache(maxsize=1024)
def _dense(shape: Any, order: Order | None = None) -> Array | None:
    if shape is None or None in shape:
        return None
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    try:
        return np.lib.stride_tricks.as_strided(np.zeros(1, bool), shape, strides)
    except (ValueError, OverflowError):  # No array could be so large.
        return None


def layout_of(x: Tensor) -> Array | None:
    """None if a size is unknown."""
    return x._layout if isinstance(x, Strided) else _dense(x._handle.shape)


@lru_cache(maxsize=1024)
def _order(strides: tuple[int, ...]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


@lru_cache(maxsize=1024)
def _miniature(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    order = _order(strides)
    return np.zeros([min(shape[axis], 2) for axis in order], bool).transpose(np.argsort(order))


def miniature(x: Any) -> Any:
    """An array in the order of `x`, with at most two elements along each axis."""
    layout = layout_of(x) if isinstance(x, Tensor) else x
    if layout is None or layout.ndim > _MAX_RANK:
        raise ValueError("it has no miniature")
    return _miniature(layout.shape, layout.strides)


def ordered_as(result: Tensor, model: Array) -> Tensor:
    """`result`, a new tensor, with its axes in the order of those of `model` in memory."""
    shape = result._handle.shape
    if model.flags.c_contiguous or shape is None or len(shape) != model.ndim:
        return result
    strided = object.__new__(Strided)
    strided._handle, strided._permuted = result._handle, True
    strided._layout = _dense(shape, _order(model.strides))
    return strided


def follow(result: Tensor, rule: Callable[..., Array], *args: Any, **kwargs: Any) -> Tensor:
    """`result`, in the order of what `rule` makes of the arguments' miniatures."""

    def small(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(small, value)) if type(value) in (list, tuple) else value
        return miniature(value) if isinstance(value, Tensor | np.ndarray) else value

    try:
        model = rule(*small(args), **{name: small(value) for name, value in kwargs.items()})
    except (ValueError, TypeError, IndexError):  # A size is unknown, or an axis is a tensor.
        return result
    return ordered_as(result, np.asarray(model))


def elementwise(*args: Any, **kwargs: Any) -> Array:
    """The rule of NumPy's ufuncs, and of all that keeps its input's order."""
    arrays = [each for each in (*args, *kwargs.values()) if isinstance(each, np.ndarray)]
    return np.nditer([*arrays, None], ["zerosize_ok"]).operands[-1]


def keeping_order(result: Tensor, *inputs: Any) -> Tensor:
    """`result`, a new tensor, in the order that an elementwise function of `inputs` has."""
    for each in inputs:
        if each._permuted if isinstance(each, Tensor) else _is_reordered(each):
            return follow(result, elementwise, *inputs)
    return result


def _is_reordered(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.c_contiguous


def _reduction(x: Array, axis: Any = None, *_: Any, keepdims: bool = False, **__: Any) -> Any:
    return x.any(axis, keepdims=keepdims)


def _rounding(x: Array, decimals: int = 0) -> Array:
    return np.round(x.astype(float), decimals)


def _padding(x: Array, *_: Any, **__: Any) -> Array:
    return np.pad(x, 0)


def _rules(rule: Callable[..., Array], names: str) -> dict[str, Callable[..., Array]]:
    return dict.fromkeys(names.split(), rule)


# For the functions of several steps whose results NumPy does not always make row-major.
RULES: dict[str, Callable[..., Array]] = {
    **_rules(elementwise, "clip where sort diff cumsum cumulative_sum cumulative_prod"),
    **_rules(elementwise, "fft ifft fftn ifftn rfft irfft rfftn irfftn fftshift ifftshift"),
    **_rules(_reduction, "sum prod mean var std max min all any count_nonzero vector_norm"),
    **{name: getattr(np, name) for name in ("roll", "stack", "tril", "triu", "vecdot")},
    **{name: getattr(np, name) for name in ("hstack", "vstack", "column_stack")},
    "concat": np.concatenate,
    "norm": np.linalg.norm,
    "round": _rounding,
    "pad": _padding,
}


def indexed(x: Array, key: Sequence[Any]) -> Array:
    """The rule of advanced indexing, for a key whose arrays are miniatures."""

    def small(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.astype(np.intp)
        return 0 if type(item) is int else item

    return np.asarray(x[tuple(map(small, key))])
