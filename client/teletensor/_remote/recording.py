"""What the open profiles are told. With none open, a wait pays for one test of a list."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from teletensor._core.callers import program_frame

if TYPE_CHECKING:
    from teletensor._remote.waits import Waits

_T = TypeVar("_T")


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
    length, frame = time.time_ns() - start, program_frame(1)
    file, thread = frame.f_code.co_filename, threading.current_thread()
    if file != threading.__file__:  # Or it is one of our own threads, and nobody waited.
        for recorder in recorders[:]:
            recorder._stalled(Stall(kind, start, length, file, frame.f_lineno, thread.name))
