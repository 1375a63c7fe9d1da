"""What a worker has been doing, for its metrics and its status page."""

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Chunk
from teletensor._wire.errors import error_class
from teletensor._wire.summary import cut

ROUTES = ("link_in", "link_out", "upload", "download", "peer_in", "peer_out")
HISTORY_SECONDS = 120
_RATE_SECONDS = 3
_MAX_ERRORS = 20


class Runner(Protocol):
    """Something that runs ops and keeps its own count of them, such as an executor."""

    ops_counted: int

    @property
    def ops_run(self) -> int: ...


class RecentError(NamedTuple):
    """An op's failure, as the status page lists it."""

    time: float
    context: int
    user: str
    kind: str
    op: str
    message: str
    site: str


class Rate:
    """Keeps a running count and its last values a second apart, to tell how fast it grows."""

    def __init__(self, seconds: int) -> None:
        self.total = 0
        self._samples: deque[tuple[float, int]] = deque([(time.monotonic(), 0)], seconds + 1)

    def sample(self, now: float) -> None:
        self._samples.append((now, self.total))

    @property
    def history(self) -> list[float]:
        """The rate between each two samples, oldest first."""
        samples = list(self._samples)
        return [(n - m) / (t - s or 1) for (s, m), (t, n) in itertools.pairwise(samples)]

    @property
    def per_second(self) -> float:
        """The mean rate over the last few seconds."""
        samples = list(self._samples)[-_RATE_SECONDS - 1 :]
        (start, first), (end, last) = samples[0], samples[-1]
        return (last - first) / (end - start or 1)


@dataclass(eq=False)  # An executor's next thread may start before its last has ended.
class _Watch:
    runner: Runner
    rate: Rate


class Activity:
    """Counts a worker's ops, bytes, events and errors, over all of its contexts."""

    def __init__(self) -> None:
        self.ops = Rate(HISTORY_SECONDS)
        self.failures: Counter[str] = Counter()  # By gRPC status name.
        self.bytes: Counter[str] = Counter()  # By route.
        self.events: Counter[str] = Counter()
        self._errors: dict[str, deque[RecentError]] = {}  # So that one user cannot bury another's.
        # Executors keep their own counts, so that an op costs nothing more.
        self._watches: set[_Watch] = set()
        self._lock = threading.Lock()

    @contextmanager
    def watching(self, runner: Runner, rate: Rate) -> Iterator[None]:
        """Adds the runner's ops to `rate`, and to the worker's total, until the block ends."""
        entry = _Watch(runner, rate)
        with self._lock:
            self._watches.add(entry)
        try:
            yield
        finally:
            with self._lock:
                self._gather(entry)
                self._watches.remove(entry)

    def gather(self) -> None:
        """Brings the totals up to date with the ops that runners have finished."""
        with self._lock:
            for entry in self._watches:
                self._gather(entry)

    def _gather(self, entry: _Watch) -> None:
        new = max(entry.runner.ops_run - entry.runner.ops_counted, 0)
        entry.runner.ops_counted += new
        entry.rate.total += new
        self.ops.total += new

    def counted(self, route: str, stream: Iterator[Chunk]) -> Iterator[Chunk]:
        """Passes the chunks of `stream` on, and counts their bytes under `route`."""
        for chunk in stream:
            self.bytes[route] += len(chunk)
            yield chunk

    def op_failed(self, context: int, user: str, error: pb.Error) -> None:
        """Counts an op's failure, and keeps it among its user's recent errors."""
        kind, site = error_class(error.code), error.site
        place = f"{site.file[-200:]}:{site.line}" if site.file else ""
        texts = cut(error.op, 80), cut(error.message, 500), place
        with self._lock:
            self.failures[kind.code.name] += 1
            recent = self._errors.setdefault(user, deque(maxlen=_MAX_ERRORS))
            recent.append(RecentError(time.time(), context, user, kind.__name__, *texts))

    def recent_errors(self) -> list[RecentError]:
        """Returns all users' recent errors, the newest first."""
        with self._lock:
            return sorted(
                (each for recent in self._errors.values() for each in recent), reverse=True
            )
