"""The fast path of `x[key]` and `x[key] = value`, for integers and slices, or one mask.

Loops over rows and elements spend their time here. A key becomes a box (see `boxes.py`), which goes
to one of the worker's own ops: `Array.Read`, `Array.Write` or `Array.Assign`. Any case that these
do not fit, errors included, goes to `indexing.py`.
"""

from collections.abc import Callable
from typing import Any, cast

from teletensor._array import indexing
from teletensor._array.augmented import note_read
from teletensor._array.boxes import Box, as_key, read_box, within
from teletensor._array.rules.promotion import scalar_operand
from teletensor._array.rules.shapes import incompatible
from teletensor._array.slicing import MAX_RANK, sliced
from teletensor._array.views import View, base_of, boxed_view, free_old_views
from teletensor._array.worker_ops import worker_op
from teletensor._array.writes import Write, is_shared, perform, writer_of
from teletensor._core.device import Device
from teletensor._core.dispatch import direct_device, dispatch_direct
from teletensor._core.handle import SMALL_BYTES, Dims, Handle, Shape
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, wrap
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType

_new = object.__new__
_MAX_BOX_LENGTH = 3 * MAX_RANK


_signatures: dict[tuple[str, int, int], Signature] = {}  # By op, dtype and length of box.


def _signature(op: str, dtype: DType, box: Box) -> Signature | None:
    """Makes and caches the signature of `Array.op`. Returns None if the dtype is not a number's."""
    if not dtype._has_kernels:
        return None
    inputs = 1 if op == "Read" else 2
    made = Signature(f"Array.{op}", {"T": dtype}, inputs, (dtype,), immediates=len(box))
    return _signatures.setdefault((op, dtype._code, len(box)), made)


def _read(x: Tensor, handle: Handle, box: Box, shape: Dims) -> Handle:
    """Reads a box of `x`, given its handle, with the worker's own op if that can be used."""
    dtype = handle.dtype
    signature = _signatures.get(("Read", dtype._code, len(box))) or _signature("Read", dtype, box)
    made = dispatch_direct(signature, (handle,), shape, box)
    return sliced(x, as_key(box))._handle if made is None else made


def _write_op(op: str, whole: Handle, box: Box, value: Handle) -> Handle | None:
    """Queues the op that stores `value` in a box, or returns None if that cannot be used.

    `value` must broadcast to the box.
    """
    if (dtype := whole.dtype) is not value.dtype:
        return None
    signature = _signatures.get((op, dtype._code, len(box))) or _signature(op, dtype, box)
    return dispatch_direct(signature, (whole, value), whole.shape, box)


def _assign(base: Tensor, box: Box, value: Handle) -> bool:
    """Performs a whole write as one op, which the worker undoes if it fails.

    Returns whether it could.
    """
    writer = writer_of(base)
    with writer.lock:
        if (new := _write_op("Assign", base._handle, box, value)) is None:
            return False
        cast(Device, new.device)._note_guarded(new)
        base._handle, writer.handler, writer.guarded = new, None, True
        free_old_views(base)
    return True


def update_small_view(x: View, operator: Callable[[Tensor, Any], Any], other: Any) -> bool:
    """Performs `x += other` and the like on a small box, and returns whether it could.

    The operator must be one that cannot fail on floats.
    """
    base, path = x._base, x._path
    if base is None or path is None or path.before is not None or type(path.cut) is not BoxCut:
        return False
    with writer_of(base).lock:
        old = x._handle
        if isinstance(other, Tensor):
            given = other._handle
            is_plain = given.dtype is old.dtype and _is_suffix(given.shape, path.cut.shape)
            inputs = (base._handle, old, given)
        else:
            is_plain, inputs = type(other) in (int, float), (base._handle, old, old)
        if not is_plain or old.dtype._kind != "float" or not 0 < old.known_bytes <= SMALL_BYTES:
            return False
        if base._handle.is_variable or direct_device(inputs) is None:
            return False
        new = operator(x, other)._handle
        _assign(base, path.cut.box, new)
        x._handle = new
    return True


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
        if fits and (made := _write_op("Write", whole._handle, self.box, part._handle)):
            return wrap(made)
        return indexing.replaced(whole, as_key(self.box), part)


def _outer_box(x: Tensor) -> Box | None:
    """Returns the last cut of `x` if that is a box, and otherwise None."""
    if type(x) is View and (path := x._path) is not None and type(path.cut) is BoxCut:
        return path.cut.box
    return None


def _find_box(shape: Any, key: Any) -> tuple[Box, tuple[int, ...]] | None:
    """Returns the box and the shape of `x[key]`, or None unless the worker's ops can take it."""
    if not shape or None in shape or len(shape) > MAX_RANK:
        return None
    if type(key) is tuple and len(key) == 2 <= len(shape):  # The commonest, spelt out.
        i, j = key
        if type(i) is type(j) is int and 0 <= i < shape[0] and 0 <= j < shape[1]:
            return [i, 0, 0, j, 0, 0], shape[2:]
    found = read_box(shape, key)
    if found is None:
        return None
    box, _ = found
    return found if 0 < len(box) <= _MAX_BOX_LENGTH else None


