"""Claims a worker's state folder, and checks its format. The supervisor does this."""

import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from teletensor._wire.errors import FailedPreconditionError

_log = logging.getLogger(__name__)

FORMAT = 1
BLOCKS, CONTEXTS, SHARED, PROGRESS = "blocks", "contexts", "shared", "progress"
_FORMAT_FILE, _FORMAT_NAME = "format.json", "teletensor state"
_LOCK_SECONDS = 3.0  # A worker that has just been killed may take a moment to let go.


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Makes the folder if need be, and keeps other workers out until the block ends.

    Forks share the lock, so it lasts until the last engine has gone too.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            _lock(folder, descriptor)
            _check_contents(folder)
            if os.fstat(descriptor).st_uid != os.geteuid():
                raise _refusal(folder, "belongs to another user. Name a new folder inside it")
            os.fchmod(descriptor, 0o700)
            _check_format(folder)
            for name in (BLOCKS, CONTEXTS, SHARED):
                (folder / name).mkdir(0o700, exist_ok=True)
        except FileExistsError as error:
            raise _refusal(Path(error.filename), "is not a folder") from None
        except OSError as error:
            raise _refusal(folder, f"cannot be used: {str(error.strerror).lower()}") from None
        yield


def _refusal(folder: Path, why: str) -> FailedPreconditionError:
    return FailedPreconditionError(f"--state-dir: {folder} {why}")


def _lock(folder: Path, descriptor: int) -> None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.05)
    raise _refusal(folder, "is in use by another worker. Give each its own")


def _check_contents(folder: Path) -> None:
    """Refuses a folder of other files, since a worker deletes what it does not need."""
    names = set(os.listdir(folder)) - {"lost+found"}
    if not names or names >= {BLOCKS, CONTEXTS, SHARED}:
        return
    if _FORMAT_FILE in names:
        text = (folder / _FORMAT_FILE).read_bytes()
        # An empty one is left by a crash at the very first start.
        if _FORMAT_NAME.encode() in text or (not text and len(names) == 1):
            return
    raise _refusal(folder, f"has other files, such as {min(names)!r}. Name an empty folder")


def _check_format(folder: Path) -> None:
    file = folder / _FORMAT_FILE
    try:
        version = json.loads(file.read_bytes())["version"]
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        if (folder / BLOCKS).exists():  # Each snapshot has its version too.
            _log.warning("%s was missing or damaged, and has been written again", file)
        with open(file, "w", opener=private_file) as new:
            json.dump({"format": _FORMAT_NAME, "version": FORMAT}, new)
        return
    if version != FORMAT:
        raise _refusal(
            folder, f"has format version {version}, and this release reads {FORMAT}. Upgrade it"
        )


def private_file(path: str | Path, flags: int) -> int:
    """Opens a file, which only this user can read if it is new."""
    return os.open(path, flags, 0o600)


def flush_to_disk(path: Path) -> None:
    """Waits until a file, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
