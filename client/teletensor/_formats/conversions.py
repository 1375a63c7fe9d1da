"""Converts a file's values to a tensor's dtype, and refuses where a value would be lost."""

import numpy as np

from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

NOT_A_TIME = np.iinfo(np.int64).min  # NumPy's NaT.


def check_convertible(shown: str, stored: DType, wanted: DType) -> None:
    """Raises unless `dtype=` can make the one dtype into the other."""
    if stored is wanted:
        return
    are_numbers = stored._kind in dtypes.NUMERIC_KINDS and wanted._kind in dtypes.NUMERIC_KINDS
    if not are_numbers or (stored._kind == "complex" and wanted._kind != "complex"):
        raise InvalidTypeError(f"{shown} has {stored}, which dtype= cannot convert to {wanted}")


def convert_into(shown: str, out: Array, values: Array) -> None:
    """Copies `values` to `out` as `astype` does, but raises if an integer cannot hold one."""
    if not np.can_cast(values.dtype, out.dtype):
        if values.dtype.kind not in "biufc" or not values.dtype.isbuiltin:
            values = values.astype(np.float32)  # It holds all of ml_dtypes' values.
        if out.dtype.kind in "iu" and values.size:
            _check_range(shown, values, out.dtype)
    with np.errstate(over="ignore"):
        out[...] = values


def _check_range(shown: str, values: Array, element: np.dtype[np.integer]) -> None:
    limits = np.iinfo(element)
    for value in values.min().item(), values.max().item():
        if not limits.min - 1 < value < limits.max + 1:
            what = "a missing number (NaN)" if np.isnan(value) else f"the value {value}"
            raise InvalidArgumentError(f"{shown} has {what}, which dtype={element} cannot hold")


def nanoseconds(shown: str, times: Array) -> Array:
    """Returns NumPy's dates or durations as `int64` nanoseconds."""
    unit = np.dtype(f"{times.dtype.kind}8[ns]")
    with np.errstate(over="ignore"):
        converted = times.astype(unit)
    if times.dtype != unit and np.can_cast(times.dtype, unit):
        same = converted.astype(times.dtype) == times
        if not np.all(same | np.isnat(times)):
            raise time_overflow(shown)
    return converted.view(np.int64)


def time_overflow(shown: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{shown} has a time that int64 nanoseconds cannot hold: they span the years 1678 to 2261. "
        "Leave it out with names="
    )


def as_bytes(shown: str, texts: Array) -> Array:
    """Returns an array of any kind of strings as one of `bytes` objects, in UTF-8."""
    if texts.dtype.kind == "S":
        return texts.astype(object)
    try:
        encoded = [
            each.encode(errors="surrogateescape") if isinstance(each, str) else bytes(each)
            for each in texts.ravel().tolist()
        ]
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"{shown} has a string that is not Unicode: {error}") from None
    return np.array(encoded, object).reshape(texts.shape)


def as_texts(strings: Array) -> Array | None:
    """Returns an array of `bytes` as one of `str`, or None if any is not UTF-8."""
    try:
        return np.array([each.decode() for each in strings.flat], object).reshape(strings.shape)
    except UnicodeError:
        return None


def portable(dtype: DType) -> np.dtype[np.generic]:
    """Returns the smallest of NumPy's own dtypes that holds every value of this one."""
    if dtype._in_numpy or dtype._kind in ("string", "quantized"):
        return dtype.dtype
    return np.dtype({"float": np.float32, "int": np.int8, "uint": np.uint8}[dtype._kind])
