"""Sorting and counting of booleans, integers and floats, on one thread.

The order is the one that the client promises: NaN is above every number, -0.0 equals 0.0, and
equal elements keep their order, in a descending sort too. No function changes its input, and
every result is C-contiguous.

NumPy's fast sort is not stable, and its stable sort is not fast. So `sort` uses the fast one and
then puts right the only equal elements that can be told apart, and `argsort` gives it integers
that have a key in their high bits and a position in their low bits.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from teletensor._wire.codec import Array

_BLOCK = 1 << 15  # So many elements and their temporaries stay in a core's cache.
_FEW = 1024  # Up to this many elements, NumPy's stable argsort costs less than our extra steps.
_VERY_FEW = 256  # Likewise for its stable sort.
_SHORT_ROW = 6  # NumPy's stable argsort is best for rows so short, however many.
_FEW_VALUES = 8  # A pass for each of so many values is quicker than a sort.
_MAX_PACKED_ROW = 1 << 31  # Longer rows leave too few bits for the key.
_MIN_COLUMNS = 8  # Copying fewer adjacent columns at once would waste most of each cache line.

# Reads a matrix and fills a contiguous one of the same shape, a row at a time.
_RowKernel = Callable[[Array, Array, bool], None]


def sort(array: Array, axis: int, descending: bool) -> Array:
    """Returns a copy that is sorted along `axis`."""
    if array.size <= _VERY_FEW:
        if descending:
            return np.flip(np.sort(np.flip(array, axis), axis, kind="stable"), axis).copy()
        return np.ascontiguousarray(np.sort(array, axis, kind="stable"))
    return _along_axis(_sort_rows, array, axis, descending, array.dtype)


def argsort(array: Array, axis: int, descending: bool) -> Array:
    """Returns the int64 indices that sort `array` along `axis`."""
    length = array.shape[normalize_axis_index(axis, array.ndim)]
    if array.size <= _FEW or length <= _SHORT_ROW or length > _MAX_PACKED_ROW:
        return _plain_argsort(array, axis, descending)
    if length == array.size:
        vector = array.reshape(-1)
        if _is_in_order(vector, descending):
            return np.arange(length, dtype=np.int64).reshape(array.shape)
        if values := _few_values(vector):
            order = _argsort_by_value(vector, values[::-1] if descending else values)
            return order.reshape(array.shape)
    return _along_axis(_argsort_rows, array, axis, descending, np.int64)


def unique_counts(array: Array) -> tuple[Array, Array]:
    """Returns the distinct elements in order, and an int64 count of each. Each NaN is distinct."""
    flat = array.reshape(-1)
    ordered = np.empty_like(flat)
    _sort_unstably(flat[None], ordered[None])
    is_edge = np.ones(len(flat) + 1, bool)  # Of a run of equal elements.
    np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
    edges = np.flatnonzero(is_edge).astype(np.int64, copy=False)
    values = ordered if len(edges) == len(is_edge) else ordered.take(edges[:-1])
    if flat.dtype.kind == "f" and len(flat):
        _copy_matches(flat, _is_zero, _zeros_in(values))  # The first zero stands for all.
        if np.isnan(values[-1]):
            _copy_matches(flat, np.isnan, values[values.searchsorted(values[-1]) :])
    return values, edges[1:] - edges[:-1]


def _slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _along_axis(kernel: _RowKernel, array: Array, axis: int, descending: bool, dtype: Any) -> Array:
    """Runs `kernel` on the lines along `axis`, a block at a time. `array` is not empty."""
    axis = normalize_axis_index(axis, array.ndim)
    result = np.empty(array.shape, dtype)
    length, columns = array.shape[axis], math.prod(array.shape[axis + 1 :])
    source, target = (each.reshape(-1, length, columns) for each in (array, result))
    lines = max(_BLOCK // length, 1)
    if columns == 1:
        for rows in _slices(len(source), lines):
            kernel(source[rows, :, 0], target[rows, :, 0], descending)
        return result
    if columns >= _MIN_COLUMNS**2:  # With fewer, such a block would be much of the array.
        lines = max(lines, _MIN_COLUMNS)
    for outer in _slices(len(source), max(lines // columns, 1)):
        for inner in _slices(columns, lines):
            block = np.ascontiguousarray(source[outer, :, inner].swapaxes(1, 2))
            done = np.empty(block.shape, dtype)
            kernel(block.reshape(-1, length), done.reshape(-1, length), descending)
            target[outer, :, inner] = done.swapaxes(1, 2)
    return result


def _sort_unstably(rows: Array, out: Array) -> None:
    """Fills `out` with the sorted rows. Zeros may lose their sign, and NaNs their bits."""
    if rows.dtype != np.float16:
        out[...] = rows
        # For single bytes NumPy's stable sort is a radix sort, and it has no vectorized one.
        out.sort(kind="stable" if rows.itemsize == 1 and rows.shape[1] > 32 else None)
        return
    # NumPy's own sort of float16 is slow, and on some processors misplaces elements.
    keys = out.view(np.int16)
    pieces = list(_slices(rows.shape[1], _BLOCK))
    for piece in pieces:
        keys[:, piece] = _keys(rows[:, piece], False)
    keys.sort()
    for piece in pieces:
        keys[:, piece] = np.abs(keys[:, piece]) | (keys[:, piece] & -0x8000)


def _sort_rows(rows: Array, out: Array, descending: bool) -> None:
    _sort_unstably(rows, out)
    if rows.dtype.kind == "f":
        # Where the rows are to be reversed, so must the equal elements be beforehand.
        _restore_zeros_and_nans(rows[:, ::-1] if descending else rows, out)
    if descending:
        _reverse_rows(out)


def _reverse_rows(rows: Array) -> None:
    """Reverses each row in place, with no temporary larger than a block."""
    mirrored = rows[:, ::-1]
    for piece in _slices(rows.shape[1] // 2, _BLOCK):
        rows[:, piece], mirrored[:, piece] = mirrored[:, piece].copy(), rows[:, piece].copy()


def _restore_zeros_and_nans(rows: Array, ordered: Array) -> None:
    """Gives the zeros and NaNs of `ordered` the bits that they have in `rows`, and that order."""
    has_nan = np.isnan(ordered[:, -1]).any()
    if len(rows) == 1:  # It may be long, and a search finds its runs without a pass over it.
        row, line = rows[0], ordered[0]
        if has_nan:
            _copy_matches(row, np.isnan, line[line.searchsorted(line[-1]) :])
        zeros = _zeros_in(line)
        if len(zeros) and _has_negative_zero(row):
            _copy_matches(row, _is_zero, zeros)
        return
    for is_needed, matches in ((has_nan, np.isnan), (_has_negative_zero(rows), _is_zero)):
        if is_needed:
            ordered[matches(ordered)] = rows.take(np.flatnonzero(matches(rows)))


def _is_zero(array: Array) -> Any:
    return array == 0


def _zeros_in(ordered: Array) -> Array:
    """Returns a view of the zeros in a sorted vector."""
    zero = ordered.dtype.type(0)  # For a Python number, NumPy might cast the whole vector.
    return ordered[ordered.searchsorted(zero, "left") : ordered.searchsorted(zero, "right")]


def _has_negative_zero(array: Array) -> bool:
    """Looks for -0.0, which as a signed integer is the least there is."""
    return int(array.view(f"i{array.itemsize}").min()) == -(1 << 8 * array.itemsize - 1)


def _copy_matches(vector: Array, matches: Callable[[Array], Any], out: Array) -> None:
    """Fills `out` with the first elements of `vector` that match."""
    filled = 0
    for piece in _slices(len(vector), _BLOCK):
        if filled == len(out):
            return
        found = np.flatnonzero(matches(vector[piece]))[: len(out) - filled]
        out[filled : filled + len(found)] = vector[piece][found]
        filled += len(found)


def _plain_argsort(array: Array, axis: int, descending: bool) -> Array:
    if not descending:
        return np.ascontiguousarray(array.argsort(axis, kind="stable"), np.int64)
    # Reversing both before and after keeps equal elements in their order.
    backwards = np.flip(np.flip(array, axis).argsort(axis, kind="stable"), axis)
    order = np.empty(array.shape, np.int64)
    np.subtract(array.shape[axis] - 1, backwards, out=order)
    return order


def _is_in_order(vector: Array, descending: bool) -> bool:
    """Returns whether a vector is sorted already, taking any NaN to be out of order.

    It stops at the first block that is not.
    """
    earlier, later = (vector[1:], vector[:-1]) if descending else (vector[:-1], vector[1:])
    return all((earlier[piece] <= later[piece]).all() for piece in _slices(len(later), _BLOCK))


def _few_values(vector: Array) -> range | None:
    """Returns the range of the elements if they are integers and it is narrow, as with labels."""
    if vector.dtype.kind == "f":
        return None
    for part in (vector[:_FEW], vector):  # A glance rules out most.
        lowest, highest = int(part.min()), int(part.max())
        if highest - lowest >= _FEW_VALUES:
            return None
    return range(lowest, highest + 1)


def _argsort_by_value(vector: Array, values: range) -> Array:
    """Returns the positions of each of `values` in turn. They must be all that `vector` has."""
    order, filled = np.empty(len(vector), np.int64), 0
    low_bytes = vector.astype(np.uint8)  # They differ too, and are quicker to go through.
    for value in values:
        for piece in _slices(len(vector), 4 * _BLOCK):
            found = np.flatnonzero(low_bytes[piece] == value % 256)
            np.add(found, piece.start, out=order[filled : filled + len(found)])
            filled += len(found)
    return order


def _keys(values: Array, descending: bool) -> Array:
    """Returns signed integers whose rising order is the wanted order of `values`."""
    keys = values.view(f"i{values.itemsize}")
    largest = (1 << 8 * values.itemsize - 1) - 1
    if values.dtype.kind == "u":
        keys = keys ^ ~largest
    elif values.dtype.kind == "f":
        # A float is a sign and a magnitude, and NaNs have the magnitudes above infinity's.
        infinity = np.array(np.inf, values.dtype).view(keys.dtype)
        sign, keys = keys >> 8 * values.itemsize - 1, keys & largest
        is_nan = keys > infinity if keys.max() > infinity else None
        keys ^= sign
        keys -= sign
        if is_nan is not None:
            np.putmask(keys, is_nan, infinity + 1)
    return ~keys if descending else keys


def _argsort_rows(rows: Array, out: Array, descending: bool) -> None:
    """Fills `out` with each row's order, by sorting words that hold a key and a position."""
    length = rows.shape[1]
    pieces = list(_slices(length, _BLOCK))
    lowest, key_bits, idle_bits = _store_keys(rows, out, pieces, descending)
    index_bits = (length - 1).bit_length()
    # Low bits that are the same in every key can go. If the rest do not fit, more must go too.
    dropped = max(idle_bits, key_bits + index_bits - 64)
    words = out.view(np.uint64)
    is_narrow = key_bits - dropped + index_bits <= 32  # Such words sort twice as fast.
    packed = np.empty(out.shape, np.uint32) if is_narrow else words
    for piece in pieces:
        part = words[:, piece]
        part -= np.uint64(lowest % 2**64)
        part >>= dropped
        part <<= index_bits
        positions = np.arange(piece.start, piece.stop, dtype=np.uint64)
        np.bitwise_or(part, positions, out=packed[:, piece], casting="unsafe")
    packed.sort()
    is_tied = _ties(packed, index_bits) if dropped > idle_bits else None
    np.bitwise_and(packed, (1 << index_bits) - 1, out=words)
    if is_tied is not None and is_tied.any():
        _order_ties(rows, out, is_tied, descending, lowest, dropped)


