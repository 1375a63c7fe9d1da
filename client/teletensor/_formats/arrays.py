"""What the formats that need no TensorFlow have in common."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import IO, Any, BinaryIO, NamedTuple

from teletensor._formats.conventions import Meaning
from teletensor._formats.conversions import check_convertible
from teletensor._formats.formats import damaged
from teletensor._formats.locations import PIECE_BYTES, Location
from teletensor._formats.parts import Part, read_part
from teletensor._formats.selections import Selection
from teletensor._formats.tiles import Storage, TiledRead
from teletensor._wire import codec
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import Error, InvalidTypeError

UNNAMED = "tensor"  # The name of a tensor that is in no nest.
_GROUP_BYTES = 64 << 20  # Small tensors are decoded side by side, up to this much at a time.
_SCRATCH_SHARE = 8  # More than two threads decode only while they take this part of the result.

# Fills an array, which may be strided, with a part of the tensor that has this name.
FillNamed = Callable[[str, Part, codec.Array], None]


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


class Budget:
    """Lets a worker limit a read. This one, which is the client's, allows everything."""

    def reserve(self, size: int) -> object:
        """Charges for `size` bytes for as long as the result is kept, or raises."""
        return None

    def check(self) -> None:
        """Raises if the read has been cancelled."""


class ArrayFile(ABC):
    """A file of named arrays, whose list is read at once and whose data is read on request.

    It is open only while it reads, and each array is the only copy that is made.

    Attributes:
        times: The names of the dates and durations, which are `int64` nanoseconds.
        warnings: What a user should hear who loads a tensor, by its name.
        is_single: Whether the format gives its one array no name, so that `load` gives no dict.
    """

    decodes_in_threads = False

    def __init__(self, location: Location) -> None:
        self.location = location
        self.entries: dict[str, Entry] = {}
        self.unreadable: dict[str, Unreadable] = {}
        self.times: set[str] = set()
        self.warnings: dict[str, str] = {}
        self.is_single = False
        self._versions: list[tuple[Location, object]] = []

    @abstractmethod
    def _storage(self, name: str) -> Storage:
        """Says how a tensor lies in the file."""

    @abstractmethod
    def _reading(self, budget: Budget) -> AbstractContextManager[FillNamed]:
        """Opens the file, and gives the function that reads from it."""

    def _watch(self, file: Location) -> None:
        """Notes a file's version, so that a read fails once the file has been replaced."""
        self._versions.append((file, file.version()))

    def _check_unchanged(self) -> None:
        for file, version in self._versions:
            file.check_version(version)

    @property
    def stamp(self) -> str:
        """It is the same on all machines that have the same file open."""
        return "".join(file.stamp(version) for file, version in self._versions)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        """Opens the file, and raises if it has been replaced since its list was read."""
        with self.location.reporting(), self.location.open() as file:
            self._check_unchanged()
            yield file

    def _shown(self, name: str) -> str:
        return str(self.location) if self.is_single else f"{self.location}: {name!r}"

    def _list(self, name: str, shape: Sequence[int], meaning: Meaning) -> None:
        self.entries[name] = Entry(meaning.dtype, tuple(shape))
        if meaning.is_time:
            self.times.add(name)
        if meaning.warning:
            self.warnings[name] = meaning.warning

    def _refuse(self, name: str, dtype: object, shape: tuple[int, ...] | None, why: str) -> None:
        """Lists a tensor that cannot be loaded. `why` follows its name in a sentence."""
        self.unreadable[name] = Unreadable(str(dtype), shape, f"{self._shown(name)} {why}")

    def prepare(self, selections: Sequence[Selection]) -> None:
        """Called before the results of `read` are charged, to give up charges that they replace."""
        return

    def read(self, selections: Sequence[Selection], budget: Budget) -> Generator[codec.Array]:
        """Yields each selection's array, aligned so that TensorFlow can adopt it.

        `budget` is charged for what decoding takes, and not for the arrays. The file stays open
        until the generator is closed.
        """
        reads = [self._plan(each) for each in selections]
        scratch = max((each.scratch for each in reads), default=0)
        threads = 1
        if self.decodes_in_threads:
            spare = sum(each.size for each in selections) // _SCRATCH_SHARE
            threads = min(os.cpu_count() or 1, max(2, spare // max(scratch, 1)))
        reserved = budget.reserve(scratch * threads)
        with self._reading(budget) as fill_named:
            for group in _groups(reads, _GROUP_BYTES if threads > 1 else 0):
                results = [each.new_result() for each in group]
                steps = (
                    step
                    for each, result in zip(group, results, strict=True)
                    for step in each.steps(partial(fill_named, each.selection.name), result)
                )
                _run(steps, threads, budget)
                while results:  # So that each can be freed before the next is made.
                    yield results.pop(0)
        del reserved

    def _plan(self, selection: Selection) -> TiledRead:
        shown, (stored, shape) = self._shown(selection.name), self.entries[selection.name]
        selection.check(shape)
        check_convertible(shown, stored, selection.dtype)
        return TiledRead(shown, selection, stored, self._storage(selection.name))


def _groups(reads: Iterable[TiledRead], limit: int) -> Iterator[list[TiledRead]]:
    """Yields the reads in order, in groups that are one read or have at most `limit` bytes."""
    group: list[TiledRead] = []
    size = 0
    for each in reads:
        if group and size + each.selection.size > limit:
            yield group
            group, size = [], 0
        group.append(each)
        size += each.selection.size
    if group:
        yield group


def _run(steps: Iterable[Callable[[], None]], threads: int, budget: Budget) -> None:
    """Runs the steps, and stops at the first that fails."""
    if threads == 1:
        for step in steps:
            budget.check()
            step()
        return
    with ThreadPoolExecutor(threads, "teletensor-decode") as pool:
        started: deque[Future[None]] = deque()
        for step in steps:
            budget.check()
            started.append(pool.submit(step))
            if len(started) > 2 * threads:
                started.popleft().result()
        for each in started:
            each.result()


@contextmanager
def decoding(shown: object) -> Iterator[None]:
    """Wraps a call of a format's library, whose errors mean that the file is damaged."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Each codec has classes of its own.
        if isinstance(error, OSError) and error.errno:
            raise
        raise damaged(shown, str(error) or type(error).__name__) from None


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
