"""Reads and writes tensors as serialized TensorProtos, which is how stock clients send them."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import tensor_pb2

from teletensor._wire import codec, dtypes
from teletensor._wire.errors import InvalidArgumentError, UnimplementedError
from teletensor_server.engine import private
from teletensor_server.engine.engine import Engine, describe
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.serialized import clean_tensor

_OBJECTS = ("string", "opaque")
_MAX_BYTES = (1 << 31) - 1024  # Protobuf's limit, less room for the message around it.


class Incoming:
    """A received tensor whose dtype and size are known, and that TensorFlow does not hold yet."""

    def __init__(self, data: bytes) -> None:
        try:
            self._proto = proto = tensor_pb2.TensorProto.FromString(data)
        except DecodeError:
            raise InvalidArgumentError("the bytes are not a serialized tensor") from None
        self.dtype = dtypes.from_code(proto.dtype)
        self.shape = [dim.size for dim in proto.tensor_shape.dim]
        self.size = max(math.prod(self.shape) * self.dtype.itemsize, len(data))

    def resource(self) -> tuple[str, str]:
        """Returns the device and the name in a resource handle."""
        if self.shape:
            raise UnimplementedError("a tensor of several resource handles cannot be sent")
        handle = self._proto.resource_handle_val.add()
        if content := self._proto.tensor_content:  # Its size as a varint, and then the handle.
            start = next((n for n, byte in enumerate(content[:5], 1) if byte < 0x80), 0)
            handle.ParseFromString(content[start:])
        handle = self._proto.resource_handle_val[0]
        return handle.device, handle.name

    def checked(self) -> bytes:
        """Raises unless it holds only data, and returns bytes that ParseTensor may be given."""
        clean_tensor(self._proto, self.size)
        return bytes(self._proto.SerializeToString())

    def tensor(self, engine: Engine, device: str) -> EagerTensor:
        """Makes TensorFlow's tensor of it."""
        if self.dtype._kind not in _OBJECTS and (content := self._proto.tensor_content):
            return engine.adopt(codec.decode(content, self.dtype, self.shape), self.dtype, device)
        text = private.make_tensor(self.checked(), engine.host)
        attrs = ("out_type", self.dtype._code)
        return engine.runtime.execute(engine.host, "ParseTensor", [text], attrs, 1)[0]


def has_serializing_kernel(dtype: dtypes.DType) -> bool:
    """Returns whether SerializeTensor takes this dtype."""
    return dtype._in_numpy or dtype in (dtypes.bfloat16, dtypes.string, dtypes.variant)


def serialize(engine: Engine, tensor: EagerTensor) -> bytes:
    """Returns a tensor as a serialized TensorProto."""
    if (size := engine.size_of(tensor)) > _MAX_BYTES:
        raise UnimplementedError(
            f"TensorFlow's protocol cannot carry a tensor of {size} bytes; the limit is 2 GiB"
        )
    dtype, shape = describe(tensor)
    if not has_serializing_kernel(dtype):
        content = codec.encode(engine.elements(tensor, dtype), dtype)
        proto = tensor_pb2.TensorProto(dtype=dtype._code, tensor_content=content)
        proto.tensor_shape.ParseFromString(serialize_shape(shape))
        return bytes(proto.SerializeToString())
    attrs = ("T", dtype._code)
    (text,) = engine.runtime.execute(engine.host, "SerializeTensor", [tensor], attrs, 1)
    return bytes(private.view(text))


def serialize_resource(device: str, name: str) -> bytes:
    """Returns a serialized TensorProto of a resource handle with this device and name."""
    proto: Any = tensor_pb2.TensorProto(dtype=dtypes.resource._code, tensor_shape={})
    proto.resource_handle_val.add(device=device, name=name)
    return bytes(proto.SerializeToString())


@lru_cache(maxsize=4096)
def serialize_shape(shape: tuple[int, ...]) -> bytes:
    """Returns a shape as a serialized TensorShapeProto."""
    return bytes(tf.TensorShape(shape).as_proto().SerializeToString())


def stand_in(engine: Engine) -> EagerTensor:
    """Returns the value to put in a slot whose real one is on another task."""
    return private.make_tensor(np.array(True), engine.host)
