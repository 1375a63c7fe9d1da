"""Nests: lists, tuples, deques, dicts, dataclasses and registered classes, to any depth.

`split` alone knows what is a container and how it comes apart. All that walks a nest goes through
it, here or elsewhere, so every function sees the same leaves in the same order.
"""

import builtins
import copy
import dataclasses
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from numbers import Number
from typing import Any, NamedTuple

from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Keys = tuple[Any, ...]


class Position(int):
    """The key of a list's item, as opposed to one that the program chose."""


class Level(NamedTuple):
    """One container of a nest, taken apart."""

    items: Sequence[Any]
    keys: Keys | None  # A dict's keys, or fields' names. None if items have only positions.
    rebuild: Callable[[list[Any]], Any]  # Makes a container like it, with other items.
    static: Any = None  # What a registered class has besides its items.
    copies: bool = False  # `rebuild` starts from a copy of the container, to keep its extras.

    def keyed(self) -> Iterable[tuple[Any, Any]]:
        """Each item with its key, its field's name or its `Position`."""
        keys = map(Position, range(len(self.items))) if self.keys is None else self.keys
        return zip(keys, self.items, strict=True)


def split(nest: Any) -> Level | None:
    """Takes the outermost container of `nest` apart. Returns None for a leaf."""
    splitter = _splitter_of(type(nest))  # type: ignore[arg-type]
    return None if splitter is None else splitter(nest)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """A nest of the same types, with `function` applied to each leaf in order."""
    if (level := split(nest)) is None:
        return function(nest)
    return level.rebuild([map_leaves(function, item) for item in level.items])


def leaves(nest: Any) -> list[Any]:
    """The leaves in order."""
    found: list[Any] = []
    _add_leaves(nest, found)
    return found


def _add_leaves(nest: Any, found: list[Any]) -> None:
    if (level := split(nest)) is None:
        found.append(nest)
    else:
        for item in level.items:
            _add_leaves(item, found)


