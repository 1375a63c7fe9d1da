"""The names that a nest's leaves have in a file."""

from collections.abc import Iterator
from typing import Any

from teletensor._array.random import Generator
from teletensor._autodiff.optimizer_state import State
from teletensor._autodiff.optimizers import Optimizer
from teletensor._core.nest import split
from teletensor._formats.arrays import UNNAMED
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


def named_leaves(what: str, nest: Any) -> tuple[dict[str, Any], dict[str, State]]:
    """Returns a nest's leaves by name, and its optimizers' states by their leaves' prefix.

    `what` names the caller in errors.
    """
    found: dict[str, Any] = {}
    states: dict[str, State] = {}
    for path, part in _walk(what, nest, ()):
        name = "/".join(path)
        if isinstance(part, State):
            prefix = f"{name}/" if path else ""
            states[prefix] = part
        elif (name := name or UNNAMED) in found:
            raise InvalidArgumentError(f"{what}: two of the nest's leaves are named {name!r}")
        else:
            found[name] = part
    return found, states


def _walk(what: str, part: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each leaf that is not None, and each optimizer's state, with its path."""
    if isinstance(part, Optimizer | Generator):
        part = part.state
    if (level := split(part)) is None:
        if part is not None:
            yield path, part
        return
    if isinstance(part, State):
        yield path, part
    for key, item in level.keyed():
        if not isinstance(key, str | int):
            raise InvalidTypeError(f"{what}: a dict's keys must be strings or ints, not {key!r}")
        yield from _walk(what, item, (*path, str(key)))
