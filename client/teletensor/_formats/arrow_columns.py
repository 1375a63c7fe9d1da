"""Turns the columns that pyarrow reads, from Parquet or CSV, into tensors' elements."""

from typing import Any

import numpy as np
import pyarrow as pa

from teletensor._formats.conventions import Meaning
from teletensor._formats.conversions import NOT_A_TIME, time_overflow
from teletensor._wire import dtypes
from teletensor._wire.codec import Array

_types = pa.types


def is_text(kind: Any) -> bool:
    return any(
        test(kind)
        for test in (
            *(_types.is_string, _types.is_large_string, _types.is_string_view),
            *(_types.is_binary, _types.is_large_binary, _types.is_binary_view),
            _types.is_fixed_size_binary,
        )
    )


def column_meaning(kind: Any, has_missing: bool) -> Meaning | None:
    """Says what tensor a column of this Arrow type gives, or returns None if there is none."""
    if _types.is_dictionary(kind):
        return column_meaning(kind.value_type, has_missing)
    if is_text(kind):
        return Meaning(dtypes.string)
    if _types.is_temporal(kind) and not _types.is_interval(kind):
        return Meaning(dtypes.int64, is_time=True)
    is_exact = _types.is_integer(kind) or _types.is_boolean(kind)
    if _types.is_null(kind) or _types.is_decimal(kind) or (is_exact and has_missing):
        return Meaning(dtypes.float64)
    if is_exact or _types.is_floating(kind):
        return Meaning(dtypes.as_dtype(kind.to_pandas_dtype()))
    return None


def elements_of(shown: str, column: Any) -> Array:
    """Returns an Arrow array's values. A missing one is NaN, NaT or an empty string."""
    kind = column.type
    if _types.is_dictionary(kind):  # Equal strings stay one object, and take no more memory.
        values = pa.concat_arrays([column.dictionary, pa.nulls(1, kind.value_type)])
        values = values if column.null_count else column.dictionary
        indices = column.indices.cast(pa.int64()).fill_null(len(column.dictionary))
        picked: Array = elements_of(shown, values)[indices.to_numpy()]
        return picked
    if is_text(kind):
        column = column.cast(pa.large_binary()).fill_null(b"")
    elif _types.is_temporal(kind):
        column = _in_nanoseconds(shown, column).view(pa.int64()).fill_null(NOT_A_TIME)
    elif _types.is_decimal(kind):  # The direct cast is off in the last bit.
        column = column.cast(pa.string()).cast(pa.float64())
    elif _types.is_null(kind) or (column.null_count and not _types.is_floating(kind)):
        column = column.cast(pa.float64(), safe=False)
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _in_nanoseconds(shown: str, column: Any) -> Any:
    kind = column.type
    if _types.is_time(kind):
        return column.cast(pa.time64("ns"))
    zone = getattr(kind, "tz", None)
    try:
        return column.cast(
            pa.duration("ns") if _types.is_duration(kind) else pa.timestamp("ns", zone)
        )
    except pa.ArrowInvalid:
        raise time_overflow(shown) from None
