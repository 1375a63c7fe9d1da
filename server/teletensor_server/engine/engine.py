"""Sets TensorFlow up, and moves values into and out of its devices."""

import os
import re
from weakref import WeakSet

import numpy as np
import tensorflow as tf
from threadpoolctl import threadpool_limits

from teletensor._wire import codec, dtypes, worker_pb2 as pb
from teletensor._wire.dtypes import DType
from teletensor._wire.errors import (
    InternalError,
    InvalidArgumentError,
    ResourceExhaustedError,
    encode_error,
    wire_text,
)
from teletensor._wire.summary import MAX_BYTES, cut, edge_shown, summarize
from teletensor_server.engine import private
from teletensor_server.engine.catalog import Catalog
from teletensor_server.engine.gpu import devices as gpu_devices
from teletensor_server.engine.gpu.checks import plain_message
from teletensor_server.engine.guards.finder import Guards
from teletensor_server.engine.guards.in_graphs import GraphGuards
from teletensor_server.engine.host.blocks import Cores
from teletensor_server.engine.passes import Passes
from teletensor_server.engine.private import EagerTensor
from teletensor_server.engine.screening import Screen, refusal_in
from teletensor_server.engine.serialized import clean_serialized
from teletensor_server.engine.xla_cache import XlaCache
from teletensor_server.policy.mounts import Places
from teletensor_server.policy.ops import OpPolicy
from teletensor_server.policy.settings import Settings

_LOCAL = "/job:localhost/replica:0/task:0/device:"
# What TensorFlow adds to a message about its own insides.
# A function that spans a GPU and the CPU gives each part's error, though they have one cause.
_FIRST_OF_SEVERAL = re.compile(
    r"\d+ root error\(s\) found\.\s+\(0\) \w+: (.*?)\s+"
    r"(?:\[\[(?!\{)\S*\]\]\s+)*(?:\(1\) |\d+ successful)",
    re.S,
)
_NOISE = re.compile(
    # XLA's: where TensorFlow thinks that a node was made, and how to debug the compiler.
    r"\s*(The op is created at|Stack trace for op definition): \s*dummy_file_name\S*|"
    r"\s*tf2xla conversion failed while converting .*| teletensor_compiled_\w+(\[\S*\])?|"
    r"\s*\[\[\{\{node \S+\}\}\]\]|"
    r"\{\{(function_)?node \S+\}\} ?(= )?|\s*\[Op:\w+\].*|\s*; (NodeDef:|Op<).*",
    re.S,
)
_MAX_MESSAGE = 4000
_GPU_ALLOCATION = re.compile(
    r"OOM when allocating tensor with shape\[([\d,]*)\].* by allocator \w+_bfc"
)
_GPU_IS_FULL = (
    "the GPU has no room for {}, though it is within the limit: another program has the memory, or "
    "what is free lies in smaller gaps. Free some tensors"
)


