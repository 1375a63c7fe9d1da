"""Bounds on what one client can ask of a worker. Those that it checks too are in `_wire`."""

import contextlib
import os
from pathlib import Path

# Unfinished ops per executor: enough to fill a 100 ms link, and a few megabytes to hold.
CREDIT = 16_384
# Threads that share an executor can overshoot its credit, and so can a client after a restart.
MAX_QUEUED = 4 * CREDIT

MAX_HANDLES = 2_000_000
MAX_DEFINITIONS = 65_536
MAX_DEFINITION_BYTES = 256 << 20
MAX_REQUESTS = 1_000_000  # Unanswered, or answered and not yet sent.
MAX_CONSTANT_BYTES = 256 << 20  # What a tensor attr may expand to.
MAX_SHARED_VALUE_BYTES = 4 << 20  # A key's value, or the description of a nest.
# No more replies are made while this many bytes of them are unacknowledged.
REPLY_WINDOW_BYTES = 32 << 20

FINAL_SNAPSHOT_SECONDS = 15  # As a worker with a state folder stops. Its logs would do too.

MIN_SECRET_BYTES = 16
MAX_NAME = 1024  # Characters in a name or an address.


def default_max_memory() -> int:
    """Returns 80% of the memory that this process may have. The rest is for what is not counted."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    root = Path("/sys/fs/cgroup")
    files = [root / "memory.max", root / "memory/memory.limit_in_bytes"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for each in (group, *group.parents):
                if controllers == "":
                    files.append(root / each / "memory.max")
                elif "memory" in controllers.split(","):
                    files.append(root / "memory" / each / "memory.limit_in_bytes")
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(file.read_text()))
    return min(limits) * 4 // 5
