"""What `--state-dir` costs, how soon a crash is over, and how fast tensors spill.

    python -m benchmarks.state [--rounds 9] [--folder DIR] [--parts cost,recovery,replay,...]

`--folder` is where the state folders go, and so chooses the disk. It needs Linux, and psutil.
"""

import argparse
import functools
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import teletensor as tt
from benchmarks.restartable import RestartableWorker
from teletensor._cli.bench.cases import CASES
from teletensor._cli.bench.ours import Teletensor

MIB = 1 << 20
PIECE = 32 * MIB
TURN_SECONDS = 3.0  # Long enough to take in a snapshot.
LONG_TURN_SECONDS = 20.0  # And several of those that have much to write.


def connect(worker: RestartableWorker) -> tt.Context:
    return tt.connect(worker.address, reconnect_timeout=120)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def summary(found: list[float]) -> str:
    return f"{statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})"


def pieces(total: int) -> list[tt.Tensor]:
    return [tt.full(PIECE // 8, float(n), dtype=tt.float64) for n in range(total // PIECE)]


def adam(layers: int) -> Callable[[], float]:
    """Returns a traced step of Adam, which changes 48 MiB for each layer and gives the loss."""
    rng, shape = tt.random.default_rng(0), (2048, 2048)
    weights = [tt.Variable(rng.normal(size=shape, dtype=tt.float32) / 45) for _ in range(layers)]
    x, optimizer = rng.normal(size=(64, 2048), dtype=tt.float32), tt.optim.Adam(1e-4)

    @tt.function
    def step() -> tt.Tensor:
        with tt.GradientTape() as tape:
            loss = tt.mean(functools.reduce(lambda y, w: tt.tanh(y @ w), weights, x) ** 2)
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    return lambda: float(step())


def increments() -> Callable[[], float]:
    """Returns a step that adds 1 to all of 1 GiB, and gives one element."""
    held = pieces(1024 * MIB)

    def step() -> float:
        for x in held:
            x += 1
        return float(held[0][0])

    return step


def wide_step(_: object) -> float:
    """Times a traced step of Adam on 12M weights, all of which each snapshot has to write."""
    (step := adam(3))()
    return timed(lambda: [step() for _ in range(100)])


def mean_time(worker: RestartableWorker, run: Callable[[Any], float]) -> float:
    with connect(worker) as context:
        contestant, deadline = Teletensor(context), time.monotonic() + TURN_SECONDS
        contestant.name, times = "Teletensor", []
        while time.monotonic() < deadline:
            times.append(run(contestant))
        return statistics.mean(times)


def cost(folder: Path, rounds: int) -> None:
    """Runs the cases of `teletensor bench` in turn on a worker with a folder and one without."""
    cases = {CASES[x].title: CASES[x].run for x in ("chain", "fetch", "step", "traced")}
    cases |= {"traced Adam, 12M weights": wide_step, CASES["upload"].title: CASES["upload"].run}
    ratios: dict[str, list[float]] = {title: [] for title in cases}
    for number in range(rounds):
        # New ones each time, as two processes differ by a tenth even with the same flags.
        with RestartableWorker(None) as plain, RestartableWorker(folder / str(number)) as durable:
            order = (plain, durable) if number % 2 else (durable, plain)
            for worker in order:
                mean_time(worker, CASES["step"].run)  # To warm up.
            for title, run in cases.items():
                times = {worker: mean_time(worker, run) for worker in order}
                ratios[title].append(times[durable] / times[plain])
    for title, found in ratios.items():
        print(f"{title}: {summary(found)} times the time with no folder")


def recovery(folder: Path, rounds: int) -> None:
    """Kills a worker that holds 1 GiB and is busy, and times the first result that needs it all."""
    started = time.perf_counter()
    with RestartableWorker(None) as worker, connect(worker):
        float(tt.ones(()) + 1)
        usual = time.perf_counter() - started
    with RestartableWorker(folder) as worker, connect(worker):
        held, count, times = pieces(1024 * MIB), tt.Variable(0), []
        for number in range(rounds):
            worker.wait_for(
                lambda: (
                    worker.status()["disk_bytes"] > 1024 * MIB and not worker.is_taking_snapshot()
                )
            )
            held[number] += 1
            deadline, before = time.monotonic() + 3 + number / 2, int(count)
            while time.monotonic() < deadline:
                before += 1
                count.assign_add(1)
            assert int(count) == before
            started = time.perf_counter()
            worker.kill()
            assert int(count) == before
            first = time.perf_counter() - started
            assert sum(float(x.min()) for x in held) == sum(range(len(held))) + number + 1
            times.append((first, time.perf_counter() - started))
    first, whole = map(max, zip(*times, strict=True))
    print(f"a start and a first result take {usual:.1f} s. After a crash with 1 GiB held, at worst")
    print(f"the first result takes {first:.1f} s, and one that reads it all {whole:.1f} s")


def steps_for(seconds: float, step: Callable[[], float]) -> tuple[list[float], float]:
    """Takes two steps to warm up, and more for so long. Returns all results, and the mean time."""
    results, started = [step(), step()], time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        results.append(step())
    return results, elapsed / (len(results) - 2)


def replay(folder: Path, rounds: int) -> None:
    """Keeps changing all of 1 GiB, which makes for the dearest snapshots and the longest replays.

    Each round ends with a kill, a little later between two snapshots than the last round's.
    """
    for title, make_step in (("x += 1", increments), ("Adam", lambda: adam(21))):
        ratios, waits = [], []
        for number in range(rounds):
            seconds = LONG_TURN_SECONDS * (1 + number / rounds / 2)
            with RestartableWorker(folder / f"{title}{number}") as worker, connect(worker):
                found, kept = steps_for(seconds, step := make_step())
                started = time.perf_counter()
                worker.kill()
                found.append(step())
                waits.append(time.perf_counter() - started)
            with RestartableWorker(None) as worker, connect(worker):
                expected, plain = steps_for(seconds, step := make_step())
                expected += (step() for _ in found[len(expected) :])
            assert found == expected[: len(found)]
            ratios.append(kept / plain)
        print(f"{title} on 1 GiB: {summary(ratios)} times the time with no folder")
        print(f"its first result after a kill takes {summary(waits)} s")


def disk_seconds(folder: Path, total: int) -> float:
    """Times a plain program that reads files of so many bytes, and writes each again."""
    data, paths = np.ones(PIECE, np.uint8), [folder / f"plain{n}" for n in range(total // PIECE)]

    def rewrite(path: Path) -> None:
        with path.open("rb") as file:
            file.readinto(data.data)
        path.unlink()
        data.tofile(path)

    for path in paths:
        data.tofile(path)
    os.sync()
    seconds = timed(lambda: [*map(rewrite, paths)])
    for path in paths:
        path.unlink()
    return seconds


def spilling(folder: Path, rounds: int) -> None:
    """Updates tensors of three times the limit in turn, so that each is read and written again."""
    limit, ratios = 1024 * MIB, []
    with (
        RestartableWorker(folder, "--max-memory", str(limit)) as worker,
        connect(worker) as context,
    ):
        float((pieces(PIECE)[0] * 2 + 1).max())
        time.sleep(2)  # The worker loads its compiler meanwhile.
        pid = worker.status()["pid"]
        before, tensors = psutil.Process(pid).memory_info().rss, pieces(3 * limit)

        def update() -> None:
            for x in tensors:
                x += 1
            context.sync()

        for _ in range(rounds):
            context.sync()
            os.sync()
            ours = timed(update)
            os.sync()
            ratios.append((disk_seconds(folder.parent, 3 * limit) / ours, 3 * limit / MIB / ours))
        assert [float(x[-1]) for x in tensors] == [n + rounds for n in range(len(tensors))]
        peak = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    ratio, speed = map(statistics.median, zip(*ratios, strict=True))
    print(f"3 GiB in 1 GiB: {speed:.0f} MiB/s, {ratio:.2f}x the speed of plain reads and writes;")
    print(f"the engine grew by {(int(peak) * 1024 - before) / MIB:.0f} MiB at most")


def growth(folder: Path, rounds: int) -> None:
    """Watches the folder over three million ops, and then times a restart."""
    with RestartableWorker(folder) as worker, connect(worker):
        x, most = tt.zeros(4, dtype=tt.float64), []
        for _ in range(3):
            sizes = []
            for _ in range(50):
                for _ in range(20_000):
                    x = x + 1
                sizes.append(worker.status()["disk_bytes"])
            most.append(f"{max(sizes) / MIB:.1f}")
        assert float(x[0]) == 3_000_000
        worker.kill_engine()
        seconds = timed(lambda: float(x[0]))
    print(f"the folder's peak in each million ops: {', '.join(most)} MiB")
    print(f"a restart then takes {seconds:.1f} s")


PARTS = {each.__name__: each for each in (cost, recovery, replay, spilling, growth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", help="default: the system's temporary folder")
    parser.add_argument("--parts", default=",".join(PARTS))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(is not answering|has restarted)")
    for name in options.parts.split(","):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            PARTS[name](Path(folder) / "state", options.rounds)


if __name__ == "__main__":
    main()
