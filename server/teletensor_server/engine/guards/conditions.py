"""The terms in which an op's conditions are written.

A condition needs some facts, and each fact has a name. `x` is the value of the input or attr `x`,
and `shape_of_x` is that input's shape. Where the ops of a family name one thing differently, `x|y`
is whichever the op has. A condition does not apply to an op that lacks one of its facts.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

SHAPE_OF = "shape_of_"
_MAX_ELEMENTS = 2**63 - 1


class Kind(Enum):
    """What a condition's `test` gives."""

    RULE = auto()  # `test` says whether the arguments are good.
    SINGLE = auto()  # A rule that an input has one element, which a graph can check by itself.
    COST = auto()  # `test` gives the bytes that the kernel takes.
    SHAPES = auto()  # TensorFlow's shape function is the test, and gives the results' bytes.


@dataclass(frozen=True)
class Condition:
    """Something that must hold of an op's arguments. `test` takes the `facts` in order."""

    kind: Kind
    facts: tuple[str, ...]
    test: Callable[..., Any]
    rule: str = ""  # What must be so. `{0}` is the name of the first fact, and so on.
    # It only keeps sizes within reason, so sizes measured from real tensors need no check.
    of_sizes: bool = False
    # It takes a few bytes for each element that it reads, so a small input needs no check.
    per_element: bool = False
    only_if: tuple[str, Any] | None = None  # An attr, and the value for which this applies.


def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def must(rule: str, test: Callable[..., Any], *facts: str) -> Condition:
    """Returns a rule that `test` holds.

    Unless they are given, the facts are the names of the parameters of `test`.
    """
    return Condition(Kind.RULE, facts or _parameters(test), test, rule)


def takes(size: Callable[..., Any], *facts: str) -> Condition:
    """Returns a cost: the kernel takes `size(*facts)` bytes, which must fit in memory."""
    return Condition(Kind.COST, facts or _parameters(size), size, of_sizes=True)


def takes_per_element(size: Callable[..., Any]) -> Condition:
    """Returns a cost that grows only with the number of elements that it reads."""
    return replace(takes(size), per_element=True)


def shapes_agree(*told: str) -> Condition:
    """Requires TensorFlow's own shape check, which eager mode skips, and results that fit.

    It sees every input's shape, and the values of those in `told` that the op has.
    """
    return Condition(Kind.SHAPES, told, lambda *_: True)


def results_fit(*told: str) -> Condition:
    """Is like `shapes_agree`, but as that is slow, it asks only if the results might be large."""
    return replace(shapes_agree(*told), of_sizes=True)


def only_if(attr: str, value: Any, condition: Condition) -> Condition:
    """Restricts `condition` to ops whose `attr` has this value."""
    return replace(condition, only_if=(attr, value))


def shape_of(name: str) -> str:
    """Returns the name of the fact that is the shape of the input `name`."""
    return "|".join(SHAPE_OF + each for each in name.split("|"))


def numbers(value: Any) -> list[Any]:
    """Returns the elements as Python's numbers, which cannot overflow."""
    return list(np.ravel(value).tolist())


def product(value: Any) -> int:
    """Multiplies the elements, taking a negative one for 0."""
    return math.prod(max(int(each), 0) for each in numbers(value))


def largest(value: Any) -> int:
    """Returns the largest element, or 0 if none is larger."""
    return int(np.max(value, initial=0))


def rank(axes: int, *names: str) -> list[Condition]:
    """Requires each of these inputs to have so many axes."""
    rule = f"{{0}} must have rank {axes}"
    return [must(rule, lambda shape: len(shape) == axes, shape_of(name)) for name in names]


def single(*names: str) -> list[Condition]:
    """Requires each of these inputs to have one element."""

    def test(shapes: Any) -> bool:
        return all(math.prod(each) == 1 for each in (shapes if type(shapes) is list else [shapes]))

    return [Condition(Kind.SINGLE, (shape_of(n),), test, "{0} must be a scalar") for n in names]


def length(count: int, *names: str) -> list[Condition]:
    """Requires each list attr, or input that stands for one, to have `count` numbers."""
    rule = f"{{0}} must be a list of {count} numbers"
    return [must(rule, lambda value: np.shape(value) == (count,), name) for name in names]


def same_length(first: str, *others: str) -> list[Condition]:
    rule = "{1} must be as long as {0}"
    return [must(rule, lambda a, b: len(a) == len(b), first, each) for each in others]


def not_empty(name: str) -> Condition:
    return must("{0} must not be empty", lambda shape: 0 not in shape, shape_of(name))


def same_shape(first: str, *others: str) -> list[Condition]:
    rule = "{1} must have the shape of {0}"
    return [must(rule, lambda a, b: a == b, shape_of(first), shape_of(each)) for each in others]


def at_least(name: str, least: float) -> Condition:
    return must(f"{{0}} must be at least {least}", lambda x: np.all(np.asarray(x) >= least), name)


def at_most(name: str, most: float) -> Condition:
    return must(f"{{0}} must be at most {most}", lambda x: np.all(np.asarray(x) <= most), name)


def within(name: str, least: float, most: float) -> Condition:
    def test(value: Any) -> Any:
        array = np.asarray(value)
        return np.all((array >= least) & (array <= most))

    return must(f"{{0}} must be between {least} and {most}", test, name)


def finite(name: str) -> Condition:
    return must("{0} must be finite", lambda value: np.isfinite(value).all(), name)


def not_nan(name: str) -> Condition:
    return must("{0} must not be NaN", lambda value: not np.isnan(value).any(), name)


def a_shape(name: str) -> Condition:
    """Requires the value of `name` to be a shape that a tensor can have."""

    def test(value: Any) -> bool:
        sizes = numbers(value)
        fits = math.prod(size or 1 for size in sizes) <= _MAX_ELEMENTS
        return np.ndim(value) == 1 and len(sizes) <= 64 and min(sizes, default=0) >= 0 and fits

    rule = "{0} must be a list of sizes that a tensor can have"
    return replace(must(rule, test, name), of_sizes=True)


def sizes_in_a_list(name: str) -> Condition:
    """Requires the value of `name`, which holds sizes, to have rank 1."""
    return replace(must("{0} must have rank 1", lambda x: np.ndim(x) == 1, name), of_sizes=True)


def each_takes(name: str, size: int) -> Condition:
    """Returns the cost of as many things as `name` says, of `size` bytes each."""
    return takes(lambda count: largest(count) * size, name)


def shape_takes(name: str, size: int) -> Condition:
    """Returns the cost of an array of the shape `name`, whose elements have `size` bytes."""
    return takes(lambda shape: product(shape) * size, name)
