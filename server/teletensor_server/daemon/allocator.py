"""Makes glibc's allocator give freed memory back to the system, from all of its arenas.

Threads allocate from several arenas. `malloc_trim` releases the gaps in all of them, but the free
end, or *top*, of only the main one. Another's top is cut only when a large block of that arena is
freed while the top exceeds the trim threshold, which grows to 64 MiB. So each arena would keep
about as much as its threads had last needed.

This module therefore keeps one small block, an *anchor*, in each arena. `realloc` works in a
block's own arena, so growing an anchor and shrinking it again frees a large block there.
"""

import ctypes
import mmap
import os
import platform
import sys
import threading

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # From malloc.h.
# Once either is set, glibc stops raising them by itself. These are the most that it raises them to.
# With less, an op on arrays of a few MiB would fault in fresh pages each time.
_MMAP_BYTES, _TRIM_BYTES = 32 << 20, 64 << 20
_MIN_ARENAS, _MAX_ARENAS = 8, 64  # Between these, there is one for each core.
_MADV_NOHUGEPAGE = 15
_ANCHOR_BYTES = 2048  # A thread's cache of smaller blocks may hold some from other arenas.
_GROWN_BYTES = 96 << 10  # Freeing less than 64 KiB never trims.


class Allocator:
    """Sets glibc's allocator up, and trims it. With another C library it does nothing.

    Make it before any other thread starts, so that it reaches every arena.
    """

    def __init__(self) -> None:
        has_glibc = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
        self._libc = libc = ctypes.CDLL(None) if has_glibc else None
        self._anchors: list[int] = []
        if libc is None:
            return
        libc.realloc.argtypes = ctypes.c_void_p, ctypes.c_size_t
        libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        libc.sbrk.argtypes = (ctypes.c_ssize_t,)
        libc.realloc.restype = libc.sbrk.restype = ctypes.c_void_p
        self._heap_start: int = libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE
        if _is_tuned():
            return
        count = min(max(len(os.sched_getaffinity(0)), _MIN_ARENAS), _MAX_ARENAS)
        libc.mallopt(_M_ARENA_MAX, count + 1)  # The main thread has its own.
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        self._anchors = _make_anchors(libc, count)

    def trim(self) -> None:
        """Returns all free pages to the system. One thread may call it at a time."""
        if (libc := self._libc) is None:
            return
        if self._anchors:
            libc.mallopt(_M_TRIM_THRESHOLD, 0)
            for size in (_GROWN_BYTES, _ANCHOR_BYTES):
                self._anchors = [libc.realloc(each, size) or each for each in self._anchors]
            libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        libc.malloc_trim(0)
        # Within seconds the kernel would fill the main heap's gaps again, to make huge pages. Those
        # that exist stay, and glibc and NumPy ask for more for new heap and for large arrays.
        libc.madvise(self._heap_start, max(libc.sbrk(0) - self._heap_start, 0), _MADV_NOHUGEPAGE)


def _is_tuned() -> bool:
    """Says whether the operator has set any of the limits that `Allocator` would."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    variables = {name.rstrip("_").lower() for name in os.environ}  # Such as MALLOC_ARENA_MAX.
    return any(
        f"glibc.malloc.{name}" in tunables or f"malloc_{name}" in variables
        for name in ("arena_max", "mmap_threshold", "trim_threshold")
    )


def _make_anchors(libc: ctypes.CDLL, count: int) -> list[int]:
    """Returns a block from each of `count` arenas. Threads that live at once get one each."""
    anchors: list[int] = []
    all_started = threading.Event()

    def allocate() -> None:
        anchors.append(libc.realloc(None, _ANCHOR_BYTES))
        all_started.wait()

    threads = [threading.Thread(target=allocate) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
    finally:
        all_started.set()
    for thread in threads:
        thread.join()
    return anchors