def _store_keys(
    rows: Array, out: Array, pieces: list[slice], descending: bool
) -> tuple[int, int, int]:
    """Writes the keys to `out`.

    Returns the lowest, how many bits their range takes, and how many low bits they all share.
    """
    first = _keys(rows[:1, :1], descending)[0, 0]
    lowest = highest = all_set = any_set = int(first)
    for piece in pieces:
        out[:, piece] = keys = _keys(rows[:, piece], descending)
        lowest, highest = min(lowest, int(keys.min())), max(highest, int(keys.max()))
        if not (all_set ^ any_set) & 1:  # Once the last bit varies, there is no more to learn.
            all_set &= int(np.bitwise_and.reduce(keys, axis=None))
            any_set |= int(np.bitwise_or.reduce(keys, axis=None))
    varying = all_set ^ any_set
    return lowest, (highest - lowest).bit_length(), max((varying & -varying).bit_length() - 1, 0)


def _ties(packed: Array, index_bits: int) -> Array:
    """Returns, for each word of the flat rows, whether the one before it in its row has its key."""
    words, is_tied = packed.reshape(-1), np.empty(packed.size, bool)
    for piece in _slices(len(words) - 1, _BLOCK):
        np.less(words[1:][piece] ^ words[piece], 1 << index_bits, out=is_tied[1:][piece])
    is_tied[:: packed.shape[1]] = False
    return is_tied


