"""Wakes several waiting threads, each through a bell of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

from teletensor._wire.bell import Bell


class Bells(set[Bell]):
    """The bells of the threads that are waiting for the same kind of change.

    A thread must add its bell before it checks its condition, or it could miss a ring.
    """

    @contextmanager
    def listening(self) -> Iterator[Bell]:
        """Gives a new bell, which `ring_all` rings until the block ends."""
        self.add(bell := Bell())
        try:
            yield bell
        finally:
            self.discard(bell)

    def ring_all(self) -> None:
        if self:
            for bell in self.copy():
                bell.ring()
