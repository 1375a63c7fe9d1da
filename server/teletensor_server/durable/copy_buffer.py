"""Memory into which a snapshot copies values that keep changing.

An update of a value that a snapshot holds needs a copy in fresh memory, whose first touch costs
several times the copying. This memory is touched once, and the updates stay in place.
"""

import mmap

import numpy as np

from teletensor._wire.codec import Bytes
from teletensor_server.durable.disk import HEADER_BYTES
from teletensor_server.durable.file_io import DIRECT_ALIGNMENT
from teletensor_server.state.memory.quotas import Account, Charge, Pool

_GAP_SHARE = 128  # Of the size of the copies, which aligning them may leave between them.
_MOST_BYTES = 2 << 30  # Ops wait for the copying, which is wasted on values that stay as they are.


class CopyBuffer:
    """Holds one snapshot's copies at a time. The spiller's `keeping_memory` guards it."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self.free()

    def free(self) -> None:
        self._memory: Bytes = np.empty(0, np.uint8)
        self._charges: list[Charge] = []
        self.size = 0  # Of the part that has been touched. The rest takes no memory.
        self._used = 0

    def counts_in(self, pool: Pool) -> bool:
        return pool in self._account.pools(0)

    def has_room_for(self, size: int) -> bool:
        return self._used + DIRECT_ALIGNMENT + size <= self.size

    def grow(self, size: int) -> None:
        """Makes room for `size` bytes of copies, if that leaves as much free. It is slow."""
        wanted = min(size + size // _GAP_SHARE, _MOST_BYTES)
        if wanted <= self.size or 2 * wanted > self._account.room + self.size:
            return
        if wanted > self._memory.size:
            self.free()
            self._memory = np.empty(2 * wanted, np.uint8)
        self._charges.append(self._account.take(wanted - self.size, force=True))
        self._memory[self.size : wanted : mmap.PAGESIZE] = 0
        self.size = wanted

    def rewind(self) -> None:
        """Lets new copies take the place of the last."""
        self._used = 0

    def copy(self, memory: Bytes) -> Bytes:
        """Returns a copy, or `memory` itself if there is no room."""
        # Placed as it will be in its file, so that the disk can take it from here.
        address = self._memory.ctypes.data + self._used
        start = self._used + (HEADER_BYTES - address) % DIRECT_ALIGNMENT
        if (end := start + memory.size) > self.size:
            return memory
        self._memory[start:end], self._used = memory, end
        return self._memory[start:end]
