"""The quick way through `x[key]` and `x[key] = value`, for integers, slices and a known shape.

Loops over rows and elements spend their time here. All else goes to `indexing.py`.
"""

from functools import cache
from typing import Any, cast

from teletensor._array import indexing
from teletensor._array.augmented import note_read
from teletensor._array.boxes import Box, as_key, read_box, within
from teletensor._array.promotion import scalar_operand
from teletensor._array.slicing import MAX_RANK, sliced
from teletensor._array.views import View, base_of, boxed_view
from teletensor._array.writes import is_shared, write_directly
from teletensor._core.dispatch import VariableHandle, dispatch_direct
from teletensor._core.handle import Dims, Handle
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire.dtypes import NUMERIC_KINDS

_new = object.__new__
_MAX_WORDS = 3 * MAX_RANK


@cache
def _signature(op: str, dtype: Any, inputs: int, words: int) -> Signature | None:
    if dtype._kind not in NUMERIC_KINDS:
        return None
    return Signature(op, {"T": dtype}, inputs, (dtype,), immediates=words)


def _read(x: Tensor, handle: Handle, box: Box, shape: Dims) -> Handle:
    signature = _signature("Array.Read", handle.dtype, 1, len(box))
    made = dispatch_direct(signature, (handle,), shape, box)
    return sliced(x, as_key(box))._handle if made is None else made


def _written(whole: Handle, box: Box, value: Handle) -> Handle | None:
    """`value` must broadcast to the box. None if the worker has no op for that."""
    if value.dtype is not whole.dtype:
        return None
    signature = _signature("Array.Write", whole.dtype, 2, len(box))
    return dispatch_direct(signature, (whole, value), whole.shape, box)


class BoxCut:
    """A view's cut that is a box."""

    __slots__ = ("box", "shape")
    risky = contiguous = False

    def __init__(self, box: Box, shape: Dims) -> None:
        self.box, self.shape = box, shape

    def read(self, whole: Tensor) -> Tensor:
        if type(whole) is not Tensor:
            return sliced(whole, as_key(self.box))
        return wrap(_read(whole, whole._handle, self.box, self.shape))

    def write(self, whole: Tensor, part: Tensor) -> Tensor:
        fits = type(whole) is Tensor and part._handle.shape == self.shape
        if fits and (made := _written(whole._handle, self.box, part._handle)):
            return wrap(made)
        return indexing.replaced(whole, as_key(self.box), part)


def _outer_box(x: Tensor) -> Box | None:
    """The box that `x` is, if it is a view whose last cut is one."""
    if type(x) is View and (path := x._path) is not None and type(path.cut) is BoxCut:
        return path.cut.box
    return None


def _find_box(shape: Any, key: Any) -> tuple[Box, tuple[int, ...]] | None:
    if shape is None or None in shape or not 0 < len(shape) <= MAX_RANK:
        return None
    found = read_box(shape, key)
    return found if found is not None and 0 < len(found[0]) <= _MAX_WORDS else None


def get_item(x: Tensor, key: Any) -> Tensor:
    # Taken before the value: if another thread writes in between, the view is only cut again.
    source = None if type(x) is not View or x._base is None else x._base._handle
    handle = x._handle
    if (found := _find_box(handle.shape, key)) is None:
        return indexing.get_item(x, key)
    box, shape = found
    value = _read(x, handle, box, shape)
    # NumPy gives a scalar for one element, which is what lets elements be swapped.
    if shape or (type(key) is tuple and ... in key):
        outer = _outer_box(x)
        joined = None if outer is None else within(outer, box)
        replaces = joined is not None and 0 < len(joined) <= _MAX_WORDS
        cut = BoxCut(joined if replaces and joined else box, shape)
        part = boxed_view(x, cut, key, value, source or handle, replaces_last=replaces)
        may_fail = False
    else:
        part = _new(Tensor)
        part._handle = value
        may_fail = value.dtype._kind != "float"  # An operator can fail on an integer.
    if may_fail or (type(source or handle) is VariableHandle and is_shared(base_of(x))):
        note_read(part, x, key)
    return part


def set_item(x: Tensor, key: Any, value: Any) -> None:
    if not _set_box(x, key, value):
        indexing.set_item(x, key, value)


def _set_box(x: Tensor, key: Any, value: Any) -> bool:
    """Returns whether it has done the write."""
    base, outer = x, None
    if type(x) is View and x._base is not None:
        if (outer := _outer_box(x)) is None or x._path is None or x._path.before is not None:
            return False
        base, whole = x._base, cast(BoxCut, x._path.cut).shape
    else:
        whole = x._handle.shape
    if type(base._handle) is VariableHandle or (found := _find_box(whole, key)) is None:
        return False
    box, shape = found
    if (joined := box if outer is None else within(outer, box)) is None:
        return False
    if not isinstance(value, Tensor):
        operand = scalar_operand(value, base._handle.dtype)
    elif _is_view_of(value, base, joined):  # As at the end of `x[key] += y`, which has written.
        return True
    elif getattr(value, "_statement", None) is not None and value._statement.operate is not None:
        return False
    else:
        operand = value._handle
    if operand is None or not _fits(operand.shape, shape) or 0 in shape:
        return False
    return write_directly(base, lambda old: _written(old, joined, operand), operand)


def _is_view_of(value: Tensor, base: Tensor, box: Box) -> bool:
    if type(value) is not View or value._base is not base or value._path is None:
        return False
    return value._path.before is None and _outer_box(value) == box


def _fits(given: Any, target: tuple[int, ...]) -> bool:
    """The usual ways in which a value's shape broadcasts to its target's."""
    return given is not None and (not given or given == target[-len(given) :])
