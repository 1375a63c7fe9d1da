"""Views: tensors that follow the one they were cut from, and write through to it.

A view holds the value of its cut, and makes it again when it is next read after its base has been
written to. On a CPU that value is in the base's memory, so making it copies nothing.

The *base* is the tensor that is not itself a view. A *cut* is one step from a tensor to a part or a
rearrangement of it, such as a slice, a reshape or a transpose, and knows how to write that back.
A view has its base and the path of cuts from there. To make a function return one, call `view`.
"""

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

from teletensor._array.rules.layouts import Strided, layout_of
from teletensor._core import restorations
from teletensor._core.device import Device
from teletensor._core.dispatch import EAGER, current_handler, dispatch, handled_by
from teletensor._core.handle import Handle, Symbol
from teletensor._core.handler import Handler
from teletensor._core.restorations import is_outdated
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, as_array, move, wrap
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

# A worker copies a smaller part. A larger one shares its base's memory, and holds up writes to it.
_SHARING_BYTES = 16 << 10
_new = object.__new__


class Cut(NamedTuple):
    """One step from a tensor to a view of it: how to read the part, and how to write it back."""

    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor]  # The whole, with its part replaced.
    risky: bool = False  # It has an index that only the worker can check.
    contiguous: bool = False  # It is one stretch of a row-major whole, though of unknown size.


class AnyCut(Protocol):
    """What a view needs of a cut. `Cut` has it, and so has the `BoxCut` of basic indexing."""

    @property
    def risky(self) -> bool: ...
    @property
    def contiguous(self) -> bool: ...
    @property
    def read(self) -> Callable[[Tensor], Tensor]: ...
    @property
    def write(self) -> Callable[[Tensor, Tensor], Tensor]: ...


@dataclass(slots=True)
class CutPath:
    """The cuts from the base to a view. It holds none of the values in between."""

    cut: AnyCut
    before: "CutPath | None"


class View(Strided):
    """A tensor that is cut from another, its base. A write to either shows in both."""

    __slots__ = ("_ahead", "_base", "_held", "_path")

    # Set on a row that iteration gave: returns its value from a block of rows, or else None.
    _ahead: Callable[[], Array | None]
    _base: Tensor | None  # None once nothing else can see the base; then this is one itself.
    _path: CutPath | None
    # Its value, and the base's that it was cut from. They are one field, so that threads that
    # race to set them cannot pair an old value with a new source.
    _held: tuple[Handle, Callable[[], Handle | None]]

    @property
    def _handle(self) -> Handle:
        value, source = self._held
        base = self._base
        if base is not None:
            current = base._handle
            if source() is not current or (restorations.latest and is_outdated(value, current)):
                return self._cut_again(current)
        return value

    @_handle.setter
    def _handle(self, value: Handle) -> None:
        """Records the view's value. The base must already have the value that matches it."""
        self._held = value, weakref.ref(value if self._base is None else self._base._handle)

    def numpy(self, *, timeout: float | None = None) -> Array:
        known = self._ahead() if timeout is None and hasattr(self, "_ahead") else None
        is_usable = known is not None and known.shape == self.shape
        return cast(Array, known).copy() if is_usable else super().numpy(timeout=timeout)

    def let_go(self) -> None:
        """Drops the view's value, which is out of date, so that the worker can reuse the memory."""
        value, _ = self._held
        self._held = _placeholder(value.device), _dead_reference

    def copy(self) -> Tensor:
        """Returns a tensor with the same value, which keeps neither the base nor its memory."""
        handle, base = self._handle, self._base
        is_whole = base is not None and 0 < handle.known_bytes == base._handle.known_bytes
        if is_whole or not self.device._runs_ops or not handle.dtype._has_kernels:
            return super().copy()
        signature = snapshot_signature(handle.dtype)
        (result,) = dispatch(signature, (handle,), (handle.shape,), self.device)
        return as_array(wrap(result))

    def _cut_again(self, current: Handle) -> Handle:
        """Makes the view's value anew from `current`, the value that its base has now."""
        old, _ = self._held
        assert self._base is not None and old.device is not None
        # A tape must see the cut as if it had been made at the write.
        at_write = getattr(getattr(self._base, "_writer", None), "handler", None)
        handler: Handler = at_write or current_handler()
        with handled_by(handler if handler.may_update_view(old, current) else EAGER, old.device):
            value = move(read_through(wrap(current), self._cuts())._handle, old.device)
        self._held = value, weakref.ref(current)
        _note_if_large(self, self._base, value)
        return value

    def _cuts(self) -> list[AnyCut]:
        """Returns the cuts that lead from the base to this view, in order."""
        cuts, path = [], self._path
        while path is not None:
            cuts.append(path.cut)
            path = path.before
        return cuts[::-1]


def _dead_reference() -> None:
    """Stands for a weak reference whose target has gone."""
    return None


