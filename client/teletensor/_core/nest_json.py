"""A nest's structure as JSON, in which sharing and a model's description pass it on.

A container is `{"list": items}`, `{"tuple": items}` or `{"dict": [[key, item], ...]}`. A tuple may
have `fields`. A registered class adds its `class` and `static`, which a reader that does not know
the class ignores. Anything else is a leaf, in a form of the caller's choosing.
"""

from collections import namedtuple
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from teletensor._core.nest import registration_named, registration_of, split
from teletensor._wire.errors import InvalidTypeError


def encode_nest(what: str, nest: Any, leaf: Callable[[Any], Any]) -> Any:
    """The JSON form of `nest`, with `leaf(x)` for each leaf. `what` starts any error's message."""
    if (level := split(nest)) is None:
        return leaf(nest)
    registered = registration_of(nest)
    is_tuple = isinstance(nest, tuple) and registered is None
    form: dict[str, Any]
    if is_tuple or level.keys is None:
        items = [encode_nest(what, item, leaf) for item in level.items]
        form = {"tuple" if is_tuple else "list": items}
    elif all(isinstance(key, str | int) for key in level.keys):
        form = {"dict": [[key, encode_nest(what, item, leaf)] for key, item in level.keyed()]}
    else:
        raise InvalidTypeError(f"{what}: a dict's keys must be strings or ints")
    if registered is not None:
        _check_plain(what, registered.name, level.static)
        static = encode_nest(what, level.static, lambda value: value)
        form |= {"class": registered.name, "static": static}
    return form


def decode_nest(form: Any, leaf: Callable[[Any], Any]) -> Any:
    """The nest that `form` describes, with `leaf(x)` for each leaf."""
    keys = None
    match form:
        case {"dict": pairs}:
            keys, parts = tuple(key for key, _ in pairs), [part for _, part in pairs]
        case {"list": parts} | {"tuple": parts}:
            pass
        case _:
            return leaf(form)
    items = [decode_nest(part, leaf) for part in parts]
    if "class" in form and (registered := registration_named(form["class"])):
        return registered.build(decode_nest(form["static"], lambda value: value), keys, items)
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    if "fields" in form:
        return _named_tuple(*form["fields"])(*items)
    return tuple(items) if "tuple" in form else items


def _check_plain(what: str, owner: str, value: Any) -> None:
    """Raises unless static data would come back from JSON just as it is."""
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            _check_plain(what, owner, item)
    elif value is not None and type(value) not in (bool, int, float, str):
        raise InvalidTypeError(
            f"{what}: the static data of {owner} has a {type(value).__name__}, and only None, "
            "Python's numbers, strings, lists, tuples and dicts can go to another client"
        )


@lru_cache
def _named_tuple(*fields: str) -> Any:
    return namedtuple("Result", fields, rename=True)
