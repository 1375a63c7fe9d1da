"""Teletensor as a contestant, with default settings, with `tcp` only, or `far` away.

With `tls` and a folder from `teletensor certs`, it is as with `tcp`, but encrypted.
"""

import operator
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import teletensor as tt
from teletensor._cli.bench.cases import OURS, OVER_TCP, OVER_TLS, Contestant, compete
from teletensor._cli.bench.delay import delayed
from teletensor._launch.process import WorkerProcess
from teletensor._wire.codec import Array


class Teletensor(Contestant):
    """The contestant that runs on a context's workers."""

    trains = True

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

    def variable(self, array: Array) -> tt.Variable:
        return tt.Variable(array, self._devices[0])

    def function(self, python_function: Callable[..., Any]) -> Any:
        return tt.function(python_function)

    def sgd_step(self, weights: list[Any], rate: float) -> Callable[[Any, Any], Any]:
        w1, b1, w2, b2 = weights
        optimizer = tt.optim.SGD(rate)

        def step(x: tt.Tensor, y: tt.Tensor) -> tt.Tensor:
            with tt.GradientTape() as tape:
                loss = tt.nn.cross_entropy(tt.nn.relu(x @ w1 + b1) @ w2 + b2, y)
            optimizer.apply(tape.gradient(loss, weights), weights)
            return loss

        return step


@contextmanager
def _start(mode: str = "", certs: str = "") -> Iterator[Contestant]:
    with ExitStack() as stack:
        if mode == "far":
            token = secrets.token_hex(16)
            worker = WorkerProcess(token)
            stack.callback(worker.stop)
            context = tt.connect(delayed(stack, worker.address()), token=token)
        elif mode == "tls":
            token = secrets.token_hex(16)
            flags = f"--tls-cert={certs}/server.pem", f"--tls-key={certs}/server.key"
            workers = [WorkerProcess(token, *flags) for _ in range(2)]
            for worker in workers:
                stack.callback(worker.stop)
            addresses, tls = [each.address() for each in workers], tt.TLS(f"{certs}/ca.pem")
            context = tt.connect(addresses, token=token, tls=tls, shared_memory=False)
        else:
            context = tt.local(workers=2, shared_memory=mode != "tcp")
        contestant = Teletensor(stack.enter_context(context))
        contestant.name = {"tcp": OVER_TCP, "tls": OVER_TLS}.get(mode, OURS)
        contestant.far = mode == "far"
        yield contestant


if __name__ == "__main__":
    compete(lambda: _start(*sys.argv[1:]))
