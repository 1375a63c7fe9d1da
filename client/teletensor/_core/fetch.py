"""Fetching nests of tensors."""

from collections.abc import Callable, Iterator, ValuesView
from concurrent.futures import Future
from typing import Any

from teletensor._core.device import Backend
from teletensor._core.handle import Handle
from teletensor._core.nest import leaves, map_leaves
from teletensor._core.tensor import Tensor
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError


def _snapshot(nest: Any) -> tuple[Any, dict[Backend, list[Handle]]]:
    """The nest with handles for its tensors, which later writes cannot reach, and those handles."""
    nest = list(nest) if isinstance(nest, Iterator | ValuesView) else nest
    frozen = map_leaves(
        lambda leaf: leaf._handle.current() if isinstance(leaf, Tensor) else leaf, nest
    )
    groups: dict[Backend, list[Handle]] = {}
    for handle in dict.fromkeys(leaf for leaf in leaves(frozen) if isinstance(leaf, Handle)):
        assert handle.device is not None
        groups.setdefault(handle.device._context, []).append(handle)
    return frozen, groups


def _filler(frozen: Any, handles: list[Handle]) -> Callable[[list[Array]], Any]:
    def fill(arrays: list[Array]) -> Any:
        values = dict(zip(handles, arrays, strict=True))
        return map_leaves(
            lambda leaf: values.get(leaf, leaf) if isinstance(leaf, Handle) else leaf, frozen
        )

    return fill


def fetch(nest: Any, timeout: float | None = None) -> Any:
    """The nest with each tensor replaced by its NumPy value, in one round trip.

    A nest is a tensor, or lists, tuples, dicts and dataclasses of nests. Other leaves stay. After
    `timeout` seconds it raises `DeadlineExceededError`, and the ops go on.
    """
    result, groups = _snapshot(nest)
    for context, handles in groups.items():
        result = _filler(result, handles)(context._fetch(handles, timeout))
    return result


def fetch_async(nest: Any, timeout: float | None = None) -> Future[Any]:
    """As `fetch`, but returns a future at once. Cancelling it affects no op and no other fetch."""
    frozen, groups = _snapshot(nest)
    if len(groups) > 1:
        raise InvalidArgumentError("fetch_async: the tensors belong to two different contexts")
    for context, handles in groups.items():
        return context._fetch_async(handles, timeout, _filler(frozen, handles))
    future: Future[Any] = Future()
    future.set_result(frozen)
    return future
