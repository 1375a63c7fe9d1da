"""Reads and writes NumPy's .npy and .npz. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from teletensor._formats.arrays import UNNAMED, ArrayFile, Entry, Unreadable, fill_part
from teletensor._formats.formats import damaged
from teletensor._formats.kinds import zip_kind
from teletensor._formats.locations import Location
from teletensor._formats.npy_headers import Header, read_header
from teletensor._formats.parts import Part, part_shape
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
        self._zipped = zipped
        self._size = location.size()
        self._headers: dict[str, Header] = {}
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
        what = f"{self.location}: {name!r}" if self._zipped else str(self.location)
        with member.open() as file:
            header = read_header(what, file)
        if isinstance(header, Unreadable):
            self.unreadable[name] = header
            return
        shape = header.shape
        end = header.size + math.prod(shape) * header.stored.itemsize
        if end > member.size or min(shape, default=0) < 0:
            raise damaged(what, f"it has {member.size} bytes, and its shape {shape} needs {end}")
        self._headers[name] = header
        self.entries[name] = Entry(dtypes.as_dtype(header.stored), shape)

    def read_parts(self, parts: Iterable[tuple[str, Part]]) -> Generator[codec.Array]:
        with self._members() as members:
            for name, part in parts:
                yield self._read_one(name, members[name], part)

    def _read_one(self, name: str, member: _Member, part: Part) -> codec.Array:
        header, dtype = self._headers[name], self.entries[name].dtype
        shape = part_shape(header.shape, part)
        if not header.stored.itemsize:  # Strings of no length.
            return np.full(shape, b"", object)
        array = codec.aligned_array(shape, header.stored)
        with member.open() as file:
            if header.fortran:
                fill_part(self.location, file, header.size, header.shape[::-1], part[::-1], array.T)
            else:
                fill_part(self.location, file, header.size, header.shape, part, array)
        if not header.stored.isnative:
            array = array.byteswap(True).view(header.stored.newbyteorder())
        if header.stored.kind == "U":
            array = self._as_utf8(name, array)
        return array.astype(object) if dtype is dtypes.string else array

    def _as_utf8(self, name: str, array: codec.Array) -> codec.Array:
        try:
            encoded = [each.encode(errors="surrogateescape") for each in array.ravel().tolist()]
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(
                f"{self.location}: a string of {name!r} is not valid Unicode: {error}"
            ) from None
        return np.array(encoded, object).reshape(array.shape)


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
