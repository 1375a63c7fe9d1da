"""Makes a worker's temporary folder, and removes those that killed workers left behind.

They may hold clients' files, so they must not stay.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_NEW, _IN_USE = "teletensor-new-", "teletensor-worker-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Gives a new temporary folder, and removes it afterwards.

    The folder is locked while this process or a fork of it lives. Any such folder of this user's
    that is not locked was left by a killed worker, and is removed first.
    """
    for left in Path(tempfile.gettempdir()).glob(f"{_IN_USE}*"):
        with suppress(OSError), _locked(left) as descriptor:
            if os.fstat(descriptor).st_uid == os.geteuid():
                shutil.rmtree(left)
    folder = Path(tempfile.mkdtemp(prefix=_NEW))
    try:
        with ExitStack() as stack:
            with suppress(OSError):  # Where folders have no locks, no other worker may touch it.
                stack.enter_context(_locked(folder))
                folder = folder.rename(folder.with_name(folder.name.replace(_NEW, _IN_USE, 1)))
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Holds a folder's lock, and gives its descriptor. It raises if the lock is taken."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)