class Engine:
    """The process's TensorFlow runtime, its devices, and all that contexts share of them.

    A process has one. Making it fixes TensorFlow's configuration.
    """

    version: str = tf.__version__
    is_cuda_build: bool = tf.test.is_built_with_cuda()

    def __init__(self, settings: Settings) -> None:
        _configure(settings)
        self.runtime = private.Runtime()
        policy = OpPolicy(settings)
        self.catalog = Catalog(settings.op_library)
        policy.allow(self.catalog.custom)
        policy.check_names(self.catalog.registered)
        self.guards = Guards(self.catalog.definitions, settings)
        self.screen = Screen(policy, self.catalog, GraphGuards(self.guards))
        self.passes = Passes(settings.pass_)
        self.places = Places(policy.root, settings.mount, settings.read_only)
        self.fuses = not settings.no_fusion
        self.cores = Cores(settings.threads or _core_count())
        # The holders of functions that the worker made for itself, which its stats leave out.
        self.own_functions: WeakSet[object] = WeakSet()
        self.cleanups_due = 0  # Freed models and programs, and stopped calls. Each leaves garbage.
        self.device_names = [
            f"{device.device_type}:{device.name.rpartition(':')[2]}"
            for device in tf.config.list_logical_devices()
        ]
        self.devices = [_LOCAL + name for name in self.device_names]
        self.host = private.HOST
        self.gpus = gpu_devices.Gpus(self.runtime)
        self.has_gpu = bool(self.gpus.all)
        self.xla_cache = XlaCache(self._drop_xla_programs)
        self._self_test()

    def _drop_xla_programs(self) -> None:
        for device in self.devices:
            if "CPU" in device:
                self.runtime.drop_xla_programs(device)
        self.cleanups_due += 1  # The next programs may be made in another of malloc's arenas.

    def _self_test(self) -> None:
        """Makes the private calls once, so that a change in them stops the worker at its start."""
        x = private.make_tensor(np.array([2.0], np.float32), self.host)
        attrs = ("T", private.dtype_code(x))
        (y,) = self.runtime.execute(self.host, "Neg", [x], attrs, 1)
        (z,) = self.runtime.execute_cancelable(
            self.host, "Square", [y], attrs, 1, private.Cancellation()
        )
        if private.shape_of(z) != (1,) or private.view(z)[0] != 4:
            raise InternalError("a test op gave a wrong result")

    @staticmethod
    def release_arrays() -> None:
        """Frees the arrays that TensorFlow has done with, which it would keep for a while."""
        private.release_arrays()

    def device(self, index: int) -> str:
        """Returns TensorFlow's full name for the device that the protocol numbers `index`."""
        if not 0 <= index < len(self.devices):
            raise InvalidArgumentError(f"this worker has no device number {index}")
        return self.devices[index]

    def load(self, value: pb.Value, data: bytes | codec.Bytes, device: str) -> EagerTensor:
        """Returns the tensor that `value` describes and `data` holds."""
        dtype = dtypes.from_code(value.dtype)
        if dtype is dtypes.variant:
            text = private.make_tensor(clean_serialized(bytes(data)), self.host)
            return self._run(
                self.host if self.has_gpu else device, "ParseTensor", text, "out_type", dtype
            )
        return self.adopt(codec.decode(data, dtype, value.shape), dtype, device)

    def adopt(self, array: codec.Array, dtype: DType, device: str) -> EagerTensor:
        """Makes a tensor of `array`. It takes over the memory of one that is aligned."""
        if dtype is dtypes.string:
            if array.size == 0:  # With no element to look at, TensorFlow takes these for floats.
                return tf.constant([], tf.string, array.shape)
            device = self.host
        elif dtype._kind == "quantized":
            array = array.view(tf.as_dtype(dtype._code).as_numpy_dtype)
        if not self.gpus.memory_at(device):
            return private.make_tensor(array, device)
        tensor = private.make_tensor(array, self.host)
        return self.gpus.copy(tensor, device) if self.gpus.memory_for(dtype, device) else tensor

    def dump(self, tensor: EagerTensor) -> tuple[codec.Array, DType]:
        """Returns a tensor's elements and dtype. A variant gives serialized bytes, for `load`."""
        dtype = dtypes.from_code(private.dtype_code(tensor))
        if dtype is dtypes.variant:
            text = self._run(self.host, "SerializeTensor", tensor, "T", dtype)
            return np.frombuffer(private.view(text), np.uint8), dtype
        return self.elements(tensor, dtype), dtype

    @staticmethod
    def elements(tensor: EagerTensor, dtype: DType) -> codec.Array:
        """Returns a tensor as an array, with no copy if it is on a CPU."""
        element = dtype.dtype  # Raises for a resource or variant.
        codec.check_rank(private.shape_of(tensor))
        return np.asarray(private.view(tensor), element)

    def summarize(self, tensor: EagerTensor) -> str:
        """Returns a short text that shows the tensor's value."""
        if dtypes.from_code(private.dtype_code(tensor))._kind == "opaque":
            return cut(wire_text(private.opaque_summary(tensor)), MAX_BYTES)
        count, edge = private.count_of(tensor), edge_shown(private.shape_of(tensor))
        if edge and self.gpus.can_be_read_in_pieces(tensor):  # Or it would all come to the host.
            tensor = self.gpus.corners(tensor, edge)
        return summarize(self.dump(tensor)[0], count)

    def size_of(self, tensor: EagerTensor, count: int | None = None) -> int:
        """Returns the bytes of a tensor's elements, less what a resource or variant refers to.

        A caller that has counted the elements passes `count`, which saves asking again.
        """
        dtype = dtypes.from_code(private.dtype_code(tensor))
        size = (private.count_of(tensor) if count is None else count) * dtype.itemsize
        if dtype is dtypes.string:
            (lengths,) = self.runtime.execute(self.host, "StringLength", [tensor], (), 1)
            size += int(np.sum(private.view(lengths), dtype=np.int64))
        return size

    def table_size(self, device: str, table: EagerTensor) -> int:
        """Returns the number of entries in a lookup table."""
        (size,) = self.runtime.execute(device, "LookupTableSizeV2", [table], (), 1)
        return int(private.view(size))

    def _run(self, device: str, op: str, x: EagerTensor, attr: str, dtype: DType) -> EagerTensor:
        return self.runtime.execute(device, op, [x], (attr, dtype._code), 1)[0]


def _configure(settings: Settings) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    logical = [tf.config.LogicalDeviceConfiguration() for _ in range(settings.cpu_devices)]
    tf.config.set_logical_device_configuration(cpu, logical)
    gpu_devices.configure(settings)
    if settings.threads is not None:
        tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
        tf.config.threading.set_inter_op_parallelism_threads(settings.threads)
        threadpool_limits(settings.threads, "blas")


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe(tensor: EagerTensor) -> tuple[DType, tuple[int, ...]]:
    """Returns a tensor's dtype and shape."""
    return dtypes.from_code(private.dtype_code(tensor)), private.shape_of(tensor)


def explain(error: Exception) -> pb.Error:
    """Returns the wire form of any exception, TensorFlow's included."""
    status = private.status_of(error)
    if status is None:
        return encode_error(error)
    code, message = status
    if code == tf.errors.UNKNOWN and (refusal := refusal_in(message)):
        return encode_error(refusal)
    if is_out_of_memory(error) and code == tf.errors.INTERNAL:
        return encode_error(ResourceExhaustedError(_GPU_IS_FULL.format("a copy of the value")))
    if wanted := _GPU_ALLOCATION.search(message):
        tensor = f"a tensor of shape ({wanted[1].replace(',', ', ')})"
        return encode_error(ResourceExhaustedError(_GPU_IS_FULL.format(tensor)))
    if first := _FIRST_OF_SEVERAL.match(message):
        message = first[1]
    message = plain_message(_NOISE.sub("", message))
    return pb.Error(code=code, message=cut(wire_text(message), _MAX_MESSAGE))


def is_out_of_memory(error: Exception) -> bool:
    """Whether TensorFlow could not allocate. A copy to a GPU reports that as a fault of its own."""
    status = private.status_of(error)
    return status is not None and (
        status.code == tf.errors.RESOURCE_EXHAUSTED or "tensor is not initialized" in status.message
    )
