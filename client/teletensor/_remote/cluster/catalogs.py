"""Op catalogs by their hash, kept in memory and in the user's cache folder."""

import contextlib
import hashlib
import os
from pathlib import Path

from teletensor._core.opdefs import Catalog

_MAX_OFFERED = 4

_catalogs: dict[str, Catalog] = {}


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "teletensor"


def known_hashes() -> list[str]:
    """The hashes of the catalogs that workers need not send.

    The cache is only a saving, so a file that is unreadable or damaged is passed over.
    """
    with contextlib.suppress(OSError, RuntimeError):
        paths = sorted(_folder().glob("ops-*.pb"), key=lambda path: path.stat().st_mtime)
        for path in paths[-_MAX_OFFERED:]:
            digest = path.stem.removeprefix("ops-")
            if digest not in _catalogs:
                serialized = path.read_bytes()
                if hashlib.sha256(serialized).hexdigest() == digest:
                    _catalogs[digest] = Catalog(serialized)
    return list(_catalogs)


def find_or_add(digest: str, serialized: bytes) -> Catalog:
    """The catalog with this hash. A new one is made of `serialized`, and cached."""
    if digest not in _catalogs:
        digest = hashlib.sha256(serialized).hexdigest()  # A worker's word is no file name.
        _catalogs[digest] = Catalog(serialized)
        with contextlib.suppress(OSError, RuntimeError):
            _folder().mkdir(parents=True, exist_ok=True)
            (_folder() / f"ops-{digest}.pb").write_bytes(serialized)
    return _catalogs[digest]
