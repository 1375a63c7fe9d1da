"""The cases, written once for every contestant. Each waits for its result and checks it."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from teletensor._wire.codec import Array

OURS, OVER_TCP, OVER_TLS = "Teletensor", "Teletensor over TCP", "Teletensor over TLS"
CHAIN_OPS = 10_000
_FETCHES = 300
_STEPS = 100
_REPEATS = 500
_PRODUCTS = 5
_BULK_ELEMENTS = (256 << 20) // 4


class Contestant:
    """A way to compute on two workers, numbered 0 and 1."""

    name: str
    remote = True  # If not, it has no transfers to time.
    far = False  # Its workers are behind the long link, and it runs only the cases for that.
    trains = False  # It has `variable`, `function` and `sgd_step`.
    add: Callable[[Any, Any], Any]

    def on(self, worker: int) -> AbstractContextManager[Any]:
        """Returns a scope in which `add` runs on `worker`, for contestants that need telling."""
        return nullcontext()

    def put(self, array: Array, worker: int) -> Any:
        """Uploads an array to `worker`."""
        raise NotImplementedError

    def get(self, x: Any) -> Array:
        """Downloads a tensor."""
        raise NotImplementedError

    def move(self, x: Any, worker: int) -> Any:
        """Copies a tensor to `worker`."""
        raise NotImplementedError

    def last(self, x: Any, worker: int) -> float:
        """Fetches the last element of a vector on `worker`, so as to wait for a transfer."""
        raise NotImplementedError

    def variable(self, array: Array) -> Any:
        """Makes a variable on worker 0. It must have `read_value`."""
        raise NotImplementedError

    def function(self, python_function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that it is traced."""
        raise NotImplementedError

    def sgd_step(self, weights: list[Any], rate: float) -> Callable[[Any, Any], Any]:
        """Returns a function that trains a two-layer network on a batch, and gives the loss."""
        raise NotImplementedError


def _check(name: str, right: object) -> None:
    if not right:
        raise AssertionError(f"{name} gave a wrong result")


def _chain(contestant: Contestant) -> float:
    x, one = (contestant.put(np.full(4, value, np.float32), 0) for value in (0, 1))
    with contestant.on(0):
        add = contestant.add
        started = time.perf_counter()
        for _ in range(CHAIN_OPS):
            x = add(x, one)
        result = contestant.get(x)
        seconds = time.perf_counter() - started
    _check(contestant.name, (result == CHAIN_OPS).all())
    return seconds


def _op_and_fetch(contestant: Contestant, count: int = _FETCHES) -> float:
    one = contestant.put(np.ones(4, np.float32), 0)
    times = []
    with contestant.on(0):
        for _ in range(count):
            started = time.perf_counter()
            result = contestant.get(contestant.add(one, one))
            times.append(time.perf_counter() - started)
            _check(contestant.name, (result == 2).all())
    return statistics.median(times)


def _bulk_data() -> Array:
    return np.random.default_rng(0).random(_BULK_ELEMENTS, np.float32)


def _start_transfer() -> float:
    """Touches and frees memory for a transfer to land in, and then returns the time.

    A virtual machine may give free memory back to its host, and take ten times as long to touch it
    again. That would fall on whichever contestant did not follow a large free.
    """
    np.ones(2 * _BULK_ELEMENTS, np.float32)
    return time.perf_counter()


def _upload(contestant: Contestant) -> float:
    data = _bulk_data()
    started = _start_transfer()
    x = contestant.put(data, 0)
    last = contestant.last(x, 0)
    seconds = time.perf_counter() - started
    _check(contestant.name, last == data[-1])
    return seconds


def _computed_on_worker(contestant: Contestant) -> tuple[Any, Array]:
    """Makes a large tensor on worker 0, and returns it with the values that it should have.

    It is finished, and the client has never held it, so no cache can serve it.
    """
    data = _bulk_data()
    x = contestant.put(data, 0)
    with contestant.on(0):
        x = contestant.add(x, x)
    contestant.last(x, 0)
    return x, data + data


def _download(contestant: Contestant) -> float:
    x, expected = _computed_on_worker(contestant)
    started = _start_transfer()
    result = contestant.get(x)
    seconds = time.perf_counter() - started
    _check(contestant.name, np.array_equal(result, expected))
    return seconds


def _between_workers(contestant: Contestant) -> float:
    x, expected = _computed_on_worker(contestant)
    started = _start_transfer()
    last = contestant.last(contestant.move(x, 1), 1)
    seconds = time.perf_counter() - started
    _check(contestant.name, last == expected[-1])
    return seconds


