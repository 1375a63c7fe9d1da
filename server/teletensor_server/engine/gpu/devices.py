"""Sets a worker's GPUs up, and copies values between their memories and the host's."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from teletensor._wire import codec, dtypes
from teletensor._wire.dtypes import DType
from teletensor_server.engine import private
from teletensor_server.engine.gpu.placing import has_kernel, node_with
from teletensor_server.engine.private import EagerTensor
from teletensor_server.policy.settings import Settings

_log = logging.getLogger(__name__)

HOST_MEMORY = 0  # Memories are numbered: the host's, and then each GPU's.
PIECE_BYTES = 16 << 20  # How much of a large value is on the host at a time, as it is sent.


class Gpu(NamedTuple):
    """One GPU, as the protocol names it and as TensorFlow does."""

    name: str
    device: str
    model: str
    capacity: int  # The bytes that TensorFlow may take of it.


def configure(settings: Settings) -> None:
    """Sets how GPUs are used. Call it before TensorFlow's runtime starts."""
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)  # Others may be using it too.
    tf.config.set_soft_device_placement(True)  # A function's nodes with no kernel go to the CPU.
    tf.config.experimental.enable_tensor_float_32_execution(settings.tf32)


class Gpus:
    """The worker's GPUs, of which there may be none."""

    def __init__(self, runtime: private.Runtime) -> None:
        self._runtime = runtime
        found = [each for each in runtime.device_capacities() if ":GPU:" in each[0]]
        physical = tf.config.get_visible_devices("GPU")
        self.all = [
            Gpu(device.partition("/device:")[2], device, _model_of(each), capacity)
            for (device, capacity), each in zip(found, physical, strict=True)
        ]
        self._memories = {gpu.device: number for number, gpu in enumerate(self.all, 1)}

    def memory_at(self, device: str) -> int:
        """Returns the number of the memory that a device has."""
        return self._memories.get(device, HOST_MEMORY)

    def memory_of(self, tensor: EagerTensor) -> int:
        """Returns the number of the memory that a tensor's elements are in."""
        return self.memory_at(tensor.backing_device) if self._memories else HOST_MEMORY

    def memory_for(self, dtype: DType, device: str) -> int:
        """Returns the number of the memory in which `device` keeps values of this dtype."""
        memory = self.memory_at(device)
        return memory if memory and _is_kept_on_gpu(dtype) else HOST_MEMORY

    def copy(self, tensor: EagerTensor, device: str) -> EagerTensor:
        """Copies a tensor to a GPU or the host. Other threads run meanwhile."""
        attrs = ("T", private.dtype_code(tensor))
        return self._runtime.execute(device, "Identity", [private.alias(tensor)], attrs, 1)[0]

    def can_be_read_in_pieces(self, tensor: EagerTensor) -> bool:
        """Whether it is on a GPU, is large, and can be cut up there."""
        code = private.dtype_code(tensor)
        return (
            self.memory_of(tensor) != HOST_MEMORY
            and private.count_of(tensor) * dtypes.from_code(code).itemsize > PIECE_BYTES
            and _is_kept_on_gpu(dtypes.from_code(code))
            and all(has_kernel(node_with(op, T=code)) for op in ("Reshape", "Slice"))
        )

    def pieces(self, tensor: EagerTensor, first: int) -> Iterator[codec.Array]:
        """Yields the elements from number `first` on, as vectors on the host."""
        code, count, execute = (
            private.dtype_code(tensor),
            private.count_of(tensor),
            self._runtime.execute,
        )
        device, index = tensor.backing_device, dtypes.int64._code

        def ints(number: int) -> EagerTensor:
            return private.make_tensor(np.array([number], np.int64), private.HOST)

        (flat,) = execute(device, "Reshape", [tensor, ints(count)], ("T", code, "Tshape", index), 1)
        step = PIECE_BYTES // dtypes.from_code(code).itemsize
        for start in range(first, count, step):
            inputs = [flat, ints(start), ints(min(step, count - start))]
            yield private.view(execute(device, "Slice", inputs, ("T", code, "Index", index), 1)[0])

    def corners(self, tensor: EagerTensor, edge: int) -> EagerTensor:
        """Cuts a tensor on its GPU to `edge` elements at each end of each axis, and one between."""
        code, index = private.dtype_code(tensor), dtypes.int64._code
        if not has_kernel(node_with("GatherV2", Tparams=code, Tindices=index)):
            return tensor
        attrs = ("Tparams", code, "Tindices", index, "Taxis", dtypes.int32._code, "batch_dims", 0)
        for axis, size in enumerate(private.shape_of(tensor)):
            if size > 2 * edge + 1:
                kept = np.r_[: edge + 1, size - edge : size], np.array(axis, np.int32)
                inputs = [tensor, *(private.make_tensor(each, private.HOST) for each in kept)]
                (tensor,) = self._runtime.execute(
                    tensor.backing_device, "GatherV2", inputs, attrs, 1
                )
        return tensor

    @cached_property
    def can_compile(self) -> bool:
        """Whether XLA works on the GPUs. It needs NVIDIA's compiler, which may be missing."""
        try:
            with tf.device(self.all[0].device):
                tf.function(tf.sin, jit_compile=True, autograph=False)(tf.constant([1.0])).numpy()
        except tf.errors.OpError as error:
            reason = error.message.strip().partition("\n")[0]
            _log.warning(
                "XLA does not work on %s, so nothing is compiled: %s", self.all[0].name, reason
            )
            return False
        return True


def _model_of(physical: object) -> str:
    return str(tf.config.experimental.get_device_details(physical).get("device_name", "GPU"))


def _is_kept_on_gpu(dtype: DType) -> bool:
    """TensorFlow takes int32 values for sizes, and keeps them on the host with text and handles."""
    is_number = dtype._kind in dtypes.NUMERIC_KINDS and dtype is not dtypes.int32
    return is_number and has_kernel(node_with("Identity", T=dtype._code))
