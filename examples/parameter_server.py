"""Separate processes feed a queue, and update variables that they share.

    python examples/parameter_server.py [--cluster HOST:PORT] [--trainers 4] [--steps 1000]

A feeder puts batches in a queue on the worker. Each trainer takes from it, improves a linear model
and counts its step. It starts a worker of its own, unless --cluster names one.
"""

import argparse
import contextlib
import multiprocessing
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator

import numpy as np

import teletensor as tt

TRUTH = np.linspace(-1, 1, 8, dtype=np.float32)
CAPACITY = 16


def feed(address: str, run: str, batches: int) -> None:
    with tt.connect(address):
        queue, rng = tt.Queue(f"{run}/batches", CAPACITY), tt.random.default_rng(0)
        for _ in range(batches):
            x = rng.standard_normal((32, len(TRUTH)))
            queue.put((x, x @ TRUTH))


def train(address: str, run: str, trainers: int, steps: int) -> None:
    with tt.connect(address) as ctx:
        queue, model = tt.Queue(f"{run}/batches", CAPACITY), ctx.lookup(f"{run}/model")
        ctx.barrier(f"{run}/start", trainers, timeout=120)
        for _ in range(steps):
            x, y = queue.get(timeout=120)
            model["weights"].assign_sub(0.002 * ((x @ model["weights"] - y) @ x))
            model["steps"].assign_add(1)


@contextlib.contextmanager
def own_worker() -> Iterator[str]:
    """Not `tt.local()`, whose workers let no other process in."""
    os.environ["TELETENSOR_TOKEN"] = secrets.token_hex(16)
    command = [sys.executable, "-m", "teletensor", "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        assert worker.stdout is not None
        try:
            yield worker.stdout.readline().removeprefix("listening on ")
        finally:
            worker.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cluster", help="a running worker")
    parser.add_argument("--trainers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=1000, help="for each trainer")
    options = parser.parse_args()
    trainers, steps, run = options.trainers, options.steps, secrets.token_hex(4)
    worker = contextlib.nullcontext(options.cluster) if options.cluster else own_worker()

    with worker as address, tt.connect(address) as ctx:
        model = {"weights": tt.Variable(tt.zeros(len(TRUTH))), "steps": tt.Variable(0)}
        ctx.publish(f"{run}/model", model, ttl=3600)
        spawn = multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=feed, args=(address, run, trainers * steps))]
        for _ in range(trainers):
            processes.append(spawn.Process(target=train, args=(address, run, trainers, steps)))
        for process in processes:
            process.daemon = True
            process.start()
        for process in reversed(processes):  # The feeder would wait for ever on a failed trainer.
            process.join()
            if process.exitcode:
                sys.exit("a process failed")
        ctx.unpublish(f"{run}/model")
        error = float(tt.max(abs(model["weights"] - TRUTH)))
        print(f"{trainers} trainers made {int(model['steps']):,} steps.", end=" ")
        print(f"The weights are within {error:.1e} of the truth.")


if __name__ == "__main__":
    main()
