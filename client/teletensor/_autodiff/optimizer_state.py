"""An optimizer's state, and which variable each part of it belongs to.

Variables are numbered in the order that `apply` first sees them, and a key such as `3/m` starts
with that number. Another run may list its variables in another order, so their names are kept too.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from teletensor._array.variable import Variable
from teletensor._core.nest import Keys, Position
from teletensor._wire import dtypes
from teletensor._wire.dtypes import DType


def state_dtype(dtype: DType) -> DType:
    """Returns the dtype in which a variable of `dtype` is updated.

    That is at least `float32`, since in 16 bits 0.999 is 1 and small squares are 0.
    """
    return dtypes.float32 if dtype in (dtypes.bfloat16, dtypes.float16) else dtype


def name_of(keys: Keys) -> str:
    """Names a leaf as `save` does, or returns "" if only positions lead to it."""
    return "" if all(isinstance(key, Position) for key in keys) else "/".join(map(str, keys))


class Label(NamedTuple):
    """What tells a variable from the others in a later run."""

    call: int  # Of the calls of `apply` that brought new variables, the one that brought this.
    name: str


class State(dict[str, Variable]):
    """An optimizer's variables. They are made when first needed, so `load` may add to them."""

    pattern = ""  # What their names match. Empty: it has none.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The float32 value of each 16-bit variable, by its number.
        self._masters: dict[int, Variable] = {}
        # The labels in the order of their numbers: first of the variables that `apply` has seen,
        # and then of those that only a file has told of.
        self._seen: list[Label] = []
        self._expected: list[Label] = []

    def __copy__(self) -> "State":
        """Copies all but the masters, so that `fetch`'s result holds nothing on a worker."""
        copy = State(self)
        copy.pattern = self.pattern
        copy._seen, copy._expected = list(self._seen), list(self._expected)
        return copy

    @property
    def _labels(self) -> list[Label]:
        return self._seen + self._expected

    def _number_new(self, names: Sequence[str]) -> range:
        """Numbers the new variables of one `apply`, and hands them what was loaded for them."""
        first = len(self._seen)
        call = self._seen[-1].call + 1 if self._seen else 0
        order = _matching_first(self._expected, names)
        numbers = {first + old: first + new for new, old in enumerate(order) if old != new}
        if numbers:
            slots = {renumbered(key, numbers): slot for key, slot in self.items()}
            self.clear()
            self.update(slots)
            self._masters = {numbers.get(old, old): each for old, each in self._masters.items()}
        self._expected = [self._expected[old] for old in order[len(names) :]]
        self._seen += [Label(call, name) for name in names]
        return range(first, len(self._seen))

    def _order_of(self, stored: Sequence[Label]) -> list[int]:
        """Returns, for each of this state's numbers, its number in a file with these labels.

        Variables are paired by name: all at once if that works, or else one call's at a time. Those
        that cannot be paired keep their order.
        """
        own = self._labels
        if (whole := _pair_by_name(stored, range(len(stored)), [x.name for x in own])) is not None:
            return whole
        order, left = [], list(range(len(stored)))
        for _, labels in itertools.groupby(own, lambda label: label.call):
            names = [label.name for label in labels]
            left = [left[each] for each in _matching_first([stored[each] for each in left], names)]
            order += left[: len(names)]
            del left[: len(names)]
        return order + left


def renumbered(key: str, numbers: dict[int, int]) -> str:
    """Returns a state's key with its number changed, if `numbers` has a new one for it."""
    number, slash, slot = key.partition("/")
    if slash and number.isdecimal() and int(number) in numbers:
        return f"{numbers[int(number)]}/{slot}"
    return key


def _matching_first(labels: Sequence[Label], names: Sequence[str]) -> list[int]:
    """Orders the indices of `labels` so that those which match `names` come first.

    A match is the labels of one call, or all of them, if they have just these names. With no match,
    the order stays as it is.
    """
    everything = range(len(labels))
    calls = [list(each) for _, each in itertools.groupby(everything, lambda n: labels[n].call)]
    for candidates in (*calls, everything):
        if (found := _pair_by_name(labels, candidates, names)) is not None:
            return found + sorted(set(everything) - set(found))
    return list(everything)


def _pair_by_name(
    labels: Sequence[Label], candidates: Sequence[int], names: Sequence[str]
) -> list[int] | None:
    """Returns the candidate for each name, or None unless the two pair up one to one."""
    index = {labels[each].name: each for each in candidates}
    if len(candidates) == len(index) == len(names) and index.keys() == set(names) and all(names):
        return [index[name] for name in names]
    return None
