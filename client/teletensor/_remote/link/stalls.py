"""Tells open profiles of each wait that held up the program. With none, that costs one test."""

import os
import site
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple, TypeVar

from teletensor._core.callers import is_library_file, program_frame

_T = TypeVar("_T")
_PYTHON_FOLDER = os.path.dirname(os.__file__) + os.sep


class Stall(NamedTuple):
    """One wait, and the program's line that made it."""

    kind: str
    start: int  # Nanoseconds since 1970.
    length: int
    file: str
    line: int
    thread: str


stall_listeners: list[Callable[[Stall], None]] = []


def recorded(kind: str | None, wait: Callable[[], _T]) -> _T:
    """Calls `wait`, which holds up the program, and tells the open profiles how long it took."""
    if not (stall_listeners and kind):
        return wait()
    start = time.time_ns()
    try:
        return wait()
    finally:
        _tell(kind, start)


def _is_installed(file: str) -> bool:
    return is_library_file[file] or file.startswith((_PYTHON_FOLDER, *site.getsitepackages()))


def _tell(kind: str, start: int) -> None:
    length, thread = time.time_ns() - start, threading.current_thread().name
    if thread.startswith("teletensor-"):  # One of ours, for which nobody waited.
        return
    nearest = program_frame(1)
    frame: FrameType | None = nearest
    # A library that reads a tensor makes the line that called it wait.
    while frame is not None and _is_installed(frame.f_code.co_filename):
        frame = frame.f_back
    frame = frame or nearest
    for listener in stall_listeners[:]:
        listener(Stall(kind, start, length, frame.f_code.co_filename, frame.f_lineno, thread))
