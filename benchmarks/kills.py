"""Random programs on two workers with state folders, which are killed again and again.

    python -m benchmarks.kills [--kills 200] [--seed 0]

Each program is then run on two workers that have no state folder and are left alone, and all that
it fetched must have the same bits. It exits with 1 if not. It needs Linux, and the [dev] extra.
"""

import argparse
import contextlib
import hashlib
import random
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import teletensor as tt
from benchmarks.restartable import RestartableWorker

SIDE = 384  # So that a tensor is a block of its own, and a `float64` one is uploaded apart.
TENSORS, STEPS = 10, 1500
MEMORY = "24MiB"  # Less than the programs hold together, so they also spill.
PROGRAMS = 2
PATIENCE = 120  # Seconds. Kills in a row can keep a worker away for long.
IN_RECOVERY = ("restore", "replay")
MOMENTS = (*["any moment"] * 4, "snapshot", "snapshot", *IN_RECOVERY)


class Program:
    """Two clients that take seeded steps in turn. `seen` has a digest of all that they fetch."""

    def __init__(self, first: tt.Context, second: tt.Context, seed: int) -> None:
        self.first, self.second, self.name = first, second, f"program {seed}"
        self.rng, self.devices = np.random.default_rng(seed), first.devices
        self.mesh = tt.Mesh(self.devices, {"x": 2})
        self.seen: list[tuple[str, str]] = []
        self.tensors = [self.uploaded() for _ in range(TENSORS)]
        self.generator = tt.random.default_rng(seed)
        self.weights = tt.Variable(self.uploaded("float32"))
        self.shared = tt.Variable(tt.ones(SIDE, dtype=tt.float64))
        first.publish(self.name, self.shared)
        with second.as_default():
            self.theirs, self.their_queue = second.lookup(self.name), tt.Queue(self.name, 4)
        self.queue = tt.Queue(self.name, 4)
        self.train = tt.function(self._train)

    def uploaded(self, dtype: str = "") -> tt.Tensor:
        values = self.rng.normal(size=(SIDE, SIDE)).astype(
            dtype or self.pick(["float32", "float64"])
        )
        return tt.asarray(values, device=self.devices[0] if dtype else self.pick(self.devices))

    def pick(self, choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def any(self) -> tt.Tensor:
        return self.pick(self.tensors)  # type: ignore[no-any-return]

    def keep(self, value: tt.Tensor) -> None:
        self.tensors[self.rng.integers(TENSORS)] = value

    def see(self, what: str, value: Any) -> None:
        self.seen.append((what, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:12]))

    def _train(self, x: tt.Tensor) -> tt.Tensor:
        noise = self.generator.normal(size=(SIDE,), dtype=tt.float32)
        self.weights.assign(tt.tanh(self.weights * 0.9 + x * 0.1 + noise))
        return tt.sum(self.weights)

    def step(self) -> None:
        self.pick([getattr(self, name) for name in dir(self) if name.startswith("do_")])()

    def finish(self) -> None:
        for value in (*self.tensors, self.weights, self.shared):
            self.see("at the end", value.numpy())
        self.first.sync()
        self.first.unpublish(self.name)

    def do_arithmetic(self) -> None:
        self.keep(tt.sin(self.any() * 1.5 + self.any().T))

    def do_small_ops(self) -> None:
        x = self.any()
        total = x[0, :8] * 1
        for _ in range(self.rng.integers(300)):
            total = total * 0.5 + 1
        x[1, :8] = total

    def do_product(self) -> None:
        self.keep(tt.tanh(self.any().T @ self.any() / SIDE))

    def do_write(self) -> None:
        x, row = self.any(), int(self.rng.integers(SIDE))
        x[row] = self.any()[:, row]
        x *= 0.99
        x[::-2, 3] += 1

    def do_failed_write(self) -> None:
        x = self.any()
        x[tt.asarray([1, SIDE], device=x.device) * 1] = 0
        x[2] += 1
        try:
            x.numpy()
        except IndexError:
            self.see("after a failed write", x[:3].numpy())

    def do_draw(self) -> None:
        self.keep(self.generator.uniform(size=(SIDE, SIDE)) - 0.5)

    def do_upload(self) -> None:
        self.keep(self.uploaded())

    def do_copy(self) -> None:
        self.keep(self.any().to_device(self.pick(self.devices)) + 0)

    def do_shard(self) -> None:
        rows = self.any().to_device(self.mesh.layout("x")) * 1
        rows[5] = 1
        self.keep(tt.cos(rows - tt.mean(rows, axis=0)).to_device(self.pick(self.devices)))

    def do_train(self) -> None:
        x = self.any().astype(tt.float32).to_device(self.devices[0])
        for _ in range(self.rng.integers(1, 6)):
            loss = self.train(x)
        self.any()[7, 7] = loss / SIDE**2

    def do_share(self) -> None:
        """The two clients' updates do not commute, so only their order gives the right value."""
        self.shared.assign(self.shared * 0.5 + self.any()[0])
        self.first.sync()
        with self.second.as_default():
            self.theirs.assign_add(tt.cos(self.theirs))
            self.second.sync()
        self.any()[9] = self.shared.read_value()

    def do_queue(self) -> None:
        self.queue.put(self.any()[: self.rng.integers(1, SIDE)] * 2)
        with self.second.as_default():
            self.see("from the queue", self.their_queue.get().sum().numpy())

    def do_fetch(self) -> None:
        x = self.any()
        self.see("a fetch", (x if self.rng.random() < 0.3 else x.sum(axis=0)).numpy())


