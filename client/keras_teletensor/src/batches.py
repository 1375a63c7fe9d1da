"""Feeds a model's steps: reads batches on a thread, and uploads them ahead of their use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from keras.src import tree
from keras.src.backend.common import KerasVariable
from keras.src.distribution import distribution_lib
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import (
    class_weight_to_sample_weights,
    unpack_x_y_sample_weight,
)
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

import teletensor as tt

Execution = tuple[int, int, list[Any]]  # The first and last step's numbers, and their batches.

_AHEAD = 2


def _as_array(leaf: Any) -> Any:
    if leaf is None:
        return None
    if isinstance(leaf, tt.Tensor):
        # This waits for a size that only the worker knows, as a pipeline's last batch has. A step
        # that was traced without it would weigh every batch alike in the epoch's loss.
        _ = leaf.shape
        return leaf
    if isinstance(leaf, KerasVariable):
        return leaf.value.read_value()
    return np.asarray(leaf.todense() if hasattr(leaf, "todense") else leaf)


def as_arrays(batch: Any) -> Any:
    """Converts a batch's leaves to NumPy's arrays, but for those that are on a worker."""
    return tree.map_structure(_as_array, batch)


def batch_layout() -> tt.Layout | None:
    """Returns how the current distribution splits a batch, if there is one."""
    distribution = distribution_lib.distribution()
    if distribution is None:
        return None
    mesh: tt.Mesh = distribution.device_mesh.backend_mesh
    return mesh.layout(distribution.batch_dim_name)


def uploaded(batch: Any) -> Any:
    """Returns one batch as tensors, where a step takes them."""
    layout = batch_layout()
    return tree.map_structure(
        lambda leaf: None if leaf is None else tt.asarray(leaf, device=layout), as_arrays(batch)
    )


class _RemotePipeline(DataAdapter):
    """A `tf.data` pipeline that `tt.from_tf` has moved to a worker."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, dataset: Any, class_weight: Any) -> None:
        self._dataset, self._class_weight = dataset, class_weight

    @property
    def num_batches(self) -> int | None:
        try:
            return len(self._dataset)
        except TypeError:
            return None

    def get_native_iterator(self) -> Iterator[Any]:
        return map(self._weighted, self._dataset) if self._class_weight else iter(self._dataset)

    def _weighted(self, batch: Any) -> Any:
        x, y, sample_weight = unpack_x_y_sample_weight(batch)
        if y is None or sample_weight is not None:
            raise ValueError("`class_weight` needs a dataset that yields pairs, (inputs, targets)")
        return x, y, class_weight_to_sample_weights(y, self._class_weight)


class Batches(EpochIterator):
    """The batches of each epoch, from anything that `fit` takes."""

    def __init__(self, x: Any, y: Any, sample_weight: Any, **options: Any) -> None:
        # Its class cannot be imported without TensorFlow.
        if type(x).__name__ == "RemoteDataset":
            if y is not None or sample_weight is not None:
                raise ValueError("a dataset yields its own targets and weights, so pass only `x`")
            x = _RemotePipeline(x, options.get("class_weight"))
        super().__init__(x, y, sample_weight, **options)

    def _get_iterator(self) -> Iterator[Any]:
        # Keras's own iterators would download the tensors that a generator or a PyDataset gives.
        if isinstance(self.data_adapter, GeneratorDataAdapter):
            source = self.data_adapter.generator()
        elif isinstance(self.data_adapter, PyDatasetAdapter):
            source = self.data_adapter._get_iterator()
        else:
            source = self.data_adapter.get_native_iterator()
        return map(as_arrays, source)

    @contextmanager
    def epoch(self) -> Iterator[Iterator[Execution]]:
        """Gives one epoch's batches. None is read past its end, or once the block has ended."""
        reading, is_over = threading.Lock(), False

        def read(executions: Iterator[Execution]) -> Iterator[Execution]:
            while True:
                with reading:
                    execution = None if is_over else next(executions, None)
                if execution is None:
                    return
                yield execution

        try:
            yield tt.prefetch(read(iter(self)), batch_layout(), _AHEAD)
        except KeyboardInterrupt:  # The source may be what the user has tired of waiting for.
            is_over = True
            raise
        finally:
            if not is_over:
                is_over = True
                with reading:  # A generator that is running could not be given to another `fit`.
                    pass
