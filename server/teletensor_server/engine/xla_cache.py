"""Bounds the memory of the programs that XLA has compiled.

XLA keeps about 220 KiB for each function and set of shapes, in a cache that belongs to the device.
It never drops one, but the whole cache can be deleted, and what is still in use is then compiled
again. That is done whenever enough new programs have gathered. It has to wait while any compiled
call runs, and while compiling again would cost other contexts too much. Meanwhile a context that
has had its share runs its new functions without XLA.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

MAX_NEW = 128  # New programs that make the cache full.
_MAX_PROGRAMS = 1024  # With those that came back after a release.
SHARE = 16  # New programs that a context may add to a cache that is full.
_REMEMBERED = 4 * _MAX_PROGRAMS
# Releases are this many times as far apart as it takes to compile others' programs again.
_SPACING = 10


@dataclass(eq=False)
class Program:
    """One compiled program: a function, on one device, for one set of shapes."""

    owner: Hashable  # The context that had it compiled.
    callers: WeakSet[object] = field(default_factory=WeakSet)
    first_seconds: float | None = None
    compile_seconds: float = 0.0  # Known from its second run on.


class XlaCache:
    """Counts XLA's programs, and decides when to drop them all.

    Each compiled call goes between `enter` and `leave`. `release` deletes XLA's own cache.
    """

    def __init__(self, release: Callable[[], None]) -> None:
        self._release = release
        self._lock = threading.Lock()
        self._running = 0
        self._programs: dict[Hashable, Program] = {}
        self._added: Counter[Hashable] = Counter()  # By owner, since the last release.
        self._new = 0
        # Hashes of the keys of released programs. One that comes back is in use, and is not new.
        self._released: dict[int, None] = {}
        self._released_at = time.monotonic()
        self._due = False
        # With this flag TensorFlow compiles what it likes, at any time, so no moment is safe.
        self._may_release = "tf_xla_cpu_global_jit" not in os.environ.get("TF_XLA_FLAGS", "")

    def enter(self, owner: Hashable, caller: object, key: Hashable) -> Program | None:
        """Starts a compiled call, and returns the program that `key` stands for.

        If it returns None there is no room: run without XLA, and do not call `leave`.
        """
        with self._lock:
            program = self._programs.get(key) or self._admit(owner, key)
            if program is not None:
                program.callers.add(caller)
                self._running += 1
            return program

    @contextmanager
    def held(self) -> Iterator[None]:
        """Puts off any release, around work that may use XLA in ways that are not counted."""
        with self._lock:
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._release_if_due()

    def leave(self, program: Program, seconds: float) -> None:
        """Ends a compiled call that took `seconds`."""
        with self._lock:
            self._running -= 1
            if program.first_seconds is None:
                program.first_seconds = seconds
            else:
                program.compile_seconds = max(program.first_seconds - seconds, 0)
            self._release_if_due()

    @property
    def _full(self) -> bool:
        return self._may_release and (self._new >= MAX_NEW or len(self._programs) >= _MAX_PROGRAMS)

    def _admit(self, owner: Hashable, key: Hashable) -> Program | None:
        """Adds a program, unless the cache is full and `owner` has had its share."""
        if self._full:
            self._due = time.monotonic() - self._released_at >= _SPACING * self._cost_to_others()
            self._release_if_due()
        if self._full and self._added[owner] >= SHARE:
            return None
        self._added[owner] += 1
        if hash(key) not in self._released:
            self._new += 1
        program = self._programs[key] = Program(owner)
        return program

    def _cost_to_others(self) -> float:
        """Returns the seconds to compile again what is in use, less that of whoever added most."""
        ((busiest, _),) = self._added.most_common(1)
        programs = self._programs.values()
        return sum(p.compile_seconds for p in programs if p.owner != busiest and p.callers)

    def _release_if_due(self) -> None:
        if not self._due or self._running:
            return
        self._release()
        self._released |= dict.fromkeys(map(hash, self._programs))
        self._released = dict.fromkeys(list(self._released)[-_REMEMBERED:])
        self._programs.clear()
        self._added.clear()
        self._new, self._released_at, self._due = 0, time.monotonic(), False
