"""`x[key]` and `x[key] = value`, by NumPy's rules."""

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from teletensor._array import dynamic_slices, masks, scatters, slicing
from teletensor._array.augmented import note_read, statement_ended_by
from teletensor._array.dynamic_slices import Part
from teletensor._array.pieces import goes_to_xla
from teletensor._array.positions import Window, checked_indices, counted_from_front, position
from teletensor._array.rules import layouts
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import (
    beside,
    cast,
    composite,
    constant,
    context_of,
    known_shape,
    op,
)
from teletensor._array.rules.shapes import broadcast, check_broadcasts_to, is_vague, read_axis
from teletensor._array.rules.sizes import (
    Size,
    common_sizes,
    element_count,
    expanded,
    flattened,
    iota,
    moved,
    reshaped,
    shape_vector,
    sizes,
    static,
    transposed,
)
from teletensor._array.slicing import BasicKey, Span, gathered, sliced
from teletensor._array.updates import InPlace
from teletensor._array.views import Cut, View, base_of, view
from teletensor._array.worker_ops import is_planned
from teletensor._array.writes import Write, is_shared, perform, stop_sharing, updated_in_pieces
from teletensor._core.convert import leaf_types, to_array
from teletensor._core.handle import Shape, literal
from teletensor._core.tensor import Tensor, as_array, is_numpy_scalar, snapshot, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError

Key = tuple[Any, ...]  # A BasicKey that may also hold windows, and integer and boolean tensors.

_MAX_GATHER_AXES = 7  # Of GatherNd.
_WORTH_A_VIEW = 64 << 10  # Bytes. A worker copies a smaller tensor at each write anyway.


def _read_item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        try:
            start, stop, step = (
                each if each is None or isinstance(each, Tensor) else operator.index(each)
                for each in (item.start, item.stop, item.step)
            )
        except TypeError:
            raise InvalidTypeError(f"a slice's bounds must be integers or None: {item}") from None
        if isinstance(start, Tensor) or isinstance(stop, Tensor) or isinstance(step, Tensor):
            return _read_window(start, stop, step)
        if step == 0:
            raise InvalidArgumentError("a slice's step cannot be zero")
        return Span(start, stop, step or 1)
    if isinstance(item, Tensor | np.ndarray | list | tuple | range | bool | np.bool_):
        return index_tensor(item)
    if hasattr(item, "__index__"):
        return operator.index(item)
    raise InvalidIndexError(
        f"an index is an integer, a slice, None, ... or an array, not {item!r:.60}"
    )


def _read_window(*given: Any) -> Any:
    start, stop, step = (position(each) if isinstance(each, Tensor) else each for each in given)
    if not isinstance(step, Tensor) and step == 0:
        raise InvalidArgumentError("a slice's step cannot be zero")
    window = Window(start, stop, 1 if step is None else step)
    return window if window.tensors() else Span(start, stop, window.step)


def index_tensor(item: Any) -> Tensor:
    if not isinstance(item, Tensor):
        types = leaf_types(item)
        if any(issubclass(each, Tensor) for each in types):
            item = asarray(item)
        else:
            item = wrap(literal(*to_array(item, None if types else dtypes.int64, dtypes.float32)))
    tensor: Tensor = item
    if tensor.dtype._kind not in ("bool", "int", "uint"):
        raise InvalidIndexError(f"an index array must be integer or boolean, not {tensor.dtype}")
    return tensor


def _read_key(key: Any) -> tuple[Key, list[Tensor]]:
    items = tuple(map(_read_item, key if isinstance(key, tuple) else (key,)))
    if sum(item is ... for item in items) > 1:
        raise InvalidIndexError("an index can have only one ellipsis")
    arrays = [item for item in items if isinstance(item, Tensor)]
    for item in items:
        if type(item) is Window:
            arrays += item.tensors()
    return items, arrays


def get_item(x: Tensor, key: Any) -> Tensor:
    items, arrays = _read_key(key)
    if arrays:
        with beside("index", x, *arrays):
            part = _picked_view(x, items) if all(map(_is_integer, arrays)) else _copied(x, items)
    elif not slicing.fits_kernel(x, items):
        with beside("index", x):
            part = slice_view(x, items)
    else:
        part = slice_view(x, items)
    # An operator can fail on a copy, or on an integer. Through a view it is a write by itself.
    may_fail = type(part) is not View and (arrays or part.dtype._kind != "float")
    if may_fail or arrays or is_shared(base_of(x)) or goes_to_xla():
        note_read(part, x, key)
    return part


