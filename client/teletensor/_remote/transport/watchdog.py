"""Notices a frozen worker behind a proxy.

A proxy that speaks HTTP/2 answers pings itself. So while the program waits and nothing arrives,
this makes a call that only the worker can answer.
"""

import _thread
import time
from collections.abc import Callable
from typing import Any

from teletensor._remote.link.link import Traffic
from teletensor._remote.link.reconnect import POLL_SECONDS, Stopwatch


class Watchdog:
    """Watches one worker.

    Args:
        patience: The seconds for which the worker may leave a call unanswered.
        ask: Makes the call, and returns its future.
        on_silence: Called when it has run out of patience.
    """

    def __init__(
        self,
        traffic: Traffic,
        patience: float,
        ask: Callable[[], Any],
        on_silence: Callable[[], None],
    ) -> None:
        self._traffic, self._patience = traffic, patience
        self._ask, self._on_silence = ask, on_silence
        self._received, self._due = -1, 0.0

    def note_wait(self) -> None:
        """The program is waiting for the worker. This takes no lock, and does not block."""
        now, received = time.monotonic(), self._traffic.bytes_received
        if received != self._received:
            self._received, self._due = received, now + self._patience / 4
        elif now >= self._due:
            self._due = now + self._patience
            _thread.start_new_thread(self._probe, (received,))  # Thread.start has locks.

    def _probe(self, received: int) -> None:
        try:
            call = self._ask()
        except ValueError:  # gRPC's error for a closed channel.
            return
        clock = Stopwatch()  # A deadline would also count the time for which a laptop sleeps.
        while not call.done() and self._traffic.bytes_received == received:
            if clock.read() > self._patience:
                self._on_silence()
                break
            time.sleep(POLL_SECONDS)
        call.cancel()
        self._due = time.monotonic() + self._patience / 4
