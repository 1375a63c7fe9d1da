"""Keeps large blocks of memory, to reuse for the next tensor of the same size.

The first touch of fresh memory is a fifth of a transfer's cost.
"""

import sys
import threading
import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from teletensor._wire import codec

_MAX_BYTES = 1 << 30
_SHARE = 8  # Of the tightest memory limit.
_KEEP_SECONDS = 10.0


@dataclass(eq=False)
class _Block:
    memory: codec.Bytes
    used_at: float

    @property
    def free(self) -> bool:
        """Whether nothing uses it. Every view, TensorFlow's too, refers to `memory`."""
        return sys.getrefcount(self.memory) == 2


class BufferPool:
    """Hands out blocks for incoming tensors and large results. A worker has one for all."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._sizes: deque[int] = deque(maxlen=8)  # Only a size that comes again is worth keeping.
        self._lock = threading.Lock()

    def take(self, size: int, limit: int) -> codec.Bytes:
        """Returns `size` aligned bytes, with whatever they last held.

        `limit` is the caller's tightest memory limit, or 0 for none. The pool keeps only a share of
        it.
        """
        padded, budget = size + codec.ALIGNMENT, min(limit // _SHARE or _MAX_BYTES, _MAX_BYTES)
        with self._lock:
            block = next((b for b in self._blocks if b.memory.size == padded and b.free), None)
            if block is None:
                block = _Block(np.empty(padded, np.uint8), 0)
                if size in self._sizes and padded <= budget:
                    self._blocks.append(block)
                    while sum(each.memory.size for each in self._blocks) > budget:
                        del self._blocks[0]
                self._sizes.append(size)
            block.used_at = time.monotonic()
            start = -block.memory.ctypes.data % codec.ALIGNMENT
            return block.memory[start : start + size]

    def expire(self, now: float) -> None:
        """Lets go of what was last taken a while ago. A tensor that still uses it keeps it."""
        with self._lock:
            self._blocks = [each for each in self._blocks if now < each.used_at + _KEEP_SECONDS]

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()
            self._sizes.clear()
