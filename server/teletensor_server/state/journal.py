"""Which ops are running, in memory that outlives the engine.

An aborting kernel runs no Python code, so each op is written down before it starts. The supervisor
reads this file's journal too, so it imports no TensorFlow.
"""

import hashlib
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.summary import printable

_OWNER_BYTES, _OP_BYTES, _SITE_BYTES = 96, 64, 352
_ROW_BYTES = _OWNER_BYTES + _OP_BYTES + _SITE_BYTES
_ROWS = 8192

IDLE = bytes(_OP_BYTES)


def _label(text: str, size: int) -> bytes:
    """Encodes the end of `text` as exactly `size` bytes."""
    return text.encode()[-size:].ljust(size, b"\0")


def _text(label: memoryview) -> str:
    return printable(bytes(label).rstrip(b"\0 ").decode(errors="replace"), _SITE_BYTES)


def op_label(op: str) -> bytes:
    """Encodes an op's name as it is written in a row of the journal."""
    return _label(op, _OP_BYTES)


def fingerprint(key: bytes) -> str:
    """Returns a name for a context's key that does not give the key away."""
    return hashlib.sha256(key).hexdigest()[:24]


class CallSite:
    """The line of a client's program that queued an op, with its label for the journal."""

    __slots__ = ("label", "message", "text")

    def __init__(self, site: pb.Site) -> None:
        # A copy, since the original would keep its whole batch in memory.
        self.message = pb.Site(file=site.file, line=site.line, function=site.function)
        self.text = f"{site.file}:{site.line} in {site.function}" if site.file else ""
        self.label = _label(self.text, _SITE_BYTES)


class RunningOp(NamedTuple):
    """An op that the journal shows as running."""

    fingerprint: str  # Of its context's key.
    owner: str
    op: str
    site: str

    def __str__(self) -> str:
        return f"{self.op}, queued at {self.site}" if self.site else self.op


def op_in(op: memoryview, site: memoryview) -> str:
    """Describes the op whose labels these are, or returns "" if there is none."""
    return str(RunningOp("", "", name, _text(site))) if (name := _text(op)) else ""


class Journal:
    """A table in shared memory, with a row for each thread that runs ops."""

    def __init__(self) -> None:
        self._memory = memoryview(mmap.mmap(-1, _ROWS * _ROW_BYTES))  # Shared across a fork.
        self._free = list(reversed(range(_ROWS)))

    def _row(self, index: int) -> memoryview:
        return self._memory[index * _ROW_BYTES : (index + 1) * _ROW_BYTES]

    @contextmanager
    def row(self, fingerprint: str, owner: str) -> Iterator[tuple[memoryview, memoryview]]:
        """Lends a thread a row, as the two places in which to write its op's and site's labels."""
        try:
            index = self._free.pop()
        except IndexError:  # Its ops go unrecorded.
            index = None
        row = memoryview(bytearray(_ROW_BYTES)) if index is None else self._row(index)
        row[:_OWNER_BYTES] = f"{fingerprint} {owner}".encode()[:_OWNER_BYTES].ljust(_OWNER_BYTES)
        try:
            yield row[_OWNER_BYTES:-_SITE_BYTES], row[-_SITE_BYTES:]
        finally:
            row[_OWNER_BYTES:-_SITE_BYTES] = IDLE
            if index is not None:
                self._free.append(index)

    def running(self) -> list[RunningOp]:
        """Reads the ops that are running, or that were when the engine died."""
        found = []
        for row in map(self._row, range(_ROWS)):
            if row[_OWNER_BYTES]:
                mark, _, owner = _text(row[:_OWNER_BYTES]).partition(" ")
                op, site = _text(row[_OWNER_BYTES:-_SITE_BYTES]), _text(row[-_SITE_BYTES:])
                found.append(RunningOp(mark, owner, op, site))
        return found


@dataclass(frozen=True)
class Death:
    """How an engine ended."""

    cause: str
    running: list[RunningOp]

    def told_to(self, key: bytes) -> str:
        """Explains the restart to the client with this key, naming only that client's own ops."""
        own = [str(each) for each in self.running if each.fingerprint == fingerprint(key)]
        during = f" while it ran this context's {' and '.join(own[:4])}" if own else ""
        return f"it has restarted, because its engine {self.cause}{during}"


@dataclass(frozen=True)
class Life:
    """What the supervisor tells an engine about itself and those before it."""

    incarnation: int
    journal: Journal
    restarts: int = 0
    deaths: dict[int, Death] = field(default_factory=dict)  # By incarnation.
