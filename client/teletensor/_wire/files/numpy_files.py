"""NumPy's .npy and .npz. Nothing is ever unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from teletensor._wire import codec, dtypes
from teletensor._wire.errors import (
    Error,
    InvalidArgumentError,
    InvalidTypeError,
)
from teletensor._wire.files.arrays import UNNAMED, ArrayFile, Entry
from teletensor._wire.files.formats import damaged
from teletensor._wire.files.locations import PIECE_BYTES, Location

_DAMAGE = (
    *(ValueError, EOFError, SyntaxError, TypeError, RuntimeError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error),
)
# For each name: what opens its .npy, and that one's size.
_Members = dict[str, tuple[Callable[[], AbstractContextManager[IO[bytes]]], int]]


class NumpyFile(ArrayFile):
    def __init__(self, location: Location, *, zipped: bool) -> None:
        super().__init__(location)
        self._zipped = zipped
        self.entries = {}
        self._size = location.size()
        with self._members() as members:
            for name, (opener, size) in members.items():
                with opener() as file:
                    self.entries[name] = self._read_header(name, file, size)[0]

    @contextmanager
    def _members(self) -> Iterator[_Members]:
        with self._opened() as file:
            try:
                if not self._zipped:
                    yield {UNNAMED: (lambda: nullcontext(file), self._size)}
                    return
                with zipfile.ZipFile(file) as archive:
                    yield dict(self._in_archive(archive, each) for each in archive.infolist())
            except Error:
                raise
            except _DAMAGE as error:
                raise damaged(self.location, error) from None

    def _in_archive(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[str, Any]:
        if not member.filename.endswith(".npy"):
            raise InvalidArgumentError(
                f"{self.location} is a zip file, but no .npz: it holds {member.filename}. Convert "
                "a PyTorch file to .safetensors, and export a Keras model as a SavedModel"
            )
        return member.filename[:-4], (lambda: archive.open(member), member.file_size)

    def _read_header(
        self, name: str, file: IO[bytes], size: int
    ) -> tuple[Entry, np.dtype[Any], bool]:
        first = npy.read_magic(file) == (1, 0)
        read: Any = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        shape, fortran, stored = read(file)
        what = f"{self.location}: {name!r}" if self._zipped else str(self.location)
        if stored.hasobject:
            raise InvalidArgumentError(
                f"{what} holds pickled Python objects, which could run any code. Save arrays of "
                "numbers or strings"
            )
        try:
            dtype = dtypes.as_dtype(stored)
        except InvalidTypeError as error:
            raise InvalidTypeError(f"{what}: {error}") from None
        end = file.tell() + math.prod(shape) * stored.itemsize
        if end > size or min(shape, default=0) < 0:
            raise damaged(what, f"it has {size} bytes, and its shape {shape} needs {end}")
        return Entry(dtype, shape), stored, fortran

    def read(self, names: Iterable[str]) -> Iterator[codec.Array]:
        with self._members() as members:
            for name in names:
                yield self._read_one(name, members)

    def _read_one(self, name: str, members: _Members) -> codec.Array:
        opener, size = members[name]
        with opener() as file:
            entry, stored, fortran = self._read_header(name, file, size)
            array = codec.aligned_array(entry.shape, stored)
            if fortran:
                self._fill_strided(file, array.T)
            else:
                self._fill(file, array)
        if entry.dtype is dtypes.string:
            encoded = np.strings.encode(array) if stored.kind == "U" else array
            return np.asarray(encoded).astype(object)
        return array if stored.isnative else array.byteswap(True).view(entry.dtype.dtype)

    def _fill_strided(self, file: IO[bytes], target: codec.Array) -> None:
        """A piece at a time, so that there is no second whole copy."""
        if target.nbytes <= PIECE_BYTES or not target.ndim:
            self._fill(file, piece := np.empty(target.shape, target.dtype))
            target[...] = piece
        elif len(target) == 1:
            self._fill_strided(file, target[0, ...])
        else:
            for half in np.array_split(target, 2):
                self._fill_strided(file, half)


def check_entries(location: Location, entries: Mapping[str, Entry]) -> None:
    for name, entry in entries.items():
        if not (entry.dtype._in_numpy or entry.dtype is dtypes.string):
            raise InvalidTypeError(
                f"{location}: NumPy could not read back {name!r}, of {entry.dtype}. Use "
                ".safetensors or a TensorFlow checkpoint"
            )


def write_npy(file: IO[bytes], array: codec.Array) -> None:
    if array.dtype == object:
        if any(each.endswith(b"\0") for each in array.flat):
            raise InvalidArgumentError(
                "NumPy would drop the NULs that end a string; a TensorFlow checkpoint keeps them"
            )
        array = array.astype(bytes)
    write: Any = npy.write_array
    write(file, array, allow_pickle=False)


def write_npz(file: BinaryIO, names: Iterable[str], arrays: Iterator[codec.Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                write_npy(member, next(arrays))
