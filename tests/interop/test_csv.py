"""CSV as people save it."""

import gzip

import numpy as np
import pandas as pd
import pytest

import teletensor as tt
from teletensor.errors import InvalidArgumentError
from tests.support.files import assert_same, nanoseconds, strings

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CLEAN = "id,température,city,day\n1,2.5,Zürich,2024-02-29\n2,,Oslo,\n3,-1e3,Bern,1999-12-31\n"
TABLE = {
    "id": np.array([1, 2, 3]),
    "température": np.array([2.5, np.nan, -1000]),
    "city": strings("Zürich", "Oslo", "Bern"),
    "day": nanoseconds("2024-02-29", "NaT", "1999-12-31"),
}
QUOTED = "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines())
SEMICOLONS = CLEAN.replace(",", ";")


def load(folder, content, name="t.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return tt.load(folder / name, **options)


LIKE_CLEAN = {
    "clean": CLEAN,
    "mark": "\ufeff" + CLEAN,
    "mark and quotes": "\ufeff" + QUOTED,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n") + "  \n",
    "all at once": "\ufeff\r\n" + QUOTED.replace("\n", "\r\n\r\n"),
    "no last newline": CLEAN.rstrip(),
    "last comma": CLEAN.replace("\n", ",\n"),
    "space for missing": CLEAN.replace("2,,", "2, ,"),
    "marked missing": CLEAN.replace("2,,", "2,NA,"),
}


@pytest.mark.parametrize("case", LIKE_CLEAN)
def test_it_reads_like_a_clean_file(ctx, folder, remote, case):
    assert_same(load(folder, LIKE_CLEAN[case], remote=remote), TABLE)


def test_other_names(ctx, folder, remote):
    assert_same(load(folder, CLEAN.replace(",", "\t"), "T.TSV", remote=remote), TABLE)
    assert_same(load(folder, gzip.compress(CLEAN.encode()), "t.csv.gz", remote=remote), TABLE)
    assert_same(load(folder, CLEAN, "t.txt", remote=remote, delimiter=","), TABLE)
    with pytest.raises(InvalidArgumentError, match="is a text file.*delimiter="):
        tt.load(folder / "t.txt", remote=remote)


# The arguments that each needs, in the order in which its errors ask for them.
NEEDING = {
    "semicolons": (SEMICOLONS, {"delimiter": ";"}),
    "tabs": (CLEAN.replace(",", "\t"), {"delimiter": "\t"}),
    "bars": (CLEAN.replace(",", "|"), {"delimiter": "|"}),
    "European": (SEMICOLONS.replace(".", ","), {"delimiter": ";", "decimal": ","}),
    "quoted commas": (QUOTED.replace(".", ","), {"decimal": ","}),
    "Windows": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "UTF-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "title": ("Weather\n\n" + CLEAN, {"skip_rows": 2}),
    "comments": ("# made in 2024, by hand\n# v2\n" + CLEAN, {"skip_rows": 2}),
    "padded title": ("Weather,,,\n" + CLEAN, {"skip_rows": 1}),
    "title and semicolons": ("Weather\n" + SEMICOLONS, {"delimiter": ";", "skip_rows": 1}),
}


@pytest.mark.parametrize("case", NEEDING)
def test_the_error_names_the_argument_that_is_needed(ctx, folder, remote, case):
    (content, needed), given = NEEDING[case], {}
    for name, value in needed.items():
        with pytest.raises(InvalidArgumentError, match=f"{name}="):
            load(folder, content, remote=remote, **given)
        given[name] = value
    assert_same(load(folder, content, remote=remote, **given), TABLE)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1,2\n3,4\n", {}, "header=False"),
        ("1,5;2,5\n3,5;4,5\n", {}, "delimiter=';'"),
        ("a b\n1 2\n3 4\n", {}, "delimiter=' '"),
        ("a,b\n1,2\n", {"delimiter": ";"}, "delimiter=','"),
        ("x\n1,5\n2,5\n", {}, "decimal=','"),
        ("a;b\n1.5;2\n", {"delimiter": ";", "decimal": ","}, "decimal='.'"),
        ("a,b\nm,kg\n1,2\n3,4\n5,6\n", {}, "row of units"),
        ("name;Temp, C\nx;2,5\ny;4,5\n", {}, "delimiter=';'"),
        ('a,b\n1,x\n2,"open\n' + "3,y\n" * 99, {}, "a quote on line 3 never closes"),
        ("a,b\n1,2\n3\n", {}, "the row '3' has 1"),
        ("a,a\n1,2\n", {}, "two columns named 'a'"),
        ("", {}, "no rows"),
        ("a\n1\n", {"skip_rows": 5}, "no rows after skip_rows=5"),
        ("a\n1\n", {"delimiter": "::"}, "one ASCII character"),
        ("a\n1\n", {"encoding": "klingon"}, "no encoding"),
        ("a\n1\nNA\n", {"dtype": "int32"}, "'a' has a missing number"),
        ("<!DOCTYPE html>\n", {}, "is a web page"),
    ],
)
def test_errors(ctx, folder, remote, content, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        load(folder, content, remote=remote, **options)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1,2\n3,4\n", {"header": False}, {"0": np.array([1, 3]), "1": np.array([2, 4])}),
        ("a, b\n1, 2.5\n", {}, {"a": np.array([1]), "b": np.array([2.5])}),
        ('a\n"x, ""y""\nz"\nNA\n', {}, {"a": strings('x, "y"\nz', "NA")}),
        ("a,b\n1,x;y\n2,z;w\n", {}, {"a": np.array([1, 2]), "b": strings("x;y", "z;w")}),
        ("full name\nAda L\nAlan T\n", {}, {"full name": strings("Ada L", "Alan T")}),
        ("zip\n01234\n", {"dtype": {"zip": tt.string}}, {"zip": strings("01234")}),
        ('a\n5" disk\n', {}, {"a": strings('5" disk')}),
        ("ip\n192.168.100.200\n", {}, {"ip": strings("192.168.100.200")}),
        (f"a\n{2**64 - 3}\n1\n", {"dtype": "uint64"}, {"a": np.array([2**64 - 3, 1], "u8")}),
        ("a,b", {}, {"a": np.zeros(0), "b": np.zeros(0)}),
        ("a\nTrue\nfalse\n", {}, {"a": np.array([True, False])}),
        ("a\n1\n  \n2\n", {}, {"a": np.array([1, 2])}),
        ("t\n2024-01-01T01:00:00+01:00\n", {}, {"t": nanoseconds("2024-01-01")}),
    ],
)
def test_small_tables(ctx, folder, content, options, expected):
    assert_same(load(folder, content, **options), expected)


