"""Attrs as people write them, checked against an op's definition."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor._core.convert import to_array, to_bytes
from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.attrs import (
    AttrElement,
    AttrValue,
    ShapeAttr,
    TensorAttr,
    decode_attr,
    split_kind,
)
from teletensor._wire.errors import (
    Error,
    InvalidArgumentError,
    InvalidTypeError,
    UnimplementedError,
)


def _string(value: Any) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError
    return to_bytes(value)


def _int(value: Any) -> int:
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise TypeError
    return int(number)


def _float(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError
    return float(value)


def _bool(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return bool(value)


def _shape(value: Any) -> ShapeAttr:
    if value is None or getattr(value, "rank", 0) is None:  # The second is tf.TensorShape(None).
        return ShapeAttr(None)
    dims = [value] if isinstance(value, numbers.Integral) else value
    sizes = [-1 if dim is None else _int(dim) for dim in dims]
    if any(size < -1 for size in sizes):
        raise TypeError
    return ShapeAttr(tuple(None if size < 0 else size for size in sizes))


def _tensor(value: Any) -> TensorAttr:
    if hasattr(value, "tensor_shape") and hasattr(value, "SerializeToString"):
        message = pb.TensorAttr(proto=value.SerializeToString())
    elif isinstance(value, str):
        message = pb.TensorAttr(text=value)
    else:
        message = pb.TensorAttr(value=codec.encode_value(*to_array(value, None, dtypes.float32)))
    return TensorAttr(message.SerializeToString())


_READERS: dict[str, Callable[[Any], AttrElement]] = {
    "string": _string,
    "int": _int,
    "float": _float,
    "bool": _bool,
    "type": dtypes.as_dtype,
    "shape": _shape,
    "tensor": _tensor,
}


def keyword_of(attr: pb.AttrDef) -> str:
    """The name by which a program passes this attr."""
    return attr.keyword or attr.name


def read_attr(op: str, attr: pb.AttrDef, value: Any) -> AttrValue:
    """Converts an attr as a program wrote it to the hashable form for its kind."""
    kind, is_list = split_kind(attr.kind)
    if kind not in _READERS:
        raise UnimplementedError(f"{op}: {keyword_of(attr)} is a {kind}, which is not supported")
    try:
        if not is_list:
            return _READERS[kind](value)
        if isinstance(value, str | bytes):
            raise TypeError
        return tuple(map(_READERS[kind], value))
    except (TypeError, ValueError) as error:
        wanted = f"a list of {kind}s" if is_list else f"{'an' if kind == 'int' else 'a'} {kind}"
        cause = f" ({error})" if isinstance(error, Error) else ""
        raise InvalidTypeError(
            f"{op}: {keyword_of(attr)} must be {wanted}, not {value!r:.80}{cause}"
        ) from None


def allowed_values(attr: pb.AttrDef) -> tuple[AttrElement, ...]:
    """The values that an attr may have. It is empty if any is allowed."""
    if not attr.HasField("allowed"):
        return ()
    values: tuple[AttrElement, ...] = decode_attr(attr.allowed, f"list({split_kind(attr.kind)[0]})")
    return values


def check_attr(op: str, attr: pb.AttrDef, value: AttrValue, subject: str) -> None:
    """Raises unless the definition allows `value`, which the message calls `subject`."""
    allowed = allowed_values(attr)
    for element in value if isinstance(value, tuple) else (value,):
        if allowed and element not in allowed:
            problem = (
                InvalidTypeError if isinstance(element, dtypes.DType) else InvalidArgumentError
            )
            choices = ", ".join(dict.fromkeys(map(_show, allowed)))
            raise problem(f"{op}: {subject} is {_show(element)}, but must be one of {choices}")
    if attr.HasField("minimum"):
        if isinstance(value, tuple) and len(value) < attr.minimum:
            raise InvalidArgumentError(
                f"{op}: {subject} needs at least {attr.minimum} elements, but has {len(value)}"
            )
        if isinstance(value, int) and value < attr.minimum:
            raise InvalidArgumentError(
                f"{op}: {subject} must be at least {attr.minimum}, not {value}"
            )


def _show(element: AttrElement) -> str:
    return repr(element.decode(errors="replace")) if isinstance(element, bytes) else str(element)
