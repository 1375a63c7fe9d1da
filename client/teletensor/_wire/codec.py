"""Converts arrays to the bytes that go on the wire, and back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import CHUNK_BYTES

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

MAX_RANK = 64  # NumPy's limit.
ALIGNMENT = 64  # TensorFlow adopts a buffer with this alignment, and copies any other.


def aligned_array(shape: Sequence[int], dtype: np.dtype[Any], alignment: int = ALIGNMENT) -> Array:
    """Makes an uninitialised array, which by default TensorFlow can adopt with no copy."""
    size = math.prod(shape) * dtype.itemsize
    padded = np.empty(size + alignment, np.uint8)
    return np.ndarray(shape, dtype, padded.data, -padded.ctypes.data % alignment)


def wire_size(array: Array, dtype: DType) -> int:
    """Returns how many bytes `encode` would give."""
    size = array.size * dtype.itemsize
    return size + sum(map(len, array.flat)) if dtype is dtypes.string else size


def encode(array: Array, dtype: DType) -> bytes:
    """Returns the bytes of the elements as `dtype`, in C order.

    For strings, that is every length as a uint64, and then every string.
    """
    if dtype is dtypes.string:
        lengths = np.fromiter(map(len, array.flat), "<u8", array.size)
        return b"".join((lengths.data, *array.flat))
    return array.astype(dtype.dtype, copy=False).tobytes()


def encode_value(array: Array, dtype: DType) -> pb.Value:
    """Makes a `Value` message that holds the whole array."""
    return pb.Value(dtype=dtype._code, shape=array.shape, data=encode(array, dtype))


def is_encoded(array: Array, dtype: DType) -> bool:
    """Whether an array of numbers is in memory just as it goes on the wire."""
    return bool(array.flags.c_contiguous and array.dtype == dtype.dtype)


def encode_pieces(array: Array, dtype: DType) -> Iterator[memoryview]:
    """Yields what `encode` gives, a piece at a time. Each is valid until the next is asked for."""
    if dtype is dtypes.string:
        flat = np.frombuffer(encode(array, dtype), np.uint8)
    elif is_encoded(array, dtype):
        flat = array.reshape(-1).view(np.uint8)
    else:
        # Strides, byte order and dtype are put right piece by piece, with no second whole copy.
        pieces: Any = np.nditer(
            array,
            flags=("external_loop", "buffered", "zerosize_ok"),
            op_dtypes=dtype.dtype,
            order="C",
            casting="unsafe",
            buffersize=CHUNK_BYTES // dtype.itemsize,
        )
        for piece in pieces:
            yield np.ascontiguousarray(piece).view(np.uint8).data
        return
    for start in range(0, flat.size, CHUNK_BYTES):
        yield flat[start : start + CHUNK_BYTES].data


def least_size(dtype: DType, shape: Sequence[int]) -> int:
    """Returns a tensor's size on the wire, which only strings and variants can exceed."""
    return math.prod(shape) * dtype.itemsize


def check_rank(shape: Sequence[int]) -> None:
    """Raises if a shape has more axes than NumPy allows."""
    if len(shape) > MAX_RANK:
        raise InvalidArgumentError(f"rank {len(shape)} is over the limit of {MAX_RANK}")


def check_size(dtype: DType, shape: Sequence[int], size: int) -> None:
    """Raises unless `size` bytes can be the elements of such a tensor."""
    check_rank(shape)
    if any(dim < 0 for dim in shape):
        raise InvalidArgumentError(f"shape {tuple(shape)} has a negative dimension")
    needed = least_size(dtype, shape)
    if size < needed or (size > needed and dtype not in (dtypes.string, dtypes.variant)):
        raise InvalidArgumentError(
            f"a {dtype} tensor of shape {tuple(shape)} takes {needed} bytes, but {size} were sent"
        )


def decode(data: bytes | Bytes, dtype: DType, shape: Sequence[int]) -> Array:
    """Returns the array that `data` holds. It shares `data`'s memory, unless it is of strings."""
    check_size(dtype, shape, len(data))
    if dtype is dtypes.string:
        flat = _decode_strings(np.frombuffer(data, np.uint8), math.prod(shape))
    else:
        flat = np.frombuffer(data, dtype.dtype)
    try:
        return flat.reshape(shape)
    except ValueError as error:  # No elements, but dimensions whose product overflows.
        raise InvalidArgumentError(f"shape {tuple(shape)}: {error}") from None


def _decode_strings(data: Bytes, count: int) -> Array:
    position = 8 * count
    lengths = np.frombuffer(data[:position].tobytes(), "<u8").tolist()
    if position + sum(lengths) != len(data):
        raise InvalidArgumentError(
            f"the strings' lengths add up to {sum(lengths)} bytes, "
            f"but {len(data) - position} were sent"
        )
    view = data.data
    strings = np.empty(count, object)
    for index, length in enumerate(lengths):
        strings[index] = bytes(view[position : position + length])
        position += length
    return strings