def test_the_last_of_a_million_rows_decides_the_dtype(ctx, folder, remote):
    count = 1_000_000
    rows = "".join(f"{n},{n},\n" for n in range(count))
    table = load(folder, f"a,b,c\n{rows}0.5,,7\n", remote=remote)
    expected = pd.read_csv(folder / "t.csv")
    assert_same(table, {name: expected[name].to_numpy() for name in expected})


def test_newlines_in_quotes_that_start_far_down(ctx, folder):
    plain, quoted = "1,plain\n" * 300_000, '2,"a\n3,b"\n' * 300_000
    table = load(folder, f"n,text\n{plain}{quoted}")
    assert table["text"].tolist() == [b"plain"] * 300_000 + [b"a\n3,b"] * 300_000


def test_a_stray_word_among_numbers_warns(ctx, folder, remote):
    with pytest.warns(UserWarning, match="'a' has numbers, but is read as text because of 'oops'"):
        load(folder, "a\n1\n2\noops\n3\n", remote=remote)
    with pytest.warns(UserWarning, match="because of 'X'"):
        load(folder, "chr,n\nX,1\n1,2\n2,3\n3,4\n", remote=remote)
    with pytest.warns(UserWarning, match="beyond int64"):
        load(folder, f"id\n{2**63 + 1}\n", remote=remote)
    with pytest.warns(UserWarning, match="'01/02/2024' is no date in the form"):
        load(folder, "day\n01/02/2024\n", remote=remote)


def test_a_reader_gives_a_column_twice(ctx, folder, remote):
    load(folder, CLEAN)
    reader = tt.CheckpointReader(folder / "t.csv", remote)
    assert [reader.get_tensor("id").tolist() for _ in range(2)] == [[1, 2, 3]] * 2


def test_saving_gives_a_checkpoint_and_says_so(ctx, folder, remote):
    with pytest.warns(UserWarning, match="out.csv gets a TensorFlow checkpoint"):
        tt.save(folder / "out.csv", {"x": 1}, remote=remote)
    assert int(tt.load(folder / "out.csv", remote=remote)["x"]) == 1
    with pytest.warns(UserWarning, match="is read as the checkpoint"):
        assert list(load(folder, CLEAN, "out.csv", remote=remote)) == ["x"]
