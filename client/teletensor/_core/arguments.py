"""Checks of the counts and times that a program passes."""

import math
import numbers
from typing import Any

from teletensor._wire.errors import InvalidArgumentError


def check_count(name: str, value: object, *, least: int) -> None:
    """Raises unless `value` is a whole number from `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} must be a whole number from {least}, not {value!r}")


def check_seconds(name: str, seconds: Any) -> float | None:
    """A time limit as a float, or None if there is none."""
    if seconds is not None and not (isinstance(seconds, numbers.Real) and float(seconds) >= 0):
        raise InvalidArgumentError(f"{name} must be None or seconds from 0, not {seconds!r}")
    return None if seconds is None or seconds == math.inf else float(seconds)


def check_duration(name: str, seconds: object) -> None:
    """Raises unless `seconds` is a number above 0."""
    if not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise InvalidArgumentError(f"{name} must be seconds above 0, not {seconds!r}")
