"""Messages between the supervisor and its engine, as lines of JSON."""

import contextlib
import json
import socket
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self.closed = False  # By the other process.
        self._unread = b""

    def send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):  # Its death is noticed elsewhere.
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]]:
        """What has arrived. It does not wait."""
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
