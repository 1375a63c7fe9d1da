"""Dask distributed as a contestant: futures on a `LocalCluster`, one task per op."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask
import numpy as np
from distributed import Client, LocalCluster

from teletensor._cli.bench.cases import Contestant, compete
from teletensor._wire.codec import Array

_SETTINGS = {
    # Dask starts its HTTP servers even without a dashboard, so leave them nothing to serve.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # Its self-monitoring runs while it is idle, at the cost of whichever contestant is being timed.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
}


class Dask(Contestant):
    name = "Dask"

    def __init__(self, client: Any) -> None:
        self._client = client
        self._workers = sorted(client.nthreads())
        self._current = 0
        self.add = lambda x, y: self._submit(self._current, np.add, x, y)

    @contextmanager
    def on(self, worker: int) -> Iterator[None]:
        self._current = worker
        yield

    def put(self, array: Array, worker: int) -> Any:
        # Hashing would read all the data, and let an earlier round's upload serve this one.
        return self._client.scatter(array, workers=[self._workers[worker]], hash=False)

    def get(self, x: Any) -> Array:
        array: Array = x.result()
        return array

    def move(self, x: Any, worker: int) -> Any:
        return self._submit(worker, np.asarray, x)

    def last(self, x: Any, worker: int) -> float:
        return float(self._submit(worker, np.take, x, -1).result())

    def _submit(self, worker: int, function: Callable[..., Any], *arguments: Any) -> Any:
        # A repeated pure call would be answered with the earlier result.
        return self._client.submit(
            function, *arguments, workers=[self._workers[worker]], pure=False
        )


@contextmanager
def _start() -> Iterator[Contestant]:
    with (
        dask.config.set(_SETTINGS),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Or it takes port 8787.
        ) as cluster,
        Client(cluster, direct_to_workers=True) as client,  # Data skips the scheduler.
    ):
        yield Dask(client)


if __name__ == "__main__":
    compete(_start)
