"""Python and NumPy data as arrays with one of our dtypes."""

from typing import Any

import numpy as np

from teletensor._core.dlpack import import_array
from teletensor._wire import dtypes
from teletensor._wire.codec import MAX_RANK, Array
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import (
    Error,
    InvalidArgumentError,
    InvalidTypeError,
    ValueOverflowError,
)

# A value of one kind fits in a dtype of the same or a later one.
KIND_ORDER = {"bool": 0, "int": 1, "uint": 1, "quantized": 1, "float": 2, "complex": 3}
PYTHON_KINDS = {bool: "bool", int: "int", float: "float", complex: "complex"}
_SEQUENCES = (list, tuple, range)


def default_dtype(kind: str, default_float: DType) -> DType:
    """The dtype that Python values of a kind get."""
    if kind == "complex":
        return dtypes.complex128 if default_float is dtypes.float64 else dtypes.complex64
    return {"bool": dtypes.bool, "float": default_float, "string": dtypes.string}.get(
        kind, dtypes.int64
    )


def fits(kind: str, dtype: DType) -> bool:
    """Whether `dtype` is of `kind` or a wider one."""
    if kind in KIND_ORDER and dtype._kind in KIND_ORDER:
        return KIND_ORDER[kind] <= KIND_ORDER[dtype._kind]
    return kind == dtype._kind


def leaf_types(data: Any) -> set[type]:
    """The types of what nested lists hold."""
    found: set[type] = set()
    level = [data]
    for _ in range(MAX_RANK + 1):
        types = set(map(type, level))
        nested = {each for each in types if issubclass(each, _SEQUENCES)}
        found |= types - nested
        if not nested:
            return found
        level = [item for each in level if type(each) in nested for item in each]
    raise InvalidArgumentError(f"the data is nested more than {MAX_RANK} deep")


def python_kind(types: set[type]) -> str | None:
    """The widest kind of these types, if all are Python's own numbers or all are text."""
    if types <= PYTHON_KINDS.keys():
        return max(
            (PYTHON_KINDS[each] for each in types), key=KIND_ORDER.__getitem__, default="float"
        )
    return "string" if all(issubclass(each, str | bytes) for each in types) else None


def to_array(data: Any, dtype: DType | None, default_float: DType) -> tuple[Array, DType]:
    """`data` as an array, and the dtype that it is to have.

    An array is not copied or cast here, so that a large one can be converted as it is sent.
    """
    if isinstance(data, np.ndarray | np.generic) and not isinstance(data, str | bytes):
        if hasattr(data, "mask") and np.any(data.mask):
            raise InvalidTypeError("a masked array would lose its mask: pass data.filled(value)")
        array = np.asarray(data)
    else:
        types = leaf_types(data)
        kind = python_kind(types)
        if kind is None and any(map(_is_foreign_array, types)):
            data = with_numpy_arrays(data)
        if kind is None and any(issubclass(each, str | bytes) for each in types):
            kind = "string"  # Or NumPy would turn the numbers among them into text.
        if dtype is None and kind is not None:
            dtype = default_dtype(kind, default_float)
        elif (
            dtype is None
            and float in types
            and all(issubclass(t, np.number | int | float) for t in types)
        ):
            typed = [each for each in types if issubclass(each, np.inexact)]
            dtype = as_dtype(np.result_type(*typed)) if typed else default_float
        # NumPy's own string dtypes would drop trailing NULs.
        exact = np.dtype(object) if kind == "string" else dtype.dtype if kind and dtype else None
        array = _build(data, exact)
    if array.dtype.kind in "OSUT":
        return _from_objects(array, dtype, default_float)
    source = as_dtype(array.dtype) if dtype is None or array.dtype.kind in "mM" else None
    dtype = dtype or source
    assert dtype is not None
    if dtype._kind in ("string", "opaque") or array.dtype.names:
        raise InvalidTypeError(f"cannot convert {array.dtype} data to {dtype}")
    if array.dtype.kind == "c" and dtype._kind not in ("complex", "bool"):
        raise InvalidTypeError(f"converting complex data to {dtype} would drop its imaginary part")
    return array, dtype


def _is_foreign_array(kind: type) -> bool:
    return hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray | np.generic)


def with_numpy_arrays(data: Any) -> Any:
    """Nested lists, with other libraries' arrays turned into NumPy's."""
    if isinstance(data, list | tuple):
        return [with_numpy_arrays(each) for each in data]
    if not _is_foreign_array(type(data)):
        return data
    if hasattr(data, "__array__"):
        try:
            return np.asarray(data)
        except Error:
            raise
        except (TypeError, RuntimeError):
            pass  # PyTorch refuses bfloat16, a tensor that requires a gradient, and one on a GPU.
    try:
        return import_array(data)
    except BufferError as error:
        raise InvalidTypeError(f"cannot convert this {type(data).__name__}: {error}") from None


def _build(data: Any, dtype: np.dtype[Any] | None) -> Array:
    """`np.asarray`, with its errors turned into ours."""
    try:
        with np.errstate(over="ignore"):
            return np.asarray(data, dtype)
    except OverflowError as error:
        raise ValueOverflowError(f"a value does not fit in {dtype}: {error}") from None
    except ValueError as error:
        if "inhomogeneous" in str(error):
            raise _ragged() from None
        raise InvalidArgumentError(f"cannot make a tensor of this data: {error}") from None
    except TypeError as error:
        raise InvalidTypeError(f"cannot convert this data to {dtype}: {error}") from None


def _ragged() -> InvalidArgumentError:
    return InvalidArgumentError("the data is ragged: its rows must all have the same length")


def _from_objects(array: Array, dtype: DType | None, default_float: DType) -> tuple[Array, DType]:
    """As `to_array`, for an array of text or of Python objects."""
    items = array.ravel().tolist()
    types = set(map(type, items))
    if any(issubclass(each, (*_SEQUENCES, np.ndarray)) for each in types):
        raise _ragged()
    kind = python_kind(types) if items else "string"
    if kind is None:
        names = " and ".join(sorted(each.__name__ for each in types))
        raise InvalidTypeError(f"cannot make a tensor of {names}: it holds numbers or strings")
    if kind != "string" and dtype is dtypes.string:
        raise InvalidTypeError(f"cannot convert {kind} data to string")
    if kind != "string" or (not items and dtype not in (None, dtypes.string)):
        numbers, dtype = to_array(items, dtype, default_float)
        return numbers.reshape(array.shape), dtype
    if dtype not in (None, dtypes.string):
        raise InvalidTypeError(f"cannot convert strings to {dtype}")
    strings = np.empty(len(items), object)
    strings[:] = [to_bytes(item) for item in items]
    return strings.reshape(array.shape), dtypes.string


def to_bytes(text: str | bytes) -> bytes:
    """Text as the bytes that a string tensor holds."""
    try:
        return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"a string is not valid Unicode: {error}") from None
