"""What the open profiles are told. With none open, a wait pays for one test of a list."""

import os
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

import numpy

from teletensor._core.callers import PACKAGE_FOLDER, program_frame

if TYPE_CHECKING:
    from teletensor._remote.link.waits import Waits

_T = TypeVar("_T")
_LIBRARIES = (
    PACKAGE_FOLDER,
    *(os.path.dirname(each) + os.sep for each in (os.__file__, os.path.dirname(numpy.__file__))),
)


class Stall(NamedTuple):
    kind: str
    start: int  # Nanoseconds since 1970.
    length: int
    file: str
    line: int
    thread: str


class Recorder(Protocol):
    def _stalled(self, stall: Stall) -> None: ...

    def _join(self, waits: "Waits") -> None: ...


recorders: list[Recorder] = []


def recorded(kind: str | None, wait: Callable[[], _T]) -> _T:
    """Calls `wait`, which holds up the program, and tells the open profiles how long it took."""
    if not (recorders and kind):
        return wait()
    start = time.time_ns()
    try:
        return wait()
    finally:
        _tell(kind, start)


def _tell(kind: str, start: int) -> None:
    length, thread = time.time_ns() - start, threading.current_thread().name
    if thread.startswith("teletensor-"):  # One of ours, for which nobody waited.
        return
    nearest = program_frame(1)
    frame: FrameType | None = nearest
    # A library that reads a tensor makes the line that called it wait.
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    frame = frame or nearest
    for recorder in recorders[:]:
        recorder._stalled(
            Stall(kind, start, length, frame.f_code.co_filename, frame.f_lineno, thread)
        )
