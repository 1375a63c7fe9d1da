"""Wraps the private TensorFlow calls that the worker makes, so that an upgrade breaks one file.

Only `saved_optimizers.py` has others.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2, op_def_pb2, tensor_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.client import pywrap_tf_session
from tensorflow.python.eager import cancellation, context, core
from tensorflow.python.framework import kernels, ops
from tensorflow.python.ops import script_ops
from tensorflow.python.util import _pywrap_util_port

from teletensor._wire.errors import CancelledError

EagerTensor = Any

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
ANONYMOUS_NAME: bytes = context.anonymous_name().encode()
# (array, device). It adopts an aligned array's memory, and holds the array until it is done.
# Give it no NumPy float: those are cached for good, by equality, so -0.0 may come back as 0.0.
make_tensor: Any = ops.EagerTensor
count_of: Callable[[EagerTensor], int] = ops.EagerTensor._num_elements
_OBJECT_TYPES = {each.as_datatype_enum for each in (tf.string, tf.resource, tf.variant)}
_MASK = (1 << 64) - 1
# What XLA keeps in a device's resource manager: each one's name, and the mangled name of its type.
_XLA_RESOURCES = {
    "xla_device_compiler": (
        "N10tensorflow14DeviceCompilerIN3xla15LocalExecutableENS1_11LocalClientEEE"
    ),
    "device_compilation_profiler": "N10tensorflow25DeviceCompilationProfilerE",
}
_ANY_ARRAY = np.zeros(1)
STOP = 3  # What the flags of compiled loops hold once they are cancelled. It is an index of them.


class Cancellation:
    """Stops the kernels that it was given to: TensorFlow's, and compiled loops."""

    def __init__(self) -> None:
        self._manager = cancellation.CancellationManager()
        self._flags: dict[str, tuple[EagerTensor, EagerTensor]] = {}

    @property
    def is_cancelled(self) -> bool:
        return bool(self._manager.is_cancelled)

    def check(self) -> None:
        """Raises if it is cancelled. Call it after work that may end early without saying so."""
        if self.is_cancelled:
            raise CancelledError("cancelled")

    def start_cancel(self) -> None:
        """Tells the running kernels to stop, and does not wait for them."""
        self._manager.start_cancel()
        for flags, _ in list(self._flags.values()):
            view(flags).fill(STOP)

    def flags_on(self, device: str) -> tuple[EagerTensor, EagerTensor]:
        """Returns the flags and the first probe, for a function from `xla_loops`.

        A GPU reads a copy of the flags, so it never sees them change.
        """
        if device not in self._flags:
            arrays = np.zeros(STOP + 1, np.int32), np.zeros((), np.int32)
            flags, probe = (make_tensor(each, device) for each in arrays)
            self._flags[device] = flags, probe
            if self.is_cancelled:
                view(flags).fill(STOP)
        return self._flags[device]


class Runtime:
    """The process's eager context. Making one fixes TensorFlow's configuration."""

    def __init__(self) -> None:
        self._context = context.context()
        config = self._context._config = tf.compat.v1.ConfigProto()
        allocator = config.gpu_options.experimental
        # Or an allocation on a full GPU would wait ten seconds for room.
        allocator.disallow_retry_on_allocation_failure = True
        # Or a tensor could take up to 128 MiB more than it needs, which no limit would see.
        allocator.internal_fragmentation_fraction = 1e-4
        self._context.ensure_initialized()
        self._handle = self._context._handle
        # Python's TensorFlow wraps each eager op in a function, which doubles its cost.
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(self._handle, False)
        # (device, op, inputs, attrs, output count)
        self.execute = partial(pywrap_tfe.TFE_Py_Execute, self._handle)

    def execute_cancelable(
        self, device: str, op: str, inputs: Any, attrs: Any, outputs: int, canceller: Cancellation
    ) -> Any:
        """Runs an op or a function like `execute`, but so that `canceller` can stop it."""
        return pywrap_tfe.TFE_Py_ExecuteCancelable(
            self._handle, device, op, inputs, attrs, canceller._manager._impl, outputs
        )

    def device_capacities(self) -> list[tuple[str, int]]:
        """Returns each device's full name, and the bytes that TensorFlow may allocate on it."""
        devices = pywrap_tfe.TFE_ContextListDevices(self._handle)
        try:
            return [
                (
                    pywrap_tfe.TF_DeviceListName(devices, n),
                    pywrap_tf_session.TF_DeviceListMemoryBytes(devices, n),
                )
                for n in range(pywrap_tfe.TF_DeviceListCount(devices))
            ]
        finally:
            pywrap_tfe.TF_DeleteDeviceList(devices)

    def add_function(self, definition: function_pb2.FunctionDef) -> None:
        self._context.add_function_def(definition)

    def call_attrs(self) -> tuple[Any, ...]:
        """Returns the attrs with which `execute` has a function's graph optimised, as usual."""
        return ("executor_type", "", "config_proto", self._context.config.SerializeToString())

    def function_count(self) -> int:
        return len(self._context.list_function_names())

    def remove_function(self, name: str) -> None:
        self._context.remove_function(name)

    def function_def(self, name: str) -> Any:
        """Returns a copy of a registered function."""
        return self._context.get_function_def(name)

    def drop_xla_programs(self, device: str) -> None:
        """Deletes all that XLA has compiled for a CPU. None of it may be running."""
        for name, type_name in _XLA_RESOURCES.items():
            proto = tensor_pb2.TensorProto(dtype=tf.resource.as_datatype_enum)
            proto.resource_handle_val.add(
                device=device, container="localhost", name=name, hash_code=hash64(type_name)
            )
            text = make_tensor(proto.SerializeToString(), device)
            handle = self.execute(device, "ParseTensor", [text], ("out_type", proto.dtype), 1)
            self.execute(device, "DestroyResourceOp", handle, ("ignore_lookup_error", True), 0)


