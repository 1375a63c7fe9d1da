"""Trains one network on several workers at once, and compares the losses with one worker's.

    python examples/data_parallel.py [--workers 2] [--cluster A,B] [--steps 30] [--traced]

Each worker takes a part of every batch. Gradients are averaged from worker to worker.
"""

import argparse
import itertools
import sys

import numpy as np

import teletensor as tt

SIZES, BATCH = (64, 256, 10), 120


def train(device: tt.Device, x: tt.Tensor, y: tt.Tensor, steps: int, traced: bool) -> list[float]:
    """`x` and `y` hold a batch for each step. The same code serves one device and many."""
    parallel = device if isinstance(device, tt.ParallelDevice) else None
    rng = np.random.default_rng(1)
    w1, w2 = weights = [
        tt.Variable(rng.normal(0, m**-0.5, (m, n)), device, dtype=tt.float32)
        for m, n in itertools.pairwise(SIZES)
    ]
    optimizer = tt.optim.Adam(0.01)

    def step(x: tt.Tensor, y: tt.Tensor) -> tt.Tensor:
        with tt.GradientTape() as tape:
            loss = tt.nn.cross_entropy(tt.nn.relu(x @ w1) @ w2, y)
        gradients = tape.gradient(loss, weights)
        if parallel:
            gradients = [tt.collective.all_reduce(each, "mean") for each in gradients]
            loss = parallel.unpack(tt.collective.all_reduce(loss, "mean"))[0]
        optimizer.apply(gradients, weights)
        return loss

    run = tt.function(step) if traced else step
    return [float(each) for each in tt.fetch([run(x[n], y[n]) for n in range(steps)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cluster", help="running workers, in place of local ones")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--traced", action="store_true")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    x = rng.standard_normal((options.steps, BATCH, SIZES[0]), np.float32)
    y = (x @ rng.standard_normal((SIZES[0], SIZES[-1]))).argmax(-1)

    with tt.connect(options.cluster) if options.cluster else tt.local(options.workers) as ctx:
        parallel = tt.ParallelDevice(ctx.devices)
        if BATCH % len(ctx.devices):  # Or a mean of means would not be the batch's mean.
            sys.exit(f"{len(ctx.devices)} devices do not divide a batch of {BATCH}")
        how = options.steps, options.traced
        one = train(ctx.default_device, tt.asarray(x), tt.asarray(y), *how)
        parts = parallel.split(x, axis=1), parallel.split(y, axis=1)
        before = ctx.stats().bytes_received
        many = train(parallel, *parts, *how)
        received = ctx.stats().bytes_received - before

    print(f"step  one device  {len(parallel.devices)} devices")
    for number in range(0, options.steps, 5):
        print(f"{number + 1:>4}  {one[number]:>10.5f}  {many[number]:>9.5f}")
    np.testing.assert_allclose(many, one, rtol=1e-3)
    gradients = options.steps * 4 * SIZES[1] * (SIZES[0] + SIZES[2])
    print(f"The losses match. Each device made {gradients:,} bytes of gradients,", end=" ")
    print(f"and this process received {received:,} bytes.")


if __name__ == "__main__":
    main()
