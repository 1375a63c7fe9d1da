"""Teletensor as a contestant, with default settings."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import teletensor as tt
from teletensor._cli.bench.cases import Contestant, compete
from teletensor._wire.codec import Array


class Teletensor(Contestant):
    name = "Teletensor"

    def __init__(self, context: tt.Context) -> None:
        self.add = operator.add
        self._devices = context.devices

    def put(self, array: Array, worker: int) -> tt.Tensor:
        return tt.asarray(array, device=self._devices[worker])

    def get(self, x: tt.Tensor) -> Array:
        return x.numpy()

    def move(self, x: tt.Tensor, worker: int) -> tt.Tensor:
        return x.to_device(self._devices[worker])

    def last(self, x: tt.Tensor, worker: int) -> float:
        return float(x[-1])


@contextmanager
def _start() -> Iterator[Contestant]:
    with tt.local(workers=2) as context:
        yield Teletensor(context)


if __name__ == "__main__":
    compete(_start)
