"""Converts an op's attrs between hashable Python values and `Attr` messages."""

from dataclasses import dataclass, field
from typing import Any

from teletensor._wire import dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError


@dataclass(frozen=True)
class ShapeAttr:
    """An attr that is a shape. None stands for an unknown dimension, or an unknown rank."""

    dims: tuple[int | None, ...] | None


@dataclass(frozen=True)
class TensorAttr:
    """An attr that is a tensor, such as the value of a `Const`."""

    message: bytes  # A serialized pb.TensorAttr.


@dataclass(frozen=True)
class FunctionAttr:
    """An attr that is a function, such as the body of a `While`."""

    message: bytes  # A serialized pb.Graph.
    source: Any = field(default=None, compare=False)  # On the client, what it was made from.


AttrElement = bytes | bool | int | float | DType | ShapeAttr | TensorAttr | FunctionAttr
AttrValue = AttrElement | tuple[AttrElement, ...]


def split_kind(kind: str) -> tuple[str, bool]:
    """Splits an attr's kind into its elements' kind and whether it is a list.

    For example, `list(int)` gives `("int", True)`.
    """
    if kind.startswith("list("):
        return kind.removeprefix("list(").removesuffix(")"), True
    return kind, False


def encode_attr(name: str, value: AttrValue) -> pb.Attr:
    """Makes the message for an attr. A tuple becomes a list attr."""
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
    """Reads the value of `attr` as `kind`, which is from the op's definition."""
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
    """Makes the message for a shape, in which an unknown dimension is -1."""
    return pb.Shape(unknown_rank=dims is None, dims=[-1 if n is None else n for n in dims or ()])


def decode_shape(shape: pb.Shape) -> tuple[int | None, ...] | None:
    """Reads a shape, with None for an unknown dimension or rank."""
    return None if shape.unknown_rank else tuple(None if dim < 0 else dim for dim in shape.dims)
