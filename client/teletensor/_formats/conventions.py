"""What an array's attributes say about its values, in HDF5 and Zarr.

Those are the CF conventions, by which NetCDF and xarray pack numbers, mark missing ones and count
time, and our own note of what the format could not hold as it was.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from teletensor._formats.conversions import NOT_A_TIME, as_bytes, nanoseconds, time_overflow
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType

NOTE = "teletensor"  # The attribute with a tensor's true `name` or `dtype`, as JSON.
_PACKING = ("scale_factor", "add_offset")
_MISSING = ("_FillValue", "missing_value")
ATTRIBUTES = (NOTE, *_PACKING, *_MISSING, "_Unsigned", "units", "calendar", "dtype")

_SECOND = 10**9
_DAY = 86_400 * _SECOND
_UNITS = {
    "day": _DAY,
    "hour": 3600 * _SECOND,
    "minute": 60 * _SECOND,
    "second": _SECOND,
    "millisecond": 10**6,
    "microsecond": 10**3,
    "nanosecond": 1,
}
_SINCE = re.compile(
    r"\s*(?P<unit>\w+?)s?\s+since\s+(?P<year>\d{1,4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
    r"(?:[ T]+(?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?(?:\.\d*)?))?)?)?"
    r"\s*(?:Z|UTC|GMT|(?P<sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?\s*",
    re.I,
)
_MIXED_CALENDARS = ("standard", "gregorian")  # Julian until 15 October 1582.


class Meaning(NamedTuple):
    """What an array's stored elements stand for."""

    dtype: DType
    decode: Callable[[Array], Array] | None = None  # None if assigning them is enough.
    is_time: bool = False
    warning: str | None = None


def note_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    note: dict[str, Any] = json.loads(attributes.get(NOTE, "{}"))
    return note


def meaning_of(shown: str, stored: np.dtype[Any], attributes: Mapping[str, Any]) -> Meaning:
    """Says how to read an array. It raises `InvalidTypeError` for a dtype that no tensor has."""
    if stored.kind in "Mm":
        return Meaning(dtypes.int64, partial(nanoseconds, shown), is_time=True)
    dtype = dtypes.as_dtype(stored.newbyteorder("=") if stored.kind in "iufc" else stored)
    if dtype is dtypes.string:
        return Meaning(dtype, partial(as_bytes, shown))
    if name := note_in(attributes).get("dtype"):
        return Meaning(dtypes.as_dtype(name))
    if stored.kind not in "iuf":
        return Meaning(dtype)
    if text_in(attributes, "dtype") == "bool":  # NetCDF has none, and xarray says so.
        return Meaning(dtypes.bool)
    packing = _Packing(dtype.dtype, attributes)
    units, warning = text_in(attributes, "units"), None
    unit = _UNITS.get(units.removesuffix("s"))
    if unit and text_in(attributes, "dtype").startswith("timedelta64"):  # As xarray marks them.
        return Meaning(dtypes.int64, partial(_times, shown, packing, unit, 0), is_time=True)
    if " since " in units:
        calendar = text_in(attributes, "calendar").lower() or "standard"
        if clock := _clock(units, calendar):
            return Meaning(dtypes.int64, partial(_times, shown, packing, *clock), is_time=True)
        if _SINCE.fullmatch(units):
            warning = f"{shown} counts {units!r} in the {calendar} calendar, and stays that count"
    decode = packing.unpack if packing.changes_values else None
    return Meaning(dtypes.as_dtype(packing.result), decode, warning=warning)


def text_in(attributes: Mapping[str, Any], name: str) -> str:
    """Returns an attribute as a string, which is empty if there is none."""
    value = np.asarray(attributes.get(name, "")).ravel().tolist()
    first = value[0] if value else ""
    return first.decode(errors="replace") if isinstance(first, bytes) else str(first)


def _numbers(attributes: Mapping[str, Any], name: str) -> Array:
    """Returns an attribute's numbers as a vector, which is empty if it has none."""
    values = np.asarray(attributes.get(name, ())).ravel()
    return values if values.dtype.kind in "iuf" else np.empty(0)