@cache
def hash64(text: str) -> int:
    """Computes TensorFlow's Hash64, which is MurmurHash64A with this seed."""
    data, factor = text.encode(), 0xC6A4A7935BD1E995
    state = (0xDECAFCAFFE ^ len(data) * factor) & _MASK
    for start in range(0, len(data), 8):
        word = int.from_bytes(piece := data[start : start + 8], "little")
        if len(piece) == 8:
            word = word * factor & _MASK
            word = (word ^ word >> 47) * factor & _MASK
        state = (state ^ word) * factor & _MASK
    state = (state ^ state >> 47) * factor & _MASK
    return state ^ state >> 47


def release_arrays() -> None:
    """Makes TensorFlow let go of the adopted arrays that it has done with.

    It does so only as it next makes a tensor from an array.
    """
    make_tensor(_ANY_ARRAY, HOST)


def uses_onednn() -> bool:
    """Returns whether TensorFlow's CPU kernels use oneDNN on this machine."""
    return bool(_pywrap_util_port.IsMklEnabled())


def op_definitions() -> Any:
    """Returns the OpDef of every op that is registered now."""
    buffer = pywrap_tf_session.TF_GetAllOpList()
    try:
        return op_def_pb2.OpList.FromString(pywrap_tf_session.TF_GetBuffer(buffer)).op
    finally:
        pywrap_tf_session.TF_DeleteBuffer(buffer)


def kernel_definitions(op: str) -> list[Any]:
    """Returns the KernelDef of each kernel that is registered for an op, on any device."""
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def gradient_function(op: str) -> Any:
    """Returns an op's gradient function, or None if it is registered as having none.

    It raises LookupError if nothing is registered for the op.
    """
    return ops._gradient_registry.lookup(op)


def register_callback(function: Callable[..., Any]) -> str:
    """Returns the token by which a PyFunc node calls `function`, for as long as that lives."""
    return str(script_ops._py_funcs.insert(function))


class Status(NamedTuple):
    """What one of TensorFlow's errors says."""

    code: int
    message: str


def status_of(error: Exception) -> Status | None:
    """Returns the code and message of an error that TensorFlow raised, or None for any other."""
    if isinstance(error, tf.errors.OpError):
        return Status(error.error_code, error.message)
    if isinstance(error, core._NotOkStatusException):
        return Status(error.code, error.message)
    return None


def dtype_code(tensor: EagerTensor) -> int:
    """Returns the number of a tensor's dtype, which is also our code for it."""
    code: int = tensor._datatype_enum()
    return code


def resource_of(handle: EagerTensor) -> str:
    """Returns a text that is the same for two handles only if they are to the same resource."""
    text: str = handle._summarize_value()
    return text


def shape_of(tensor: EagerTensor) -> tuple[int, ...]:
    shape: tuple[int, ...] = tensor._shape_tuple()
    return shape


def view(tensor: EagerTensor) -> Any:
    """Returns a tensor's elements, with no copy if it is on a CPU. A scalar is not an array."""
    return (tensor if "CPU" in tensor.backing_device else alias(tensor))._numpy()


def alias(tensor: EagerTensor) -> EagerTensor:
    """Returns another tensor in the same memory.

    A tensor keeps each copy that TensorFlow makes of it on another device for as long as it lives.
    Nothing would count those, so they are made of an alias.
    """
    return tensor._copy_to_device(tensor.backing_device)


def opaque_summary(tensor: EagerTensor) -> str:
    """Returns the text by which TensorFlow shows a resource or a variant."""
    return str(tensor._summarize_value())


def overlaps(a: EagerTensor, b: EagerTensor) -> bool:
    """Returns whether two tensors are known to share memory.

    Only numbers on a CPU are compared, since looking at any others would copy them.
    """
    on_host = "CPU" in a.backing_device and "CPU" in b.backing_device
    plain = a._datatype_enum() not in _OBJECT_TYPES
    return on_host and plain and bool(np.may_share_memory(a._numpy(), b._numpy()))


def eager_attrs(node: Any) -> tuple[Any, ...]:
    """Returns a NodeDef's attrs as `Runtime.execute` takes them: names and values in turn."""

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
    """Returns the names of a loaded signature's inputs, in order."""
    return list(signature._arg_keywords)


def parts_of(model: Any) -> list[Any]:
    """Returns every object that a loaded model refers to."""
    return list(tf.train.TrackableView(model).descendants())
