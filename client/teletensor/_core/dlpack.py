"""Other libraries' arrays as NumPy's and back, in dtypes that NumPy's DLPack does not know.

Such an array crosses as unsigned integers of its width, and its capsule's dtype is rewritten.
"""

import ctypes
from typing import Any

import numpy as np

from teletensor._wire import dtypes
from teletensor._wire.codec import Array
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidTypeError

CPU = (1, 0)

# The numbers and layouts here are those of dlpack.h.
_UINT = 1
_CODES = {
    dtypes.bfloat16: 4,
    dtypes.as_dtype("float8_e4m3b11fnuz"): 9,
    dtypes.as_dtype("float8_e4m3fn"): 10,
    dtypes.as_dtype("float8_e4m3fnuz"): 11,
    dtypes.as_dtype("float8_e5m2"): 12,
    dtypes.as_dtype("float8_e5m2fnuz"): 13,
}
_DTYPES = {(code, 8 * dtype.itemsize): dtype for dtype, code in _CODES.items()}
_NUMPY_CODES = (0, 1, 2, 5, 6)  # Integers, unsigned ones, floats, complex numbers and booleans.


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned. The older DLManagedTensor starts with its tensor."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    """The struct inside a capsule, whose fields can be changed in place."""
    name = _capsule_name(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise InvalidTypeError(f"__dlpack__ gave a capsule named {name!r}, which holds no tensor")
    offset = _Versioned.tensor.offset if name == b"dltensor_versioned" else 0
    return _Tensor.from_address(_capsule_pointer(capsule, name) + offset)


class _AsIntegers:
    """Stands for an array, and gives NumPy integers in place of a dtype that it does not know."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self.dtype: DType | None = None  # What the integers stand for.

    def __dlpack_device__(self) -> Any:
        return self._source.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        self.dtype = _DTYPES.get((tensor.code, tensor.bits))
        if self.dtype is not None:
            tensor.code = _UINT
        elif tensor.code not in _NUMPY_CODES:
            name = getattr(self._source, "dtype", f"DLPack's type {tensor.code}")
            raise InvalidTypeError(f"no dtype here matches {name}: convert the array first")
        return capsule


def has_added_dtype(source: Any) -> bool:
    """Whether it is a NumPy array of a dtype such as ml_dtypes's, which NumPy does not export."""
    return isinstance(source, np.ndarray) and source.dtype.isbuiltin == 2


def import_array(source: Any, *, may_copy: bool = True) -> Array:
    """An array over the memory of `source`, or a copy if that is not the CPU's."""
    if has_added_dtype(source):
        return np.asarray(source).view()
    # PyTorch exports no tensor that requires a gradient, and a lazily negated one with wrong signs.
    if getattr(source, "requires_grad", False):
        source = source.detach()
    if hasattr(source, "resolve_neg"):
        source = source.resolve_conj().resolve_neg()
    stand_in = _AsIntegers(source)
    if tuple(source.__dlpack_device__()) == CPU:
        array = np.from_dlpack(stand_in)
    else:
        array = np.from_dlpack(stand_in, device="cpu", copy=None if may_copy else False)
    return array if stand_in.dtype is None else array.view(stand_in.dtype.dtype)


def can_export(dtype: DType) -> bool:
    """Whether DLPack has a type for `dtype`."""
    return dtype._in_numpy or dtype in _CODES


def export_array(array: Array, dtype: DType, **options: Any) -> Any:
    """A DLPack capsule for `array`, even in a dtype that NumPy does not export."""
    if dtype._in_numpy:
        return array.__dlpack__(**options)
    capsule = array.view(f"u{dtype.itemsize}").__dlpack__(**options)
    _tensor_in(capsule).code = _CODES[dtype]
    return capsule
