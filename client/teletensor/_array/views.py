"""Views: tensors that follow the one they were cut from, and write through to it.

The worker knows nothing of them. A view holds the value of its cut, and makes it again when its
base has been written to.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from teletensor._array.layouts import Strided, layout_of
from teletensor._core import restorations
from teletensor._core.dispatch import dispatch
from teletensor._core.handle import Handle, Symbol
from teletensor._core.restorations import is_outdated
from teletensor._core.scope import current_scope, scoped
from teletensor._core.signature import Signature
from teletensor._core.tensor import Tensor, as_array, move, wrap
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

_NUMBERS = ("bool", "int", "uint", "float", "complex")
_first_view = threading.Lock()


class Cut(NamedTuple):
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor]  # The whole, with its part replaced.
    risky: bool = False  # It has an index that only the worker can check.
    contiguous: bool = False  # It is one stretch of a row-major whole, though of unknown size.


class _Path(NamedTuple):
    """The cuts from the base to a view. It holds none of the values in between."""

    cut: Cut
    before: "_Path | None"


class View(Strided):
    __slots__ = ("_base", "_held", "_path")

    _base: Tensor | None  # None once nothing else can see the base; then this is one itself.
    _path: _Path | None
    # Its value, and the base's that it was cut from. They are one field, so that threads that
    # race to set them cannot pair an old value with a new source.
    _held: tuple[Handle, "weakref.ref[Handle]"]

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
        """Call it once the base has the matching value."""
        self._held = value, weakref.ref(value if self._base is None else self._base._handle)

    def copy(self) -> Tensor:
        """A tensor with the same value, which lets go of the base and its memory."""
        handle, base = self._handle, self._base
        is_whole = base is not None and 0 < handle.known_bytes == base._handle.known_bytes
        if is_whole or not self.device._runs_ops or handle.dtype._kind not in _NUMBERS:
            return super().copy()
        (made,) = dispatch(_snapshot(handle.dtype), (handle,), (handle.shape,), self.device)
        return as_array(wrap(made))

    def _cut_again(self, current: Handle) -> Handle:
        old, handler = self._held[0], current_scope().handler
        # A trace that merely reads a real view must not leave a symbol in it.
        if handler is not None and handler.tracing and not isinstance(old, Symbol):
            handler = handler if isinstance(current, Symbol) else None
        assert old.device is not None
        with scoped(device=old.device, handler=handler):
            value = move(read_through(wrap(current), self._cuts())._handle, old.device)
        self._held = value, weakref.ref(current)
        return value

    def _cuts(self) -> list[Cut]:
        cuts, path = [], self._path
        while path is not None:
            cuts.append(path.cut)
            path = path.before
        return cuts[::-1]


@cache
def _snapshot(dtype: DType) -> Signature:
    """Unlike `Identity`, this op copies. It has no gradient in TensorFlow."""
    return Signature("Snapshot", {"T": dtype}, 1, (dtype,), gradient=lambda _, gradient: [gradient])


def read_through(whole: Tensor, cuts: list[Cut]) -> Tensor:
    """The part that `cuts` lead to."""
    for cut in cuts:
        whole = cut.read(whole)
    return whole


def write_through(whole: Tensor, cuts: list[Cut], part: Tensor) -> Tensor:
    """`whole`, with `part` in place of what `cuts` lead to."""
    wholes = [whole]
    for cut in cuts[:-1]:
        wholes.append(cut.read(wholes[-1]))
    for cut in reversed(cuts):
        part = cut.write(wholes.pop(), part)
    return part


def _base_references(view: View) -> int:
    return sys.getrefcount(view._base)


def _references_when_alone() -> int:
    probe = object.__new__(View)
    probe._base = object.__new__(Tensor)
    return _base_references(probe)


_ALONE = _references_when_alone()


def base_of(x: Tensor) -> Tensor:
    return x._base if isinstance(x, View) and x._base is not None else x


def view(
    x: Tensor, cut: Cut, in_numpy: Callable[[Array], Array | None], *, permutes: bool = False
) -> Tensor:
    """`cut.read(x)`, as a view. `in_numpy` makes the same cut in an array."""
    # Taken before the value: if another thread writes in between, the view is only cut again.
    source = weakref.ref(base_of(x)._handle)
    result = object.__new__(View)
    value = cut.read(x)._handle.current()
    layout = layout_of(x)
    result._layout = None if layout is None else in_numpy(layout)
    result._permuted = permutes or x._permuted
    if isinstance(x, View) and x._base is not None and _base_references(x) == _ALONE:
        # Or `x = x[1:]` in a loop would keep every cut.
        source = weakref.ref(x._handle)
        x._base = x._path = None
    if isinstance(x, View) and x._base is not None:
        result._base, result._path = x._base, _Path(cut, x._path)
    else:
        result._base, result._path = x, _Path(cut, None)
    result._held = value, source
    if not hasattr(result._base, "_views"):
        with _first_view:
            result._base._views = getattr(result._base, "_views", weakref.WeakValueDictionary())
    result._base._views[id(result)] = result
    return result


def cut_views_again(base: Tensor) -> None:
    """Brings the views of `base` up to date now, and not when they are next read."""
    for reference in base._views.valuerefs() if hasattr(base, "_views") else ():
        if (each := reference()) is not None:
            each._handle  # noqa: B018
