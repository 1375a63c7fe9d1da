"""Reads small text files, as editors on any system save them."""

import codecs
import os
from pathlib import Path

from teletensor._wire.errors import InvalidArgumentError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, what: str) -> str:
    """Reads a file, less any byte order mark and with plain newlines. `what` names it in errors."""
    try:
        data = Path(path).expanduser().read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`.
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgumentError(f"{what} {path} is not text: save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