def _order_ties(
    rows: Array, order: Array, is_tied: Array, descending: bool, lowest: int, dropped: int
) -> None:
    """Corrects `order` where elements were tied only because their keys lost `dropped` bits."""
    indices, elements, length = order.reshape(-1), rows.reshape(-1), rows.shape[1]

    def elements_at(places: Array) -> Array:
        row_starts = 0 if len(rows) == 1 else places // length * length
        return elements.take(row_starts + indices[places])

    if not _may_have_false_tie(elements, order, is_tied):
        return
    is_member = is_tied.copy()
    is_member[:-1] |= is_tied[1:]
    places = np.flatnonzero(is_member)
    # Sorting by the number of the run and then by the lost bits moves nothing out of its run.
    # Those keys are shorter than the first, so this recursion ends.
    keys = np.cumsum(~is_tied[places], dtype=np.int64) << dropped
    for piece in _slices(len(places), _BLOCK):
        whole = _keys(elements_at(places[piece]), descending)
        keys[piece] |= (whole - lowest) & ((1 << dropped) - 1)
    indices[places] = indices[places][argsort(keys, 0, False)]


def _may_have_false_tie(elements: Array, order: Array, is_tied: Array) -> bool:
    """Returns whether any tied neighbours may differ. If most are tied, they are usually equal."""
    if np.count_nonzero(is_tied) < len(is_tied) // 8:
        return True  # Sorting so few again costs less than looking at all.
    if len(order) > 1:
        order = order + np.arange(0, order.size, order.shape[1])[:, None]
    indices = order.reshape(-1)
    for piece in _slices(len(indices) - 1, _BLOCK):
        values = elements.take(indices[piece.start : piece.stop + 1])
        differs = (values[1:] != values[:-1]) & is_tied[1:][piece]
        if differs.any() and (differs & ~(np.isnan(values[1:]) & np.isnan(values[:-1]))).any():
            return True
    return False