def keyed_leaves(nest: Any, above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each leaf in order, with the keys that lead to it."""
    if (level := split(nest)) is None:
        yield above, nest
        return
    for key, item in level.keyed():
        yield from keyed_leaves(item, (*above, key))


class Structure(NamedTuple):
    """A nest without its leaves, for making one like it later."""

    rebuild: Callable[[list[Any]], Any] | None  # None for a leaf.
    parts: Sequence["Structure"] = ()

    def fill(self, new_leaves: Iterator[Any]) -> Any:
        """A nest of this structure, with leaves taken from `new_leaves` in order."""
        if self.rebuild is None:
            return next(new_leaves)
        return self.rebuild([part.fill(new_leaves) for part in self.parts])


_LEAF = Structure(None)


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure that they were in."""
    found: list[Any] = []
    return found, _structure_of(nest, found)


def _structure_of(nest: Any, found: list[Any]) -> Structure:
    if (level := split(nest)) is None:
        found.append(nest)
        return _LEAF
    if level.copies:  # The program may change the container before the structure is filled.
        level = split(copy.copy(nest)) or level
    return Structure(level.rebuild, [_structure_of(item, found) for item in level.items])


def aligned(like: Any, nest: Any) -> Any:
    """A nest with the leaves of `nest`, in the order of their counterparts in `like`.

    Two dicts with the same keys may have them in different orders.
    """
    ours, theirs = split(like), split(nest)
    if ours is None or theirs is None:
        return nest
    are_alike = type(like) is type(nest) or (
        isinstance(like, Mapping) and isinstance(nest, Mapping)
    )
    if are_alike and ours.keys is not None and theirs.keys is not None:
        if set(ours.keys) != set(theirs.keys):
            raise InvalidArgumentError(
                f"the dicts' keys differ: {list(ours.keys)} and {list(theirs.keys)}"
            )
        by_key = dict(theirs.keyed())
        return [aligned(item, by_key[key]) for key, item in ours.keyed()]
    if len(ours.items) == len(theirs.items):
        return list(map(aligned, ours.items, theirs.items))
    return nest


# ---- The kinds of container ----


@lru_cache(maxsize=1024)
def _splitter_of(cls: type) -> Callable[[Any], Level] | None:
    if cls in _registered:
        return _registered[cls].split
    if issubclass(cls, list | tuple | deque):
        return _split_named_tuple if hasattr(cls, "_fields") else _split_sequence
    if issubclass(cls, Mapping):
        return _split_mapping
    return _split_dataclass if dataclasses.is_dataclass(cls) else None


def _split_sequence(nest: Any) -> Level:
    return Level(nest, None, type(nest))


def _split_named_tuple(nest: Any) -> Level:
    cls = type(nest)
    return Level(nest, nest._fields, lambda items: cls(*items))


def _split_mapping(nest: Mapping[Any, Any]) -> Level:
    keys = tuple(nest)
    like = nest if isinstance(nest, dict) and type(nest) is not dict else None
    return Level(
        list(nest.values()), keys, partial(_new_mapping, like, keys), copies=like is not None
    )


def _new_mapping(like: dict[Any, Any] | None, keys: Keys, items: list[Any]) -> dict[Any, Any]:
    # A copy keeps a subclass and its extras, such as a defaultdict's factory.
    made = {} if like is None else copy.copy(like)
    for key, item in zip(keys, items, strict=True):
        made[key] = item
    return made


def _split_dataclass(nest: Any) -> Level:
    names = tuple(field.name for field in dataclasses.fields(nest))
    items = [getattr(nest, name) for name in names]
    return Level(items, names, partial(_new_dataclass, nest, names), copies=True)


def _new_dataclass(like: Any, names: Keys, items: list[Any]) -> Any:
    made = copy.copy(like)  # Its `__init__` may check or convert what it is given.
    for name, item in zip(names, items, strict=True):
        object.__setattr__(made, name, item)
    return made


@dataclasses.dataclass(frozen=True)
class Registered:
    """A class that `register_nest` was given."""

    name: str  # With its module's.
    flatten: Callable[[Any], Any]
    unflatten: Callable[..., Any]
    has_static: bool

    def split(self, nest: Any) -> Level:
        flat = self.flatten(nest)
        if not self.has_static:
            flat = (flat, None)
        is_pair = isinstance(flat, tuple | list) and len(flat) == 2
        children, static = flat if is_pair else (None, None)
        if not isinstance(children, Iterable) or isinstance(children, str) or _is_array(children):
            wanted = "(children, static), where children is " if self.has_static else ""
            raise InvalidTypeError(
                f"the flatten function of {self.name} must return {wanted}a list, a tuple or a dict"
            )
        if any(_is_array(type(each)) for each in leaves(static)):
            raise InvalidTypeError(
                f"the flatten function of {self.name} returned a tensor or an array as static "
                "data; put it among the children"
            )
        keys = tuple(children) if isinstance(children, Mapping) else None
        items = list(children.values() if isinstance(children, Mapping) else children)
        return Level(items, keys, partial(self.build, static, keys), static)

    def build(self, static: Any, keys: Keys | None, items: list[Any]) -> Any:
        children = items if keys is None else dict(zip(keys, items, strict=True))
        return self.unflatten(static, children) if self.has_static else self.unflatten(children)


_registered: dict[type, Registered] = {}


def registration_of(nest: Any) -> Registered | None:
    """How the class of `nest` was registered, if it was."""
    return _registered.get(type(nest))


def registration_named(name: str) -> Registered | None:
    """The latest registration with that `name`, which another process may have sent."""
    return next((each for each in reversed(_registered.values()) if each.name == name), None)


def register_nest(cls: type, flatten: Callable[[Any], Any], unflatten: Callable[..., Any]) -> None:
    """Makes instances of `cls` nests, for every function that takes one. Subclasses are not.

    Args:
        flatten: Takes an instance, and returns `(children, static)`. The children are a sequence,
            or a dict whose keys name them in files. `static` is the rest of the instance, and holds
            no tensors. A `tt.function` is traced again when it differs.
        unflatten: Takes `static` and the children, and returns an instance. If it needs only one
            argument, that is the children, and `flatten` returns only those.
    """
    if not isinstance(cls, type):
        raise InvalidTypeError(f"register_nest: the first argument is a class, not {cls!r:.80}")
    is_builtin = getattr(builtins, cls.__name__, None) is cls or cls is type(None)
    if is_builtin or issubclass(cls, Number) or _is_array(cls):
        raise InvalidArgumentError(f"register_nest: {cls.__name__} has a fixed meaning in a nest")
    if not (callable(flatten) and callable(unflatten)):
        raise InvalidTypeError("register_nest: flatten and unflatten must be functions")
    name = f"{cls.__module__}.{cls.__qualname__}"
    _registered[cls] = Registered(name, flatten, unflatten, _takes_static(unflatten))
    _splitter_of.cache_clear()


def _takes_static(unflatten: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(unflatten)
        signature.bind("static", "children")
    except (TypeError, ValueError):  # A built-in container has no signature, and takes its items.
        return False
    needed = [each for each in signature.parameters.values() if each.default is each.empty]
    return len(needed) != 1 or needed[0].kind is needed[0].VAR_POSITIONAL


def _is_array(value: Any) -> bool:
    """Whether it is a tensor or an array of any library, or the class of one."""
    return hasattr(value, "__dlpack__")
