"""Tracks the strides that NumPy would give a tensor, which tell whether a reshape is a view.

To the client, a tensor's elements are always in row-major order. In NumPy they are not: `m.T * 2`
is stored column by column, as `m.T` is. A *layout* is an array with NumPy's strides and no memory,
and is never read.

To learn a result's layout, we call a *rule*, which is a NumPy function, on *miniatures* of the
inputs: arrays in the same order, with at most two elements along each axis.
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
def _dense_layout(shape: Any, order: Order | None = None) -> Array | None:
    """Returns the layout of an array with no gaps, row-major unless `order` is given."""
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
    """Returns the layout that NumPy would give `x`, or None if a size is unknown."""
    return x._layout if isinstance(x, Strided) else _dense_layout(x._handle.shape)


@lru_cache(maxsize=1024)
def _axis_order(strides: tuple[int, ...]) -> Order:
    """Returns the axes from the one with the longest stride to the one with the shortest."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis])))


@lru_cache(maxsize=1024)
def _miniature(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    order = _axis_order(strides)
    return np.zeros([min(shape[axis], 2) for axis in order], bool).transpose(np.argsort(order))


def miniature(x: Any) -> Any:
    """Returns an array in the memory order of `x`, with at most two elements along each axis."""
    layout = layout_of(x) if isinstance(x, Tensor) else x
    if layout is None or layout.ndim > _MAX_RANK:
        raise ValueError("it has no miniature")
    return _miniature(layout.shape, layout.strides)


def ordered_as(result: Tensor, model: Array) -> Tensor:
    """Returns `result`, a new tensor, marked as having the memory order of `model`."""
    shape = result._handle.shape
    if model.flags.c_contiguous or shape is None or len(shape) != model.ndim:
        return result
    strided = object.__new__(Strided)
    strided._handle, strided._permuted = result._handle, True
    strided._layout = _dense_layout(shape, _axis_order(model.strides))
    return strided


def ordered_by(result: Tensor, rule: Callable[..., Array], *args: Any, **kwargs: Any) -> Tensor:
    """Returns `result`, marked with the memory order that `rule` gives for these arguments."""

    def shrink(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(shrink, value)) if type(value) in (list, tuple) else value
        return miniature(value) if isinstance(value, Tensor | np.ndarray) else value

    try:
        model = rule(*shrink(args), **{name: shrink(value) for name, value in kwargs.items()})
    except (ValueError, TypeError, IndexError):  # A size is unknown, or an axis is a tensor.
        return result
    return ordered_as(result, np.asarray(model))


def elementwise_rule(*args: Any, **kwargs: Any) -> Array:
    """Returns an array in the order that a ufunc gives, for any function that keeps the order."""
    arrays = [each for each in (*args, *kwargs.values()) if isinstance(each, np.ndarray)]
    return np.nditer([*arrays, None], ["zerosize_ok"]).operands[-1]


def keeping_order(result: Tensor, *inputs: Any) -> Tensor:
    """Returns `result`, a new tensor, in the order of an elementwise function of `inputs`."""
    for each in inputs:
        if each._permuted if isinstance(each, Tensor) else _is_reordered(each):
            return ordered_by(result, elementwise_rule, *inputs)
    return result


def _is_reordered(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.c_contiguous


def _reduction_rule(x: Array, axis: Any = None, *_: Any, keepdims: bool = False, **__: Any) -> Any:
    return x.any(axis, keepdims=keepdims)


def _rounding_rule(x: Array, decimals: int = 0) -> Array:
    return np.round(x.astype(float), decimals)


def _padding_rule(x: Array, *_: Any, **__: Any) -> Array:
    return np.pad(x, 0)


def _same_rule(rule: Callable[..., Array], names: str) -> dict[str, Callable[..., Array]]:
    return dict.fromkeys(names.split(), rule)


# By name, the rule of each `composite` function whose result NumPy does not always make row-major.
RULES: dict[str, Callable[..., Array]] = {
    **_same_rule(elementwise_rule, "clip where sort diff cumsum cumulative_sum cumulative_prod"),
    **_same_rule(elementwise_rule, "fft ifft fftn ifftn rfft irfft rfftn irfftn"),
    **_same_rule(elementwise_rule, "fftshift ifftshift"),
    **_same_rule(_reduction_rule, "sum prod mean var std max min all any"),
    **_same_rule(_reduction_rule, "count_nonzero vector_norm"),
    **{name: getattr(np, name) for name in ("roll", "stack", "tril", "triu", "vecdot")},
    **{name: getattr(np, name) for name in ("hstack", "vstack", "column_stack")},
    "concat": np.concatenate,
    "norm": np.linalg.norm,
    "round": _rounding_rule,
    "pad": _padding_rule,
}


def indexing_rule(x: Array, key: Sequence[Any]) -> Array:
    """Returns an array in the order that advanced indexing gives. The key holds miniatures."""

    def shrink(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return item.astype(np.intp)
        return 0 if type(item) is int else item

    return np.asarray(x[tuple(map(shrink, key))])
