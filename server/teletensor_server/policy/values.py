"""Readers of the kinds of value that settings have. Each takes text, or raises ValueError."""

import contextlib
import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path

from teletensor._wire.addresses import Address, parse_address
from teletensor._wire.errors import InvalidArgumentError

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.I | re.ASCII)
_DURATION = re.compile(r"(.*?)\s*(ms|s|sec|m|min|h|d)?", re.I | re.S)
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def size(text: str) -> int:
    """Reads a number of bytes.

    `8GB` counts in thousands. `8GiB`, `8Gi` and, as in Docker, `8g` count in 1024s.
    """
    match = _SIZE.fullmatch(text.replace("_", ""))
    if match is None:
        raise ValueError(f"{text!r} is not a size: write one such as 256MiB or 8GB")
    number, prefix, binary, unit = match.groups()
    base = 1000 if unit and not binary else 1024
    amount = Fraction(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0)
    if 0 < amount < 1024:
        raise ValueError(f"{text!r} is under 1 KiB: give a unit, as in 256MiB or 8GB")
    return min(int(amount), 1 << 62)


def seconds(text: str) -> float:
    """Reads a duration, such as `30`, `10m` or `12h`."""
    match = _DURATION.fullmatch(text)
    assert match is not None
    try:
        amount = float(match[1]) * _SECONDS[(match[2] or "s").lower()]
    except ValueError:
        amount = math.nan
    if not 0 <= amount < 1e9:
        raise ValueError(f"{text!r} is not a time: write seconds from 0, or one such as 10m or 12h")
    return amount


def count(most: int) -> Callable[[str], int]:
    """Returns a reader of whole numbers from 1 to `most`."""

    def read(text: str) -> int:
        if not (text.isascii() and text.isdigit() and 1 <= int(text) <= most):
            raise ValueError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return read


def one_of(*choices: str) -> Callable[[str], str]:
    """Returns a reader of these words, in any case."""

    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is not {' or '.join(choices)}")
        return text.lower()

    return read


def switch(text: str) -> bool:
    """Reads true or false."""
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError(f"{text!r} is neither true nor false")


def path(text: str) -> Path:
    """Reads a path, in which `~` is the home folder."""
    return Path(text).expanduser()


def web_listener(text: str) -> Address:
    """Reads a HOST:PORT to listen on, which may be written as a URL."""
    return tcp_listener(re.sub("^https?://", "", text))


def tcp_listener(text: str) -> Address:
    """Reads a HOST:PORT to listen on."""
    with contextlib.suppress(InvalidArgumentError):
        if not (address := listener(text)).is_unix:
            return address
    raise ValueError(f"it takes HOST:PORT, such as 127.0.0.1:7110 or [::1]:7110, not {text!r}")


def second_listener(text: str) -> Address:
    """Reads a HOST:PORT that must have its port, since the default is that of `--listen`."""
    address = tcp_listener(text)
    if str(address.port) not in text.rpartition(":")[2]:
        raise ValueError(f"it takes HOST:PORT, and {text!r} has no port")
    return address


def listener(text: str) -> Address:
    """Reads a HOST:PORT or a unix:PATH to listen on."""
    return parse_address(text, listening=True)