def _placeholder(device: Device | None) -> Handle:
    """Returns a handle with only a device, which is all that a view keeps of a dropped value."""
    handle = _new(Handle)
    handle.device = device
    return handle


@cache
def snapshot_signature(dtype: DType) -> Signature:
    """Returns the signature of `Snapshot`, which copies, as `Identity` does not.

    TensorFlow has no gradient for it, so it is given one here.
    """
    return Signature("Snapshot", {"T": dtype}, 1, (dtype,), gradient=lambda _, gradient: [gradient])


def read_through(whole: Tensor, cuts: list[AnyCut]) -> Tensor:
    """Returns the part of `whole` that `cuts` lead to."""
    for cut in cuts:
        whole = cut.read(whole)
    return whole


def write_through(whole: Tensor, cuts: list[AnyCut], part: Tensor) -> Tensor:
    """Returns `whole`, with `part` in place of what `cuts` lead to."""
    wholes = [whole]
    for cut in cuts[:-1]:
        wholes.append(cut.read(wholes[-1]))
    for cut in reversed(cuts):
        part = cut.write(wholes.pop(), part)
    return part


def _base_references(view: View) -> int:
    return sys.getrefcount(view._base)


def _references_when_alone() -> int:
    """Returns what `_base_references` gives when only the view itself refers to its base."""
    probe = object.__new__(View)
    probe._base = object.__new__(Tensor)
    return _base_references(probe)


_COUNT_IF_ALONE = _references_when_alone()


def base_of(x: Tensor) -> Tensor:
    """Returns the tensor that `x` is a view of, or `x` itself if it is not a view."""
    return x._base if isinstance(x, View) and x._base is not None else x


def view(
    x: Tensor, cut: Cut, in_numpy: Callable[[Array], Array | None], *, permutes: bool = False
) -> Tensor:
    """Returns `cut.read(x)` as a view.

    `in_numpy` makes the same cut in a layout, and `permutes` says that it may reorder axes.
    """
    # Taken before the value: if another thread writes in between, the view is only cut again.
    source = weakref.ref(base_of(x)._handle)
    result = object.__new__(View)
    value = cut.read(x)._handle.current()
    layout = layout_of(x)
    result._layout = None if layout is None else in_numpy(layout)
    result._permuted = permutes or x._permuted
    if isinstance(x, View) and x._base is not None and _base_references(x) == _COUNT_IF_ALONE:
        # Only `x` can see its base, so it becomes the base. Otherwise `x = x[1:]` in a loop would
        # keep every cut.
        source = weakref.ref(x._handle)
        x._base = x._path = None
    if isinstance(x, View) and x._base is not None:
        result._base, result._path = x._base, CutPath(cut, x._path)
    else:
        result._base, result._path = x, CutPath(cut, None)
    result._held = value, source
    _register(result, result._base, value)
    return result


def boxed_view(
    x: Tensor, cut: AnyCut, key: Any, value: Handle, source: Handle, *, replaces_last: bool
) -> Tensor:
    """Returns the view `x[key]`, given its `value`, which was cut while the base had `source`.

    With `replaces_last`, `cut` does the work of the last cut of `x` too.
    """
    result = _new(View)
    layout = layout_of(x)
    result._layout = None if layout is None else layout[key]
    result._permuted = x._permuted
    if type(x) is View and x._base is not None and x._path is not None:
        result._base = base = x._base
        result._path = CutPath(cut, x._path.before if replaces_last else x._path)
    else:
        result._base = base = x
        result._path = CutPath(cut, None)
    result._held = value, weakref.ref(source)
    _register(result, base, value)
    return result


def _register(result: View, base: Tensor, value: Handle) -> None:
    """Adds a new view to those that its base knows of, by weak reference."""
    if not hasattr(base, "_views"):
        base._views, base._large_views = set(), set()
    views = base._views
    views.add(_ViewReference(result, views.discard))
    _note_if_large(result, base, value)


def _note_if_large(result: View, base: Tensor, value: Handle) -> None:
    """Notes a view whose value may share its base's memory, for `free_old_views` to find."""
    shape: Any = value.shape
    is_small = shape is not None and None not in shape
    is_small = is_small and math.prod(shape) * value.dtype.itemsize <= _SHARING_BYTES
    if not (is_small or isinstance(value, Symbol)):
        base._large_views.add(_ViewReference(result, base._large_views.discard))


class _ViewReference(weakref.ref[View]):
    """A weak reference that can be in a set. A plain one would compare the views' elements."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


def views_of(base: Tensor) -> list[View]:
    """Returns the live views of `base`."""
    found = (each() for each in list(getattr(base, "_views", ())))
    return [each for each in found if each is not None and each._base is base]


def free_old_views(base: Tensor) -> None:
    """Has the large views of `base` drop their values, after a write to it.

    Otherwise the worker would have to keep the base's old value for them.
    """
    large = getattr(base, "_large_views", None)
    while large:
        if (each := large.pop()()) is not None and each._base is base:
            each.let_go()
