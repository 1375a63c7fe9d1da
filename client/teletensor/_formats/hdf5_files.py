"""Reads and writes HDF5 with h5py. A NetCDF-4 file is one of those.

An HDF5 file can name other files, which the library would open wherever they are. So only hard
links are ever followed, and a dataset whose data is elsewhere is refused before it is touched.
"""

import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from teletensor._formats.arrays import ArrayFile, Budget, Entry, FillNamed, decoding, fill_part
from teletensor._formats.conventions import ATTRIBUTES, Meaning, meaning_of, note_in
from teletensor._formats.conversions import as_texts, portable
from teletensor._formats.hdf5_chunks import DeflatedChunks, has_plain_elements
from teletensor._formats.hierarchies import UNFIT_FOR_HDF5, placed
from teletensor._formats.locations import Location
from teletensor._formats.parts import Part, key_of
from teletensor._formats.tiles import Storage
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidTypeError

_MAX_RANK = 32
_ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NOT_A_COORDINATE = "_nc4_non_coord_"  # NetCDF's prefix for a variable with a dimension's name.
_ELSEWHERE = "which is not followed, as it could lead anywhere. Load the file that has the data"


class _Dataset(NamedTuple):
    path: bytes
    meaning: Meaning
    storage: Storage
    start: int | None  # In the file, if it can be read from there with no help from the library.


class Hdf5File(ArrayFile):
    """An HDF5 or NetCDF-4 file. Each dataset is named by its path."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._watch(location)
        self._datasets: dict[str, _Dataset] = {}
        self.decodes_in_threads = location.local_path() is not None  # A URI has one connection.
        with self._root() as root:
            links: dict[bytes, int] = {}
            root.id.links.visit(lambda path, about: links.update({path: about.type}), info=True)
            for path, kind in links.items():
                self._add_link(root, path, kind, links)

    @contextmanager
    def _root(self) -> Iterator[Any]:
        with ExitStack() as stack:
            stack.enter_context(self.location.reporting())
            source = self.location.local_path() or stack.enter_context(self.location.open())
            try:
                with decoding(self.location):
                    # With no lock, a file can be read on any file system, and stops no writer.
                    root = stack.enter_context(h5py.File(source, "r", locking=False))
            finally:
                self._check_unchanged()
            with decoding(self.location):
                yield root

    def _add_link(self, root: Any, path: bytes, kind: int, links: Mapping[bytes, int]) -> None:
        name = path.decode(errors="replace").replace(_NOT_A_COORDINATE, "")
        if kind == h5py.h5l.TYPE_SOFT:
            target = posixpath.join(b"/", posixpath.dirname(path), root.id.links.get_val(path))
            path = posixpath.normpath(target).lstrip(b"/")
            kind = links.get(path, kind)
        if kind == h5py.h5l.TYPE_SOFT:
            self._refuse(name, "?", None, "is a link, which does not lead straight to a dataset")
        elif kind != h5py.h5l.TYPE_HARD:
            self._refuse(name, "?", None, f"is an external link, {_ELSEWHERE}")
        elif isinstance(found := h5py.h5o.open(root.id, path), h5py.h5d.DatasetID):
            self._add_dataset(name, path, found)

    def _add_dataset(self, name: str, path: bytes, found: Any) -> None:
        if why := _why_not_read(found.get_create_plist()):
            self._refuse(name, "?", None, why)
            return
        dataset = h5py.Dataset(found, readonly=True)
        given = set(dataset.attrs)
        if "NAME" in given and np.bytes_(dataset.attrs["NAME"]).startswith(_ONLY_A_DIMENSION):
            return
        attributes = {key: dataset.attrs[key] for key in ATTRIBUTES if key in given}
        name, shape = note_in(attributes).get("name", name), dataset.shape
        if shape is None:
            self._refuse(name, "?", None, "is a null dataset, which has no elements and no shape")
            return
        try:
            meaning = meaning_of(self._shown(name), _element(dataset), attributes)
        except TypeError:
            self._refuse(name, dataset.dtype, shape, f"has {_described(dataset.dtype)}")
            return
        storage = Storage.plain(shape, dataset.dtype.itemsize)
        if dataset.chunks:
            chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
            storage = Storage(dataset.chunks, scratch=3 * chunk_bytes)
        is_direct = meaning.decode is None and dataset.dtype == meaning.dtype.dtype
        is_in_a_row = (
            is_direct
            and self.decodes_in_threads
            and dataset.id.get_storage_size()
            and has_plain_elements(dataset)
        )
        start = dataset.id.get_offset() if is_in_a_row else None
        # Chunks are read in small tiles, so that threads can share them.
        storage = storage._replace(is_direct=is_direct and not DeflatedChunks.of(dataset))
        self._datasets[name] = _Dataset(path, meaning, storage, start)
        self._list(name, shape, meaning)

    def _storage(self, name: str) -> Storage:
        return self._datasets[name].storage

    @contextmanager
    def _reading(self, budget: Budget) -> Iterator[FillNamed]:
        with self._root() as root:

            @lru_cache(maxsize=4)
            def opened(name: str) -> tuple[Any, DeflatedChunks | None]:
                dataset = root[self._datasets[name].path]
                return dataset, DeflatedChunks.of(dataset)

            yield lambda name, part, out: self._fill(*opened(name), name, part, out)

    def _fill(
        self, dataset: Any, chunks: DeflatedChunks | None, name: str, part: Part, out: Array
    ) -> None:
        _, meaning, storage, start = self._datasets[name]
        if start is not None:  # The library would let only one thread read.
            with self._opened() as file:
                fill_part(self.location, file, start, self.entries[name].shape, part, out)
            return
        if chunks:
            stored = np.empty(out.shape, dataset.dtype) if meaning.decode else out
            chunks.fill(part, stored)
            if meaning.decode:
                out[...] = meaning.decode(stored)
            return
        if storage.is_direct and out.flags.c_contiguous:
            dataset.read_direct(out, key_of(part))
            return
        if h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and not part:
            out[...] = bytes(dataset[()])  # h5py gives one sequence as it would an array.
            return
        values = dataset[key_of(part)]
        out[...] = meaning.decode(values) if meaning.decode else values


def _why_not_read(settings: Any) -> str | None:
    """Says why a dataset with these creation settings is not read, or returns None if it is."""
    if settings.get_layout() == h5py.h5d.VIRTUAL:
        return f"is a virtual dataset, {_ELSEWHERE}"
    if settings.get_external_count():
        return f"has external storage, {_ELSEWHERE}"
    for number in range(settings.get_nfilters()):
        code, _, _, name = settings.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            return (
                f"needs HDF5's filter {code} ({name.decode(errors='replace')[:40]}), which is not "
                "installed. Set HDF5_PLUGIN_PATH to a folder that has it"
            )
    return None


def _element(dataset: Any) -> np.dtype[Any]:
    """Returns a dataset's dtype, and raises `TypeError` if it has objects that are not strings."""
    stored: np.dtype[Any] = dataset.dtype
    holds = h5py.check_vlen_dtype(stored)
    if stored.hasobject and not (holds is str or holds is bytes or holds == np.uint8):
        raise TypeError
    return stored


