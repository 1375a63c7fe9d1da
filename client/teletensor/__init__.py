"""Teletensor runs tensor operations on other machines.

Open a context with `connect` or `local`, make tensors with `asarray`, and compute with them as
with NumPy. Nothing waits until the program needs a value.
"""

from teletensor import errors, raw_ops
from teletensor._array import operators as _operators
from teletensor._array.conversion import asarray
from teletensor._core.device import Device
from teletensor._core.scope import device
from teletensor._core.tensor import Tensor, fetch
from teletensor._launch.connect import connect
from teletensor._launch.local import local
from teletensor._remote.context import Context
from teletensor._remote.executor import Executor
from teletensor._wire.dtypes import (
    DType,
    bfloat16,
    bool,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    resource,
    string,
    uint8,
    uint16,
    uint32,
    uint64,
    variant,
)
from teletensor._wire.protocol import RELEASE as _RELEASE

__version__ = _RELEASE

__all__ = [
    "Context",
    "DType",
    "Device",
    "Executor",
    "Tensor",
    "asarray",
    "bfloat16",
    "bool",
    "complex64",
    "complex128",
    "connect",
    "device",
    "errors",
    "fetch",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "local",
    "raw_ops",
    "resource",
    "string",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variant",
]

_operators.install()
