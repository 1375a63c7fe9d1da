"""Reads CSV with pyarrow. Each column is a tensor.

A CSV file does not say how many rows it has, or of what types, so it is parsed when it is opened.
The columns are then held in pieces, and each piece is freed once it has been copied to a tensor.
"""

import ctypes
import io
import itertools
import platform
import re
import threading
import weakref
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from teletensor._formats import csv_advice
from teletensor._formats.arrays import ArrayFile, Budget, FillNamed, decoding
from teletensor._formats.arrow_columns import column_meaning, elements_of
from teletensor._formats.formats import CSV_NAME
from teletensor._formats.locations import Location
from teletensor._formats.options import Options
from teletensor._formats.parts import Part
from teletensor._formats.selections import Selection
from teletensor._formats.tiles import TILE_BYTES, Storage
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError

_SAMPLE_BYTES = 1 << 20
_POOL = pa.system_memory_pool()  # The default one does not give back what other threads took.
_TRIMS = 40  # How often a read gives memory back, which takes a pass over the heap.
_BLOCKS_PER_THREAD = 3
_WAIT_SECONDS = 0.05
_PIECE_ROWS = TILE_BYTES // 8
_INFERRING_COST = 3  # To infer types from a whole file, pyarrow keeps this many times its text.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_MISSING = [*csv.ConvertOptions().null_values, "None", "<NA>"]
_MISSING += [f" {each}" for each in _MISSING]  # After a comma and a space.
_LONG_INTEGER = re.compile(rb"(?<![\d.])\d{19,20}(?![\d.eE])")
_SPACES = [" " * count for count in range(1, 33)]