def _is_integer(index: Tensor) -> bool:
    """Whether NumPy would take it for an integer. It takes a 0-d array for an array."""
    is_computed = index._handle.device is not None
    return is_computed and is_numpy_scalar(index) and index.dtype is not dtypes.bool


def _copied(x: Tensor, key: Key) -> Tensor:
    """Advanced indexing. NumPy stores the arrays' axes first, wherever they are in the result."""
    result = _gather(x, key)
    if ... in key and known_shape(result) == ():
        return as_array(result)
    if isinstance(key[0], Tensor) and not (x._permuted or key[0]._permuted):
        return result

    def stand_in(item: Any) -> Any:
        if isinstance(item, Span | Window):
            return slice(None)
        if isinstance(item, Tensor) and item.dtype is dtypes.bool:
            return [np.zeros(2, np.intp)] * item.ndim or True
        return item

    items = [stand_in(item) for item in key]
    flat = [each for item in items for each in (item if isinstance(item, list) else [item])]
    return layouts.follow(result, layouts.indexed, x, flat)


def _picked_view(x: Tensor, key: Key) -> Tensor:
    """Indexing with integer scalars on the worker, which is basic indexing in NumPy."""
    key = tuple(snapshot(item) if isinstance(item, Tensor) else item for item in key)
    outline = tuple(
        0 if isinstance(item, Tensor) else Span() if isinstance(item, Window) else item
        for item in key
    )
    if slicing.result_shape(known_shape(x), outline) == () and ... not in outline:
        return _gather(x, key)
    cut = Cut(
        lambda whole: _gather(whole, key),
        lambda whole, part: _scatter(whole, key, part),
        risky=True,
        contiguous=dynamic_slices.is_contiguous(key),
    )
    if _has_window(key):  # Its size is unknown, and so is its layout.
        return view(x, cut, lambda _: None)
    return view(x, cut, lambda array: array[_in_numpy(outline)])


def _in_numpy(key: BasicKey) -> tuple[Any, ...]:
    return tuple(slice(*item) if isinstance(item, Span) else item for item in key)


def slice_view(x: Tensor, key: BasicKey) -> Tensor:
    if slicing.result_shape(known_shape(x), key) == () and ... not in key:
        return sliced(x, key)  # NumPy gives a scalar here, which is what lets elements be swapped.
    cut = Cut(lambda whole: sliced(whole, key), lambda whole, part: replaced(whole, key, part))
    return view(x, cut, lambda array: array[_in_numpy(key)])


def set_item(x: Tensor, key: Any, value: Any) -> None:
    items, arrays = _read_key(key)
    statement = statement_ended_by(x, key, value)
    x = x._update_target("index", value)
    if statement is not None and type(value) is View and base_of(value) is base_of(x):
        return  # Through a view, the operator has done it all.
    is_whole = not arrays and len(items) <= x.ndim and all(each in (..., Span()) for each in items)
    if is_whole and updated_in_pieces(x, lambda piece, new: set_item(piece, ..., new), value):
        return
    store = _scatter if arrays else replaced
    with beside("index", x):
        if statement is not None and (operate := statement.operate) and is_shared(base_of(x)):
            read = _gather if arrays else sliced
            perform(x, Write(lambda old: store(old, items, operate(read(old, items))), None))
            return
        value = _as_value(x, value)
        write = Write(
            lambda old: store(old, items, asarray(value, x.dtype)),
            value if statement is None else statement.operand,
            marks=lambda nothing: store(nothing, items, constant(True, dtypes.bool)),
            # The worker alone can check an index that it holds, or a size that only it knows.
            risky=bool(arrays or statement) or is_vague(known_shape(value)),
        )
        perform(x, write)


def _as_value(x: Tensor, value: Any) -> Tensor:
    """What is to be stored in `x`, as it is now."""
    if not (isinstance(value, Tensor) or any(issubclass(t, Tensor) for t in leaf_types(value))):
        return wrap(literal(*to_array(value, x.dtype, context_of(x).default_float)))
    value = as_tensor(value)
    if value.dtype._kind == "complex" and x.dtype._kind not in ("complex", "bool"):
        raise InvalidTypeError(f"cannot store {value.dtype} in a {x.dtype} tensor")
    if type(value) is View and base_of(value) is base_of(x):
        stop_sharing(value)
    return snapshot(value)


