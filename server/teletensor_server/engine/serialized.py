"""Checks tensors that arrive as protobuf messages, which could hold a forged resource handle."""

import math
from typing import Any

from google.protobuf.message import DecodeError
from tensorflow.core.framework import tensor_pb2

from teletensor._wire import dtypes
from teletensor._wire.errors import InvalidArgumentError, PermissionDeniedError
from teletensor._wire.summary import printable
from teletensor_server.policy.limits import MAX_CONSTANT_BYTES

# Variants that are only containers of tensors. Others can hold graphs, or more serialized bytes.
_CONTAINERS = {
    "",
    "CompositeTensorVariant",
    "RaggedTensorVariant",
    "tensorflow::CSRSparseMatrix",
    "tensorflow::Tensor",
    "tensorflow::TensorList",
    "tensorflow::TensorMap",
    "tensorflow::data::Optional",
}
_MAX_DEPTH = 16


def clean_serialized(data: bytes) -> bytes:
    """Checks a serialized TensorProto, and returns it serialized afresh.

    TensorFlow then cannot read the bytes in another way than we did.
    """
    try:
        proto = tensor_pb2.TensorProto.FromString(data)
        clean_tensor(proto, most_bytes=max(8 * len(data), MAX_CONSTANT_BYTES))
    except DecodeError:
        raise InvalidArgumentError("the bytes are not a serialized tensor") from None
    return bytes(proto.SerializeToString())


def clean_tensor(proto: Any, most_bytes: int = MAX_CONSTANT_BYTES, depth: int = 0) -> None:
    """Raises unless a TensorProto holds only data, of at most `most_bytes` once expanded."""
    if proto.dtype % 100 == dtypes.resource._code:  # From 101 on, the codes are of references.
        raise PermissionDeniedError("a resource handle can only come from the op that makes it")
    if depth > _MAX_DEPTH:
        raise InvalidArgumentError(f"variants are nested deeper than the limit of {_MAX_DEPTH}")
    if dtypes.is_known(proto.dtype):  # One listed value may stand for any number of elements.
        count = math.prod(dim.size for dim in proto.tensor_shape.dim)
        if (size := count * dtypes.from_code(proto.dtype).itemsize) > most_bytes:
            raise InvalidArgumentError(
                f"a constant takes {size} bytes, over the limit of {most_bytes}"
            )
    if proto.dtype % 100 == dtypes.variant._code:
        if proto.tensor_content:
            _unpack_variants(proto)
        for variant in proto.variant_val:
            if variant.type_name not in _CONTAINERS:
                why = f"a variant of type {printable(variant.type_name)} cannot be sent to a worker"
                if "Dataset" in variant.type_name:
                    why += ": make the dataset under that worker's tf.device"
                raise PermissionDeniedError(why)
            for tensor in variant.tensors:
                clean_tensor(tensor, most_bytes, depth + 1)


def _unpack_variants(proto: Any) -> None:
    """Moves packed variants from `tensor_content` to `variant_val`, where they can be checked.

    The packed form is each element's size as a varint, and then each element.
    """
    content, position, sizes = proto.tensor_content, 0, []
    for _ in range(math.prod(dim.size for dim in proto.tensor_shape.dim)):
        size = 0
        for shift in range(0, 35, 7):
            if position == len(content):
                raise InvalidArgumentError("a serialized variant ends early")
            byte, position = content[position], position + 1
            size |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        sizes.append(size)
    proto.ClearField("tensor_content")
    proto.ClearField("variant_val")
    for size in sizes:
        proto.variant_val.add().ParseFromString(content[position : position + size])
        position += size
