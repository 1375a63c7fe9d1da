"""What a load says about how its file is to be opened."""

import codecs
from dataclasses import dataclass, field
from typing import Any

from teletensor._wire.errors import InvalidArgumentError

_CSV_OPTIONS = ("delimiter", "decimal", "encoding", "skip_rows", "header")


@dataclass(frozen=True)
class Options:
    """The arguments of `tt.load` that bear on opening. It is sent to a worker as JSON.

    Attributes:
        names: The tensors that will be read. A format may leave the others out of its list.
        dtypes: The name of the dtype that a tensor will be converted to, by its own name.
        dtype: The same, for all numbers.
    """

    names: list[str] | None = None
    dtypes: dict[str, str] = field(default_factory=dict)
    dtype: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    header: bool | None = None

    def __post_init__(self) -> None:
        for name in ("delimiter", "decimal"):
            value = getattr(self, name)
            is_fit = isinstance(value, str) and len(value) == 1 and value.isascii()
            if value is not None and (not is_fit or value in '"\r\n\0'):
                raise InvalidArgumentError(f"load: {name}= is one ASCII character, not {value!r}")
        if self.skip_rows is not None and (type(self.skip_rows) is not int or self.skip_rows < 0):
            raise InvalidArgumentError(f"load: skip_rows= is a count, not {self.skip_rows!r}")
        if not isinstance(self.header, bool | None):
            raise InvalidArgumentError(f"load: header= is True or False, not {self.header!r}")
        if self.encoding is not None and not _is_encoding(self.encoding):
            raise InvalidArgumentError(f"load: encoding={self.encoding!r} is no encoding of text")

    def check_format(self, shown: object, format: str) -> None:
        """Raises if an argument is for CSV, and the file is not."""
        if self.for_csv and format != "csv":
            raise InvalidArgumentError(f"{shown} is {format}, and {self.for_csv[0]}= is for CSV")

    @property
    def for_csv(self) -> list[str]:
        """The names of those that are given, and that only a CSV file has a use for."""
        return [name for name in _CSV_OPTIONS if getattr(self, name) is not None]


def _is_encoding(name: Any) -> bool:
    try:
        return isinstance(name, str) and codecs.lookup(name)._is_text_encoding
    except (LookupError, ValueError):
        return False