def _fitted(value: Tensor, target: Shape) -> Tensor:
    """`value`, checked against the shape that it goes into. Extra leading 1s are dropped."""
    shape = known_shape(value)
    if shape is not None and target is not None:
        extra = len(shape) - len(target)
        if extra > 0 and set(shape[:extra]) == {1}:
            value = reshaped(value, sizes(value)[extra:])
    check_broadcasts_to("assignment", known_shape(value), target)
    return value


def replaced(x: Tensor, key: BasicKey, value: Tensor) -> Tensor:
    """`x` with `value` in place of `x[key]`."""
    target = slicing.result_shape(known_shape(x), key)
    value = _fitted(value, target)
    if target is not None and 0 in target:
        return x
    if not slicing.fits_kernel(x, key) or known_shape(x) == ():
        return _store(x, sliced(_positions(x), key), value)
    if goes_to_xla() or type(x) is InPlace:
        return Part(x, key).replaced(value)
    return slicing.with_slice(x, key, value)


def _positions(x: Tensor) -> Tensor:
    return op("Reshape", iota(element_count(x)), shape_vector(x), shape=known_shape(x))


def _store(x: Tensor, positions: Tensor, value: Tensor) -> Tensor:
    """`x` with `value` at these flat positions. Of a repeated position's values, the last stays."""
    if 0 in (known_shape(positions) or ()):
        return x
    flat = scatters.with_rows(flattened(x), [positions], value)
    return op("Reshape", flat, shape_vector(x), shape=known_shape(x))


class _Masking(NamedTuple):
    """A key whose only array is a mask, as a slice and then that mask."""

    basic: BasicKey  # Empty if it would take everything.
    mask: Tensor
    axis: int  # Where the mask starts, in the sliced tensor.
    place: int  # Where its axis is in the result.


