"""Reads and writes NumPy's .npy and .npz. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from teletensor._formats.arrays import (
    UNNAMED,
    ArrayFile,
    Budget,
    Entry,
    FillNamed,
    Unreadable,
    fill_part,
)
from teletensor._formats.conventions import Meaning, meaning_of
from teletensor._formats.formats import damaged
from teletensor._formats.kinds import zip_kind
from teletensor._formats.locations import Location
from teletensor._formats.npy_headers import Header, read_header
from teletensor._formats.parts import Part
from teletensor._formats.tiles import Storage
from teletensor._wire import codec, dtypes
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_ENCRYPTED = 1  # Among a zip member's flags.


class _Member(NamedTuple):
    """A .npy, which is the whole file or one of a .npz's."""

    open: Callable[[], AbstractContextManager[IO[bytes]]]
    size: int


class NumpyFile(ArrayFile):
    """A .npy file, or with `zipped`, a .npz."""

    def __init__(self, location: Location, *, zipped: bool) -> None:
        super().__init__(location)
        self._watch(location)
        self._zipped, self.is_single = zipped, not zipped
        self._size = location.size()
        self._headers: dict[str, Header] = {}
        self._meanings: dict[str, Meaning] = {}
        with self._members() as members:
            for name, member in members.items():
                self._add(name, member)

    @contextmanager
    def _members(self) -> Iterator[dict[str, _Member]]:
        """Opens the file, and gives its arrays' members by name."""
        with self._opened() as file:
            if not self._zipped:
                yield {UNNAMED: _Member(lambda: nullcontext(file), self._size)}
                return
            try:
                with zipfile.ZipFile(file) as archive:
                    yield self._in_archive(archive)
            except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError) as error:
                raise damaged(self.location, error) from None
            except NotImplementedError as error:
                raise InvalidArgumentError(
                    f"{self.location} is a zip file that Python cannot unpack: {error}"
                ) from None

    def _in_archive(self, archive: zipfile.ZipFile) -> dict[str, _Member]:
        if kind := zip_kind(archive.namelist()):
            raise InvalidArgumentError(f"{self.location} {kind}")
        if any(each.flag_bits & _ENCRYPTED for each in archive.infolist()):
            raise InvalidArgumentError(f"{self.location} is encrypted. Unpack it first")
        return {
            each.filename.removesuffix(".npy"): _Member(partial(archive.open, each), each.file_size)
            for each in archive.infolist()
            if not each.is_dir()
        }

    def _add(self, name: str, member: _Member) -> None:
        """Reads a member's header, and lists it as an entry or as unreadable."""
        what = self._shown(name)
        with member.open() as file:
            header = read_header(what, file)
        if isinstance(header, Unreadable):
            self.unreadable[name] = header
            return
        shape = header.shape
        end = header.size + math.prod(shape) * header.stored.itemsize
        if end > member.size or min(shape, default=0) < 0:
            raise damaged(what, f"it has {member.size} bytes, and its shape {shape} needs {end}")
        self._headers[name], self._meanings[name] = header, meaning_of(what, header.stored, {})
        self._list(name, shape, self._meanings[name])

    def _storage(self, name: str) -> Storage:
        header, is_direct = self._headers[name], self._meanings[name].decode is None
        if self._zipped:  # To seek in a member is to read it from its start.
            size = math.prod(header.shape) * header.stored.itemsize
            return Storage.single(header.shape, is_direct=True, scratch=0 if is_direct else size)
        plain = Storage.plain(header.shape, header.stored.itemsize, is_fortran=header.fortran)
        return plain._replace(is_direct=is_direct)

    @contextmanager
    def _reading(self, budget: Budget) -> Iterator[FillNamed]:
        with self._members() as members:
            yield partial(self._fill, members)

    def _fill(self, members: dict[str, _Member], name: str, part: Part, out: codec.Array) -> None:
        header, decode = self._headers[name], self._meanings[name].decode
        if not header.stored.itemsize:  # Strings of no length.
            out[...] = b""
            return
        stored = np.empty(out.shape, header.stored) if decode else out
        order = -1 if header.fortran else 1
        with members[name].open() as file:
            target = stored.T if header.fortran else stored
            fill_part(
                self.location, file, header.size, header.shape[::order], part[::order], target
            )
        if decode:
            out[...] = decode(stored)
        elif not header.stored.isnative:
            out.byteswap(inplace=True)


def check_entries(location: Location, entries: Mapping[str, Entry]) -> None:
    """Raises if a tensor has a dtype that NumPy could not read back."""
    for name, entry in entries.items():
        if not (entry.dtype._in_numpy or entry.dtype is dtypes.string):
            raise InvalidTypeError(
                f"{location}: NumPy could not read back {name!r}, of {entry.dtype}. Use "
                ".safetensors or a TensorFlow checkpoint"
            )


def write_npy(file: IO[bytes], array: codec.Array) -> None:
    """Writes one array as a .npy. Strings are stored at a fixed width, so as not to be pickled."""
    if array.dtype == object:
        if any(each.endswith(b"\0") for each in array.flat):
            raise InvalidArgumentError(
                "NumPy would drop the NULs that end a string; a TensorFlow checkpoint keeps them"
            )
        array = array.astype(bytes)
    write: Any = npy.write_array
    write(file, array, allow_pickle=False)


def write_npy_header(file: IO[bytes], entry: Entry) -> None:
    """Writes the start of a .npy of numbers, whose elements are then to follow."""
    describe: Any = npy.dtype_to_descr
    write: Any = npy.write_array_header_1_0
    write(
        file, {"descr": describe(entry.dtype.dtype), "fortran_order": False, "shape": entry.shape}
    )


def write_npz(file: BinaryIO, names: Iterable[str], arrays: Iterator[codec.Array]) -> None:
    """Writes an uncompressed .npz, taking one array at a time."""
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, next(arrays))
