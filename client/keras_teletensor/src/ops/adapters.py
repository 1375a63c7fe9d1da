"""Turns one of Teletensor's functions into Keras's, which differs in the dtypes that it gives."""

from collections.abc import Callable
from typing import Any

from keras_teletensor.src.tensors import (
    cast,
    convert_to_tensor,
    floats,
    promoted,
    promoted_tensors,
    remote,
)

Function = Callable[..., Any]


def _call(function: Function, operands: list[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    options = {name: remote(value) for name, value in kwargs.items()}
    return function(*operands, *map(remote, args), **options)


def plain(function: Function) -> Function:
    """The first argument is converted, and keeps its dtype."""
    return lambda x, *args, **kwargs: _call(function, [convert_to_tensor(x)], args, kwargs)


def on_floats(function: Function) -> Function:
    """The first argument is converted to floats, whose dtype the result has."""

    def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = floats(x)
        return cast(_call(function, [x], args, kwargs), x.dtype)

    return call


def giving_int32(function: Function) -> Function:
    """The result is indices or counts."""
    return lambda *args, **kwargs: cast(plain(function)(*args, **kwargs), "int32")


def elementwise(function: Function, *, to_float: bool = False) -> Function:
    """Two arguments, either of which may be a Python number, are promoted to one dtype."""
    return lambda x1, x2: function(*promoted(x1, x2, to_float=to_float))


def on_pair(function: Function, *, to_float: bool = False) -> Function:
    """Two arguments are promoted to tensors of one dtype, which the result has."""

    def call(x1: Any, x2: Any, *args: Any, **kwargs: Any) -> Any:
        pair = promoted_tensors(x1, x2, to_float=to_float)
        return cast(_call(function, pair, args, kwargs), pair[0].dtype)

    return call


def on_list(function: Function) -> Function:
    """The first argument is several, which are promoted to one dtype."""
    return lambda xs, *args, **kwargs: _call(function, [promoted_tensors(*xs)], args, kwargs)
