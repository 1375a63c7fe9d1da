"""Uploads a data loader's batches ahead of their use."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from queue import SimpleQueue
from typing import Any

import numpy as np

from teletensor._array.rules.conversion import asarray, target_device
from teletensor._array.rules.shapes import integer
from teletensor._core.convert import with_numpy_arrays
from teletensor._core.device import Device
from teletensor._core.nest import map_leaves
from teletensor._core.scope import current_scope, scoped
from teletensor._core.tensor import Tensor
from teletensor._wire.errors import InvalidArgumentError


class _Batches:
    """An iterator over the batches that a background thread uploads.

    The thread takes a permit for each batch, and `__next__` gives one back. The thread holds the
    two queues and not this object, so dropping it stops the thread.
    """

    def __init__(self, source: Iterator[Any], device: Device, size: int) -> None:
        self._ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._permits: SimpleQueue[bool] = SimpleQueue()  # False: stop.
        self._finished = False
        for _ in range(size):
            self._permits.put(True)
        stopped: list[bool] = []  # Not an Event, since a finalizer must take no lock.
        self._stop = weakref.finalize(self, _stop, stopped, self._permits)
        arguments = (source, device, current_scope().executor, self._permits, self._ready, stopped)
        threading.Thread(
            target=_load, args=arguments, name="teletensor-prefetch", daemon=True
        ).start()

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        if self._finished:
            raise StopIteration
        batch, error = self._ready.get()
        if error is not None:
            self.close()
            raise error
        self._permits.put(True)
        return batch

    def close(self) -> None:
        self._finished = True
        self._ready = SimpleQueue()
        self._stop()


def _stop(stopped: list[bool], permits: SimpleQueue[bool]) -> None:
    """Tells the loading thread to end, and wakes it if it is waiting for a permit."""
    stopped.append(True)
    permits.put(False)


def _load(
    source: Iterator[Any],
    device: Device,
    executor: Any,
    permits: SimpleQueue[bool],
    ready: SimpleQueue[tuple[Any, BaseException | None]],
    stopped: list[bool],
) -> None:
    """Uploads a batch for each permit, until it is stopped or `source` ends or fails."""

    def upload(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor | np.generic) and hasattr(leaf, "__array__"):
            leaf = np.asarray(with_numpy_arrays(leaf))
        numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUTmM"
        return asarray(leaf, device=device) if numeric or isinstance(leaf, Tensor) else leaf

    with scoped(executor=executor, context=device._context):
        while permits.get() and not stopped:
            try:
                ready.put((map_leaves(upload, next(source)), None))
            except BaseException as error:  # StopIteration too.
                ready.put((None, error))
                return


def prefetch(
    iterable: Iterable[Any], device: Device | str | None = None, size: int = 2
) -> Iterator[Any]:
    """Iterates over `iterable`, and uploads its arrays up to `size` items ahead of their use.

    An item is any nest; leaves other than numeric arrays stay as they are. `iterable` is read on
    another thread, and its error is raised in its turn.
    """
    if (size := integer("prefetch", "size", size)) < 1:
        raise InvalidArgumentError(f"prefetch: size must be at least 1, not {size}")
    return _Batches(iter(iterable), target_device(device), size)
