"""NumPy's functions that reshape, join, pick and sort."""

from collections.abc import Sequence
from typing import Any

from keras.src.backend.common import (
    standardize_dtype,
)

import teletensor as tt
from keras_teletensor.src.ops.adapters import (
    giving_int32,
    on_list,
    on_pair,
    plain,
)
from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    promoted_tensors,
    remote,
)
from teletensor import Tensor

array_split = plain(tt.array_split)
broadcast_to = plain(tt.broadcast_to)
diag = plain(tt.diag)
diagflat = plain(tt.diagflat)
diagonal = plain(tt.diagonal)
diff = plain(tt.diff)
dsplit = plain(tt.dsplit)
expand_dims = plain(tt.expand_dims)
flip = plain(tt.flip)
fliplr = plain(tt.fliplr)
flipud = plain(tt.flipud)
hsplit = plain(tt.hsplit)
ravel = plain(tt.ravel)
roll = plain(tt.roll)
sort = plain(tt.sort)
split = plain(tt.split)
squeeze = plain(tt.squeeze)
tile = plain(tt.tile)
transpose = plain(tt.transpose)
tril = plain(tt.tril)
triu = plain(tt.triu)
vsplit = plain(tt.vsplit)
copy = plain(Tensor.copy)
argpartition = giving_int32(tt.argpartition)
digitize = giving_int32(tt.digitize)
column_stack = on_list(tt.column_stack)
concatenate = on_list(tt.concatenate)
dstack = on_list(tt.dstack)
hstack = on_list(tt.hstack)
stack = on_list(tt.stack)
vstack = on_list(tt.vstack)
append = on_pair(tt.append)


def reshape(x: Any, newshape: Any) -> Tensor:
    return tt.reshape(convert_to_tensor(x), newshape)


def moveaxis(x: Any, source: Any, destination: Any) -> Tensor:
    return tt.moveaxis(convert_to_tensor(x), source, destination)


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    return tt.swapaxes(convert_to_tensor(x), axis1, axis2)


def argsort(x: Any, axis: int | None = -1) -> Tensor:
    x = convert_to_tensor(x)
    return cast(tt.argsort(x, axis if x.ndim else None), "int32")


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    return tt.repeat(convert_to_tensor(x), remote(repeats), axis)


def ndim(x: Any) -> int:
    return convert_to_tensor(x).ndim


def size(x: Any) -> int:
    return convert_to_tensor(x).size


def view(x: Any, dtype: Any = None) -> Tensor:
    x = convert_to_tensor(x)
    return x if dtype is None else tt.bitcast(x, standardize_dtype(dtype))


def rot90(array: Any, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    x = convert_to_tensor(array)
    if x.ndim < 2:
        raise ValueError(f"rot90: the array must have at least 2 dimensions, not {x.ndim}")
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ValueError(f"Invalid axes: {axes}. rot90 takes two different dimensions")
    return tt.rot90(x, k, tuple(axes))


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Tensor:
    if constant_values is not None and mode != "constant":
        raise ValueError(
            "Argument `constant_values` can only be provided when `mode == 'constant'`, "
            f"not {mode!r}"
        )
    value = 0 if constant_values is None else remote(constant_values)
    return tt.pad(convert_to_tensor(x), pad_width, mode, constant_values=value)


def take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    return tt.take(convert_to_tensor(x), convert_to_tensor(indices), axis)


def take_along_axis(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    return tt.take_along_axis(convert_to_tensor(x), convert_to_tensor(indices), axis)


def meshgrid(*x: Any, indexing: str = "xy") -> list[Tensor]:
    return list(tt.meshgrid(*map(convert_to_tensor, x), indexing=indexing))


def nonzero(x: Any) -> tuple[Tensor, ...]:
    return tuple(cast(each, "int32") for each in tt.nonzero(convert_to_tensor(x)))


def isin(x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    elements, others = promoted_tensors(x1, x2)
    return tt.isin(elements, others, invert=invert)


def searchsorted(sorted_sequence: Any, values: Any, side: str = "left") -> Tensor:
    table, values = promoted_tensors(sorted_sequence, values)
    if table.ndim != 1:
        raise ValueError(
            "`searchsorted` only supports 1-D sorted sequences; map it over several with "
            f"`keras.ops.vectorized_map`. This one has shape {table.shape}"
        )
    return cast(tt.searchsorted(table, values, side), "int32" if table.size < 2**31 else "int64")


def unravel_index(indices: Any, shape: Sequence[int]) -> tuple[Tensor, ...]:
    indices = convert_to_tensor(indices)
    return tuple(cast(each, indices.dtype) for each in tt.unravel_index(indices, shape))


def _with_length(x: Tensor, length: int, axis: int, filler: Any) -> Tensor:
    """Cuts `x` to `length` along `axis`, or pads it. Its own length may not be known."""
    margins = [(0, length if each == axis % x.ndim else 0) for each in range(x.ndim)]
    return tt.take(tt.pad(x, margins, constant_values=filler), tt.arange(length), axis)


def unique(
    x: Any,
    sorted: bool = True,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    values, *others = tt.unique(convert_to_tensor(x), True, True, True, axis, equal_nan=False)
    first, inverse, counts = (cast(each, "int32") for each in others)
    if size is not None:
        values = _with_length(values, size, axis or 0, 0 if fill_value is None else fill_value)
        first, counts = _with_length(first, size, 0, 1), _with_length(counts, size, 0, 0)
    extras = zip(
        (first, inverse, counts), (return_index, return_inverse, return_counts), strict=True
    )
    wanted = [each for each, is_wanted in extras if is_wanted]
    return (values, *wanted) if wanted else values


__all__ = [
    "append",
    "argpartition",
    "argsort",
    "array_split",
    "broadcast_to",
    "column_stack",
    "concatenate",
    "copy",
    "diag",
    "diagflat",
    "diagonal",
    "diff",
    "digitize",
    "dsplit",
    "dstack",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "hsplit",
    "hstack",
    "isin",
    "meshgrid",
    "moveaxis",
    "ndim",
    "nonzero",
    "pad",
    "ravel",
    "repeat",
    "reshape",
    "roll",
    "rot90",
    "searchsorted",
    "size",
    "sort",
    "split",
    "squeeze",
    "stack",
    "swapaxes",
    "take",
    "take_along_axis",
    "tile",
    "transpose",
    "tril",
    "triu",
    "unique",
    "unravel_index",
    "view",
    "vsplit",
    "vstack",
]
