"""Tracks who may still read a block of memory, so that the planner can tell when to reuse it."""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from teletensor_server.engine import private
from teletensor_server.engine.host.kernel import Array

# A smaller array is never written over, as a copy costs less than keeping track of it.
TRACKED_BYTES = 64 << 10
_OVERLAP_WORK = 1000  # An exact answer can take exponential time.


class Sharer(Protocol):
    """What a buffer needs to know of a slot."""

    array: Array
    holds: int


class Buffer:
    """The memory of one or more slots' arrays. Nothing else reads it, except through `lend`."""

    __slots__ = ("_joined", "_loans", "_sharers", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self._sharers: set[weakref.ref[Sharer]] = set()
        self._joined = 0
        self._loans: dict[int, weakref.ref[Array]] = {}

    def join(self, sharer: Sharer) -> None:
        """Notes that `sharer` has an array in this memory, for as long as the sharer lives."""
        self._sharers.add(weakref.ref(sharer, self._sharers.discard))
        self._joined += 1

    def leave(self, sharer: Sharer) -> None:
        """Notes that `sharer` no longer has its array."""
        self._sharers.discard(weakref.ref(sharer))

    def lend(self, array: Array) -> Array:
        """Returns a view for TensorFlow or a transfer. Nothing is overwritten while it lives."""
        loan, loans = array.view(), self._loans
        reference = weakref.ref(loan, lambda ended: loans.pop(id(ended)))
        loans[id(reference)] = reference
        return loan

    @property
    def has_one_sharer(self) -> bool:
        """Whether one slot has this memory, and none of it is on loan."""
        return len(self._sharers) == 1 and not self._loans

    def is_needed(self, region: Array, uses: Mapping[Any, int]) -> bool:
        """Whether anything will read `region`, besides the `uses` of each slot that a plan has."""
        joined = self._joined
        for reference in list(self._sharers):
            sharer = reference()
            is_live = sharer is not None and sharer.holds > uses.get(sharer, 0)
            if sharer is not None and is_live and overlap(sharer.array, region):
                return True
        if self._loans:
            private.release_arrays()
        # Another executor may have made a view of a slot that has died since.
        return bool(self._loans) or joined != self._joined


def overlap(first: Array, second: Array) -> bool:
    """Says whether two arrays share an element. If that is hard to tell, it says that they do."""
    try:
        return bool(np.shares_memory(first, second, _OVERLAP_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_same_view(first: Array, second: Array) -> bool:
    """Says whether two arrays are the same elements in the same arrangement."""
    is_alike = (first.shape, first.strides) == (second.shape, second.strides)
    return bool(
        is_alike and first.dtype == second.dtype and first.ctypes.data == second.ctypes.data
    )