def get_item(x: Tensor, key: Any) -> Tensor:
    """Returns `x[key]`. This is `Tensor.__getitem__`."""
    # Taken before the value: if another thread writes in between, the view is only cut again.
    source = None if type(x) is not View or x._base is None else x._base._handle
    handle = x._handle
    if (found := _find_box(handle.shape, key)) is None:
        if (selected := _read_masked(x, handle, key)) is None:
            return indexing.get_item(x, key)
        note_read(selected, x, key)
        return selected
    box, shape = found
    value = _read(x, handle, box, shape)
    # NumPy gives a scalar for one element, which is what lets elements be swapped.
    if shape or (type(key) is tuple and ... in key):
        outer = None if source is None else _outer_box(x)
        joined = None if outer is None else within(outer, box)
        replaces = joined is not None and 0 < len(joined) <= _MAX_BOX_LENGTH
        cut = BoxCut(joined if replaces and joined else box, shape)
        part = boxed_view(x, cut, key, value, source or handle, replaces_last=replaces)
        may_fail = False
    else:
        part = _new(Tensor)
        part._handle = value
        may_fail = value.dtype._kind != "float"  # An operator can fail on an integer.
    if may_fail or ((source or handle).is_variable and is_shared(base_of(x))):
        note_read(part, x, key)
    return part


def _is_mask_for(handle: Handle, key: Any) -> bool:
    """Returns whether `key` is a mask for the leading axes, as far as the client can tell."""
    if not isinstance(key, Tensor) or key.dtype is not dtypes.bool or key._permuted:
        return False
    shape, covered = handle.shape, key._handle.shape
    if not (shape and covered) or 0 in covered:
        return False
    return not incompatible(covered, shape[: len(covered)])


def _read_masked(x: Tensor, handle: Handle, key: Any) -> Tensor | None:
    """Returns `x[key]` for a mask of the leading axes, or None if the fast path does not apply."""
    if x._permuted or not _is_mask_for(handle, key):
        return None
    return worker_op("Mask", x, key, shape=(None, *(handle.shape or ())[key.ndim :]))


def _set_masked(x: Tensor, key: Any, value: Any) -> bool:
    """Performs `x[mask] = value` for a mask of every axis, and returns whether it could."""
    if type(x) is not Tensor or not _is_mask_for(x._handle, key) or key.ndim != x.ndim:
        return False
    if type(value) is Tensor and getattr(value, "_statement", None) is None:
        given: Handle | None = value._handle
    else:
        given = scalar_operand(value, x.dtype)
    if given is None or given.dtype is not x.dtype or given.shape not in ((), (None,)):
        return False
    if not x.dtype._has_kernels or not direct_device((x._handle, key._handle, given)):
        return False
    operand = wrap(given)

    def change(old: Tensor) -> Any:
        return worker_op("WriteMask", old, key, operand, shape=old._handle.shape)

    perform(x, Write(change, operand, risky=True))
    return True


def set_item(x: Tensor, key: Any, value: Any) -> None:
    """Performs `x[key] = value`. This is `Tensor.__setitem__`."""
    if not (_set_box(x, key, value) or _set_masked(x, key, value)):
        indexing.set_item(x, key, value)


def _set_box(x: Tensor, key: Any, value: Any) -> bool:
    """Performs `x[key] = value` for a key that is a box, and returns whether it could."""
    base, outer = x, None
    if type(x) is View and x._base is not None:
        if (outer := _outer_box(x)) is None or x._path is None or x._path.before is not None:
            return False
        whole: Shape
        base, whole = x._base, cast(BoxCut, x._path.cut).shape
    else:
        whole = x._handle.shape
    if (found := _find_box(whole, key)) is None or base._handle.is_variable:
        return False
    box, shape = found
    if (joined := box if outer is None else within(outer, box)) is None:
        return False
    if not isinstance(value, Tensor):
        operand: Handle | None = scalar_operand(value, base._handle.dtype)
    elif _is_view_of(value, base, joined):  # As at the end of `x[key] += y`, which has written.
        return True
    elif getattr(value, "_statement", None) is not None and value._statement.operate is not None:
        return False
    else:
        operand = value._handle
    if operand is None or not _is_suffix(operand.shape, shape) or 0 in shape:
        return False
    return _assign(base, joined, operand)


def _is_view_of(value: Tensor, base: Tensor, box: Box) -> bool:
    """Returns whether `value` is the view of `base` that is exactly this box."""
    if type(value) is not View or value._base is not base or value._path is None:
        return False
    return value._path.before is None and _outer_box(value) == box


def _is_suffix(given: Any, target: Dims) -> bool:
    """Returns whether the shape `given` is the end of `target`, and so broadcasts to it."""
    return given is not None and (not given or given == target[-len(given) :])
