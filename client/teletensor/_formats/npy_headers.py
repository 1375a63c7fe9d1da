"""The header of a .npy file: its array's layout, or why the array cannot be a tensor."""

import io
import re
import tokenize
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from teletensor._formats.arrays import Unreadable
from teletensor._formats.conventions import meaning_of
from teletensor._formats.formats import damaged
from teletensor._wire import codec
from teletensor._wire.errors import InvalidTypeError

# For each major version of the format, the size of the number that gives the header's length.
_LENGTH_BYTES = {1: 2, 2: 4, 3: 4}
_MAX_BYTES = 1 << 20  # Only a dtype with many fields takes more than a hundred or so.
_PICKLED = "holds pickled Python objects, which could run any code. Save numbers or strings"
_RECORDS = "has a structured dtype, which TensorFlow lacks. Save each field as an array"
# By NumPy's letter for a kind of dtype.
_ADVICE = {
    "f": "Save this long double as .astype('float64')",
    "c": "Save this long double as .astype('complex128')",
    "V": "NumPy writes bfloat16 and float8 as such raw bytes; .safetensors keeps their dtype",
}


class Header(NamedTuple):
    """How the array in a .npy file is laid out."""

    stored: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool
    size: int  # The header's own, in bytes. The elements follow it.


def read_header(what: str, file: IO[bytes]) -> Header | Unreadable:
    """Reads the header of a .npy, or says why its array cannot be loaded.

    `file` is at its start, and `what` names it in messages.
    """
    start = file.read(npy.MAGIC_LEN)
    if not start.startswith(npy.MAGIC_PREFIX):
        return Unreadable("?", None, f"{what} is not a NumPy array")
    if len(start) < npy.MAGIC_LEN:
        raise damaged(what, "it ends inside its header")
    major, minor = start[-2:]
    if major not in _LENGTH_BYTES:
        return Unreadable(
            "?", None, f"{what} has version {major}.{minor} of .npy, which is unknown"
        )
    length = int.from_bytes(file.read(_LENGTH_BYTES[major]), "little")
    text = file.read(min(length, _MAX_BYTES))
    if len(text) < min(length, _MAX_BYTES):
        raise damaged(what, "it ends inside its header")

    # NumPy's public parser refuses these two, although NumPy writes them.
    if re.search(rb"'descr': *\[", text):
        if b"'|O'" in text:
            return Unreadable("structured", _shape_in(text), f"{what} {_PICKLED}")
        return Unreadable("structured", _shape_in(text), f"{what} {_RECORDS}")
    if descr := re.search(rb"'descr': *'[<>|](f1|W\d+)'", text):  # Of ml_dtypes.
        name = descr[1].decode()
        why = f"has dtype {name}, which only its writer knows; .safetensors keeps such dtypes"
        return Unreadable(name, _shape_in(text), f"{what} {why}")

    shape, fortran, stored = _parse(what, text.rstrip())
    if why_not := _why_no_tensor(stored, shape):
        return Unreadable(str(stored), shape, f"{what} {why_not}")
    return Header(stored, shape, fortran, npy.MAGIC_LEN + _LENGTH_BYTES[major] + length)


def _parse(what: str, text: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Parses a header's text into the shape, whether it is in Fortran order, and the dtype.

    One parser serves every version, as they differ only in how they store the length and the names
    of fields.
    """
    parse: Any = npy.read_array_header_2_0
    try:
        shape, fortran, stored = parse(io.BytesIO(len(text).to_bytes(4, "little") + text))
    except (ValueError, SyntaxError, TypeError, RecursionError, tokenize.TokenError) as error:
        raise damaged(what, error) from None
    return shape, fortran, stored


def _shape_in(text: bytes) -> tuple[int, ...] | None:
    """Finds the shape in a header that NumPy will not parse."""
    shape = re.search(rb"'shape': *\(([\d, ]{0,999})\),? *\}", text)
    return tuple(map(int, re.findall(rb"\d+", shape[1]))) if shape else None


def _why_no_tensor(stored: np.dtype[Any], shape: tuple[int, ...]) -> str | None:
    """Says why such an array cannot be a tensor, or returns None if it can."""
    if stored.hasobject:
        return _PICKLED
    if len(shape) > codec.MAX_RANK:
        return f"has rank {len(shape)}, which is over the limit of {codec.MAX_RANK}"
    try:
        meaning_of("", stored, {})
    except InvalidTypeError:
        advice = _ADVICE.get(stored.kind, "Convert it")
        return f"has dtype {stored}, which TensorFlow lacks. {advice}"
    return None
