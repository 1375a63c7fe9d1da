"""Parquet, against pyarrow and pandas."""

import datetime
from decimal import Decimal

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import teletensor as tt
from teletensor.errors import DataLossError, InvalidArgumentError
from tests.support.files import assert_same, nanoseconds, strings

NAN = np.nan
DAY = datetime.date(2024, 2, 29)
# What is written, and what it loads as.
COLUMNS = {
    "whole": (pa.array([1, 2, 3], pa.int16()), np.array([1, 2, 3], np.int16)),
    "gaps": (pa.array([1, 2, None]), np.array([1, 2, NAN])),
    "single": (pa.array([None, 0.5, 1], pa.float32()), np.array([NAN, 0.5, 1], np.float32)),
    "flags": (pa.array([True, False, True]), np.array([True, False, True])),
    "flags with gaps": (pa.array([True, None, False]), np.array([1, NAN, 0])),
    "text": (pa.array(["é", None, "b"]), strings("é", "", "b")),
    "category": (pa.array(["a", "b", "a"]).dictionary_encode(), strings("a", "b", "a")),
    "money": (pa.array([Decimal("0.07"), None, Decimal("1.10")]), np.array([0.07, NAN, 1.1])),
    "day": (pa.array([DAY, None, DAY]), nanoseconds(DAY, "NaT", DAY)),
    "zoned": (pa.array([0, 1, 2], pa.timestamp("ms", "Asia/Tokyo")), np.arange(3) * 10**6),
    "span": (pa.array([0, 1, 2], pa.duration("s")), np.arange(3) * 10**9),
    "nothing": (pa.nulls(3), np.full(3, NAN)),
    "vectors": (pa.array([[1.0, 2], [3, 4], [5, None]]), np.array([[1, 2], [3, 4], [5, NAN]])),
}


@pytest.mark.parametrize("statistics", [True, False])
def test_columns(ctx, folder, remote, statistics):
    columns = {name: written for name, (written, _) in COLUMNS.items()}
    table = pa.table(columns | {"point": [{"x": n, "y": {"z": n / 2}} for n in range(3)]})
    pq.write_table(table, folder / "t", row_group_size=2, write_statistics=statistics)
    expected = {name: loaded for name, (_, loaded) in COLUMNS.items()}
    expected |= {"point/x": np.arange(3), "point/y/z": np.arange(3) / 2}
    assert_same(tt.load(folder / "t", remote=remote), expected)
    assert list(tt.load(folder / "t", remote=remote, names=["text", "gaps"])) == ["text", "gaps"]


def test_a_million_rows_in_a_folder_of_parts(ctx, folder, remote):
    count = 1_000_000
    frame = pd.DataFrame({"n": np.arange(count), "x": np.random.default_rng(0).random(count)})
    for part, start in enumerate(range(0, count, 90_000)):
        frame[start : start + 90_000].to_parquet(folder / f"part.{part}.parquet", index=False)
    (folder / "_SUCCESS").touch()
    assert_same(tt.load(folder, remote=remote), {name: frame[name].to_numpy() for name in frame})


def test_a_column_that_no_tensor_holds_spoils_no_other(ctx, folder, remote):
    maps = pa.array([{"a": 1}, {}], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"ragged": [[1], [2, 3]], "map": maps, "x": [1, 2]}), folder / "t.pq")
    with pytest.warns(UserWarning, match="'ragged' has lists of different lengths"):
        assert_same(tt.load(folder / "t.pq", remote=remote), {"x": np.array([1, 2])})


@pytest.mark.parametrize("rows", [0, 2])
def test_pyarrow_reads_ours(ctx, folder, remote, rows):
    numbers = {code: np.arange(rows).astype(code) for code in "?bBhHiIlLefd"}
    others = {
        "image": np.arange(rows * 6).reshape(rows, 2, 3),
        "half": np.ones(rows, ml_dtypes.bfloat16),
        "text": strings("é", "")[:rows],
        "bytes": strings(b"\xff", b"\0")[:rows],
    }
    nest = {k: tt.asarray(x, tt.string if x.dtype == object else None) for k, x in others.items()}
    tt.save(path := folder / "t.parquet", numbers | nest, remote=remote)
    table = pq.read_table(path)
    assert_same({name: table[name].to_numpy() for name in numbers}, numbers)
    assert table["image"].to_pylist() == others["image"].tolist()
    assert table["text"].to_pylist() == ["é", ""][:rows]
    assert_same(tt.load(path, remote=remote), numbers | others)


@pytest.mark.parametrize(
    ("nest", "why"),
    [
        ({"a": [1, 2], "b": [1]}, "one length, and 'a' has 2, 'b' 1"),
        ({"a": 1}, "holds columns"),
        ({"a": [1j]}, "has no complex"),
    ],
)
def test_what_is_no_table_is_refused(ctx, folder, remote, nest, why):
    with pytest.raises(InvalidArgumentError, match=why):
        tt.save(folder / "t.parquet", {k: np.array(x) for k, x in nest.items()}, remote=remote)


def test_what_spark_writes(ctx, folder):
    table = pa.table({"t": pa.array([datetime.datetime(9999, 12, 31)]), "k": ["a"]})
    pq.write_table(
        table, folder / "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    with pytest.raises(InvalidArgumentError, match="cannot hold"):
        tt.load(folder / "t.parquet")
    pq.write_to_dataset(table, folder / "hive", ["k"])
    with pytest.raises(InvalidArgumentError, match="partitioned table"):
        tt.load(folder / "hive")


def test_a_truncated_file_says_so(ctx, folder, remote):
    pq.write_table(pa.table({"x": range(1000)}), path := folder / "t.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DataLossError, match="truncated"):
        tt.load(path, remote=remote)
