"""What a trace can tell of an integer scalar without its value.

It keeps each as a constant plus multiples of unknowns. That shows that `x[p:p + 4]` spans four
elements, and that a loop's counter stays inside an axis, so that an index needs no check.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from teletensor._core.handle import Handle
from teletensor._wire import dtypes

_WIDE = (dtypes.int32, dtypes.int64)  # Narrower integers overflow too easily to be followed.
_MAX_TERMS = 8


class Unknown(NamedTuple):
    """An integer whose value only the worker will know, and its bounds."""

    key: Hashable
    least: float = -math.inf
    most: float = math.inf


class Formula(NamedTuple):
    """A constant plus multiples of unknowns."""

    constant: int
    terms: Mapping[Unknown, int] = {}  # Each unknown's factor, which is not 0.

    def plus(self, other: "Formula", factor: int = 1) -> "Formula":
        """`self + factor * other`."""
        terms = dict(self.terms)
        for unknown, multiple in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + factor * multiple
        kept = {unknown: multiple for unknown, multiple in terms.items() if multiple}
        return Formula(self.constant + factor * other.constant, kept)

    def limits(self) -> tuple[float, float]:
        """The least and the greatest value that it can have."""
        least: float = self.constant
        most: float = self.constant
        for unknown, multiple in self.terms.items():
            ends = unknown.least * multiple, unknown.most * multiple
            least, most = least + min(ends), most + max(ends)
        return least, most


def only(unknown: Unknown) -> Formula:
    """The formula that is just this unknown."""
    return Formula(0, {unknown: 1})


def formula_of(handle: Handle) -> Formula:
    """The formula of an integer scalar. If nothing is known of it, it is an unknown itself."""
    if handle.value is not None:
        return Formula(int(handle.value))
    return getattr(handle, "formula", None) or only(Unknown(handle.ref))


def of_result(op: str, inputs: Sequence[Handle], result: Handle) -> Formula | None:
    """The formula of an op's only result, if it follows from those of its inputs."""
    if any(each.dtype not in _WIDE or each.shape != () for each in (result, *inputs)):
        return None
    found = None
    match op, [formula_of(each) for each in inputs]:
        case "AddV2" | "Sub", [first, second]:
            found = first.plus(second, -1 if op == "Sub" else 1)
        case "Neg", [first]:
            found = Formula(0).plus(first, -1)
        case "Mul", [first, second] if not (first.terms and second.terms):
            varying, fixed = (first, second) if first.terms else (second, first)
            found = Formula(0).plus(varying, fixed.constant)
        case "Identity", [first]:
            found = first
        case "Cast", [first] if result.dtype is dtypes.int64:
            found = first
    return found if found is not None and len(found.terms) <= _MAX_TERMS else None
