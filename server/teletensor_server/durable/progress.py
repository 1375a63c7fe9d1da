"""How far each executor has got, in a mapped file that outlives the worker.

The log has what came in, and not what has run. This tells the next engine which ops it is only
repeating, and which were running when this one died. A store here costs next to nothing.
"""

import mmap
import os
from collections import deque
from pathlib import Path
from typing import NamedTuple

from teletensor_server.durable.disk import Disk
from teletensor_server.durable.folder import PROGRESS, private_file

_ROWS, _WORDS = 4096, 4
_BYTES = 8 * _WORDS * _ROWS
# The words of a row. The first row has the worker's own.
_CONTEXT, _EXECUTOR, FINISHED, RUNNING = range(_WORDS)
_LAST_NUMBER, _IS_STOPPING, _RESTORING, _ = range(_WORDS)
_MOST_CONTEXTS = 1 << 40  # A higher number comes from a damaged file.


class Place(NamedTuple):
    """Names an executor."""

    context: int  # As `mark_of` gives it.
    executor: int


def mark_of(fingerprint: str) -> int:
    """Shortens a context's fingerprint to a word."""
    return int(fingerprint[:15], 16) + 1


def place_of_shared(folder: Path) -> Place:
    """Names the row of what a user shares, whose `FINISHED` is how far its log has been written."""
    return Place(mark_of(folder.name), 0)


def place_of_clock(folder: Path) -> Place:
    """Names its second row, whose `FINISHED` is its clock in milliseconds."""
    return Place(mark_of(folder.name), 1)


class ProgressTable:
    """Has a row for each executor, with the ids of its last finished op and its running one."""

    def __init__(self, disk: Disk) -> None:
        try:
            with open(disk.folder / PROGRESS, "a+b", opener=private_file) as file:
                # Real bytes, since a store into a hole would kill the process if the disk is full.
                file.write(bytes(max(_BYTES - file.seek(0, os.SEEK_END), 0)))
                file.flush()
                memory = mmap.mmap(file.fileno(), _BYTES)
            disk.count(_BYTES)
        except OSError:  # The logs will have no room either, and say so.
            memory = mmap.mmap(-1, _BYTES)
        words = memoryview(memory).cast("Q")
        self._own, *rows = (words[n : n + _WORDS] for n in range(0, len(words), _WORDS))
        self._rows = {Place(row[_CONTEXT], row[_EXECUTOR]): row for row in rows if row[_CONTEXT]}
        self._free = deque(row for row in rows if not row[_CONTEXT])
        was_stopped = self._own[_IS_STOPPING]
        # What the last engine was doing when it died.
        self.interrupted = {
            place: row[RUNNING]
            for place, row in self._rows.items()
            if row[RUNNING] not in (0, row[FINISHED]) and not was_stopped
        }
        self.interrupted_restore = self._own[_RESTORING]
        self._own[_RESTORING] = 0

    def row(self, place: Place) -> memoryview:
        """Returns an executor's row, with what an earlier engine left in it."""
        if place not in self._rows:
            try:
                row = self._free.pop()
            except IndexError:  # Its progress goes unrecorded.
                return memoryview(bytearray(8 * _WORDS)).cast("Q")
            row[FINISHED] = row[RUNNING] = 0
            row[_CONTEXT], row[_EXECUTOR] = place
            self._rows[place] = row
        return self._rows[place]

    def places(self) -> list[Place]:
        return list(self._rows)

    def release(self, place: Place) -> None:
        """Takes back the row of an executor that will never run again, even in a replay."""
        if (row := self._rows.pop(place, None)) is not None:
            row[_CONTEXT] = 0
            self._free.appendleft(row)

    def forget_interruptions(self) -> None:
        """Clears what `interrupted` was read from, once the logs have it."""
        for row in self._rows.values():
            row[RUNNING] = 0
        self._own[_IS_STOPPING] = 0

    def note_restoring(self, context: int) -> None:
        """Notes which context is being read in, or 0 for none."""
        self._own[_RESTORING] = context

    def note_stopping(self) -> None:
        """Notes that no op is to blame for the end of this engine."""
        self._own[_IS_STOPPING] = 1

    @property
    def last_number(self) -> int:
        """The highest number that a context has had. A ticket must never find another by it."""
        return self._own[_LAST_NUMBER] % _MOST_CONTEXTS

    @last_number.setter
    def last_number(self, number: int) -> None:
        self._own[_LAST_NUMBER] = number
