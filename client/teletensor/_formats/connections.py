"""Opening the fsspec file system that a URI names, which may be a chain such as `zip://a::s3://b`."""

import re
import shutil
import tempfile
import threading
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from teletensor._wire.errors import InvalidArgumentError, MissingExtraError

FILE_CACHES = ("simplecache", "filecache")
BLOCK_CACHES = ("blockcache", "cached")
CACHES = (*FILE_CACHES, *BLOCK_CACHES)
SFTP = ("sftp", "ssh")

# fsspec's block cache fails on the files of these.
_NO_BLOCKS = {"file", "local", "memory", "zip", "tar", *SFTP, *CACHES}

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")


def is_uri(path: str) -> bool:
    """Whether `path` is for fsspec: it has a scheme, or starts a chain."""
    if _SCHEME.match(path):
        return True
    if "::" not in path:
        return False
    import fsspec  # Here and below: it is slow to import.

    return path.partition("::")[0] in fsspec.available_protocols()


def schemes_of(uri: str) -> list[str]:
    """Returns the scheme of each link of the chain, the outermost first."""
    *outer, last = uri.split("::")
    schemes = [link.partition("://")[0] for link in outer]
    return [*schemes, match[1] if (match := _SCHEME.match(last)) else "file"]


def without_idle_caches(uri: str) -> str:
    """Leaves out each block cache that would not outlast its connection, or cannot work."""
    links, schemes = uri.split("::"), schemes_of(uri)
    for index in reversed(range(len(links) - 1)):
        scheme, behind = schemes[index : index + 2]
        if scheme in BLOCK_CACHES and (behind in _NO_BLOCKS or not _is_lasting(scheme)):
            del links[index], schemes[index]
    return "::".join(links)


def _is_lasting(cache: str) -> bool:
    """Whether fsspec's settings give this cache a folder, so that it outlasts a connection."""
    import fsspec

    return "cache_storage" in fsspec.config.conf.get(cache, {})


def plugin_for(scheme: str, shown: str) -> Any:
    """Returns the class of a scheme's file system. `shown` names the path in errors."""
    import fsspec

    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise MissingExtraError(f"{shown} needs a plugin for fsspec: {error}") from None
    except ValueError as error:
        raise InvalidArgumentError(f"{shown}: {error}") from None


class Connection:
    """A file system for one load, save or reader. It is closed with its last reference.

    One that lasted longer would serve old listings and cached files, and stay broken once its
    server had hung up. Nor can threads share an SFTP or FTP session.

    With `download`, the file that the chain ends in is read from a temporary copy.

    Attributes:
        system: The fsspec file system.
        direct: The same, less a block cache, which could describe a file only from a listing.
        path: The URI's path in it.
        keeps_files: Whether it has a cache that fsspec's settings give a lasting folder.
        lock: To hold while it is used, as several threads may have one reader.
    """

    def __init__(self, uri: str, shown: str, *, download: bool = False) -> None:
        import fsspec

        self.schemes = schemes_of(uri)
        self.keeps_files = False
        options: dict[str, dict[str, Any]] = {}
        for scheme in self.schemes:
            # Asynchronous plugins, such as S3's, pool their own connections and are slow to start.
            shared = plugin_for(scheme, shown).async_impl
            options[scheme] = (
                {"use_listings_cache": False} if shared else {"skip_instance_cache": True}
            )
            if _is_lasting(scheme):
                self.keeps_files = True
            elif scheme in CACHES:
                options[scheme]["cache_storage"] = str(self.scratch / scheme)
        if download:
            outer, _, last = uri.rpartition("::")
            uri = f"{outer}::simplecache::{last}"
            storage = str(self.scratch / "download")
            options["simplecache"] = {"skip_instance_cache": True, "cache_storage": storage}
        self.system, path = fsspec.core.url_to_fs(uri, **options)
        self.direct = self.system.fs if self.schemes[0] in BLOCK_CACHES else self.system
        self.path = str(path).rstrip("/")
        self.lock: AbstractContextManager[Any] = (
            nullcontext() if plugin_for(self.schemes[0], shown).async_impl else threading.RLock()
        )
        if self.schemes[-1] in SFTP:  # Its thread would keep it open for good.
            weakref.finalize(self, _innermost(self.system).client.close)

    @cached_property
    def scratch(self) -> Path:
        """A folder for local copies, which is removed with the connection."""
        folder = tempfile.mkdtemp(prefix="teletensor-copies-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def _innermost(system: Any) -> Any:
    """Returns the last file system of a chain. An archive reaches the next through `of`."""
    while inner := vars(vars(system).get("of", system)).get("fs"):
        system = inner
    return system
