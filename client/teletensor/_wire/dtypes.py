"""Element types, numbered as in TensorFlow."""

import builtins
from functools import cached_property
from typing import Any, Literal

import numpy as np

from teletensor._wire.errors import InvalidTypeError

Kind = Literal["bool", "int", "uint", "float", "complex", "quantized", "string", "opaque"]
NUMERIC_KINDS = ("bool", "int", "uint", "float", "complex")

_LETTERS = {"bool": "b", "int": "i", "uint": "u", "float": "f", "complex": "c", "string": "O"}

_BY_CODE: dict[int, "DType"] = {}
_BY_NAME: dict[str, "DType"] = {}


class DType:
    """The type of a tensor's elements. It equals the NumPy dtype of the same name."""

    def __init__(self, name: str, code: int, kind: Kind, itemsize: int) -> None:
        self.name = name
        self.__name__ = name  # For code that expects a type such as `np.float32`.
        self.itemsize = itemsize
        self._code = code  # TensorFlow's number for it, which is also the wire's.
        self._kind = kind
        self._in_numpy: builtins.bool = kind in NUMERIC_KINDS and hasattr(np, name)
        # Kernels that only move numbers take these, and not `float8` or the narrower ones.
        self._has_kernels = self._in_numpy or name == "bfloat16"
        self._hash = hash(np.dtype(name) if self._in_numpy else name)
        _BY_CODE[code] = _BY_NAME[name] = self

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of `.numpy()`. NumPy reads this, so `np.zeros(3, tt.float32)` works."""
        if self._in_numpy:
            return np.dtype(self.name)
        if self._kind == "string":
            return np.dtype(object)
        if self._kind == "quantized":
            return np.dtype(self.name[1:])
        if self._kind == "opaque":
            raise InvalidTypeError(f"a {self.name} tensor has no NumPy form; only ops can use it")
        import ml_dtypes  # Slow to import, and few programs need it.

        element: type[np.generic] = getattr(ml_dtypes, self.name)
        return np.dtype(element)

    @property
    def kind(self) -> str:
        """NumPy's letter for the kind. It is "f" for `bfloat16` too."""
        return _LETTERS.get(self._kind, "V")

    def __getattr__(self, name: str) -> Any:
        """Gives `.type`, and the other attributes that libraries read from NumPy's dtypes."""
        if name.startswith("_") or self._kind == "opaque" or not hasattr(np.dtype, name):
            raise AttributeError(f"a dtype has no attribute {name!r}")
        return getattr(self.dtype, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes it pass for NumPy's dtype, which xarray demands, and which has no subclasses."""
        return type(self.dtype) if self._in_numpy else DType

    def __call__(self, value: Any = 0) -> Any:
        """Converts a number or an array, as `np.float32(value)` does. A tensor stays a tensor."""
        if hasattr(value, "astype"):
            return value.astype(self)
        return np.array(value, self.dtype)[()]

    def __eq__(self, other: object) -> builtins.bool:
        if isinstance(other, DType):
            return self is other
        if isinstance(other, np.dtype | str) or (
            isinstance(other, type) and issubclass(other, np.generic | int | float | complex)
        ):
            try:
                return self is as_dtype(other)
            except InvalidTypeError:
                return False
        return NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"teletensor.{self.name}"


bool = DType("bool", 10, "bool", 1)
int8 = DType("int8", 6, "int", 1)
int16 = DType("int16", 5, "int", 2)
int32 = DType("int32", 3, "int", 4)
int64 = DType("int64", 9, "int", 8)
uint8 = DType("uint8", 4, "uint", 1)
uint16 = DType("uint16", 17, "uint", 2)
uint32 = DType("uint32", 22, "uint", 4)
uint64 = DType("uint64", 23, "uint", 8)
bfloat16 = DType("bfloat16", 14, "float", 2)
float16 = DType("float16", 19, "float", 2)
float32 = DType("float32", 1, "float", 4)
float64 = DType("float64", 2, "float", 8)
complex64 = DType("complex64", 8, "complex", 8)
complex128 = DType("complex128", 18, "complex", 16)
# A string's size here is that of its length on the wire.
string = DType("string", 7, "string", 8)
resource = DType("resource", 20, "opaque", 0)
variant = DType("variant", 21, "opaque", 0)

# Only raw ops use these, so they go by name: dtype="qint8".
DType("qint8", 11, "quantized", 1)
DType("quint8", 12, "quantized", 1)
DType("qint16", 15, "quantized", 2)
DType("quint16", 16, "quantized", 2)
DType("qint32", 13, "quantized", 4)
DType("float8_e5m2", 24, "float", 1)
DType("float8_e4m3fn", 25, "float", 1)
DType("float8_e4m3fnuz", 26, "float", 1)
DType("float8_e4m3b11fnuz", 27, "float", 1)
DType("float8_e5m2fnuz", 28, "float", 1)
DType("int4", 29, "int", 1)
DType("uint4", 30, "uint", 1)
DType("int2", 31, "int", 1)
DType("uint2", 32, "uint", 1)
DType("float4_e2m1fn", 33, "float", 1)

# A quicker way than `_BY_NAME` for NumPy's own dtypes, as `np.dtype.name` takes microseconds.
_BY_NUMPY = {dtype.dtype: dtype for dtype in _BY_CODE.values() if dtype._in_numpy}


def from_code(code: int) -> DType:
    """Returns the dtype that has this number in TensorFlow and on the wire."""
    try:
        return _BY_CODE[code]
    except KeyError:
        raise InvalidTypeError(f"unknown dtype number {code}") from None


def is_known(code: int) -> builtins.bool:
    """Whether `from_code` has a dtype for this number."""
    return code in _BY_CODE


def as_dtype(value: Any) -> DType:
    """Returns the dtype that `value` stands for: ours, NumPy's, TensorFlow's, or a name."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype):
        if value in _BY_NUMPY:
            return _BY_NUMPY[value]
        if value.kind in "OSUT":
            return string
        if value.name in _BY_NAME:
            return _BY_NAME[value.name]
        raise InvalidTypeError(f"TensorFlow has no dtype for NumPy's {value}")
    if isinstance(value, str) and value in _BY_NAME:
        return _BY_NAME[value]
    if isinstance(code := getattr(value, "as_datatype_enum", None), int):
        return from_code(code)
    if isinstance(value, str) or (
        isinstance(value, type)
        and issubclass(value, np.generic | int | float | complex | str | bytes)
    ):
        try:
            return as_dtype(np.dtype(value))
        except InvalidTypeError:
            raise
        except (TypeError, ValueError, SyntaxError):
            pass
    raise InvalidTypeError(f"{value!r} is not a dtype")
