"""Converts between dtypes, and answers questions about them and about the namespace itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from teletensor._array.rules.conversion import as_tensor, converted, target_device
from teletensor._array.rules.ops import cast, composite, context_of, known_shape, op
from teletensor._array.rules.promotion import is_scalar, promote, real_of, with_scalar
from teletensor._array.rules.sizes import reshaped, sizes, static
from teletensor._core.convert import default_dtype
from teletensor._core.device import Device
from teletensor._core.scope import default_context
from teletensor._core.tensor import Tensor
from teletensor._wire import dtypes
from teletensor._wire.codec import MAX_RANK
from teletensor._wire.dtypes import DType, as_dtype
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

_KINDS = {
    "bool": ("bool",),
    "signed integer": ("int",),
    "unsigned integer": ("uint",),
    "integral": ("int", "uint"),
    "real floating": ("float",),
    "complex floating": ("complex",),
    "numeric": ("int", "uint", "float", "complex"),
}
_STANDARD = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64
complex128"""


@dataclass(frozen=True)
class FloatInfo:
    """The limits of a floating dtype, as `finfo` gives them."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerInfo:
    """The limits of an integer dtype, as `iinfo` gives them."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return as_dtype(value.dtype if isinstance(value, Tensor | np.ndarray) else value)


def astype(
    x: Tensor, dtype: Any, /, *, copy: bool = True, device: Device | str | None = None
) -> Tensor:
    """Casts `x` to another dtype. With `copy=False`, it returns `x` itself if nothing changes."""
    x, wanted = as_tensor(x), as_dtype(dtype)
    result = converted("astype", x, wanted, device)
    return result.__copy__() if copy and result is x else result


@composite
def bitcast(x: Tensor, dtype: Any, /) -> Tensor:
    """Reads the bytes of `x` as another dtype. As in NumPy's `view`, the last axis makes room."""
    x, wanted = as_tensor(x), as_dtype(dtype)
    if not {x.dtype._kind, wanted._kind} <= set(dtypes.NUMERIC_KINDS):
        raise InvalidTypeError(f"bitcast: cannot read {x.dtype} as {wanted}")
    if x.dtype is dtypes.bool:
        return bitcast(cast(x, dtypes.uint8), wanted)
    if wanted is dtypes.bool:
        return cast(bitcast(x, dtypes.uint8), wanted)
    old, new = x.dtype.itemsize, wanted.itemsize
    if old == new:
        return op("Bitcast", x, shape=known_shape(x), type=wanted)
    dims = sizes(x)
    if not dims or (static(dims)[-1] or 0) * old % new:
        raise InvalidArgumentError(
            f"bitcast: the last axis of {x.dtype} {known_shape(x)} is no whole number of {wanted}s"
        )
    length = dims[-1] * old // new
    if new > old:
        x, shape = reshaped(x, [*dims[:-1], length, new // old]), [*dims[:-1], length]
    else:
        shape = [*dims, old // new]
    return reshaped(op("Bitcast", x, shape=static(shape), type=wanted), [*dims[:-1], length])


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Returns the dtype that an operator gives for these tensors, dtypes and scalars."""
    typed = [_dtype_of(each) for each in arrays_and_dtypes if not is_scalar(each)]
    scalars = [each for each in arrays_and_dtypes if is_scalar(each)]
    if not typed and not scalars:
        raise InvalidArgumentError("result_type: needs at least one tensor or dtype")
    dtype = promote("result_type", *typed or [dtypes.bool])
    for value in scalars:
        dtype = with_scalar("result_type", dtype, value, context_of(*arrays_and_dtypes))
    return dtype


def can_cast(from_: Any, to: Any, /) -> bool:
    """Returns whether promotion takes `from_`, a dtype or tensor, to the dtype `to`."""
    source, target = _dtype_of(from_), as_dtype(to)
    try:
        return promote("can_cast", source, target) is target
    except InvalidTypeError:
        return False


def finfo(type: Any, /) -> FloatInfo:
    """Returns the limits of a floating dtype, or of the parts of a complex one."""
    dtype = real_of(_dtype_of(type))
    if dtype._kind != "float":
        raise InvalidTypeError(f"finfo: the dtype must be floating, not {dtype}")
    info: Any
    if dtype._in_numpy:
        info = np.finfo(dtype.dtype)
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(dtype.dtype)
    eps, largest, least, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, largest, least, tiny, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    """Returns the limits of an integer dtype."""
    dtype = _dtype_of(type)
    if dtype._kind not in ("int", "uint") or not dtype._in_numpy:
        raise InvalidTypeError(f"iinfo: the dtype must be an integer, not {dtype}")
    info = np.iinfo(dtype.dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Returns whether `dtype` is of this `kind`.

    `kind` is a dtype, a name such as "real floating", or a tuple of those.
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) is as_dtype(kind)
    if kind not in _KINDS:
        raise InvalidArgumentError(f"isdtype: kind {kind!r} is not one of {', '.join(_KINDS)}")
    return as_dtype(dtype)._kind in _KINDS[kind]


class NamespaceInfo:
    """Answers what the Array API standard lets a library ask. Devices are the default context's."""

    def capabilities(self) -> dict[str, Any]:
        """Returns which of the standard's optional features are supported."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        """Returns the device that a new tensor goes to."""
        return target_device(None)._whole

    def devices(self) -> tuple[Device, ...]:
        """Returns the devices of the default context, and the mesh of a `tt.device` block."""
        default = self.default_device()
        return (*default_context().devices, *[default] * default._divides_work)

    def default_dtypes(self, *, device: Device | str | None = None) -> dict[str, DType]:
        """Returns the dtype that each kind of number has by default on `device`."""
        real = target_device(device)._context.default_float
        return {
            "real floating": real,
            "complex floating": default_dtype("complex", real),
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: Device | str | None = None, kind: Any = None) -> dict[str, DType]:
        """Returns the standard's dtypes by name: all of them, or those of one `kind`."""
        every = {name: as_dtype(name) for name in _STANDARD.split()}
        return {
            name: dtype for name, dtype in every.items() if kind is None or isdtype(dtype, kind)
        }


def __array_namespace_info__() -> NamespaceInfo:
    """Returns an object that tells the namespace's capabilities, devices and dtypes."""
    return NamespaceInfo()


__all__ = [
    "__array_namespace_info__",
    "astype",
    "bitcast",
    "can_cast",
    "finfo",
    "iinfo",
    "isdtype",
    "result_type",
]
