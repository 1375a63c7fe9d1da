"""`tt.open_array`: an array that stays in its file, and is read a part at a time."""

import math
from typing import Any

import numpy as np

from teletensor._array.rules.conversion import target_device
from teletensor._core.callers import warn
from teletensor._core.device import Device
from teletensor._core.tensor import Tensor
from teletensor._formats.options import Options
from teletensor._formats.selections import Selection
from teletensor._interop.file_keys import split_key
from teletensor._interop.paths import PathLike, check_immediate, path_text
from teletensor._interop.readers import CheckpointReader
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError


class FileArray:
    """An array in a file. Index it as in NumPy to read that part, which gives a tensor.

    `open_array` makes one. If the file is replaced, a read raises `AbortedError`.
    """

    def __init__(self, reader: CheckpointReader, name: str) -> None:
        self._reader, self._name = reader, name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._reader._entries[self._name].shape

    @property
    def dtype(self) -> DType:
        """That of the tensors that it gives, in which packed numbers and dates are decoded."""
        return self._reader._entries[self._name].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("an array with no dimensions has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Tensor:
        check_immediate("an array in a file")
        axes, rest = split_key(key, self.shape)
        (part,) = self._reader._select([Selection(self._name, axes, self.dtype)])
        return part if rest is None else part[rest]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Reads it all. Without this, NumPy would read it an element at a time."""
        return np.array(self[...], dtype, copy=copy)

    def __repr__(self) -> str:
        name = "" if self._reader._is_single else f" {self._name!r}"
        return f"<FileArray{name} in {self._reader._path}: {self.dtype} {self.shape}>"


def open_array(
    path: PathLike,
    name: str | None = None,
    remote: bool = False,
    device: Device | str | None = None,
) -> FileArray:
    """Opens an array in a file, and reads only its shape and dtype.

    Args:
        path: A file of `.npy`, safetensors, Zarr, HDF5 or NetCDF-4.
        name: Which of the file's arrays. It is not needed if there is only one.
        remote: Whether the path is the worker's. Then no data passes through this process.
        device: Where the parts go. With a mesh or a layout, each worker reads its share of a part.
    """
    text = path_text("open_array", path, remote)
    check_immediate("open_array")
    if not isinstance(name, str | None):
        raise InvalidTypeError(f"open_array: the name is a string, not {name!r:.60}")
    options = Options(None if name is None else [name])
    reader = CheckpointReader._with_options(text, remote, target_device(device), options)
    listed = list(reader._listed)
    if name is None and len(listed) != 1:
        shown = ", ".join(map(repr, listed[:8])) + (", ..." if len(listed) > 8 else "")
        raise InvalidArgumentError(f"{text} has {len(listed)} arrays, so give a name: {shown}")
    name = listed[0] if name is None else name
    reader._check_name(name)
    if name in reader._warnings:
        warn(reader._warnings[name], UserWarning)
    return FileArray(reader, name)