def run_program(addresses: list[str], seed: int, goes_on: Callable[[int], bool]) -> Any:
    """Returns what a program saw, and how many steps it took before `goes_on` said no."""
    connect = partial(tt.connect, addresses, timeout=PATIENCE, reconnect_timeout=PATIENCE)
    with connect() as second, connect() as first, first.as_default():
        program, steps = Program(first, second, seed), 0
        while goes_on(steps):
            program.step()
            steps += 1
        program.finish()
    return program.seen, steps


def kill_at(worker: RestartableWorker, moment: str, rng: random.Random) -> str:
    """Kills an engine or a whole worker at such a moment, and returns the one that it hit."""
    if moment in IN_RECOVERY:  # Of the recovery from the last kill.
        has_come = worker.is_restoring if moment == "restore" else worker.is_replaying
        moment = moment if worker.wait_for(has_come, until=worker.is_caught_up) else "any moment"
    else:
        deadline = time.monotonic() + (rng.uniform(0, 3) if moment == "any moment" else 10)
        has_come = worker.is_taking_snapshot if moment == "snapshot" else lambda: False
        if not worker.wait_for(has_come, until=lambda: time.monotonic() > deadline):
            moment = "any moment"
    worker.kill() if rng.random() < 0.3 else worker.kill_engine()
    return moment


@contextlib.contextmanager
def two_workers(folder: Path | None) -> Iterator[list[RestartableWorker]]:
    flags = ["--max-memory", MEMORY] if folder else []
    with contextlib.ExitStack() as stack:
        made = (RestartableWorker(folder and folder / name, *flags) for name in "ab")
        yield [*map(stack.enter_context, made)]


def check(kills: int, seed: int) -> list[str]:
    """Runs programs through so many kills, prints what was done, and returns what went wrong."""
    warnings.filterwarnings("ignore", ".*(is not answering|has restarted|cannot reach|retraced)")
    rng, is_over, hit = random.Random(seed), threading.Event(), Counter[str]()
    runs: dict[int, Any] = {}
    has_stepped = threading.Event()
    with tempfile.TemporaryDirectory() as folder, two_workers(Path(folder)) as workers:
        addresses = [each.address for each in workers]

        def goes_on(steps: int) -> bool:
            has_stepped.set()
            return steps < STEPS and not is_over.is_set()

        def has_failed() -> bool:
            return any(each.done() and each.exception() for each in futures)

        def run_programs(number: int) -> None:
            while not is_over.is_set():
                runs[number] = run_program(addresses, number, goes_on)
                number += PROGRAMS

        with ThreadPoolExecutor(PROGRAMS) as pool:
            futures = [pool.submit(run_programs, 1000 * seed + n) for n in range(PROGRAMS)]
            try:
                worker, moment = workers[0], "any moment"
                while hit.total() < kills and not has_failed():
                    if moment not in IN_RECOVERY:  # Let the programs get going again first.
                        for each in workers:
                            each.wait_for(each.is_caught_up)
                        has_stepped.clear()
                        worker = rng.choice(workers)
                        worker.wait_for(has_stepped.is_set, until=has_failed)
                    hit[kill_at(worker, moment, rng)] += 1
                    moment = rng.choice(MOMENTS)
                    print(f"{hit.total()} kills", end="\r", file=sys.stderr)
            finally:
                is_over.set()
        logs = "".join(each.output() for each in workers)
        problems = [logs] if has_failed() or "Traceback" in logs or "could not be" in logs else []
        problems += (
            "".join(traceback.format_exception(e)) for x in futures if (e := x.exception())
        )
    with two_workers(None) as workers:
        for number, (seen, steps) in runs.items():
            addresses = [each.address for each in workers]
            expected, _ = run_program(addresses, number, steps.__gt__)
            if seen != expected:
                at = next((n for n, pair in enumerate(seen) if [pair] != expected[n : n + 1]), -1)
                problems.append(f"program {number} differs at value {at}, {seen[at][0]}")
    values, steps = sum(len(x) for x, _ in runs.values()), sum(n for _, n in runs.values())
    print(f"{hit.total()} kills: " + ", ".join(f"{n} at {x}" for x, n in hit.most_common()))
    print(f"{len(runs)} programs took {steps:,} steps, and fetched {values:,} values")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.exit("\n".join(check(options.kills, options.seed)) or None)


if __name__ == "__main__":
    main()
