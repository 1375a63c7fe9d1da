"""Exactly-once, in-order delivery over streams that may end at any point.

This is a state machine with no I/O and no locks. Each end of a link has one.
"""

from collections import deque
from collections.abc import Iterable
from typing import Protocol

from teletensor._wire.errors import InvalidArgumentError

# What the other end may be made to keep before it is worth a message to say that it arrived.
_ACK_AFTER_MESSAGES = 32
_ACK_AFTER_BYTES = 4 << 20


class Numbered(Protocol):
    """A `Batch` or a `Reply`."""

    number: int
    ack: int

    def SerializeToString(self) -> bytes: ...


class Sequencer:
    """Numbers what is sent, keeps it until it is acknowledged, and spots incoming repeats."""

    def __init__(
        self, received: int = 0, acknowledged: int = 0, kept: Iterable[bytes] = ()
    ) -> None:
        self._kept = deque(kept)  # Messages numbered from _acknowledged + 1.
        self.kept_bytes = sum(map(len, self._kept))
        self._acknowledged = acknowledged
        self._written = 0  # The last number on the current stream.
        self._received = received
        self._told = 0  # The last ack on the current stream.
        self._untold_bytes = 0

    def send(self, message: Numbered) -> bytes:
        """Numbers `message`, keeps it until the other end has it, and returns it serialized."""
        message.number = self._acknowledged + len(self._kept) + 1
        self._kept.append(serialized := self.acknowledge(message))
        self.kept_bytes += len(serialized)
        return serialized

    def acknowledge(self, message: Numbered) -> bytes:
        """`message` with the current ack, serialized."""
        message.ack = self._told = self._received
        self._untold_bytes = 0
        return message.SerializeToString()

    def next_to_write(self) -> bytes | None:
        """The next kept message that the current stream has not carried."""
        position = max(self._written - self._acknowledged, 0)
        if position == len(self._kept):
            return None
        self._written = self._acknowledged + position + 1
        return self._kept[position]

    @property
    def unwritten(self) -> bool:
        """Whether `next_to_write` has anything."""
        return max(self._written - self._acknowledged, 0) < len(self._kept)

    def receive(self, message: Numbered, size: int) -> bool:
        """Takes note of a message, and says whether to act on it: a repeat is ignored."""
        if message.ack > self._acknowledged + len(self._kept):
            raise InvalidArgumentError(f"message {message.ack} was acknowledged but never sent")
        if message.number > self._received + 1:
            raise InvalidArgumentError(f"message {message.number} came after {self._received}")
        while self._acknowledged < message.ack:
            self.kept_bytes -= len(self._kept.popleft())
            self._acknowledged += 1
        if message.number <= self._received:
            return False
        self._received += 1
        self._untold_bytes += size
        return True

    def state(self) -> tuple[int, int, list[bytes]]:
        """Returns the arguments for a sequencer that goes on from here, on a new stream."""
        return self._received, self._acknowledged, list(self._kept)

    @property
    def received(self) -> int:
        """The number of the last message that has arrived."""
        return self._received

    @property
    def sent(self) -> int:
        """The number of the last message that has been given to `send`."""
        return self._acknowledged + len(self._kept)

    def restart(self) -> None:
        """A new stream replaces the last, and will carry all that is still kept."""
        self._written = self._told = 0

    @property
    def ack_owed(self) -> bool:
        """Whether a message has arrived that the current stream has not acknowledged."""
        return self._received > self._told

    @property
    def ack_urgent(self) -> bool:
        """Whether so much is unacknowledged that an ack should not wait for a message."""
        return (
            self._received - self._told >= _ACK_AFTER_MESSAGES
            or self._untold_bytes >= _ACK_AFTER_BYTES
        )

    @property
    def kept(self) -> int:
        """How many messages the other end has yet to acknowledge."""
        return len(self._kept)
