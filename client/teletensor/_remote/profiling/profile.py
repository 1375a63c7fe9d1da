"""`tt.profile`: what ran where, and what the program waited for."""

import contextlib
import os
import threading
import time
from typing import Self

from teletensor._remote.cluster.backend import open_backends, open_listeners
from teletensor._remote.link.ids import new_id
from teletensor._remote.link.link import Link
from teletensor._remote.link.stalls import Stall, stall_listeners
from teletensor._remote.link.waits import Waits, about_executor
from teletensor._remote.profiling import report
from teletensor._remote.profiling.report import OpRecord, WaitRecord
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import Error, FailedPreconditionError

_WORDS = 7  # For each op, in `Timings.words`.
_BLOCKED_SECONDS = 3.0  # How long leaving the block waits while nothing runs.

_lock = threading.Lock()  # Guards each link's list of profiles.


class Profile:
    """Records the ops that this process queues during a `with` block, and its waits.

    Leaving the block waits for those ops, unless they are blocked. `print` gives tables.
    """

    def __init__(self) -> None:
        self._joined: list[Waits] = []
        self._spent: dict[int, int] = {}  # Each lane's credit at the start, by its id.
        self._recoveries: dict[Link, object] = {}  # At the start. Another means a loss.
        self._timings: list[tuple[Link, pb.Timings]] = []
        self._stalls: list[Stall] = []
        self._ahead: dict[Link, int] = {}  # How far each worker's clock is ahead of ours.
        self._ids = range(0)
        self._start = self._end = 0
        self._complete = True

    def __enter__(self) -> Self:
        if self._start:
            raise FailedPreconditionError("a profile records one block: call tt.profile() again")
        self._start = time.time_ns()
        self._ids = range(new_id(), 1 << 63)
        stall_listeners.append(self._stalled)
        open_listeners.append(self._join)
        for backend in open_backends():
            self._join(backend.waits)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *rest: object) -> None:
        stall_listeners.remove(self._stalled)
        open_listeners.remove(self._join)
        self._ids = range(self._ids.start, new_id())
        try:
            if error_type is None or issubclass(error_type, Exception):  # Not after Ctrl-C.
                for waits in self._joined:
                    self._collect(waits)
        finally:
            self._end = time.time_ns()
            with _lock:
                for link in (link for waits in self._joined for link in waits.links):
                    others = [each for each in link.timing_listeners if each != self._timed]
                    link.set_timing_listeners(others)
            self._joined = []

    def _join(self, waits: Waits) -> None:
        """Has a context's workers time their ops."""
        with _lock:
            if waits not in self._joined:
                self._joined.append(waits)
                for link in waits.links:
                    self._recoveries[link] = link.recovery
                    self._spent |= {lane.id: lane.spent for lane in link.live_lanes()}
                    link.set_timing_listeners([*link.timing_listeners, self._timed])

    def _timed(self, link: Link, timings: pb.Timings) -> None:
        self._timings.append((link, timings))

    def _stalled(self, stall: Stall) -> None:
        self._stalls.append(stall)

    def _collect(self, waits: Waits) -> None:
        """Waits for the timings of the block's ops. Errors are for the program's waits to raise."""
        used = {
            id: link
            for link in waits.links
            # An executor that the program has let go of may still have ops queued.
            for id, spent in [
                *((each.id, each.spent) for each in link.live_lanes()),
                *link.freed_lanes,
            ]
            if spent > self._spent.get(id, 0)
        }
        busy = [
            about_executor(link, pb.FINISH, id) for id, link in used.items() if link.is_connected
        ]
        self._complete &= not any(
            link.recovery is not self._recoveries.get(link) or link.is_down
            for link in used.values()
        )
        complete, heard, since = False, len(self._timings), time.monotonic()
        with contextlib.suppress(Error):
            while busy and time.monotonic() - since < _BLOCKED_SECONDS:
                asked = time.monotonic()
                answers = waits.ask(busy)
                busy = [each for each, answer in zip(busy, answers, strict=True) if answer.blocked]
                if len(self._timings) != heard or time.monotonic() - asked > _BLOCKED_SECONDS:
                    heard, since = len(self._timings), time.monotonic()
                time.sleep(0.02 if busy else 0)
            complete = not busy
            for link in {link for link, _ in self._timings[:]}.intersection(waits.links):
                self._compare_clocks(waits, link)
        self._complete &= complete

    def _compare_clocks(self, waits: Waits, link: Link) -> None:
        """Notes how far a worker's clock is from ours, so that its times can be put on ours."""
        if link.is_connected:
            before = time.time_ns()
            # It has no such executor, and so answers at once.
            (answer,) = waits.ask([about_executor(link, pb.FINISH, new_id())])
            after = time.time_ns()
            # A clock that falls within the round trip may be right, and is left alone.
            if answer.clock and not before <= answer.clock <= after:
                self._ahead[link] = answer.clock - (before + after) // 2

    @property
    def ops(self) -> list[OpRecord]:
        """The ops that ran, in the order they were queued."""
        found = {}
        for link, timings in self._timings[:]:
            zero = self._start + self._ahead.get(link, 0)
            origins = [(o.op, o.device, o.site.file, o.site.line, o.how) for o in timings.origins]
            rows = zip(*[iter(timings.words)] * _WORDS, strict=True)
            for id, origin, start, length, waited, size, failed in rows:
                if id in self._ids:
                    name, device, file, line, how = origins[origin]
                    times = (start - zero) / 1e9, length / 1e9, waited / 1e9
                    found[id] = OpRecord(
                        name,
                        link.name,
                        device,
                        *times,
                        size,
                        file,
                        line,
                        timings.executor,
                        bool(failed),
                    )
                    found[id].how = how
        return [found[id] for id in sorted(found)]

    @property
    def op_names(self) -> list[str]:
        return [op.name for op in self.ops]

    @property
    def waits(self) -> list[WaitRecord]:
        """Each time that the program waited for a worker."""
        return [
            WaitRecord(kind, (start - self._start) / 1e9, length / 1e9, file, line, thread)
            for kind, start, length, file, line, thread in self._stalls[:]
        ]

    @property
    def seconds(self) -> float:
        """The length of the block."""
        return ((self._end or time.time_ns()) - self._start) / 1e9 if self._start else 0.0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace in Chrome's JSON format, which Perfetto opens."""
        report.save_trace(self.ops, self.waits, path)

    def __repr__(self) -> str:
        return report.tables(self.ops, self.waits, self.seconds, self._complete)


def profile() -> Profile:
    """A new `Profile`, for a `with` block."""
    return Profile()
