"""Views: tensors that follow the one they were cut from, and write through to it.

The worker knows nothing of them. A view holds the value of its cut, and makes it again when its
base has been written to.
"""

import sys
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from teletensor._array.ops import known_shape, op, ops
from teletensor._array.sizes import filled, sizes
from teletensor._core.dispatch import VariableHandle
from teletensor._core.handle import Handle, Symbol
from teletensor._core.scope import DeviceScope, current_scope, scoped
from teletensor._core.tensor import Tensor, move, wrap
from teletensor._wire import dtypes
from teletensor._wire.codec import Array


class Cut(NamedTuple):
    read: Callable[[Tensor], Tensor]
    write: Callable[[Tensor, Tensor], Tensor]  # The whole, with its part replaced.


class _Path(NamedTuple):
    """The cuts from the base to a view. It holds none of the values in between."""

    cut: Cut
    before: "_Path | None"


class View(Tensor):
    __slots__ = ("_base", "_layout", "_path", "_source", "_value")

    _base: Tensor | None  # None once nothing else can see the base; then this is one itself.
    _path: _Path | None
    _value: Handle
    _source: "weakref.ref[Handle]"  # The base's value that `_value` was cut from.
    _layout: Array | None

    @property
    def _handle(self) -> Handle:
        if self._base is not None and self._source() is not (current := self._base._handle):
            # A trace that merely reads a real view must not leave a symbol in it.
            handler = current_scope().handler
            if handler is not None and handler.tracing and not isinstance(self._value, Symbol):
                handler = handler if isinstance(current, Symbol) else None
            with scoped(device=self._value.device, handler=handler):
                part = wrap(current)
                for cut in self._cuts():
                    part = cut.read(part)
                assert self._value.device is not None
                self._value = move(part._handle, self._value.device)
            self._source = weakref.ref(current)
        return self._value

    @_handle.setter
    def _handle(self, value: Handle) -> None:
        if self._base is not None:
            cuts, home = self._cuts(), self._base.device
            with DeviceScope(home if home._runs_ops else value.device):
                part = _written(wrap(self._base._handle), cuts, wrap(value))
                if shared := is_shared(self._base):
                    nothing = filled(sizes(part), False, dtypes.bool)
                    all_of_it = filled(sizes(wrap(value)), True, dtypes.bool)
                    store_part(self._base, part, _written(nothing, cuts, all_of_it))
            if not shared:
                self._base._handle = move(part._handle, home)
            self._source = weakref.ref(self._base._handle)
        self._value = value

    def _cuts(self) -> list[Cut]:
        cuts, path = [], self._path
        while path is not None:
            cuts.append(path.cut)
            path = path.before
        return cuts[::-1]


def _written(base: Tensor, cuts: list[Cut], part: Tensor) -> Tensor:
    wholes = [base]
    for cut in cuts[:-1]:
        wholes.append(cut.read(wholes[-1]))
    for cut, whole in zip(reversed(cuts), reversed(wholes), strict=True):
        part = cut.write(whole, part)
    return part


def is_shared(x: Tensor) -> bool:
    """Whether it is a variable with parts that other clients may be updating."""
    handle = x._handle
    return type(handle) is VariableHandle and handle.resource.variable.shared and handle.shape != ()


def store_part(variable: Tensor, updated: Tensor, mask: Tensor) -> None:
    """Assigning all of `updated` would undo what other clients have done outside `mask`."""
    where = op("Where", mask, shape=(None, variable.ndim))
    parts = op("GatherNd", updated, where, shape=(None,))
    resource = wrap(cast(VariableHandle, variable._handle).resource)
    ops("ResourceScatterNdUpdate", resource, where, parts, shapes=[], use_locking=True)


def _base_references(view: View) -> int:
    return sys.getrefcount(view._base)


def _references_when_alone() -> int:
    probe = object.__new__(View)
    probe._base = object.__new__(Tensor)
    return _base_references(probe)


_ALONE = _references_when_alone()


@lru_cache(maxsize=1024)
def _contiguous(shape: Any) -> Array | None:
    if shape is None or None in shape:
        return None
    strides = np.cumprod((1, *shape[:0:-1]))[::-1][: len(shape)]
    try:
        return np.lib.stride_tricks.as_strided(np.zeros(1, bool), shape, strides.tolist())
    except ValueError:
        return None


def layout_of(x: Tensor) -> Array | None:
    """An array with the strides that NumPy would give `x`, and no memory. Never read it.

    It tells which reshapes are views in NumPy, and which are copies.
    """
    return x._layout if isinstance(x, View) else _contiguous(known_shape(x))


def view(x: Tensor, cut: Cut, in_numpy: Callable[[Array], Array]) -> Tensor:
    """`cut.read(x)`, as a view. `in_numpy` makes the same cut in an array."""
    result = object.__new__(View)
    result._value = cut.read(x)._handle.current()
    layout = layout_of(x)
    result._layout = None if layout is None else in_numpy(layout)
    if isinstance(x, View) and x._base is not None and _base_references(x) == _ALONE:
        x._base = x._path = None  # Or `x = x[1:]` in a loop would keep every cut.
    if isinstance(x, View) and x._base is not None:
        result._base, result._path = x._base, _Path(cut, x._path)
    else:
        result._base, result._path = x, _Path(cut, None)
    result._source = weakref.ref(result._base._handle)
    if not hasattr(result._base, "_views"):
        result._base._views = weakref.WeakValueDictionary()
    result._base._views[id(result)] = result
    return result


def _base_of(x: Tensor) -> Tensor:
    return x._base if isinstance(x, View) and x._base is not None else x


def before_write(x: Tensor) -> None:
    base, handler = _base_of(x), current_scope().handler
    if type(base._handle) is VariableHandle:
        if isinstance(x, View):  # It is a snapshot, and must not bring old values back.
            x._source = weakref.ref(x._value)
    elif handler is not None:
        handler.check_write(base._handle)


def write(x: Tensor, value: Handle) -> None:
    """Points `x` at `value`, on its own device."""
    x._handle = move(value, x.device)
    if current_scope().handler is not None:  # A tape must see the new cuts while it is recording.
        for each in list(getattr(_base_of(x), "_views", {}).values()):
            each._handle  # noqa: B018
