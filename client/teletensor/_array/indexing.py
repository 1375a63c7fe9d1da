"""The general form of `x[key]` and `x[key] = value`, by NumPy's rules.

`basic_indexing.py` handles the usual keys itself, and calls `get_item` and `set_item` for the rest.
These read the key into a `Key`, and pick a way by what is in it:

- only Python integers, slices, `None` and `...`: a strided slice, from `slicing.py`;
- integer scalars on the worker, as indices or as bounds: a `Part`, from `dynamic_slices.py`;
- one boolean mask: `masks.py`;
- integer arrays: a gather, or for a write a scatter.

A read of the first two kinds gives a view, and any other a copy. A write that no kernel fits
indexes a tensor of flat positions with the same key, and scatters to the positions that it finds.
"""

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from teletensor._array import dynamic_slices, masks, scatters, slicing
from teletensor._array.augmented import note_read, statement_ended_by
from teletensor._array.dynamic_slices import Part
from teletensor._array.positions import Window, checked_indices, counted_for_gather, position
from teletensor._array.rules import layouts
from teletensor._array.rules.conversion import as_tensor, asarray
from teletensor._array.rules.ops import (
    cast,
    colocated,
    composite,
    constant,
    context_of,
    goes_to_xla,
    known_shape,
    op,
)
from teletensor._array.rules.shapes import (
    broadcast,
    check_broadcasts_to,
    is_partly_unknown,
    read_axis,
)
from teletensor._array.rules.sizes import (
    Size,
    common_sizes,
    element_count,
    expanded,
    flattened,
    iota,
    moved,
    reshaped,
    reshaped_like,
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
_MIN_BYTES_TO_TRANSPOSE = 64 << 10  # A worker copies a smaller tensor at each write anyway.


def _read_item(item: Any) -> Any:
    """Converts one item of a key to None, `...`, an int, a `Span`, a `Window` or a tensor."""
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
    """Converts a slice with tensors in it to a `Window`, or to a `Span` if all are known here."""
    start, stop, step = (position(each) if isinstance(each, Tensor) else each for each in given)
    if not isinstance(step, Tensor) and step == 0:
        raise InvalidArgumentError("a slice's step cannot be zero")
    window = Window(start, stop, 1 if step is None else step)
    return window if window.tensors() else Span(start, stop, window.step)


def index_tensor(item: Any) -> Tensor:
    """Converts an index array, a list or a scalar to a tensor of integers or booleans."""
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
    """Returns the converted items of a key, and all the tensors among them or in their bounds."""
    items = tuple(map(_read_item, key if isinstance(key, tuple) else (key,)))
    if sum(item is ... for item in items) > 1:
        raise InvalidIndexError("an index can have only one ellipsis")
    arrays = [item for item in items if isinstance(item, Tensor)]
    for item in items:
        if type(item) is Window:
            arrays += item.tensors()
    return items, arrays


def get_item(x: Tensor, key: Any) -> Tensor:
    """Returns `x[key]` for any key: a view where NumPy gives one, and otherwise a copy."""
    items, arrays = _read_key(key)
    if arrays:
        with colocated("index", x, *arrays):
            part = (
                _dynamic_view(x, items)
                if all(map(_is_integer_scalar, arrays))
                else _advanced_read(x, items)
            )
    elif not slicing.fits_kernel(x, items):
        with colocated("index", x):
            part = slice_view(x, items)
    else:
        part = slice_view(x, items)
    # An operator can fail on a copy, or on an integer. Through a view it is a write by itself.
    may_fail = type(part) is not View and (arrays or part.dtype._kind != "float")
    if may_fail or arrays or is_shared(base_of(x)) or goes_to_xla():
        note_read(part, x, key)
    return part


def _is_integer_scalar(index: Tensor) -> bool:
    """Returns whether NumPy would take `index` for an integer. A 0-d array counts as an array."""
    is_computed = index._handle.device is not None
    return is_computed and is_numpy_scalar(index) and index.dtype is not dtypes.bool


def _advanced_read(x: Tensor, key: Key) -> Tensor:
    """Returns `x[key]` for a key with arrays, as a copy in the memory order that NumPy gives.

    NumPy stores the arrays' axes first, wherever they are in the result.
    """
    result = _read_part(x, key)
    if ... in key and known_shape(result) == ():
        return as_array(result)
    if isinstance(key[0], Tensor) and not (x._permuted or key[0]._permuted):
        return result

    def stand_in(item: Any) -> Any:
        if isinstance(item, Span | Window):
            return slice(None)
        if isinstance(item, Tensor) and item.dtype is dtypes.bool:
            # A mask acts as an integer array for each of its axes.
            return [np.zeros(2, np.intp)] * item.ndim if item.ndim else True
        return item

    items = [stand_in(item) for item in key]
    flat = [each for item in items for each in (item if isinstance(item, list) else [item])]
    return layouts.ordered_by(result, layouts.indexing_rule, x, flat)


def _dynamic_view(x: Tensor, key: Key) -> Tensor:
    """Returns `x[key]` for a key with integer scalars on the worker, as a view like NumPy's."""
    key = tuple(snapshot(item) if isinstance(item, Tensor) else item for item in key)
    outline = tuple(map(_static_stand_in, key))
    if slicing.result_shape(known_shape(x), outline) == () and ... not in outline:
        return _read_part(x, key)
    cut = Cut(
        lambda whole: _read_part(whole, key),
        lambda whole, part: _replace_part(whole, key, part),
        risky=True,
        contiguous=dynamic_slices.is_contiguous(key),
    )
    if _has_window(key):  # Its size is unknown, and so is its layout.
        return view(x, cut, lambda _: None)
    return view(x, cut, lambda array: array[_numpy_key(outline)])


def _static_stand_in(item: Any) -> Any:
    """Returns an item with no tensor in it, that keeps or drops its axis as `item` does."""
    if isinstance(item, Tensor):
        return 0
    return Span() if isinstance(item, Window) else item


def _numpy_key(key: BasicKey) -> tuple[Any, ...]:
    return tuple(slice(*item) if isinstance(item, Span) else item for item in key)


def slice_view(x: Tensor, key: BasicKey) -> Tensor:
    """Returns `x[key]` for a basic key: a view, or a copy if it is a single element."""
    if slicing.result_shape(known_shape(x), key) == () and ... not in key:
        return sliced(x, key)  # NumPy gives a scalar here, which is what lets elements be swapped.
    cut = Cut(lambda whole: sliced(whole, key), lambda whole, part: replaced(whole, key, part))
    return view(x, cut, lambda array: array[_numpy_key(key)])


def set_item(x: Tensor, key: Any, value: Any) -> None:
    """Performs `x[key] = value` for any key."""
    items, arrays = _read_key(key)
    statement = statement_ended_by(x, key, value)
    x = x._update_target("index", value)
    if statement is not None and type(value) is View and base_of(value) is base_of(x):
        return  # Through a view, the operator has done it all.
    is_whole = not arrays and len(items) <= x.ndim and all(each in (..., Span()) for each in items)
    if is_whole and updated_in_pieces(x, lambda piece, new: set_item(piece, ..., new), value):
        return
    store = _replace_part if arrays else replaced
    with colocated("index", x):
        if statement is not None and (operate := statement.operate) and is_shared(base_of(x)):
            read = _read_part if arrays else sliced
            perform(x, Write(lambda old: store(old, items, operate(read(old, items))), None))
            return
        value = _value_to_store(x, value)
        write = Write(
            lambda old: store(old, items, asarray(value, x.dtype)),
            value if statement is None else statement.operand,
            mark_written=lambda mask: store(mask, items, constant(True, dtypes.bool)),
            # The worker alone can check an index that it holds, or a size that only it knows.
            risky=bool(arrays or statement) or is_partly_unknown(known_shape(value)),
        )
        perform(x, write)


def _value_to_store(x: Tensor, value: Any) -> Tensor:
    """Returns a snapshot of `value` to be stored in `x`, which the write itself cannot change."""
    if not (isinstance(value, Tensor) or any(issubclass(t, Tensor) for t in leaf_types(value))):
        return wrap(literal(*to_array(value, x.dtype, context_of(x).default_float)))
    value = as_tensor(value)
    if value.dtype._kind == "complex" and x.dtype._kind not in ("complex", "bool"):
        raise InvalidTypeError(f"cannot store {value.dtype} in a {x.dtype} tensor")
    if type(value) is View and base_of(value) is base_of(x):
        stop_sharing(value)
    return snapshot(value)


def _fitted_value(value: Tensor, target: Shape) -> Tensor:
    """Checks that `value` broadcasts to `target`, and returns it without extra leading 1s."""
    shape = known_shape(value)
    if shape is not None and target is not None:
        extra = len(shape) - len(target)
        if extra > 0 and set(shape[:extra]) == {1}:
            value = reshaped(value, sizes(value)[extra:])
    check_broadcasts_to("assignment", known_shape(value), target)
    return value


def replaced(x: Tensor, key: BasicKey, value: Tensor) -> Tensor:
    """Returns `x` with `value` in place of `x[key]`, for a basic key."""
    target = slicing.result_shape(known_shape(x), key)
    value = _fitted_value(value, target)
    if target is not None and 0 in target:
        return x
    if not slicing.fits_kernel(x, key) or known_shape(x) == ():
        return _scatter_flat(x, sliced(_flat_positions(x), key), value)
    if goes_to_xla() or type(x) is InPlace:
        return Part(x, key).replaced(value)
    return slicing.with_slice(x, key, value)


def _flat_positions(x: Tensor) -> Tensor:
    """Returns a tensor in the shape of `x`, in which each element is its own flat position."""
    return reshaped_like(iota(element_count(x)), x)


def _scatter_flat(x: Tensor, positions: Tensor, value: Tensor) -> Tensor:
    """Returns `x` with `value` at these flat positions. Where one repeats, the last value stays."""
    if 0 in (known_shape(positions) or ()):
        return x
    flat = scatters.with_rows(flattened(x), [positions], value)
    return reshaped_like(flat, x)


class _MaskKey(NamedTuple):
    """A key whose only array is a mask, split into a slice and then that mask."""

    basic: BasicKey  # Empty if it would take everything.
    mask: Tensor
    axis: int  # Where the mask starts, in the sliced tensor.
    result_axis: int  # Where its axis is in the result.


def _axes_used(item: Any) -> int:
    """Returns how many axes of the tensor one item of a key indexes."""
    if isinstance(item, Tensor) and item.dtype is dtypes.bool:
        return item.ndim
    return 0 if item is None or item is ... else 1


def _arrays_are_adjacent(key: Key) -> bool:
    """Returns whether the arrays in a key, integers included, are next to one another.

    If they are, NumPy puts their axes in their place in the result. Otherwise those axes go first.
    """
    places = [i for i, item in enumerate(key) if isinstance(item, Tensor | int)]
    return places[-1] - places[0] == len(places) - 1


def _as_mask_key(x: Tensor, key: Key) -> _MaskKey | None:
    """Splits a key whose only array is a mask that is not empty. For any other, returns None."""
    mask, *others = (item for item in key if isinstance(item, Tensor))
    if others or mask.dtype is not dtypes.bool or not mask.ndim or 0 in (known_shape(mask) or ()):
        return None
    items = slicing.spell_out(key, sum(map(_axes_used, key)), x.ndim)
    at = next(i for i, item in enumerate(items) if item is mask)
    before = items[:at]
    basic = (*before, *[Span()] * mask.ndim, *items[at + 1 :])
    axis = sum(not isinstance(item, int) for item in before)
    return _MaskKey(
        () if all(item == Span() for item in basic) else basic,
        masks.checked(mask, x, sum(map(_axes_used, before))),
        axis,
        axis if _arrays_are_adjacent(key) else 0,
    )


def _has_tensor(key: Key) -> bool:
    return any(isinstance(item, Tensor) for item in key)


def _has_window(key: Key) -> bool:
    return any(isinstance(item, Window) for item in key)


def _with_known_bounds(key: Key) -> Key:
    """Fetches the bounds of a key's windows, for a tensor with more axes than the kernels take."""

    def span(window: Window) -> Any:
        bounds = (window.start, window.stop, window.step)
        return _read_item(slice(*(None if each is None else int(each) for each in bounds)))

    return tuple(span(item) if isinstance(item, Window) else item for item in key)


def _leading_indices(x: Tensor, key: Key) -> list[Any] | None:
    """Returns the integers and integer arrays that a key starts with.

    It returns None unless the key takes all the other axes whole, and one kernel can do the work.
    """
    items = slicing.spell_out(key, sum(map(_axes_used, key)), x.ndim)
    picks = list(itertools.takewhile(lambda item: isinstance(item, Tensor | int), items))
    is_plain = all(isinstance(item, int) or item.dtype is not dtypes.bool for item in picks)
    is_rest_whole = all(isinstance(item, Span) and item == Span() for item in items[len(picks) :])
    return picks if is_plain and is_rest_whole and len(picks) <= _MAX_GATHER_AXES else None


def _scatter_rows(x: Tensor, picks: list[Any], value: Tensor) -> Tensor:
    """Returns `x` with `value` in place of `x[tuple(picks)]`."""
    dims = sizes(x)
    indices = [
        _normalised(index_tensor(item), axis, dims[axis], checked=type(x) is InPlace)
        for axis, item in enumerate(picks)
    ]
    joint = _joint_shape(indices)
    target = None if joint is None else (*joint, *static(dims[len(picks) :]))
    return scatters.with_rows(x, indices, _fitted_value(value, target))


def _scatter_columns(x: Tensor, key: Key, value: Tensor) -> Tensor | None:
    """Returns `x` after a write such as `x[:, indices] = value`, made to a transpose's rows.

    That pays only on a worker where a transpose copies nothing. Elsewhere, or for another kind of
    key, it returns None.
    """
    if type(x) is InPlace or x._handle.known_bytes <= _MIN_BYTES_TO_TRANSPOSE or not is_planned(x):
        return None
    items = tuple(slicing.spell_out(key, sum(map(_axes_used, key)), x.ndim))
    skipped = len([*itertools.takewhile(lambda i: isinstance(i, Span) and i == Span(), items)])
    picks = _leading_indices(x, (*items[skipped:], *items[:skipped]))
    if not picks:
        return None
    joint = _joint_shape(map(index_tensor, picks))
    if not joint or None in joint or is_partly_unknown(known_shape(value)):
        return None
    target = (*x.shape[:skipped], *joint, *x.shape[skipped + len(picks) :])
    value = _fitted_value(value, target)
    value = reshaped(value, [1] * (len(target) - value.ndim) + sizes(value))

    def swapped(tensor: Tensor, first: int, second: int) -> Tensor:
        """Moves the `first` leading axes to come after the `second` that follow them."""
        axes = [*range(tensor.ndim)]
        return transposed(
            tensor, axes[first : first + second] + axes[:first] + axes[first + second :]
        )

    indices = [
        _normalised(index_tensor(item), axis, x.shape[axis])
        for axis, item in enumerate(picks, skipped)
    ]
    rows = scatters.with_rows(
        swapped(x, skipped, len(picks)), indices, swapped(value, skipped, len(joint))
    )
    return swapped(rows, len(picks), skipped)


def _joint_shape(indices: Iterable[Tensor]) -> Shape:
    """Returns the shape that index arrays broadcast to, or raises an `IndexError`."""
    try:
        return broadcast("index", *map(known_shape, indices))
    except InvalidArgumentError as error:
        raise InvalidIndexError(str(error)) from None


def _replace_part(x: Tensor, key: Key, value: Tensor) -> Tensor:
    """Returns `x` with `value` in place of `x[key]`, for a key that has tensors in it."""
    if dynamic_slices.is_basic(x, key):
        target = Part(x, key)
        return target.replaced(_fitted_value(value, target.shape))
    if _has_window(key):
        if not slicing.fits_kernel(x, key):
            key = _with_known_bounds(key)
            return (_replace_part if _has_tensor(key) else replaced)(x, key, value)
        windows, others = dynamic_slices.split_off_windows(key, x.ndim, _axes_used)
        return _replace_part(x, windows, _replace_part(_read_part(x, windows), others, value))
    # The kernel refuses a tensor that is empty, as one of unknown size may turn out to be.
    if x._handle.known_bytes and (picks := _leading_indices(x, key)):
        return _scatter_rows(x, picks, value)
    if (stored := _scatter_columns(x, key, value)) is not None:
        return stored
    mask_key = _as_mask_key(x, key) if known_shape(value) is not None else None
    if mask_key is None:
        positions = _read_part(_flat_positions(x), key)
        return _scatter_flat(x, positions, _fitted_value(value, known_shape(positions)))
    basic, mask, axis, result_axis = mask_key
    part = sliced(x, basic) if basic else x
    count, *rest = masks.selected_shape(part, mask, axis)
    value = _fitted_value(value, (*rest[:result_axis], count, *rest[result_axis:]))
    value = reshaped(value, [1] * (len(rest) + 1 - value.ndim) + sizes(value))
    part = masks.with_selected(part, mask, axis, moved(value, result_axis, 0))
    return replaced(x, basic, part) if basic else part


def _normalised(indices: Tensor, axis: int, size: Size, *, checked: bool = False) -> Tensor:
    """Returns `indices` as int64, with the negative ones counted from the front.

    Those that the client has are checked now. The rest are left for the kernel to check, unless
    `checked` is set or the kernel is XLA's.
    """
    value = indices._handle.value
    if value is not None and not isinstance(size, Tensor):
        if value.size:
            slicing.check_index(int(value.min()), axis, size)
            slicing.check_index(int(value.max()), axis, size)
        value = value.astype(np.int64)
        return wrap(literal(np.where(value < 0, value + size, value), dtypes.int64))
    indices = cast(indices, dtypes.int64)
    if checked or goes_to_xla():
        return checked_indices(indices, axis, size)
    return counted_for_gather(indices, size)


def _read_part(x: Tensor, key: Key) -> Tensor:
    """Returns the value of `x[key]`, for a key that has tensors in it."""
    if dynamic_slices.is_basic(x, key):
        return Part(x, key).read()
    if _has_window(key):
        if not slicing.fits_kernel(x, key):
            key = _with_known_bounds(key)
            return (_read_part if _has_tensor(key) else sliced)(x, key)
        windows, others = dynamic_slices.split_off_windows(key, x.ndim, _axes_used)
        x, key = _read_part(x, windows), others
    if mask_key := _as_mask_key(x, key):
        x = sliced(x, mask_key.basic) if mask_key.basic else x
        axis = mask_key.axis
        return moved(masks.selected(x, mask_key.mask, axis), axis, mask_key.result_axis)

    # Slice first, and then gather along the axes that have arrays.
    rank = x.ndim
    dims = sizes(x)
    basic: list[Span | None] = []  # One for each axis of the sliced tensor.
    picks: dict[int, Tensor] = {}  # The indices, by axis of the sliced tensor.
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
            picks[len(basic)] = _normalised(index_tensor(item), axis, dims[axis])
            basic.append(Span())
        axis += _axes_used(item)
    if any(item != Span() for item in basic):
        x = sliced(x, tuple(basic))
    _joint_shape(picks.values())  # Only a check.
    if len(picks) == 1:
        ((axis, indices),) = picks.items()
        return gathered(x, indices, axis)

    rest = [axis for axis in range(len(basic)) if axis not in picks]
    result = _gather_leading(transposed(x, [*picks, *rest]), list(picks.values()))
    order, picked = list(range(result.ndim)), result.ndim - len(rest)
    ahead = min(picks) if _arrays_are_adjacent(key) else 0
    return transposed(
        result, order[picked : picked + ahead] + order[:picked] + order[picked + ahead :]
    )


def _gather_leading(x: Tensor, indices: list[Tensor]) -> Tensor:
    """Returns `x[tuple(indices)]`, for indices that are not negative."""
    dims, count = sizes(x), len(indices)
    while count > _MAX_GATHER_AXES:
        indices = [_merged_index(indices[:2], dims), *indices[2:]]
        dims, count = [dims[0] * dims[1], *dims[2:]], count - 1
        x = reshaped(x, dims)
    joint = common_sizes("index", indices)
    shape = static(joint)
    if 0 in shape or 0 in static(dims[count:]):  # The kernel refuses some empty inputs.
        return reshaped(slicing.along(flattened(x), 0, 0, 0), [*joint, *dims[count:]])
    if None in static(dims[count:]):  # It may turn out to be one of those.
        return gathered(
            reshaped(x, [math.prod(dims[:count]), *dims[count:]]), _merged_index(indices, dims), 0
        )
    table = op("Pack", [expanded(each, joint) for each in indices], shape=(*shape, count), axis=-1)
    return op("GatherNd", x, table, shape=(*shape, *static(dims[count:])))


def _merged_index(indices: list[Tensor], dims: list[Size]) -> Tensor:
    """Returns one index in place of several, for merged axes. Each is checked against its own."""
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
    """Returns the elements at `indices` along `axis`, or of the flattened tensor."""
    x = flattened(as_tensor(x)) if axis is None else as_tensor(x)
    axis = read_axis("take", axis or 0, x.ndim)
    return gathered(x, _normalised(_integer_indices("take", indices), axis, sizes(x)[axis]), axis)


@composite
def take_along_axis(x: Tensor, indices: Any, /, axis: int = -1) -> Tensor:
    """Returns, for each position of `indices`, the element of `x` that it names along `axis`."""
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
    return _read_part(x, tuple(key))
