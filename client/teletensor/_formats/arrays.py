"""What the formats that need no TensorFlow have in common."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, BinaryIO, NamedTuple

from teletensor._formats.formats import damaged
from teletensor._formats.locations import PIECE_BYTES, Location
from teletensor._formats.parts import Part, read_part
from teletensor._wire import codec
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidTypeError

UNNAMED = "tensor"  # The name of a tensor that is in no nest.


class Entry(NamedTuple):
    """A tensor that a file lists."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The bytes of its elements. For strings, it counts only their lengths."""
        return codec.least_size(self.dtype, self.shape)


class Unreadable(NamedTuple):
    """A tensor that a file lists, and that cannot be loaded. The file's others can."""

    dtype: str  # As the file names it.
    shape: tuple[int, ...] | None
    message: str

    def error(self) -> InvalidTypeError:
        return InvalidTypeError(self.message)


class ArrayFile(ABC):
    """A file of named arrays, whose list is read at once and whose data is read on request.

    It is open only while it reads, and each array is the only copy that is made.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self.entries: dict[str, Entry] = {}
        self.unreadable: dict[str, Unreadable] = {}
        self.version = location.version()

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """Opens the file, and raises if it has been replaced since its list was read."""
        with self.location.reporting(), self.location.open() as file:
            self.location.check_version(self.version)
            yield file

    def read(self, names: Iterable[str]) -> Generator[codec.Array]:
        """Yields the named arrays, aligned so that TensorFlow can adopt them.

        The file stays open until the generator is closed.
        """
        return self.read_parts(
            (name, [(0, size) for size in self.entries[name].shape]) for name in names
        )

    @abstractmethod
    def read_parts(self, parts: Iterable[tuple[str, Part]]) -> Generator[codec.Array]:
        """Yields a part of each named array, as `read` yields the whole."""


def fill_part(
    shown: object, file: IO[bytes], start: int, shape: Sequence[int], part: Part, out: codec.Array
) -> None:
    """Fills `out` with a part of the row-major array that is at `start` in a file."""

    def read(position: int, array: codec.Array) -> None:
        file.seek(start + position * out.itemsize)
        fill(shown, file, array)

    read_part(read, shape, part, out)


def fill(shown: object, file: IO[bytes], array: codec.Array) -> None:
    """Reads from a file's present position until a contiguous array is full."""
    source: Any = file
    view = array.reshape(-1).view("uint8").data
    while view:
        count = source.readinto(view[:PIECE_BYTES])  # Some files copy all that is asked for.
        if not count:
            raise damaged(shown, f"it ends {len(view)} bytes early")
        view = view[count:]
