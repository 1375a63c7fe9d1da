"""Ops as TensorFlow functions."""

from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import function_pb2, tensor_pb2

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.attrs import ShapeAttr, TensorAttr, split_kind

_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


def single_op_function(
    name: str,
    definition: Any,
    attrs: dict[str, Any],
    input_types: list[int],
    output_types: list[int],
) -> function_pb2.FunctionDef:
    function = function_pb2.FunctionDef()
    function.signature.name = name
    node = function.node_def.add(name="op", op=definition.name)
    for attr in definition.attr:
        if attr.name in attrs:
            _set_attr(node.attr[attr.name], attr.type, attrs[attr.name])
        else:
            node.attr[attr.name].CopyFrom(attr.default_value)
    for index, code in enumerate(input_types):
        function.signature.input_arg.add(name=f"x{index}", type=code)
        node.input.append(f"x{index}")
    for index, (code, source) in enumerate(
        zip(output_types, _output_names(definition, node), strict=True)
    ):
        function.signature.output_arg.add(name=f"y{index}", type=code)
        function.ret[f"y{index}"] = source
    return function


def _output_names(definition: Any, node: Any) -> list[str]:
    names = []
    for arg in definition.output_arg:
        count = 1
        if arg.number_attr:
            count = node.attr[arg.number_attr].i
        elif arg.type_list_attr:
            count = len(node.attr[arg.type_list_attr].list.type)
        names += [f"{node.name}:{arg.name}:{index}" for index in range(count)]
    return names


def _set_attr(target: Any, kind: str, value: Any) -> None:
    kind, is_list = split_kind(kind)
    field = _FIELDS.get(kind, kind)
    if is_list:
        target.list.SetInParent()
        getattr(target.list, field).extend(map(_graph_form, value))
    elif kind in ("shape", "tensor"):
        getattr(target, field).CopyFrom(_graph_form(value))
    else:
        setattr(target, field, _graph_form(value))


def _graph_form(value: Any) -> Any:
    match value:
        case dtypes.DType():
            return value._code
        case ShapeAttr(dims):
            return tf.TensorShape(dims).as_proto()
        case TensorAttr(message):
            return _tensor_proto(pb.TensorAttr.FromString(message))
    return value


def _tensor_proto(attr: pb.TensorAttr) -> Any:
    if attr.HasField("proto"):
        return tensor_pb2.TensorProto.FromString(attr.proto)
    if attr.HasField("text"):
        return text_format.Parse(attr.text, tensor_pb2.TensorProto())
    dtype = dtypes.from_code(attr.value.dtype)
    array = codec.decode(attr.value.data, dtype, attr.value.shape)
    proto = tensor_pb2.TensorProto(
        dtype=dtype._code, tensor_shape=tf.TensorShape(array.shape).as_proto()
    )
    if dtype is dtypes.string:
        proto.string_val.extend(array.flat)
    else:
        proto.tensor_content = attr.value.data
    return proto