class _Packing:
    """An array's scale, offset and marks for missing numbers. The dtypes are xarray's."""

    def __init__(self, stored: np.dtype[Any], attributes: Mapping[str, Any]) -> None:
        is_unsigned = stored.kind == "i" and text_in(attributes, "_Unsigned").lower() == "true"
        self._element = np.dtype(f"u{stored.itemsize}") if is_unsigned else stored
        self._marks = [
            mark for name in _MISSING for mark in _numbers(attributes, name) if not np.isnan(mark)
        ]
        if stored.kind == "f":  # A mark that was written in 64 bits equals no value of 32.
            self._marks = [stored.type(mark) for mark in self._marks]
        self._scale, self._offset = (_numbers(attributes, name)[:1] for name in _PACKING)
        self.is_scaled = bool(self._scale.size or self._offset.size)
        self.changes_values = bool(self._marks) or self.is_scaled
        self.result = self._float(stored) if self.changes_values else self._element

    def _float(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        if self.is_scaled:
            factors = [self._scale, self._offset] if self._offset.size else [self._scale]
            is_single = all(each.size and each.dtype == np.float32 for each in factors)
            is_single &= stored.itemsize < 4 or stored == np.float32
        else:
            is_single = stored.itemsize <= (4 if stored.kind == "f" else 2)
        return np.dtype(np.float32 if is_single else np.float64)

    def missing(self, values: Array) -> Array:
        found = np.zeros(values.shape, bool)
        for mark in self._marks:
            found |= values == mark
        return found

    def unpack(self, values: Array) -> Array:
        numbers = values.astype(self._element, copy=False).astype(self.result)
        if self._marks:
            np.copyto(numbers, np.nan, where=self.missing(values))
        if self._scale.size:
            numbers *= self._scale[0]
        if self._offset.size:
            numbers += self._offset[0]
        return numbers


def _clock(units: str, calendar: str) -> tuple[int, int] | None:
    """Returns a unit and an origin in nanoseconds, or None if they are not of real dates."""
    match = _SINCE.fullmatch(units)
    unit = _UNITS.get(match["unit"].lower()) if match else None
    if not match or not unit or calendar not in (*_MIXED_CALENDARS, "proleptic_gregorian"):
        return None
    year, month, day, hour, minute, zone_hour, zone_minute = (
        int(match[name] or 0)
        for name in ("year", "month", "day", "hour", "minute", "zone_hour", "zone_minute")
    )
    if not 1 <= month <= 12:
        return None
    days = int(np.datetime64(f"{year:04}-{month:02}", "D").astype(np.int64)) + day - 1
    if calendar in _MIXED_CALENDARS and (year, month, day) < (1582, 10, 15):
        centuries = (year - (month < 3)) // 100
        days += centuries - centuries // 4 - 2  # The leap days that only the Julian calendar has.
    zone = (zone_hour * 60 + zone_minute) * (-1 if match["sign"] == "-" else 1)
    within_day = (hour * 60 + minute - zone) * 60 * _SECOND
    return unit, days * _DAY + within_day + round(float(match["second"] or 0) * _SECOND)


def _times(shown: str, packing: _Packing, unit: int, origin: int, values: Array) -> Array:
    """Turns counts of `unit` since `origin` into nanoseconds since 1970."""
    flat = values.reshape(-1)
    counts = packing.unpack(flat) if packing.is_scaled else flat
    missing = packing.missing(flat) | np.isnan(counts) | (counts == NOT_A_TIME)
    counts = np.where(missing, 0, counts)
    if np.any(~missing & (np.abs(counts.astype(float) * unit + float(origin)) >= 2.0**63)):
        raise time_overflow(shown)
    whole = counts.astype(np.int64)
    # The product may wrap around, as may an early origin. Their sum is right, as it is in range.
    times = whole * unit + np.uint64(origin % 2**64).astype(np.int64)
    if counts.dtype.kind == "f":
        times += np.rint((counts - whole) * float(unit)).astype(np.int64)
    return np.where(missing, NOT_A_TIME, times).reshape(values.shape)
