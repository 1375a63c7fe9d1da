"""Carries messages between the supervisor and its engine, as lines of JSON.

The engine sends `ready`, or `failed` with the reason. The supervisor sends `stop` with a signal's
name, or the new `tokens`.
"""

import contextlib
import json
import socket
from typing import Any


class Channel:
    """One process's end of the socket between the two."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.closed = False  # By the other process.
        self._unread = b""

    def send(self, **message: Any) -> None:
        """Sends the keywords as one message, and ignores a failure."""
        with contextlib.suppress(OSError):  # The other's death is noticed elsewhere.
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """Returns the messages that have arrived, without waiting."""
        while not self.closed:
            try:
                data = self.socket.recv(1 << 16, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            self._unread += data
            self.closed = not data
        *lines, self._unread = self._unread.split(b"\n")
        return [json.loads(line) for line in lines]
