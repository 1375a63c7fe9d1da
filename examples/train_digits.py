"""Trains a small classifier on scikit-learn's digits, op by op and then traced.

    python examples/train_digits.py [--mode eager|traced|both] [--workers 2] [--cluster A,B]

With two workers, each holds one layer. It needs the [examples] extra, and [server] too unless
--cluster names running workers.
"""

import argparse
import time
from collections.abc import Sequence

import numpy as np
from sklearn.datasets import load_digits

import teletensor as tt

BATCH, HELD_OUT = 64, 360


class Network:
    def __init__(self, sizes: Sequence[int], devices: Sequence[tt.Device]) -> None:
        rng = tt.random.default_rng(0)
        self.layers = [
            (
                tt.Variable(rng.normal(0, (2 / m) ** 0.5, (m, n)), device),
                tt.Variable(tt.zeros(n), device),
            )
            for m, n, device in zip(sizes, sizes[1:], devices, strict=False)
        ]

    def __call__(self, x: tt.Tensor) -> tt.Tensor:
        for number, (weights, bias) in enumerate(self.layers):
            with tt.device(weights.device):
                x = (tt.nn.relu(x) if number else x) @ weights + bias
        return x


def train(devices: Sequence[tt.Device], epochs: int, traced: bool) -> None:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    x, y = tt.asarray(images[order] / 16, tt.float32), tt.asarray(labels[order])
    network, optimizer = Network([64, 128, 10], devices), tt.optim.Adam(0.01)

    def step(x: tt.Tensor, y: tt.Tensor) -> tt.Tensor:
        with tt.GradientTape() as tape:
            loss = tt.nn.cross_entropy(network(x), y)
        optimizer.apply(tape.gradient(loss, network.layers), network.layers)
        return loss

    run = tt.function(step) if traced else step
    started = time.perf_counter()
    for epoch in range(epochs):
        for start in range(HELD_OUT, len(labels) - BATCH + 1, BATCH):
            loss = run(x[start : start + BATCH], y[start : start + BATCH])
        print(f"epoch {epoch + 1}: loss {loss:.5f}")  # The epoch's only wait.
    accuracy = (network(x[:HELD_OUT]).argmax(axis=1) == y[:HELD_OUT]).mean()
    mode, seconds = "traced" if traced else "eager", time.perf_counter() - started
    print(f"{mode}, {seconds:.1f} s: held-out accuracy {accuracy:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mode", choices=["eager", "traced", "both"], default="both")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--workers", type=int, choices=[1, 2], default=1, help="how many to start")
    parser.add_argument("--cluster", metavar="A,B", help="running workers to use instead")
    arguments = parser.parse_args()
    with (
        tt.connect(arguments.cluster)
        if arguments.cluster
        else tt.local(arguments.workers) as context
    ):
        for mode in ("eager", "traced") if arguments.mode == "both" else (arguments.mode,):
            train([context.default_device, context.devices[-1]], arguments.epochs, mode == "traced")


if __name__ == "__main__":
    main()
