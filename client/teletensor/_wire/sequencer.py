"""Exactly-once, in-order delivery over streams that may end at any point.

This is a state machine with no I/O and no locks. Each end of a link has one.
"""

from collections import deque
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

    def __init__(self) -> None:
        self._kept: deque[bytes] = deque()  # Messages numbered from _acknowledged + 1.
        self.kept_bytes = 0
        self._acknowledged = 0
        self._written = 0  # The last number on the current stream.
        self._received = 0
        self._told = 0  # The last ack on the current stream.
        self._untold_bytes = 0

    def send(self, message: Numbered) -> None:
        """Numbers `message` and keeps it until the other end has it."""
        message.number = self._acknowledged + len(self._kept) + 1
        self._kept.append(self.acknowledge(message))
        self.kept_bytes += len(self._kept[-1])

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
