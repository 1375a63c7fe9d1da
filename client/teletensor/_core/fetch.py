"""Fetching nests of tensors."""

from collections.abc import Iterator, ValuesView
from concurrent.futures import Future
from itertools import chain
from typing import Any

from teletensor._core.device import Backend
from teletensor._core.handle import Handle
from teletensor._core.nest import flatten
from teletensor._core.tensor import Tensor
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError


class _Snapshot:
    """A nest's leaves with handles for its tensors, which later writes cannot reach."""

    def __init__(self, nest: Any) -> None:
        found, self._structure = flatten(
            list(nest) if isinstance(nest, Iterator | ValuesView) else nest
        )
        self._leaves = [x._handle.current() if isinstance(x, Tensor) else x for x in found]
        self.by_context: dict[Backend, list[Handle]] = {}
        for handle in dict.fromkeys(x for x in self._leaves if isinstance(x, Handle)):
            assert handle.device is not None
            self.by_context.setdefault(handle.device._context, []).append(handle)

    def filled(self, arrays: list[Array]) -> Any:
        """The nest, given an array for each handle in `by_context`."""
        values = dict(zip(chain(*self.by_context.values()), arrays, strict=True))
        return self._structure.fill(values[x] if isinstance(x, Handle) else x for x in self._leaves)


def fetch(nest: Any, timeout: float | None = None) -> Any:
    """The nest with each tensor replaced by its NumPy value, in one round trip.

    A nest is a tensor, or lists, tuples, dicts, dataclasses and registered classes of nests. Other
    leaves stay. After `timeout` seconds it raises `DeadlineExceededError`, and the ops go on.
    """
    snapshot = _Snapshot(nest)
    arrays: list[Array] = []
    for context, handles in snapshot.by_context.items():
        arrays += context.fetch(handles, timeout)
    return snapshot.filled(arrays)


def fetch_async(nest: Any, timeout: float | None = None) -> Future[Any]:
    """As `fetch`, but returns a future at once. Cancelling it affects no op and no other fetch."""
    snapshot = _Snapshot(nest)
    if len(snapshot.by_context) > 1:
        raise InvalidArgumentError("fetch_async: the tensors belong to two different contexts")
    for context, handles in snapshot.by_context.items():
        return context.fetch_async(handles, timeout, snapshot.filled)
    future: Future[Any] = Future()
    future.set_result(snapshot.filled([]))
    return future