def _training(contestant: Contestant, *, traced: bool, steps: int = _STEPS) -> float:
    rng = np.random.default_rng(0)
    shapes = ((784, 128), (128,), (128, 10), (10,))
    with contestant.on(0):
        weights = [contestant.variable(rng.standard_normal(s, np.float32) / 30) for s in shapes]
        batch = rng.standard_normal((64, 784), np.float32), rng.integers(0, 10, 64)
        x, y = (contestant.put(each, 0) for each in batch)
        step = contestant.sgd_step(weights, 0.1)
        step = contestant.function(step) if traced else step
        first = contestant.get(step(x, y))
        contestant.get(step(x, y))
        started = time.perf_counter()
        for _ in range(steps):
            loss = step(x, y)
        contestant.get(weights[-1].read_value())
        last = contestant.get(loss)
        seconds = time.perf_counter() - started
    _check(contestant.name, 2 < first < 3 and last < (0.1 if steps == _STEPS else first / 2))
    return seconds / steps


def _repeated(contestant: Contestant, *, reads: bool) -> float:
    """Times a variable's read, or without `reads`, the call of a traced function that adds 0."""
    with contestant.on(0):
        variable = contestant.variable(np.ones(4, np.float32))
        x, empty = variable.read_value(), contestant.function(lambda x: x + 0)
        call = variable.read_value if reads else lambda: empty(x)
        contestant.get(call())
        started = time.perf_counter()
        for _ in range(_REPEATS):
            value = call()
        result = contestant.get(value)
        seconds = time.perf_counter() - started
    _check(contestant.name, (result == 1).all())
    return seconds / _REPEATS


def _matmul(contestant: Contestant) -> float:
    data = np.random.default_rng(0).random((2048, 2048), np.float32)
    with contestant.on(0):
        x = contestant.put(data, 0)
        contestant.get(x[0, 0])
        started = time.perf_counter()
        for _ in range(_PRODUCTS):
            product = x @ x
        corner = contestant.get(product[-1, -1])
        seconds = time.perf_counter() - started
    _check(contestant.name, np.isclose(corner, data[-1] @ data[:, -1], rtol=1e-4))
    return seconds / _PRODUCTS


class Case(NamedTuple):
    """One row of the benchmark. `run` returns seconds, and the flags say who can take part."""

    title: str
    run: Callable[[Contestant], float]
    transfer: bool = False
    training: bool = False
    far: bool = False


_step = partial(_training, traced=False)
CASES = {
    "chain": Case(f"chain of {CHAIN_OPS:,} small ops", _chain),
    "fetch": Case("one op and its fetch", _op_and_fetch),
    "upload": Case("upload of 256 MiB", _upload, transfer=True),
    "download": Case("download of 256 MiB", _download, transfer=True),
    "copy": Case("256 MiB worker to worker", _between_workers, transfer=True),
    "step": Case("MLP step, op by op", _step, training=True),
    "traced": Case("MLP step, traced", partial(_training, traced=True), training=True),
    "read": Case("variable read", partial(_repeated, reads=True), training=True),
    "call": Case("call of an empty function", partial(_repeated, reads=False), training=True),
    "matmul": Case("2048 x 2048 matmul", _matmul, training=True),
    "far_chain": Case("20 ms link: the chain", _chain, far=True),
    "far_fetch": Case("20 ms link: op and fetch", partial(_op_and_fetch, count=10), far=True),
    "far_step": Case("20 ms link: MLP step, op by op", partial(_step, steps=10), far=True),
}


def compete(start: Callable[[], AbstractContextManager[Contestant]]) -> None:
    """Runs a contestant's process, for `runner.py`.

    It prints the contestant's name. Then it answers each case's name on stdin with the seconds that
    it took, or with an empty line if the case is not for this contestant.
    """
    # Libraries print too, and must not get into the answers.
    with os.fdopen(os.dup(1), "w", buffering=1) as answers:
        os.dup2(2, 1)
        with start() as contestant:
            print(contestant.name, file=answers)
            for line in sys.stdin:
                case = CASES[line.strip()]
                print(case.run(contestant) if _takes_part(contestant, case) else "", file=answers)


def _takes_part(contestant: Contestant, case: Case) -> bool:
    if case.transfer and not contestant.remote:
        return False
    if case.training and not contestant.trains:
        return False
    return contestant.far == case.far