def _give_back_memory() -> None:
    """Returns freed pages to the system. A pool's `release_unused` acts only on the default one."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class _QuotesFound(Exception):
    """Stops a parse that took every newline for the end of a row."""


class _Metered(io.RawIOBase):
    """Text that charges, as it is read, for what it will be parsed into.

    pyarrow would read the whole file ahead of its parsing, so this waits for it to drop blocks.
    """

    def __init__(self, text: Any, budget: Budget, cost: float, allows_quotes: bool) -> None:
        self._text, self._budget, self._cost = text, budget, cost
        self._allows_quotes = allows_quotes
        self.charges: list[object] = []
        self.quotes = 0
        self._room = threading.Semaphore(_BLOCKS_PER_THREAD * pa.cpu_count())

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        self._budget.check()
        has_room = self._room.acquire(timeout=_WAIT_SECONDS)  # It may have reason to keep them.
        text = self._text.read(size)
        if not self._allows_quotes and self.charges and b'"' in text:  # The first is the sample.
            raise _QuotesFound
        self.quotes += text.count(b'"') if self._allows_quotes else 0
        block = np.frombuffer(text, np.uint8)
        if has_room:
            weakref.finalize(block, self._room.release)
        self.charges.append(self._budget.reserve(int(len(block) * self._cost)))
        return block


class CsvFile(ArrayFile):
    """A table of text, whose first row names its columns."""

    decodes_in_threads = True

    def __init__(self, location: Location, options: Options, budget: Budget) -> None:
        super().__init__(location)
        self._watch(location)
        self._options = options
        named = CSV_NAME.search(location.name)
        self._compression = _COMPRESSIONS.get(((named and named["packed"]) or "").lower())
        is_tabbed = named is not None and named["suffix"].lower() == ".tsv"
        self._delimiter = options.delimiter or ("\t" if is_tabbed else ",")
        # What the start of the file shows.
        self._block_bytes, self._skipped, self._missing = _SAMPLE_BYTES, 0, _MISSING
        self._has_quotes = self._has_long_integers = self._has_rows = False
        self._names: list[str] = []
        self._unnamed: set[str] = set()
        self._types: dict[str, Any] = {}
        self._costs: dict[str, float] = {}  # Each column's bytes, for each byte of text.
        self._uneven_rows: list[Any] = []
        self._trims: Iterator[bool] = iter(())  # Whether to give memory back, at each piece.
        self._pieces: dict[str, list[Any]] = {}
        self._charges: dict[str, object] = {}
        self._lock = threading.Lock()  # Held for a read.
        self._going: set[str] = set()  # The columns whose pieces go during that read.
        self._read_sample()
        wanted = options.names
        if wanted is None or not set(wanted) <= set(self._names):
            wanted = self._names
        for name, column in self._parse(wanted, budget).items():
            self._add_column(name, column, budget)

    @contextmanager
    def _text(self) -> Iterator[Any]:
        """Opens the file as a stream of UTF-8."""
        with self._opened() as file, decoding(self.location):
            stream = pa.input_stream(self.location.local_path() or file, self._compression)
            encoding = self._options.encoding or "utf-8"
            try:
                with stream:
                    yield pa.transcoding_input_stream(stream, encoding, "utf-8")
            except UnicodeError:
                raise csv_advice.encoding_error(self.location, self._options) from None

    def _read_sample(self) -> None:
        """Reads the columns' names and likely types from the start of the file."""
        with self._text() as text:
            start = text.read(_SAMPLE_BYTES)
            while len(start) >= self._block_bytes and len(start.splitlines()) < 32:  # Long rows.
                start += text.read(self._block_bytes)
                self._block_bytes *= 2
        if b"\0" in start[:64]:
            raise csv_advice.encoding_error(self.location, self._options, start)
        lines = start.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
        if len(start) >= self._block_bytes:
            lines.pop()
        skipped = self._options.skip_rows or 0
        self._skipped = next((n for n in range(skipped, len(lines)) if lines[n].strip()), -1)
        if self._skipped < 0:
            after = f" after skip_rows={skipped}" if skipped else ""
            raise InvalidArgumentError(f"{self.location} has no rows{after}")
        sample = b"".join(lines[self._skipped :]).rstrip(b"\r\n") + b"\n"
        try:
            filled = [line for line in sample.decode().splitlines()[:200] if line.strip()]
        except UnicodeError:
            raise csv_advice.encoding_error(self.location, self._options, start) from None
        csv_advice.check_delimiter(self.location, self._options, self._delimiter, filled)
        self._has_quotes = b'"' in start.partition(lines[self._skipped])[2]
        # With one column, spaces are a blank line.
        self._missing = _MISSING + (_SPACES if self._delimiter in filled[0] else [])
        self._has_long_integers = _LONG_INTEGER.search(sample, 0, 1 << 14) is not None
        self._has_rows = len(filled) > 1 or self._options.header is False
        self._read_schema(sample)

    def _read_schema(self, sample: bytes) -> None:
        has_header = self._options.header is not False
        reading = csv.ReadOptions(
            use_threads=False, block_size=len(sample) + 1, autogenerate_column_names=not has_header
        )
        # The sample may end inside a quoted field, so uneven rows are left to the whole parse.
        parsing = self._parsing(lambda row: "skip")
        with decoding(self.location):
            table = csv.read_csv(pa.BufferReader(sample), reading, parsing, self._converting())
        given = [name.strip() for name in table.column_names]
        if has_header:
            csv_advice.check_header(self.location, self._options, given)
        self._names = [x if x and has_header else str(n) for n, x in enumerate(given)]
        self._unnamed = {str(number) for number, name in enumerate(given) if not name}
        if len(set(self._names)) < len(given):  # As when pandas writes an index beside 0, 1, 2.
            self._names = [x or f"unnamed_{number}" for number, x in enumerate(given)]
        self._types = dict(zip(self._names, table.schema.types, strict=True))
        self._costs = {
            name: column.nbytes / len(sample)
            for name, column in zip(self._names, table.columns, strict=True)
        }

    def _parsing(self, on_uneven_row: Any) -> Any:
        """Looking out for newlines inside quotes takes a fifth of the time, so it is avoided."""
        return csv.ParseOptions(
            delimiter=self._delimiter,
            newlines_in_values=self._has_quotes,
            invalid_row_handler=on_uneven_row,
        )

    def _converting(self, **more: Any) -> Any:
        point = self._options.decimal or "."
        return csv.ConvertOptions(null_values=self._missing, decimal_point=point, **more)

    def _on_uneven_row(self, row: Any) -> str:
        if not row.text.strip():
            return "skip"
        self._uneven_rows.append(row)
        return "error"

    def _parse(self, names: Sequence[str], budget: Budget) -> dict[str, Any]:
        """Parses these columns. It tries the sample's types first, as that takes less memory."""
        asked = {x: pa.string() for x in names if self._options.dtypes.get(x) == "string"}
        likely = {name: self._likely_type(name) for name in names} | asked
        if not self._has_rows:  # pyarrow cannot pass over names that no newline follows.
            return {name: pa.chunked_array([], likely[name]) for name in names}
        cost = sum(self._costs[name] for name in names)
        try:
            table = self._parse_as(names, likely, budget, cost)
        except pa.ArrowInvalid:
            with decoding(self.location):
                table = self._parse_as(names, asked, budget, cost + _INFERRING_COST)
        if len(self._names) == 1 and names and table[0].type == pa.string():
            table = self._without_blank_lines(table, asked)
        return dict(zip(names, table.columns, strict=True))

    def _without_blank_lines(self, table: Any, types: dict[str, Any]) -> Any:
        """Parses a lone column again if it has lines of spaces, which have made it text."""
        if not pc.any(is_blank := pc.utf8_is_space(table[0])).as_py():
            return table
        csv.write_csv(table.filter(pc.invert(is_blank)), text := pa.BufferOutputStream())
        parsing = csv.ParseOptions(newlines_in_values=True)
        return csv.read_csv(text.getvalue(), None, parsing, self._converting(column_types=types))

    def _likely_type(self, name: str) -> Any:
        kind = self._types[name]
        wanted = self._options.dtypes.get(name, self._options.dtype)
        if wanted == "float32" and (kind == pa.float64() or kind == pa.int64()):
            return pa.float32()
        if wanted == "uint64" and kind == pa.float64():  # It is so for those beyond `int64`.
            return pa.uint64()
        return pa.float64() if kind == pa.null() else kind

    def _parse_as(
        self, names: Sequence[str], types: dict[str, Any], budget: Budget, cost: float
    ) -> Any:
        """It raises `ArrowInvalid` if a value is not of its column's type."""
        reading = csv.ReadOptions(
            block_size=self._block_bytes,
            skip_rows=self._skipped,
            column_names=self._names,
            skip_rows_after_names=self._options.header is not False,
        )
        converting = self._converting(column_types=types, include_columns=names)
        with self._text() as text:
            metered = _Metered(text, budget, cost, self._has_quotes)
            parsing = self._parsing(self._on_uneven_row)
            try:
                table, failure = csv.read_csv(metered, reading, parsing, converting, _POOL), None
            except (pa.ArrowInvalid, _QuotesFound) as error:
                failure = error.with_traceback(None)
            finally:
                metered.charges.clear()
        if metered.quotes % 2 and (failure is None or self._uneven_rows):
            with self._text() as text, io.TextIOWrapper(text, "utf-8", newline="") as lines:
                csv_advice.check_quotes_close(self.location, self._delimiter, lines)
        if failure is None:
            return table
        if isinstance(failure, _QuotesFound):
            self._has_quotes = True
            return self._parse_as(names, types, budget, cost)
        if self._uneven_rows:
            raise csv_advice.uneven_row(self.location, self._options, self._uneven_rows[0])
        raise failure

    def _add_column(self, name: str, column: Any, budget: Budget) -> None:
        shown = self._shown(name)
        if name in self._unnamed and column.null_count == len(column):
            return  # Each line ends with a delimiter.
        if column.type == pa.binary():
            raise csv_advice.encoding_error(self.location, self._options)
        meaning = column_meaning(column.type, column.null_count > 0)
        assert meaning is not None
        if name not in self._options.dtypes:
            meaning = meaning._replace(warning=self._doubt(shown, column))
        self._list(name, (len(column),), meaning)
        self._hold(name, column, budget)

    def _doubt(self, shown: str, column: Any) -> str | None:
        """Raises if a column is plainly not what was meant, or gives a warning if in doubt."""
        if column.type == pa.string():
            is_all_text = set(self._types.values()) <= {pa.string(), pa.null()}
            filled = pc.if_else(pc.is_in(column, pa.array(_MISSING)), None, column)
            return csv_advice.check_text_column(shown, self._options, filled, is_all_text)
        if (
            self._has_long_integers
            and column.type == pa.float64()
            and (pc.max(column).as_py() or 0) >= 2**63
        ):
            return f"{shown} has integers beyond int64, which are rounded unless dtype= is uint64"
        if column.type == pa.int64() and column.null_count:
            ends = pc.min_max(column).as_py().values()
            if any(abs(each or 0) > 2**53 for each in ends):
                return f"{shown} has missing values, so its integers are rounded to float64"
        return None

    def _hold(self, name: str, column: Any, budget: Budget) -> None:
        self._charges[name] = budget.reserve(column.nbytes)
        starts = range(0, len(column), _PIECE_ROWS)
        self._pieces[name] = [column.slice(start, _PIECE_ROWS) for start in starts]

    def _leaving(self, selections: Sequence[Selection]) -> set[str]:
        """Returns the columns that are read whole and once, so that their pieces can go."""
        counts = Counter(each.name for each in selections)
        wholes = (x.name for x in selections if x.is_whole(self.entries[x.name].shape))
        return {name for name in wholes if counts[name] == 1}

    def prepare(self, selections: Sequence[Selection]) -> None:
        for name in self._leaving(selections):
            self._charges.pop(name, None)

    def _storage(self, name: str) -> Storage:
        (rows,) = self.entries[name].shape
        edges = list(range(_PIECE_ROWS, rows + _PIECE_ROWS, _PIECE_ROWS))
        return Storage((_PIECE_ROWS,), edges=edges)

    def read(self, selections: Sequence[Selection], budget: Budget) -> Generator[Array]:
        with self._lock:
            if gone := list({x.name: None for x in selections if x.name not in self._pieces}):
                for name, column in self._parse(gone, budget).items():
                    self._hold(name, column, budget)
            self._going = self._leaving(selections)
            between = sum(len(self._pieces[name]) for name in self._going) // _TRIMS
            self._trims = itertools.cycle([False] * between + [True])
            try:
                yield from super().read(selections, budget)
            finally:
                for name in self._going:
                    del self._pieces[name]
                    self._charges.pop(name, None)

    def _reading(self, budget: Budget) -> AbstractContextManager[FillNamed]:
        return nullcontext(self._fill)

    def _fill(self, name: str, part: Part, out: Array) -> None:
        ((start, stop),), pieces = part, self._pieces[name]
        number, first = divmod(start, _PIECE_ROWS)
        place = 0
        for chunk in pieces[number][first : first + stop - start].chunks:
            out[place : place + len(chunk)] = elements_of(self._shown(name), chunk)
            place += len(chunk)
        if name in self._going:
            pieces[number] = chunk = None
            if next(self._trims):
                _give_back_memory()
