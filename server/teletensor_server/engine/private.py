"""Every private TensorFlow call that the worker makes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2, op_def_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import cancellation, context, core
from tensorflow.python.framework import ops
from tensorflow.python.ops import script_ops
from tensorflow.python.util import _pywrap_util_port

EagerTensor = Any

ANONYMOUS_NAME: bytes = context.anonymous_name().encode()
Cancellation: Any = cancellation.CancellationManager
# (array, device). It adopts an aligned array's memory, and holds the array until it is done.
make_tensor: Any = ops.EagerTensor
count_of: Callable[[EagerTensor], int] = ops.EagerTensor._num_elements
_OBJECT_TYPES = {each.as_datatype_enum for each in (tf.string, tf.resource, tf.variant)}


class Runtime:
    """The process's eager context. Making one fixes TensorFlow's configuration."""

    def __init__(self) -> None:
        self._context = context.context()
        self._context.ensure_initialized()
        self._handle = self._context._handle
        # Python's TensorFlow wraps each eager op in a function, which doubles its cost.
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(self._handle, False)
        # (device, op, inputs, attrs, output count)
        self.execute = partial(pywrap_tfe.TFE_Py_Execute, self._handle)

    def execute_cancelable(
        self, device: str, op: str, inputs: Any, attrs: Any, outputs: int, canceller: Any
    ) -> Any:
        return pywrap_tfe.TFE_Py_ExecuteCancelable(
            self._handle, device, op, inputs, attrs, canceller._impl, outputs
        )

    def add_function(self, definition: function_pb2.FunctionDef) -> None:
        self._context.add_function_def(definition)

    def call_attrs(self) -> tuple[Any, ...]:
        """For `execute` of a function. With these TensorFlow optimises its graph, as usual."""
        return ("executor_type", "", "config_proto", self._context.config.SerializeToString())

    def function_count(self) -> int:
        return len(self._context.list_function_names())

    def remove_function(self, name: str) -> None:
        self._context.remove_function(name)


def uses_onednn() -> bool:
    return bool(_pywrap_util_port.IsMklEnabled())


def op_definitions() -> Any:
    buffer = pywrap_tf_session.TF_GetAllOpList()
    try:
        return op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer)).op
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)


def gradient_function(op: str) -> Any:
    """None if the op is registered as having no gradient, and LookupError if it is absent."""
    return ops._gradient_registry.lookup(op)


def register_callback(function: Callable[..., Any]) -> str:
    """The token by which a PyFunc node calls `function`, for as long as that lives."""
    return str(script_ops._py_funcs.insert(function))


def status_of(error: Exception) -> tuple[int, str] | None:
    """The code and message, if TensorFlow raised `error`."""
    if isinstance(error, tf.errors.OpError):
        return error.error_code, error.message
    if isinstance(error, core._NotOkStatusException):
        return error.code, error.message
    return None


def dtype_code(tensor: EagerTensor) -> int:
    code: int = tensor._datatype_enum()
    return code


def shape_of(tensor: EagerTensor) -> tuple[int, ...]:
    shape: tuple[int, ...] = tensor._shape_tuple()
    return shape


def view(tensor: EagerTensor) -> Any:
    """The elements, with no copy for a CPU tensor. A scalar is not an array."""
    return tensor._numpy()


def opaque_summary(tensor: EagerTensor) -> str:
    return str(tensor._summarize_value())


def overlaps(a: EagerTensor, b: EagerTensor) -> bool:
    """Whether they are known to share memory. Looking at any but a CPU's numbers would copy."""
    on_host = "CPU" in a.backing_device and "CPU" in b.backing_device
    plain = a._datatype_enum() not in _OBJECT_TYPES
    return on_host and plain and bool(np.may_share_memory(a._numpy(), b._numpy()))


def eager_attrs(node: Any) -> tuple[Any, ...]:
    """A NodeDef's attrs, as `Runtime.execute` takes them."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "unknown_rank"):
            return value
        return None if value.unknown_rank else [dim.size for dim in value.dim]

    attrs: list[Any] = []
    for name, attr in node.attr.items():
        value = getattr(attr, attr.WhichOneof("value"))
        if attr.HasField("list"):
            attrs += name, [plain(each) for _, values in value.ListFields() for each in values]
        else:
            attrs += name, plain(value)
    return tuple(attrs)


def keywords_of(signature: Any) -> list[str]:
    """The names of a loaded signature's inputs, in order."""
    return list(signature._arg_keywords)


def parts_of(model: Any) -> list[Any]:
    """Every object that a loaded model refers to."""
    return list(tf.train.TrackableView(model).descendants())
