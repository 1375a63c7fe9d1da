"""The keys that lead to a nest's leaves."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

Keys = tuple[Any, ...]


class Position(int):
    """The key of a list's item, as opposed to one that the program chose."""


def keyed_items(part: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a container holds, each with its key, field name or position. None for a leaf."""
    if isinstance(part, list | tuple | deque):
        keys = getattr(part, "_fields", map(Position, range(len(part))))
        return zip(keys, part, strict=True)
    if isinstance(part, Mapping):
        return part.items()
    if dataclasses.is_dataclass(part) and not isinstance(part, type):
        return [(field.name, getattr(part, field.name)) for field in dataclasses.fields(part)]
    return None


def keyed_leaves(nest: Any, above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each leaf in order, with the keys that lead to it."""
    items = keyed_items(nest)
    if items is None:
        yield above, nest
        return
    for key, item in items:
        yield from keyed_leaves(item, (*above, key))
