"""Attr values: hashable Python forms, and their `Attr` messages."""

from dataclasses import dataclass, field
from typing import Any

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError


@dataclass(frozen=True)
class ShapeAttr:
    dims: tuple[int | None, ...] | None


@dataclass(frozen=True)
class TensorAttr:
    message: bytes  # A serialized pb.TensorAttr.


@dataclass(frozen=True)
class FunctionAttr:
    message: bytes  # A serialized pb.Graph.
    source: Any = field(default=None, compare=False)  # On the client, what it was made from.


AttrElement = bytes | bool | int | float | DType | ShapeAttr | TensorAttr | FunctionAttr
AttrValue = AttrElement | tuple[AttrElement, ...]


def split_kind(kind: str) -> tuple[str, bool]:
    """The element kind, and whether it is a list: `list(int)` gives `("int", True)`."""
    return (kind[5:-1], True) if kind.startswith("list(") else (kind, False)


def encode_attr(name: str, value: AttrValue) -> pb.Attr:
    attr = pb.Attr(name=name)
    for element in value if isinstance(value, tuple) else (value,):
        match element:
            case bytes():
                attr.strings.append(element)
            case bool():
                attr.bools.append(element)
            case int():
                attr.ints.append(element)
            case float():
                attr.floats.append(element)
            case DType():
                attr.types.append(element._code)
            case ShapeAttr(dims):
                attr.shapes.append(encode_shape(dims))
            case FunctionAttr(message):
                attr.funcs.append(pb.Graph.FromString(message))
            case TensorAttr(message):
                attr.tensors.append(pb.TensorAttr.FromString(message))
    return attr


def decode_attr(attr: pb.Attr, kind: str) -> Any:
    """The value of `attr`, read as `kind`."""
    element_kind, is_list = split_kind(kind)
    elements: tuple[AttrElement, ...]
    match element_kind:
        case "string" | "int" | "float" | "bool":
            elements = tuple(getattr(attr, element_kind + "s"))
        case "type":
            elements = tuple(map(dtypes.from_code, attr.types))
        case "shape":
            elements = tuple(ShapeAttr(decode_shape(shape)) for shape in attr.shapes)
        case "tensor":
            elements = tuple(TensorAttr(tensor.SerializeToString()) for tensor in attr.tensors)
        case "func" if attr.funcs:
            elements = tuple(FunctionAttr(graph.SerializeToString()) for graph in attr.funcs)
        case _:
            raise UnimplementedError(f"attr {attr.name!r}: {kind} attrs are not supported")
    if is_list:
        return elements
    if len(elements) != 1:
        raise InvalidArgumentError(f"attr {attr.name!r} takes one {kind}, not {len(elements)}")
    return elements[0]


def encode_shape(dims: tuple[int | None, ...] | None) -> pb.Shape:
    return pb.Shape(unknown_rank=dims is None, dims=[-1 if n is None else n for n in dims or ()])


def decode_shape(shape: pb.Shape) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(None if dim < 0 else dim for dim in shape.dims)
