"""Reads and writes HDF5 with h5py. A NetCDF-4 file is one of those.

An HDF5 file can name other files, which the library would open wherever they are. So only hard
links are ever followed, and a dataset whose data is elsewhere is refused before it is touched.
"""

import math
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from teletensor._formats.arrays import ArrayFile, Budget, Entry, FillNamed, decoding, fill_part
from teletensor._formats.conventions import Meaning, meaning_of, note_in
from teletensor._formats.conversions import as_texts, portable
from teletensor._formats.hdf5_chunks import DeflatedChunks, has_plain_elements
from teletensor._formats.hierarchies import UNFIT_FOR_HDF5, placed
from teletensor._formats.locations import Location
from teletensor._formats.netcdf_variables import Variable, variables
from teletensor._formats.parts import Part, key_of
from teletensor._formats.tiles import Storage
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidTypeError

_MAX_RANK = 32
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
            found = {}
            for path, kind in links.items():
                name = path.decode(errors="replace")
                if dataset := self._follow(root, name, path, kind, links):
                    found[name] = dataset
            for each in variables(root, found):
                self._add(each)

    @contextmanager
    def _root(self) -> Iterator[Any]:
        # Given a Python file, the library takes no lock, and shares nothing with the program's own.
        try:
            with self._opened() as file, decoding(self.location), h5py.File(file, "r") as root:
                yield root
        finally:
            self._check_unchanged()

    def _follow(
        self, root: Any, name: str, path: bytes, kind: int, links: Mapping[bytes, int]
    ) -> Any:
        """Returns the dataset that a link leads to, if it leads to one that may be read."""
        if kind == h5py.h5l.TYPE_SOFT:
            target = posixpath.join(b"/", posixpath.dirname(path), root.id.links.get_val(path))
            path = posixpath.normpath(target).lstrip(b"/")
            kind = links.get(path, kind)
        if kind == h5py.h5l.TYPE_SOFT:
            why = "is a link, which does not lead straight to a dataset"
        elif kind != h5py.h5l.TYPE_HARD:
            why = f"is an external link, {_ELSEWHERE}"
        elif not isinstance(found := h5py.h5o.open(root.id, path), h5py.h5d.DatasetID):
            return None
        elif not (why := _why_not_read(found.get_create_plist()) or ""):
            return h5py.Dataset(found, readonly=True)
        self._refuse(name, "?", None, why)
        return None

    def _add(self, variable: Variable) -> None:
        name, dataset, shape, attributes = variable
        name = note_in(attributes).get("name", name)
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
        is_in_a_row = dataset.id.get_storage_size() and has_plain_elements(dataset)
        start = dataset.id.get_offset() if is_in_a_row and self.decodes_in_threads else None
        # Chunks are read in small tiles, so that threads can share them.
        storage = storage._replace(is_direct=is_direct and not DeflatedChunks.of(dataset))
        self._datasets[name] = _Dataset(h5py.h5i.get_name(dataset.id), meaning, storage, start)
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
        _, meaning, _, start = self._datasets[name]
        is_as_stored = meaning.decode is None and out.dtype == dataset.dtype
        stored = inside = out if is_as_stored else np.empty(out.shape, dataset.dtype)
        if dataset.shape != self.entries[name].shape:  # NetCDF's records that were never written.
            stored[...] = dataset.fillvalue
            part = [(min(x[0], n), min(x[1], n)) for x, n in zip(part, dataset.shape, strict=True)]
            inside = stored[key_of([(0, stop - first) for first, stop in part])]
        if start is not None:  # The library would let only one thread read.
            with self._opened() as file:
                fill_part(self.location, file, start, dataset.shape, part, inside)
        elif chunks:
            chunks.fill(part, inside)
        elif inside.size:
            _read_with_library(dataset, part, inside)
        if stored is not out:
            out[...] = meaning.decode(stored) if meaning.decode else stored


def _read_with_library(dataset: Any, part: Part, out: Array) -> None:
    if not dataset.dtype.hasobject and out.flags.c_contiguous:
        dataset.read_direct(out, key_of(part))
    elif h5py.check_vlen_dtype(dataset.dtype) == np.uint8 and not part:
        out[...] = bytes(dataset[()])  # h5py gives one sequence as it would an array.
    else:
        out[...] = dataset[key_of(part)]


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
