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

CACHES = ("simplecache", "filecache", "blockcache", "cached")
SFTP = ("sftp", "ssh")

_SCHEME = re.compile(r"([A-Za-z][\w+.-]+)://")


def is_uri(path: str) -> bool:
    if _SCHEME.match(path):
        return True
    if "::" not in path:
        return False
    import fsspec  # Here and below: it is slow to import.

    return path.partition("::")[0] in fsspec.available_protocols()


def schemes_of(uri: str) -> list[str]:
    """The scheme of each link of the chain, the outermost first."""
    *outer, last = uri.split("::")
    schemes = [link.partition("://")[0] for link in outer]
    return [*schemes, match[1] if (match := _SCHEME.match(last)) else "file"]


def plugin_for(scheme: str, shown: str) -> Any:
    """The class of a scheme's file system."""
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

    Attributes:
        system: The fsspec file system.
        path: The URI's path in it.
        keeps_files: Whether it has a cache that fsspec's settings give a lasting folder.
        turn: To hold while it is used, as several threads may have one reader.
    """

    def __init__(self, uri: str, shown: str) -> None:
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
            if "cache_storage" in fsspec.config.conf.get(scheme, {}):
                self.keeps_files = True
            elif scheme in CACHES:
                options[scheme]["cache_storage"] = str(self.scratch / scheme)
        self.system, path = fsspec.core.url_to_fs(uri, **options)
        self.path = str(path).rstrip("/")
        self.turn: AbstractContextManager[Any] = (
            nullcontext() if plugin_for(self.schemes[0], shown).async_impl else threading.RLock()
        )
        if self.schemes[-1] in SFTP:  # Its thread would keep it open for good.
            weakref.finalize(self, _innermost(self.system).client.close)

    @cached_property
    def scratch(self) -> Path:
        """A folder for local copies."""
        folder = tempfile.mkdtemp(prefix="teletensor-copies-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def _innermost(system: Any) -> Any:
    """The last file system of a chain. An archive reaches the next through `of`."""
    while inner := vars(vars(system).get("of", system)).get("fs"):
        system = inner
    return system
