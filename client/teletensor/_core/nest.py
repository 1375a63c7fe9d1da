"""Nests: lists, tuples, dicts and dataclasses, to any depth."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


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