def _axes_used(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype is dtypes.bool:
        return item.ndim
    return item is not None and item is not ...


def _stand_together(key: Key) -> bool:
    """Integers count as arrays here. The arrays' axes go first unless they stand together."""
    places = [i for i, item in enumerate(key) if isinstance(item, Tensor | int)]
    return places[-1] - places[0] == len(places) - 1


def _masking(x: Tensor, key: Key) -> _Masking | None:
    mask, *others = (item for item in key if isinstance(item, Tensor))
    if others or mask.dtype is not dtypes.bool or not mask.ndim or 0 in (known_shape(mask) or ()):
        return None
    items = slicing.spell_out(key, sum(map(_axes_used, key)), x.ndim)
    at = next(i for i, item in enumerate(items) if item is mask)
    before = items[:at]
    basic = (*before, *[Span()] * mask.ndim, *items[at + 1 :])
    axis = sum(not isinstance(item, int) for item in before)
    return _Masking(
        () if all(item == Span() for item in basic) else basic,
        masks.checked(mask, x, sum(map(_axes_used, before))),
        axis,
        axis if _stand_together(key) else 0,
    )


def _has_tensor(key: Key) -> bool:
    return any(isinstance(item, Tensor) for item in key)


def _has_window(key: Key) -> bool:
    return any(isinstance(item, Window) for item in key)


def _with_known_bounds(key: Key) -> Key:
    """For a tensor with more axes than the kernels take. This waits."""

    def span(window: Window) -> Any:
        bounds = (window.start, window.stop, window.step)
        return _read_item(slice(*(None if each is None else int(each) for each in bounds)))

    return tuple(span(item) if isinstance(item, Window) else item for item in key)


def _leading_arrays(x: Tensor, key: Key) -> list[Any] | None:
    """The integers and integer arrays of a key that has those first, and takes the rest whole."""
    items = slicing.spell_out(key, sum(map(_axes_used, key)), x.ndim)
    picks = list(itertools.takewhile(lambda item: isinstance(item, Tensor | int), items))
    is_plain = all(isinstance(item, int) or item.dtype is not dtypes.bool for item in picks)
    is_rest_whole = all(isinstance(item, Span) and item == Span() for item in items[len(picks) :])
    return picks if is_plain and is_rest_whole and len(picks) <= _MAX_GATHER_AXES else None


def _scatter_rows(x: Tensor, picks: list[Any], value: Tensor) -> Tensor:
    dims = sizes(x)
    indices = [
        from_front(index_tensor(item), axis, dims[axis], checked=type(x) is InPlace)
        for axis, item in enumerate(picks)
    ]
    joint = _joint_shape(indices)
    target = None if joint is None else (*joint, *static(dims[len(picks) :]))
    return scatters.with_rows(x, indices, _fitted(value, target))


def _scatter_columns(x: Tensor, key: Key, value: Tensor) -> Tensor | None:
    """`x[:, indices] = value` and the like, as rows of a transpose, where that is only a view."""
    if type(x) is InPlace or x._handle.known_bytes <= _WORTH_A_VIEW or not is_planned(x):
        return None
    items = tuple(slicing.spell_out(key, sum(map(_axes_used, key)), x.ndim))
    skipped = len([*itertools.takewhile(lambda i: isinstance(i, Span) and i == Span(), items)])
    picks = _leading_arrays(x, (*items[skipped:], *items[:skipped]))
    joint = picks and _joint_shape(map(index_tensor, picks))
    if not (picks and joint and None not in joint) or is_vague(known_shape(value)):
        return None
    target = (*x.shape[:skipped], *joint, *x.shape[skipped + len(picks) :])
    value = _fitted(value, target)
    value = reshaped(value, [1] * (len(target) - value.ndim) + sizes(value))

    def swapped(tensor: Tensor, first: int, second: int) -> Tensor:
        """With its `first` axes after the `second` that follow them."""
        axes = [*range(tensor.ndim)]
        return transposed(
            tensor, axes[first : first + second] + axes[:first] + axes[first + second :]
        )

    indices = [
        from_front(index_tensor(item), axis, x.shape[axis])
        for axis, item in enumerate(picks, skipped)
    ]
    rows = scatters.with_rows(
        swapped(x, skipped, len(picks)), indices, swapped(value, skipped, len(joint))
    )
    return swapped(rows, len(picks), skipped)


def _joint_shape(indices: Iterable[Tensor]) -> Shape:
    try:
        return broadcast("index", *map(known_shape, indices))
    except InvalidArgumentError as error:
        raise InvalidIndexError(str(error)) from None


def _scatter(x: Tensor, key: Key, value: Tensor) -> Tensor:
    if dynamic_slices.is_basic(x, key):
        target = Part(x, key)
        return target.replaced(_fitted(value, target.shape))
    if _has_window(key):
        if not slicing.fits_kernel(x, key):
            key = _with_known_bounds(key)
            return (_scatter if _has_tensor(key) else replaced)(x, key, value)
        windows, others = dynamic_slices.windows_apart(key, x.ndim, _axes_used)
        return _scatter(x, windows, _scatter(_gather(x, windows), others, value))
    # The kernel refuses a tensor that is empty, as one of unknown size may turn out to be.
    if x._handle.known_bytes and (picks := _leading_arrays(x, key)):
        return _scatter_rows(x, picks, value)
    if (stored := _scatter_columns(x, key, value)) is not None:
        return stored
    masking = _masking(x, key) if known_shape(value) is not None else None
    if masking is None:
        positions = _gather(_positions(x), key)
        return _store(x, positions, _fitted(value, known_shape(positions)))
    basic, mask, axis, place = masking
    part = sliced(x, basic) if basic else x
    count, *rest = masks.selected_shape(part, mask, axis)
    value = _fitted(value, (*rest[:place], count, *rest[place:]))
    value = reshaped(value, [1] * (len(rest) + 1 - value.ndim) + sizes(value))
    part = masks.with_selected(part, mask, axis, moved(value, place, 0))
    return replaced(x, basic, part) if basic else part


def from_front(indices: Tensor, axis: int, size: Size, *, checked: bool = False) -> Tensor:
    """Indices with the negative ones counted from the front. `checked` leaves none to a kernel."""
    value = indices._handle.value
    if value is not None and not isinstance(size, Tensor):
        for extreme in (value.min(), value.max()) if value.size else ():
            slicing.check_index(int(extreme), axis, size)
        value = value.astype(np.int64)
        return wrap(literal(np.where(value < 0, value + size, value), dtypes.int64))
    indices = cast(indices, dtypes.int64)
    if checked or goes_to_xla():
        return checked_indices(indices, axis, size)
    return counted_from_front(indices, size)


def _gather(x: Tensor, key: Key) -> Tensor:
    if dynamic_slices.is_basic(x, key):
        return Part(x, key).read()
    if _has_window(key):
        if not slicing.fits_kernel(x, key):
            key = _with_known_bounds(key)
            return (_gather if _has_tensor(key) else sliced)(x, key)
        windows, others = dynamic_slices.windows_apart(key, x.ndim, _axes_used)
        x, key = _gather(x, windows), others
    if masking := _masking(x, key):
        x = sliced(x, masking.basic) if masking.basic else x
        return moved(masks.selected(x, masking.mask, masking.axis), masking.axis, masking.place)
    rank = x.ndim
    dims = sizes(x)
    basic: list[Span | None] = []  # One for each axis of the sliced tensor.
    picks: dict[int, Tensor] = {}
    axis = 0
    for item in slicing.spell_out(key, sum(map(_axes_used, key)), rank):
        if item is None or isinstance(item, Span):
            basic.append(item)
        elif isinstance(item, Tensor) and item.dtype is dtypes.bool:
            mask = masks.checked(item, x, axis) if item.ndim else flattened(item)
            for indices in masks.true_positions(mask):
                picks[len(basic)] = indices
                basic.append(Span() if item.ndim else None)
        else:
            picks[len(basic)] = from_front(index_tensor(item), axis, dims[axis])
            basic.append(Span())
        axis += _axes_used(item)
    if any(item != Span() for item in basic):
        x = sliced(x, tuple(basic))
    _joint_shape(picks.values())
    if len(picks) == 1:
        ((axis, indices),) = picks.items()
        return gathered(x, indices, axis)

    rest = [axis for axis in range(len(basic)) if axis not in picks]
    result = _gather_leading(transposed(x, [*picks, *rest]), list(picks.values()))
    order, picked = list(range(result.ndim)), result.ndim - len(rest)
    ahead = min(picks) if _stand_together(key) else 0
    return transposed(
        result, order[picked : picked + ahead] + order[:picked] + order[picked + ahead :]
    )


def _gather_leading(x: Tensor, indices: list[Tensor]) -> Tensor:
    """`x[tuple(indices)]`, for indices that are not negative."""
    dims, count = sizes(x), len(indices)
    while count > _MAX_GATHER_AXES:
        indices = [_flat(indices[:2], dims), *indices[2:]]
        dims, count = [dims[0] * dims[1], *dims[2:]], count - 1
        x = reshaped(x, dims)
    joint = common_sizes("index", indices)
    shape = static(joint)
    if 0 in shape or 0 in static(dims[count:]):  # The kernel refuses some empty inputs.
        return reshaped(slicing.along(flattened(x), 0, 0, 0), [*joint, *dims[count:]])
    if None in static(dims[count:]):  # It may turn out to be one of those.
        return gathered(
            reshaped(x, [math.prod(dims[:count]), *dims[count:]]), _flat(indices, dims), 0
        )
    table = op("Pack", [expanded(each, joint) for each in indices], shape=(*shape, count), axis=-1)
    return op("GatherNd", x, table, shape=(*shape, *static(dims[count:])))


def _flat(indices: list[Tensor], dims: list[Size]) -> Tensor:
    """One index in place of several, for axes that are merged. Each is checked against its own."""
    first, *others = (
        gathered(iota(size), each, 0) for each, size in zip(indices, dims, strict=False)
    )
    for each, size in zip(others, dims[1:], strict=False):
        first = first * size + each
    return first


def _integer_indices(name: str, indices: Any) -> Tensor:
    tensor = index_tensor(indices)
    if tensor.dtype is dtypes.bool:
        raise InvalidTypeError(f"{name}: indices must be integers, not bool")
    return tensor


@composite
def take(x: Tensor, indices: Any, /, axis: int | None = None) -> Tensor:
    """The elements at `indices` along `axis`, or of the flattened tensor."""
    x = flattened(as_tensor(x)) if axis is None else as_tensor(x)
    axis = read_axis("take", axis or 0, x.ndim)
    return gathered(x, from_front(_integer_indices("take", indices), axis, sizes(x)[axis]), axis)


@composite
def take_along_axis(x: Tensor, indices: Any, /, axis: int = -1) -> Tensor:
    """For each position of `indices`, the element of `x` that it names along `axis`."""
    x, indices = as_tensor(x), _integer_indices("take_along_axis", indices)
    axis = read_axis("take_along_axis", axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(
            f"take_along_axis: ranks differ: {known_shape(x)} and {known_shape(indices)}"
        )
    key = [
        indices if each == axis else reshaped(iota(size), [size] + [1] * (x.ndim - each - 1))
        for each, size in enumerate(sizes(x))
    ]
    return _gather(x, tuple(key))


__all__ = ["take", "take_along_axis"]
