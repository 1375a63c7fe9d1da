"""Finds the signs that a CSV file needs an argument which was not given.

Such a file usually parses all the same, into columns that are wrong. Nothing here guesses the
argument and goes on: each sign is an error that names it.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from teletensor._formats.options import Options
from teletensor._wire.errors import InvalidArgumentError

_DELIMITERS = ",;\t|"
_NUMBER = r"^\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*$"
_GROUPED_NUMBER = r"^\s*[-+]?\d{1,3}([., ']\d{3})+([.,]\d+)?\s*$"
_DATE = r"^\s*(\d\d?[./-]\d\d?[./-]\d{4}|\d{4}[./]\d\d?[./]\d\d?|\d\d?/\d\d?/\d\d)\b"
_IP_ADDRESS = r"^\d{1,3}(\.\d{1,3}){3}$"
_PREAMBLE_ROWS = 20  # Text below this many rows is no title, nor a row of units.


def is_number(text: str) -> bool:
    return re.match(_NUMBER, text) is not None


def encoding_error(shown: object, options: Options, start: bytes = b"") -> InvalidArgumentError:
    """Makes the error for text that does not decode. `start` is the file's first bytes."""
    likely = "utf-16" if b"\0" in start[:64] else "cp1252"
    return InvalidArgumentError(
        f"{shown} is not in {options.encoding or 'UTF-8'}. Give its encoding, such as "
        f"encoding={likely!r}"
    )


def check_delimiter(shown: object, options: Options, delimiter: str, lines: Sequence[str]) -> None:
    """Raises if the first lines, which are not blank, are split by another character."""
    is_used = any(delimiter in line for line in lines)
    if options.delimiter == "," or (options.delimiter and is_used):
        return
    bare = [re.sub(r'"[^"]*"', "", line) for line in lines]
    others = (each for each in _DELIMITERS if each not in (delimiter, options.decimal))
    found = next((each for each in others if _splits(each, delimiter, bare)), None)
    if found is None and not options.delimiter and _are_spaced_numbers(delimiter, bare):
        found = " "
    if found:
        raise InvalidArgumentError(
            f"{shown} does not seem to be split by {delimiter!r}: it starts {lines[0][:60]!r}. "
            f"Pass delimiter={found!r}, or delimiter=',' if that is right after all"
        )


def _splits(other: str, delimiter: str, lines: Sequence[str]) -> bool:
    """Whether a line that could be the header has only `other`, and the rows have as many."""
    later = lines[len(lines) // 2 :]  # Past any title.
    is_even = len({line.count(other) for line in later}) == 1 and other in later[0]
    is_in_all_alike = is_even and lines[0].count(other) == later[0].count(other) and other != ","
    if other in lines[0] and (delimiter not in lines[0] or is_in_all_alike):
        return True
    headers = [x for x in lines[:_PREAMBLE_ROWS] if other in x and delimiter not in x]
    # With no header, "1,5;2,5" has both. A comma between digits is then the decimal mark.
    are_numbers = other in lines[0] and all(map(is_number, lines[0].split(other)))
    return is_even and (are_numbers or (bool(headers) and delimiter not in lines[0]))


def _are_spaced_numbers(delimiter: str, lines: Sequence[str]) -> bool:
    """Whether the lines have equally many words, with a number among them, and no delimiter."""
    width, later = len(lines[0].lstrip("# ").split()), lines[len(lines) // 2 :]
    return width > 1 and all(
        delimiter not in line and len(line.split()) == width and any(map(is_number, line.split()))
        for line in later
    )


def uneven_row(shown: object, options: Options, row: Any) -> InvalidArgumentError:
    """Makes the error for a row that has more or fewer fields than the first."""
    advice = "If the table starts further down, pass skip_rows="
    if options.decimal is None and row.expected_columns == 1 and is_number(row.text):
        advice = "If that is one number, pass decimal=',' and delimiter=';'"
    elif row.actual_columns < row.expected_columns:
        advice = "Complete or remove it, or if the table starts further down, pass skip_rows="
    return InvalidArgumentError(
        f"{shown}: its first row has {row.expected_columns} fields, but the row "
        f"{row.text[:60]!r} has {row.actual_columns}. {advice}"
    )


def check_quotes_close(shown: object, delimiter: str, lines: Iterable[str]) -> None:
    """Raises if a quote never closes, which pyarrow lets swallow the rest of the file."""
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    last = 0
    try:
        for _ in rows:
            last = rows.line_num
    except csv.Error as error:
        if "expected after" not in str(error):  # That is a stray quote, which loses nothing.
            raise InvalidArgumentError(
                f"{shown}: a quote on line {last + 1} never closes"
            ) from None


def check_header(shown: object, options: Options, names: Sequence[str]) -> None:
    """Raises if the first row does not look like the columns' names."""
    given = [name for name in names if name]
    counted = [str(number) for number in range(len(given))]  # As pandas writes for no names.
    if options.header is None and given and all(map(is_number, given)) and given != counted:
        raise InvalidArgumentError(
            f"{shown} starts with a row of numbers. Pass header=False if that is data, or "
            "header=True if those are the columns' names"
        )
    twice, count = next(iter(Counter(given).most_common(1)), ("", 0))
    if count > 1:
        raise InvalidArgumentError(
            f"{shown} has two columns named {twice!r}. Rename one, or number them all with "
            "skip_rows=1 and header=False"
        )


def check_text_column(shown: str, options: Options, column: Any, is_all_text: bool) -> str | None:
    """Raises if a column that was read as text has numbers. It returns a warning if many are.

    `is_all_text` says that no column has only numbers, as none has below a title.
    """
    values = column.drop_null()
    if len(values) and pc.all(pc.match_substring_regex(values[:1000], _DATE)).as_py():
        return f"{shown} is read as text: {values[0].as_py()!r} is no date in the form 2024-02-29"
    is_address = pc.match_substring_regex(values[:1000], _IP_ADDRESS)
    if not len(values) or pc.all(is_address).as_py() or _share_of_numbers(values[:1000]) < 0.5:
        return None
    keep = "or keep it as text with dtype={name: 'string'}"
    is_text = pc.invert(_are_numbers(values))
    if not pc.any(is_text).as_py():
        mark = "." if options.decimal == "," else ","
        example = values.filter(pc.match_substring(values, mark))[:1] or values[:1]
        raise InvalidArgumentError(
            f"{shown} has numbers such as {example[0].as_py()!r}. If {mark!r} starts their "
            f"fraction, pass decimal={mark!r}. Marks between thousands cannot be read: remove "
            f"them, {keep}"
        )
    places = pc.indices_nonzero(is_text)
    count, first = len(places), values[places[0].as_py()].as_py()
    is_on_top = places[-1].as_py() == count - 1 < _PREAMBLE_ROWS
    if is_on_top and is_all_text and options.header is not True and len(values) > 2 * count:
        raise InvalidArgumentError(
            f"{shown} has numbers below {first!r}. If a title comes before the names, pass "
            f"skip_rows=. For a row of units, skip the names too and pass header=False. If it is "
            "data, pass header=True"
        )
    return f"{shown} has numbers, but is read as text because of {first!r}"


def _are_numbers(values: Any) -> Any:
    return pc.match_substring_regex(values, f"{_NUMBER}|{_GROUPED_NUMBER}")


def _share_of_numbers(values: Any) -> float:
    return float(pc.mean(_are_numbers(values).cast(pa.float64())).as_py())
