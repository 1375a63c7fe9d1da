"""A set of weak references that any thread may list while others change it."""

from typing import Generic, TypeVar
from weakref import WeakValueDictionary

_Member = TypeVar("_Member")


class WeakGroup(Generic[_Member]):
    """Stands in for `WeakSet`, whose iteration raises if another thread adds to it."""

    def __init__(self) -> None:
        self._members: WeakValueDictionary[int, _Member] = WeakValueDictionary()

    def __bool__(self) -> bool:
        return bool(self._members)

    def add(self, member: _Member) -> None:
        self._members[id(member)] = member

    def discard(self, member: _Member) -> None:
        self._members.pop(id(member), None)

    def members(self) -> list[_Member]:
        found = (reference() for reference in self._members.valuerefs())
        return [each for each in found if each is not None]
