"""The store through which the zarr library reads a `Location`.

Each of a store's files is thus checked as any other path is, and a link cannot lead out of a
worker's data root.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterable
from typing import NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from teletensor._formats.locations import LocalLocation, Location
from teletensor._wire.errors import PermissionDeniedError

# A store's own metadata names its keys. These step out of a folder, the second in a URL.
_LEADS_OUT = re.compile(r"(^|/)\.\.(/|$)|\0|\\")
_LEADS_OUT_OF_URL = re.compile(r"\?|%2[eEfF]")


class LocationStore(Store):
    """A folder that can only be read."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, folder: Location) -> None:
        super().__init__(read_only=True)
        self._folder = folder

    def __eq__(self, other: object) -> bool:
        return self is other

    def __str__(self) -> str:
        return str(self._folder)

    def at(self, key: str) -> Location:
        is_local = isinstance(self._folder, LocalLocation)
        if _LEADS_OUT.search(key) or (not is_local and _LEADS_OUT_OF_URL.search(key)):
            raise PermissionDeniedError(f"{self._folder} names {key!r}, which could be outside it")
        return self._folder / key if key else self._folder

    def read(self, key: str, wanted: ByteRequest | None = None) -> bytes | None:
        """Returns a file or a part of it, or None if there is no such file."""
        file = self.at(key)
        try:
            if wanted is None:
                return file.read_bytes()
            with file.reporting(), file.open() as opened:
                if isinstance(wanted, RangeByteRequest):
                    opened.seek(wanted.start)
                    return opened.read(min(wanted.end, file.size()) - wanted.start)
                if isinstance(wanted, OffsetByteRequest):
                    opened.seek(wanted.offset)
                else:
                    opened.seek(max(opened.seek(0, os.SEEK_END) - wanted.suffix, 0))
                return opened.read()
        except FileNotFoundError:  # A chunk that has only the fill value is not written.
            return None

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self.read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, wanted) for key, wanted in key_ranges]

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self.at(key).kind) == "file"

    # The base class asks for these, and calls none of them on a store that lacks their support.

    async def set(self, key: str, value: Buffer) -> NoReturn:
        raise NotImplementedError

    async def delete(self, key: str) -> NoReturn:
        raise NotImplementedError

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        raise NotImplementedError

    def list(self) -> AsyncIterator[str]:
        raise NotImplementedError
