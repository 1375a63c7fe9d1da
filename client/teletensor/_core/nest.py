"""Nests: lists, tuples, dicts and dataclasses, to any depth."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from teletensor._wire.errors import InvalidArgumentError


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """A nest of the same types, with `function` applied to each leaf in order."""
    if isinstance(nest, list | tuple | deque):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if isinstance(nest, Mapping):
        # A copy keeps the type and its extras, such as a defaultdict's factory.
        mapped: MutableMapping[Any, Any] = copy.copy(nest) if isinstance(nest, dict) else {}
        for key, item in nest.items():
            mapped[key] = map_leaves(function, item)
        return mapped
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        result = copy.copy(nest)
        for field in dataclasses.fields(nest):
            object.__setattr__(result, field.name, map_leaves(function, getattr(nest, field.name)))
        return result
    return function(nest)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def aligned(like: Any, nest: Any) -> Any:
    """`nest` with its dicts in the order of those in `like`, so that their leaves pair up."""
    if isinstance(like, Mapping) and isinstance(nest, Mapping):
        if like.keys() != nest.keys():
            raise InvalidArgumentError(f"the dicts' keys differ: {list(like)} and {list(nest)}")
        return {key: aligned(item, nest[key]) for key, item in like.items()}
    if isinstance(like, list | tuple) and isinstance(nest, list | tuple) and len(like) == len(nest):
        return list(map(aligned, like, nest))
    return nest
