"""A progress bar for a long transfer."""

import contextlib
import sys
import threading
import time
from typing import Any, Self

_DELAY_SECONDS = 0.5
_terminal = threading.Lock()  # One bar at a time.


class ProgressBar:
    """A bar that appears only on a terminal, and only once the transfer has proved slow."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._due = time.monotonic() + _DELAY_SECONDS
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar is not None:
            try:
                self._bar.stop()
            finally:
                _terminal.release()

    def show(self, done: int) -> None:
        if self._bar is None and time.monotonic() >= self._due:
            self._due = float("inf")
            if _on_terminal() and _terminal.acquire(blocking=False):
                self._start(done)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done)

    def _start(self, done: int) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar.add_task(self._label, total=self._total, completed=done)
        with contextlib.suppress(Exception):  # The program may have a live display of its own.
            self._bar.start()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):
        return False
