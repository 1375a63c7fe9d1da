"""Reads and writes Parquet with pyarrow. Each column is a tensor."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from teletensor._formats.arrays import ArrayFile, Budget, Entry, FillNamed, decoding
from teletensor._formats.arrow_columns import column_meaning, elements_of, is_text
from teletensor._formats.conventions import NOTE
from teletensor._formats.conversions import as_texts, portable
from teletensor._formats.formats import tables_in
from teletensor._formats.locations import Location
from teletensor._formats.parts import Part, key_of
from teletensor._formats.tiles import Storage
from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_BATCH_ELEMENTS = 1 << 17
_BUFFER_BYTES = 1 << 20
# Read as nanoseconds, Spark's INT96 times would wrap around beyond the year 2261.
_READING = {"arrow_extensions_enabled": False, "coerce_int96_timestamp_unit": "us"}


class _RowGroup(NamedTuple):
    file: Location
    metadata: Any  # The whole file's.
    number: int

    @property
    def rows(self) -> int:
        return int(self.metadata.row_group(self.number).num_rows)

    def chunk(self, leaf: int) -> Any:
        """Returns what the file says about one column in this group."""
        return self.metadata.row_group(self.number).column(leaf)


class _Column(NamedTuple):
    leaf: int  # Its number among the columns that are stored, where a struct has several.
    is_text: bool


class ParquetFile(ArrayFile):
    """A Parquet file, or a folder of them whose rows follow one another.

    A struct's fields are named `struct/field`. Lists of one length make further dimensions.
    """

    decodes_in_threads = True

    def __init__(self, location: Location, names: Collection[str] | None) -> None:
        super().__init__(location)
        self._groups: list[_RowGroup] = []
        self._columns: dict[str, _Column] = {}
        files = tables_in(location) if location.kind() == "folder" else [location]
        schemas = [self._add_file(each) for each in files]
        for file, schema in zip(files, schemas, strict=True):
            if not schema.equals(schemas[0]):
                own, first = (
                    [f"{x.name}: {x.type}" for x in each] for each in (schema, schemas[0])
                )
                raise InvalidArgumentError(
                    f"{file} has the columns {[x for x in own if x not in first] or own}, where "
                    f"{files[0]} has {[x for x in first if x not in own] or first}"
                )
        self._edges = list(itertools.accumulate(each.rows for each in self._groups))
        leaves = [leaf for field in schemas[0] for leaf in _leaves(field.name, field)]
        known = {name for name, _ in leaves}
        for leaf, (name, field) in enumerate(leaves):
            if names is None or name in names or not known >= set(names):
                self._add_column(name, leaf, field)

    def _add_file(self, file: Location) -> Any:
        """Notes a file's row groups, and returns its schema."""
        self._watch(file)
        with _source(file) as source:
            table = pq.ParquetFile(source, **_READING)
        groups = (_RowGroup(file, table.metadata, n) for n in range(table.num_row_groups))
        self._groups += (each for each in groups if each.rows)
        return table.schema_arrow

    def _add_column(self, name: str, leaf: int, field: Any) -> None:
        rows = self._edges[-1] if self._edges else 0
        kind, widths = _plain(field.type), []
        while _is_list(kind):
            widths.append(getattr(kind, "list_size", 0))
            kind = _plain(kind.value_type)
        if name in self.entries or name in self.unreadable:
            self.entries.pop(name, None)
            self._refuse(name, field.type, None, "is not one column of numbers or strings")
            return
        if (plain := column_meaning(kind, False)) is None:
            self._refuse(name, field.type, None, f"has {field.type}, which no tensor can hold")
            return
        column = _Column(leaf, is_text(kind.value_type if pa.types.is_dictionary(kind) else kind))
        if widths and rows:
            widths = self._first_widths(column, len(widths))
            if rows * math.prod(widths) != sum(x.chunk(leaf).num_values for x in self._groups):
                self._refuse(name, field.type, None, "has lists of different lengths")
                return
        meaning = plain
        if noted := (field.metadata or {}).get(NOTE.encode()):
            meaning = meaning._replace(dtype=dtypes.as_dtype(noted.decode()))
        if (widened := column_meaning(kind, True)) != plain:
            meaning = widened if widened and self._has_missing(column) else meaning
        self._columns[name] = column
        self._list(name, (rows, *widths), meaning)

    def _first_widths(self, column: _Column, depth: int) -> list[int]:
        """Returns the lengths of the first row's lists."""
        values, widths = next(_batches(self._groups[0], column, 1))[:1], []
        for _ in range(depth):
            values = _plain_array(values)[:1].flatten()
            widths.append(len(values))
        return widths

    def _has_missing(self, column: _Column) -> bool:
        """Whether a column has a null. It reads the groups whose statistics do not say."""
        for group in self._groups:
            about = group.chunk(column.leaf).statistics
            if about is not None and about.has_null_count:
                if about.null_count:
                    return True
            elif any(_flattened(x).null_count for x in _batches(group, column, _BATCH_ELEMENTS)):
                return True
        return False

    def _storage(self, name: str) -> Storage:
        _, *widths = self.entries[name].shape
        leaf, rows = self._columns[name].leaf, max((x.rows for x in self._groups), default=1)
        expanded = max((x.chunk(leaf).total_uncompressed_size for x in self._groups), default=0)
        chunks = rows, *(max(width, 1) for width in widths)
        return Storage(chunks, is_direct=True, scratch=expanded, edges=self._edges)

    @contextmanager
    def _reading(self, budget: Budget) -> Iterator[FillNamed]:
        try:
            yield partial(self._fill, budget)
        finally:
            self._check_unchanged()  # Only now, as each group opens its file anew.

    def _fill(self, budget: Budget, name: str, part: Part, out: Array) -> None:
        (start, stop), *inner = part
        _, *widths = self.entries[name].shape
        number = bisect_right(self._edges, start)
        group, column = self._groups[number], self._columns[name]
        first = self._edges[number] - group.rows
        # Each batch of strings would bring the whole dictionary with it.
        rows = group.rows if column.is_text else max(_BATCH_ELEMENTS // math.prod(widths), 1)
        for batch in _batches(group, column, rows):
            budget.check()
            wanted = batch[max(start - first, 0) : stop - first]
            place = max(first - start, 0)
            if len(wanted):
                values = elements_of(self._shown(name), self._regular(name, wanted, widths))
                values = values.reshape(len(wanted), *widths)
                out[place : place + len(wanted)] = values[:, *key_of(inner)]
            if (first := first + len(batch)) >= stop:
                return

    def _regular(self, name: str, values: Any, widths: list[int]) -> Any:
        """Returns the elements of nested lists, and raises unless those have these lengths."""
        for width in widths:
            values = _plain_array(values)
            if values.null_count or np.any(values.value_lengths().to_numpy() != width):
                raise InvalidTypeError(
                    f"{self._shown(name)} has lists of different lengths. Leave it out with names="
                )
            values = values.flatten()
        return _plain_array(values)


@contextmanager
def _source(file: Location) -> Iterator[Any]:
    """Opens a file for pyarrow, which needs no help from Python to read a local one."""
    with file.reporting(), ExitStack() as stack, decoding(file):
        path = file.local_path()
        yield stack.enter_context(pa.OSFile(str(path)) if path else file.open())


def _batches(group: _RowGroup, column: _Column, rows: int) -> Iterator[Any]:
    """Yields one column of a row group, some rows at a time."""
    with _source(group.file) as source:
        reader = pq.ParquetReader()
        reader.open(
            source,
            metadata=group.metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            read_dictionary=[column.leaf] if column.is_text else None,
            **_READING,
        )
        for batch in reader.iter_batches(rows, [group.number], [column.leaf], use_threads=False):
            yield _plain_array(batch.column(0))


def _plain(kind: Any) -> Any:
    """Returns the type that an extension type is stored as, and any other as it is."""
    return getattr(kind, "storage_type", kind)


def _plain_array(values: Any) -> Any:
    """Does the same for an array, and takes the one field that was read out of its structs."""
    values = getattr(values, "storage", values)
    return _plain_array(values.flatten()[0]) if pa.types.is_struct(values.type) else values


def _is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _flattened(values: Any) -> Any:
    return _flattened(_plain_array(values.flatten())) if _is_list(values.type) else values


def _leaves(name: str, field: Any) -> Iterator[tuple[str, Any]]:
    """Yields a name and a field for each column that is stored of this field, in their order."""
    kind = _plain(field.type)
    if pa.types.is_struct(kind):
        for inner in kind:
            yield from _leaves(f"{name}/{inner.name}", inner)
    else:
        yield from [(name, field)] * _leaf_count(kind)


def _leaf_count(kind: Any) -> int:
    kind = _plain(kind)
    return sum(_leaf_count(kind.field(n).type) for n in range(kind.num_fields)) or 1


def check_entries(location: Location, entries: Mapping[str, Entry]) -> None:
    """Raises unless the tensors can be the columns of one table."""
    first, rows = next((name, entry.shape[:1]) for name, entry in entries.items())
    for name, (dtype, shape) in entries.items():
        if dtype._kind == "complex":
            why = f"has no {dtype} for {name!r}"
        elif not shape or 0 in shape[1:]:
            why = f"holds columns, and {name!r} has shape {shape}"
        elif shape[:1] != rows:
            why = f"holds columns of one length, and {first!r} has {rows[0]}, {name!r} {shape[0]}"
        else:
            continue
        raise InvalidTypeError(f"{location}: Parquet {why}; .zarr and .h5 hold any nest")


def write(path: Path, entries: Mapping[str, Entry], arrays: Iterator[Array]) -> None:
    """Writes a table with the library's own row groups and compression."""
    columns, fields = [], []
    for (name, entry), array in zip(entries.items(), arrays, strict=True):
        flat = array.reshape(-1).astype(portable(entry.dtype), copy=False)
        kind = None
        if entry.dtype is dtypes.string:
            kind = pa.large_binary() if as_texts(flat) is None else pa.large_string()
        column = pa.array(flat, kind)
        for width in reversed(entry.shape[1:]):
            column = pa.FixedSizeListArray.from_arrays(column, width)
        is_noted = not entry.dtype._in_numpy and entry.dtype is not dtypes.string
        columns.append(column)
        fields.append(
            pa.field(name, column.type, metadata={NOTE: entry.dtype.name} if is_noted else None)
        )
    pq.write_table(pa.table(columns, schema=pa.schema(fields)), str(path))
