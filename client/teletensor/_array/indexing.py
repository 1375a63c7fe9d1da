"""`x[key]` and `x[key] = value`, by NumPy's rules."""

import operator
from typing import Any

import numpy as np

from teletensor._array import slicing
from teletensor._array.broadcasting import select
from teletensor._array.conversion import as_tensor, asarray
from teletensor._array.ops import (
    beside,
    cast,
    composite,
    constant,
    context_of,
    known_shape,
    op,
    ops,
)
from teletensor._array.shapes import broadcast, check_broadcasts_to, differ, read_axis
from teletensor._array.sizes import (
    Size,
    common_sizes,
    element_count,
    expanded,
    filled,
    flattened,
    iota,
    reshaped,
    shape_vector,
    sizes,
    static,
    transposed,
    with_axis,
)
from teletensor._array.slicing import BasicKey, Span, gathered, sliced
from teletensor._array.views import Cut, before_write, is_shared, store_part, view, write
from teletensor._core.convert import leaf_types, to_array
from teletensor._core.handle import Shape, literal
from teletensor._core.scope import current_scope
from teletensor._core.tensor import Tensor, snapshot, wrap
from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidIndexError, InvalidTypeError

Key = tuple[Any, ...]  # A BasicKey that may also hold integer and boolean tensors.

_MAX_GATHER_AXES = 7  # Of GatherNd.


def _read_item(item: Any) -> Any:
    if item is None or item is ... or type(item) is int:
        return item
    if isinstance(item, slice):
        try:
            start, stop, step = (
                None if each is None else operator.index(each)
                for each in (item.start, item.stop, item.step)
            )
        except TypeError:
            raise InvalidTypeError(f"a slice's bounds must be integers or None: {item}") from None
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
    return items, [item for item in items if isinstance(item, Tensor)]


def get_item(x: Tensor, key: Any) -> Tensor:
    items, arrays = _read_key(key)
    if arrays:
        with beside("index", x, *arrays):
            scalars = all(
                known_shape(each) == () and each.dtype is not dtypes.bool for each in arrays
            )
            return _picked_view(x, items) if scalars else _gather(x, items)
    if not slicing.fits_kernel(x, items):
        with beside("index", x):
            return slice_view(x, items)
    return slice_view(x, items)


def _picked_view(x: Tensor, key: Key) -> Tensor:
    """Indexing with integer scalars on the worker, which is basic indexing in NumPy."""
    key = tuple(snapshot(item) if isinstance(item, Tensor) else item for item in key)
    outline = tuple(0 if isinstance(item, Tensor) else item for item in key)
    if slicing.result_shape(known_shape(x), outline) == () and ... not in outline:
        return _gather(x, key)
    cut = Cut(lambda whole: _gather(whole, key), lambda whole, part: _scatter(whole, key, part))
    return view(x, cut, lambda array: array[_in_numpy(outline)])


def _in_numpy(key: BasicKey) -> tuple[Any, ...]:
    return tuple(slice(*item) if isinstance(item, Span) else item for item in key)


def slice_view(x: Tensor, key: BasicKey) -> Tensor:
    if slicing.result_shape(known_shape(x), key) == () and ... not in key:
        return sliced(x, key)  # NumPy gives a scalar here, which is what lets elements be swapped.
    cut = Cut(lambda whole: sliced(whole, key), lambda whole, part: _replace(whole, key, part))
    return view(x, cut, lambda array: array[_in_numpy(key)])


def set_item(x: Tensor, key: Any, value: Any) -> None:
    items, arrays = _read_key(key)
    x = x._here("index", value)
    before_write(x)
    with beside("index", x):
        if isinstance(value, Tensor) or any(issubclass(t, Tensor) for t in leaf_types(value)):
            value = as_tensor(value)
            if value.dtype._kind == "complex" and x.dtype._kind not in ("complex", "bool"):
                raise InvalidTypeError(f"cannot store {value.dtype} in a {x.dtype} tensor")
            value = asarray(value, x.dtype)
        else:
            value = wrap(literal(*to_array(value, x.dtype, context_of(x)._default_float)))
        updated = _scatter(x, items, value) if arrays else _replace(x, items, value)
        if is_shared(x):
            mask, true = filled(sizes(x), False, dtypes.bool), constant(True, dtypes.bool)
            mask = _scatter(mask, items, true) if arrays else _replace(mask, items, true)
            store_part(x, updated, mask)
            return
    write(x, updated._handle)


def _fitted(value: Tensor, target: Shape) -> Tensor:
    """`value`, checked against the shape that it goes into. Extra leading 1s are dropped."""
    shape = known_shape(value)
    if shape is not None and target is not None:
        extra = len(shape) - len(target)
        if extra > 0 and set(shape[:extra]) == {1}:
            value = reshaped(value, sizes(value)[extra:])
    check_broadcasts_to("assignment", known_shape(value), target)
    return value


def _replace(x: Tensor, key: BasicKey, value: Tensor) -> Tensor:
    target = slicing.result_shape(known_shape(x), key)
    value = _fitted(value, target)
    if target is not None and 0 in target:
        return x
    if not slicing.fits_kernel(x, key) or known_shape(x) == ():
        return _store(x, sliced(_positions(x), key), value)
    return slicing.with_slice(x, key, value)


def _positions(x: Tensor) -> Tensor:
    return op("Reshape", iota(element_count(x)), shape_vector(x), shape=known_shape(x))