def _described(stored: np.dtype[Any]) -> str:
    if stored.names:
        return "a compound dtype, which TensorFlow lacks. Save each field as a dataset"
    if stored.hasobject:
        return "references or sequences of varying length, which no tensor can hold"
    return f"dtype {stored}, which TensorFlow lacks"


def check_entries(location: Location, entries: Mapping[str, Entry]) -> None:
    """Raises if a tensor has more dimensions than HDF5 allows."""
    for name, entry in entries.items():
        if len(entry.shape) > _MAX_RANK:
            raise InvalidTypeError(
                f"{location}: HDF5 holds {_MAX_RANK} dimensions at most, and {name!r} has "
                f"{len(entry.shape)}; Zarr or a TensorFlow checkpoint can hold it"
            )


def write(path: Path, entries: Mapping[str, Entry], arrays: Iterator[Array]) -> None:
    """Writes a file with no compression, taking one array at a time."""
    # Through a Python file, a full disk is an OSError, and the library can still close the file.
    with path.open("w+b") as file, h5py.File(file, "w") as root:
        for entry, (place, attributes) in zip(
            entries.values(), placed(entries, UNFIT_FOR_HDF5), strict=True
        ):
            if entry.dtype is dtypes.string:
                dataset = _write_strings(root, place, next(arrays))
            else:
                element = portable(entry.dtype)
                dataset = root.create_dataset(place, data=next(arrays).astype(element, copy=False))
            dataset.attrs.update(attributes)


def _write_strings(root: Any, place: str, strings: Array) -> Any:
    """HDF5's strings end at a NUL, so those that have one are stored as sequences of bytes."""
    if not any(b"\0" in each for each in strings.flat):
        encoding = "ascii" if as_texts(strings) is None else "utf-8"
        return root.create_dataset(place, data=strings, dtype=h5py.string_dtype(encoding))
    dataset = root.create_dataset(place, strings.shape, h5py.vlen_dtype(np.uint8))
    sequences = np.empty(strings.shape, dataset.dtype)
    for index, each in np.ndenumerate(strings):
        sequences[index] = np.frombuffer(each, np.uint8)
    dataset.write_direct(sequences)
    return dataset
