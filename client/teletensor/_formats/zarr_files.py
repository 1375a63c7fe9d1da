"""Reads Zarr stores of versions 2 and 3, and writes version 3, with the zarr library."""

import base64
import math
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import floordiv
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.dtype import VariableLengthBytes

from teletensor._formats.arrays import UNNAMED, ArrayFile, Budget, Entry, FillNamed, decoding
from teletensor._formats.conventions import Meaning, meaning_of, note_in
from teletensor._formats.conversions import as_texts, portable
from teletensor._formats.formats import damaged, zarr_marker
from teletensor._formats.hierarchies import MAX_DEPTH, UNFIT_FOR_ZARR, is_fit, placed
from teletensor._formats.locations import Location
from teletensor._formats.parts import Part, chunk_pieces, key_of
from teletensor._formats.tiles import Storage
from teletensor._formats.zarr_codecs import Expander, PlainChunks, unsafe_codec
from teletensor._formats.zarr_stores import LocationStore
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import Error, InvalidArgumentError, InvalidTypeError


class ZarrFile(ArrayFile):
    """A store, which is one array or a group. With `names`, it may list only those."""

    decodes_in_threads = True

    def __init__(self, location: Location, names: Collection[str] | None) -> None:
        super().__init__(location)
        if not (marker := zarr_marker(location)):
            raise location.replaced()
        self._marker = marker
        self._watch(marker)
        self._store = LocationStore(location)
        self._arrays: dict[str, tuple[Any, Meaning]] = {}
        with self._watching(), warnings.catch_warnings(action="ignore"):
            root = zarr.open(self._store, mode="r")
            if not isinstance(root, zarr.Group):
                self.is_single = True
                self._add_array(UNNAMED, root)
                return
            for name in names or ():
                if is_fit(name, UNFIT_FOR_ZARR):
                    self._add(root, name)
                    if marker := zarr_marker(self._store.at(name)):  # It may be rewritten alone.
                        self._watch(marker)
            if not names or not self.entries.keys() >= set(names):
                self._add_members(root)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Wraps a read, and raises if the store was replaced, as absent chunks read as zeros."""
        try:
            with self.location.reporting_only(), decoding(self.location):
                yield
        finally:
            if not self._marker.kind():  # A save is between its two renames.
                raise self.location.replaced()
            self._check_unchanged()

    def _add_members(self, group: Any) -> None:
        if group.path.count("/") >= MAX_DEPTH:
            raise damaged(self.location, f"its groups are over {MAX_DEPTH} deep")
        if (listed := group.metadata.consolidated_metadata) is not None:
            keys = list(listed.metadata)
        elif not (keys := self._store.at(group.path).names()):
            raise InvalidArgumentError(
                f"{self.location} cannot be listed. Give its arrays' names, or consolidate its "
                "metadata"
            )
        for key in keys:
            is_metadata = key == "zarr.json" or key.startswith(".")
            if not is_metadata and isinstance(member := self._add(group, key), zarr.Group):
                self._add_members(member)

    def _add(self, group: Any, key: str) -> Any:
        """Lists a member if it is an array, and returns it."""
        name = f"{group.path}/{key}".lstrip("/")
        try:
            member = group[key]
        except Error:
            raise
        except KeyError:
            if zarr_marker(self._store.at(name)):
                self._refuse(name, "?", None, "has metadata that zarr cannot read")
            return None
        except (ValueError, TypeError) as error:
            self._refuse(name, "?", None, f"has metadata that zarr cannot read: {error}")
            return None
        if isinstance(member, zarr.Array):
            self._add_array(note_in(member.attrs).get("name", name), member)
        return member

    def _add_array(self, name: str, array: Any) -> None:
        if unsafe := unsafe_codec(array):
            why = f"needs the codec {unsafe!r}, which is not used as it might run code"
            self._refuse(name, array.dtype, array.shape, why)
            return
        try:
            meaning = meaning_of(self._shown(name), array.dtype, _attributes(array))
        except InvalidTypeError:
            why = f"has dtype {array.dtype}, which TensorFlow lacks"
            self._refuse(name, array.dtype, array.shape, why)
            return
        self._arrays[name] = array, meaning
        self._list(name, array.shape, meaning)

    def _storage(self, name: str) -> Storage:
        array, _ = self._arrays[name]
        chunks = tuple(max(size, 1) for size in array.chunks)
        return Storage(chunks, scratch=2 * math.prod(chunks) * array.dtype.itemsize)

    @contextmanager
    def _reading(self, budget: Budget) -> Iterator[FillNamed]:
        readers = cache(lambda name: _ArrayReader(self._store, *self._arrays[name], budget))
        with self._watching():
            yield lambda name, part, out: readers(name).fill(part, out)


class _ArrayReader:
    """Reads parts of one array, for one budget."""

    def __init__(self, store: LocationStore, array: Any, meaning: Meaning, budget: Budget) -> None:
        self._store, self._decode = store, meaning.decode
        self._expander, self._plain = Expander(array, budget), PlainChunks.of(array)
        self._array = array if self._plain else self._expander.charging(array)

    def fill(self, part: Part, out: Array) -> None:
        if self._plain:
            values = np.empty(out.shape, self._array.dtype) if self._decode else out
            for corner, in_chunk, in_part, _ in chunk_pieces(part, self._array.chunks):
                chunk = self._plain_chunk(self._plain, corner)
                values[in_part] = self._array.fill_value if chunk is None else chunk[in_chunk]
        else:
            values = self._array[key_of(part)]
            values = np.asarray(values, object if isinstance(values, str | bytes) else None)
        if values is not out:
            out[...] = self._decode(values) if self._decode else values

    def _plain_chunk(self, plain: PlainChunks, corner: tuple[int, ...]) -> Array | None:
        """Reads a chunk in this thread. The library would pass every chunk through its one loop."""
        array = self._array
        key = array.metadata.encode_chunk_key(tuple(map(floordiv, corner, array.chunks)))
        data: Any = self._store.read(f"{array.path}/{key}".lstrip("/"))
        if data is None:
            return None
        if plain.compressor:
            data = self._expander.expand(plain.compressor, np.frombuffer(data, np.uint8))
        return np.frombuffer(data, plain.element).reshape(array.chunks, order=plain.order)


def _attributes(array: Any) -> dict[str, Any]:
    """Returns an array's attributes, with the `_FillValue` that xarray stores in its own ways."""
    attributes = dict(array.attrs)
    if array.metadata.zarr_format == 2:
        if "_ARRAY_DIMENSIONS" in attributes and array.fill_value is not None:
            attributes["_FillValue"] = array.fill_value
    elif array.dtype.kind == "f" and (mark := str(attributes.get("_FillValue"))).endswith("="):
        attributes["_FillValue"] = np.frombuffer(base64.b64decode(mark), "<f8")
    return attributes


def write(path: Path, entries: Mapping[str, Entry], arrays: Iterator[Array]) -> None:
    """Writes a group with the library's own chunks and compression, one array at a time."""
    root = zarr.open_group(path, mode="w-", zarr_format=3)
    for entry, (place, attributes) in zip(
        entries.values(), placed(entries, UNFIT_FOR_ZARR), strict=True
    ):
        values, element = next(arrays), portable(entry.dtype)
        stored: Any = element
        if entry.dtype is dtypes.string:
            texts = as_texts(values)
            stored, values = (VariableLengthBytes(), values) if texts is None else (str, texts)
        with warnings.catch_warnings(action="ignore"):  # That bytes are not yet in Zarr's standard.
            array = root.create_array(
                place,
                shape=entry.shape,
                dtype=stored,
                attributes=dict(attributes),
                config={"write_empty_chunks": True},  # Or -0.0 could count as the fill value.
            )
        array[...] = values.astype(element, copy=False)
        del values