def _store(x: Tensor, positions: Tensor, value: Tensor) -> Tensor:
    """`x` with `value` at these flat positions. Of a repeated position's values, the last stays."""
    if 0 in (known_shape(positions) or ()):
        return x
    updates = flattened(expanded(value, sizes(positions)))
    flat = flattened(x)
    indices = with_axis(flattened(positions), 1)
    if current_scope().handler is not None and x.dtype._kind in ("float", "complex"):
        # The kernel's gradient would also reach the values that were overwritten.
        order = iota(element_count(updates))
        writers = op(
            "TensorScatterUpdate",
            filled(sizes(flat), 0, dtypes.int64),
            indices,
            order,
            shape=known_shape(flat),
        )
        stays = gathered(writers, flattened(positions), 0) == order
        updates = select(stays, updates, op("StopGradient", updates, shape=known_shape(updates)))
    flat = op("TensorScatterUpdate", flat, indices, updates, shape=known_shape(flat))
    return op("Reshape", flat, shape_vector(x), shape=known_shape(x))


def _scatter(x: Tensor, key: Key, value: Tensor) -> Tensor:
    mask = key[0]
    if len(key) == 1 and mask.dtype is dtypes.bool and known_shape(value) == () and mask.ndim:
        _check_mask(mask, x, 0)
        if 0 in (known_shape(mask) or ()):
            return x
        for _ in range(x.ndim - mask.ndim):
            mask = with_axis(mask, -1)
        return select(mask, value, x)
    positions = _gather(_positions(x), key)
    return _store(x, positions, _fitted(value, known_shape(positions)))


def _check_mask(mask: Tensor, x: Tensor, axis: int) -> None:
    covered = static(sizes(x))[axis : axis + mask.ndim]
    shape = known_shape(mask) or ()
    pairs = zip(shape, covered, strict=False)  # An empty mask fits any size.
    if len(covered) < len(shape) or any(a != 0 and differ(a, b) for a, b in pairs):
        raise InvalidIndexError(
            f"a mask of shape {shape} does not match axis {axis} on of shape {known_shape(x)}"
        )


def true_positions(mask: Tensor) -> list[Tensor]:
    """Per axis, the indices of the true elements."""
    if mask._handle.value is not None and mask._handle.device is None:
        return [wrap(literal(each, dtypes.int64)) for each in np.nonzero(mask._handle.value)]
    rank = mask.ndim
    table = op("Where", mask, shape=(None, rank))
    return ops("Unpack", table, shapes=[(None,)] * rank, num=rank, axis=1)


def from_front(indices: Tensor, axis: int, size: Size) -> Tensor:
    """Indices with the negative ones counted from the front."""
    value = indices._handle.value
    if value is not None and not isinstance(size, Tensor):
        for extreme in (value.min(), value.max()) if value.size else ():
            slicing.check_index(int(extreme), axis, size)
        value = value.astype(np.int64)
        return wrap(literal(np.where(value < 0, value + size, value), dtypes.int64))
    indices = cast(indices, dtypes.int64)
    return select(indices < 0, indices + size, indices)


def _gather(x: Tensor, key: Key) -> Tensor:
    # Integers count as arrays here, and the arrays' axes go first unless they stand together.
    places = [i for i, item in enumerate(key) if isinstance(item, Tensor | int)]
    together = places[-1] - places[0] == len(places) - 1

    def used(item: Any) -> int:
        if isinstance(item, Tensor) and item.dtype is dtypes.bool:
            return item.ndim
        return item is not None and item is not ...

    rank = x.ndim
    dims = sizes(x)
    basic: list[Span | None] = []  # One for each axis of the sliced tensor.
    picks: dict[int, Tensor] = {}
    axis = 0
    for item in slicing.spell_out(key, sum(map(used, key)), rank):
        if item is None or isinstance(item, Span):
            basic.append(item)
        elif isinstance(item, Tensor) and item.dtype is dtypes.bool:
            _check_mask(item, x, axis)
            for indices in true_positions(item if item.ndim else flattened(item)):
                picks[len(basic)] = indices
                basic.append(Span() if item.ndim else None)
        else:
            picks[len(basic)] = from_front(index_tensor(item), axis, dims[axis])
            basic.append(Span())
        axis += used(item)
    if any(item != Span() for item in basic):
        x = sliced(x, tuple(basic))
    try:
        broadcast("index", *map(known_shape, picks.values()))
    except InvalidArgumentError as error:
        raise InvalidIndexError(str(error)) from None
    if len(picks) == 1:
        ((axis, indices),) = picks.items()
        return gathered(x, indices, axis)

    rest = [axis for axis in range(len(basic)) if axis not in picks]
    result = _gather_leading(transposed(x, [*picks, *rest]), list(picks.values()))
    order, picked = list(range(result.ndim)), result.ndim - len(rest)
    ahead = min(picks) if together else 0
    return transposed(
        result, order[picked : picked + ahead] + order[:picked] + order[picked + ahead :]
    )


def _gather_leading(x: Tensor, indices: list[Tensor]) -> Tensor:
    """`x[tuple(indices)]`, for indices that are not negative."""
    dims, count = sizes(x), len(indices)
    while count > _MAX_GATHER_AXES:
        indices = [indices[0] * dims[1] + indices[1], *indices[2:]]
        dims, count = [dims[0] * dims[1], *dims[2:]], count - 1
        x = reshaped(x, dims)
    joint = common_sizes("index", indices)
    shape = static(joint)
    if 0 in shape or 0 in static(dims[count:]):  # The kernel refuses some empty inputs.
        return reshaped(slicing.along(flattened(x), 0, 0, 0), [*joint, *dims[count:]])
    table = op("Pack", [expanded(each, joint) for each in indices], shape=(*shape, count), axis=-1)
    return op("GatherNd", x, table, shape=(*shape, *static(dims[count:])))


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
