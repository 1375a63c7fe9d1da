"""`tt.from_tf`. Nothing here imports TensorFlow unless the program has."""

import sys
from typing import Any

from teletensor._core.device import Device
from teletensor._interop.paths import worker_device
from teletensor._wire.errors import InvalidTypeError


def from_tf(obj: Any, device: Device | str | None = None) -> Any:
    """Moves one of this process's TensorFlow objects to a worker.

    A `tf.function` or a Keras model gives a callable that runs there, with its variables copied
    once. A `tf.data.Dataset` gives an iterable whose pipeline runs there, and yields tensors.
    """
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(obj, tf.data.Dataset):
        from teletensor._interop.tf_datasets import RemoteDataset

        return RemoteDataset(obj, worker_device(device))
    if tf is not None and callable(obj) and not isinstance(obj, type):
        from teletensor._interop.tf_functions import MovedFunction

        return MovedFunction(obj, worker_device(device))
    raise InvalidTypeError(
        f"from_tf takes a tf.function, a Keras model or a tf.data.Dataset, not "
        f"{type(obj).__name__}. tt.asarray takes a tensor's value, and tt.load_model a path"
    )
