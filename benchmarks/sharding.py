"""Sharded tensors: two workers against one and against `dask.array`, and what more workers cost.

    python -m benchmarks.sharding [speed | scaling] [--rounds 7] [--peers-python PATH]

Each worker has one thread, and Dask has two. Dask's inputs are in memory already, its results stay
in chunks, and its time is the best of several chunk sizes. All must give the same checksum, but
for the halves: there two workers each take half of the rows with no mesh and exchange nothing,
which shows the most that this machine's second core can give.
"""

import contextlib
import math
import re
import socket
import statistics
import sys
import time
import urllib.request
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import contestants

ONE, TWO, DASK = "one worker", "two workers", "`dask.array`"
HALVES = "two halves, never joined"
TALL, SQUARE = (400_000, 64), (2048, 2048)
# Each with the shape of its inputs. `xp` is the namespace.
CASES = {
    "x * y + 1": TALL,
    "xp.sqrt(x * x + y * y) * xp.exp(-x)": TALL,
    "x.sum()": TALL,
    "x.std(axis=0)": TALL,
    "x.T @ y": TALL,
    "x @ y": SQUARE,
}
DASK_CHUNKS = (2, 8, 32)
COUNTS = (2, 4, 8, 16)


def _inputs(shape: tuple[int, int]) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    return {"x": rng.random(shape), "y": rng.random(shape)}


def _timed(compute: Callable[[], Any]) -> dict[str, float]:
    compute()  # So that its memory has been touched.
    started = time.perf_counter()
    result = compute()
    return {"seconds": time.perf_counter() - started, "checksum": float(result.sum())}


@contextlib.contextmanager
def _ours(workers: int) -> Iterator[contestants.Ask]:
    import teletensor as tt

    with tt.local(workers, threads=1) as context:
        device = tt.Mesh(context.devices) if workers > 1 else context.devices[0]
        given = {shape: tt.to_device(_inputs(shape), device) for shape in set(CASES.values())}

        def compute(case: str) -> Any:
            result = eval(case, {"xp": tt, **given[CASES[case]]})
            context.sync()
            return result

        yield lambda case: _timed(lambda: compute(case))


@contextlib.contextmanager
def _halves() -> Iterator[contestants.Ask]:
    import teletensor as tt

    def half(shape: tuple[int, int]) -> dict[str, Any]:
        x, y = _inputs(shape).values()
        return {"x": x[: len(x) // 2], "y": y if shape == SQUARE else y[: len(y) // 2]}

    with tt.local(2, threads=1) as context:
        shapes = set(CASES.values())
        given = [{shape: tt.to_device(half(shape), x) for shape in shapes} for x in context.devices]

        def compute(case: str) -> Any:
            results = [eval(case, {"xp": tt, **each[CASES[case]]}) for each in given]
            context.sync()
            return results[0]

        yield lambda case: _timed(lambda: compute(case))


@contextlib.contextmanager
def _dask() -> Iterator[contestants.Ask]:
    import dask
    import dask.array as da
    from threadpoolctl import threadpool_limits

    def chunked(array: Any, count: int) -> Any:
        return da.from_array(array, (len(array) // count, -1), name=False).persist()

    def answer(case: str) -> dict[str, float]:
        runs = [
            _timed(lambda its=its: eval(case, {"xp": da, **its}).persist())  # type: ignore[misc]
            for its in given[CASES[case]]
        ]
        return min(runs, key=lambda each: each["seconds"])

    warnings.simplefilter("ignore", da.PerformanceWarning)  # For the chunk sizes that suit it less.
    with dask.config.set(scheduler="threads", num_workers=2), threadpool_limits(1):
        given = {
            shape: [{key: chunked(x, n) for key, x in _inputs(shape).items()} for n in DASK_CHUNKS]
            for shape in set(CASES.values())
        }
        yield answer


def speed(rounds: int, peers_python: str) -> None:
    entrants = dict.fromkeys([ONE, TWO, HALVES], sys.executable)
    if contestants.is_installed(peers_python, "dask", "threadpoolctl"):
        entrants[DASK] = peers_python
    rows = []
    with contextlib.ExitStack() as stack:
        askers = {
            name: stack.enter_context(contestants.started("benchmarks.sharding", name, python))
            for name, python in entrants.items()
        }
        for case, shape in CASES.items():
            answers = [{name: ask(case) for name, ask in askers.items()} for _ in range(rounds)]
            sums = [each["checksum"] for name, each in answers[0].items() if name != HALVES]
            if not all(math.isclose(each, sums[0], rel_tol=1e-9) for each in sums):
                sys.exit(f"the contestants differ on {case}: {sums}")
            times = {x: statistics.median(each[x]["seconds"] for each in answers) for x in askers}
            cells = [
                contestants.time_cell(seconds, None if name == TWO else times[TWO])
                for name, seconds in times.items()
            ]
            rows.append([f"`{case}`, {shape[0]:,} by {shape[1]:,}", *cells])
    contestants.print_table(["float64; ratios are to two workers", *entrants], rows)


def scaling(rounds: int) -> None:
    """One process stands for all the workers, which changes neither the client's work nor bytes."""
    import teletensor as tt
    from teletensor._launch.process import WorkerProcess

    with socket.create_server(("127.0.0.1", 0)) as probe:
        http = f"127.0.0.1:{probe.getsockname()[1]}"
    process = WorkerProcess("bench", "--http", http)

    def bytes_between_workers() -> float:
        request = urllib.request.Request(
            f"http://{http}/metrics", headers={"Authorization": "Bearer bench"}
        )
        with urllib.request.urlopen(request) as answer:
            found = re.search(r'route="peer_in"\} (\S+)', answer.read().decode())
        return float(found[1]) if found else 0

    def client_cost(step: Callable[[Any], Any], x: Any, repeats: int) -> float:
        """The program's thread and the links' threads, which encode what it queues."""
        started = time.process_time()
        for _ in range(repeats):
            step(x)
        context.sync()
        return (time.process_time() - started) / repeats

    def stencil(x: Any) -> Any:
        x[1:-1] = (x[2:] + x[:-2]) / 2

    steps: dict[str, tuple[Callable[[Any], Any], int]] = {
        "x + 1": (lambda x: x + 1, 2000),
        "x.sum(axis=0)": (lambda x: x.sum(axis=0), 100),
    }
    moves: dict[str, Callable[[Any], Any]] = {
        "x + 1": lambda x: x + 1,
        "x.sum(axis=0)": lambda x: x.sum(axis=0),
        "x[1:-1] = (x[2:] + x[:-2]) / 2": stencil,
        "x.T @ x": lambda x: x.T @ x,
        "rows to columns": lambda x: x.to_device(x.device.layout(None, "x")),
    }
    cells: dict[str, list[str]] = {}
    with contextlib.ExitStack() as stack:
        stack.callback(process.stop)
        address = process.address()
        for count in COUNTS:
            with tt.connect([address] * count, token="bench", shared_memory=False) as context:
                mesh = tt.Mesh(context.devices)
                small, large = (tt.ones((n, 1024), tt.float32, device=mesh) for n in (16, 16_384))
                for name, (step, repeats) in steps.items():
                    seconds = statistics.median(
                        client_cost(step, small, repeats) for _ in range(rounds)
                    )
                    cells.setdefault(f"the client's time for `{name}`", []).append(
                        f"{seconds * 1e6:,.0f} µs"
                    )
                for name, step in moves.items():
                    before, kept = bytes_between_workers(), step(large)
                    context.sync()
                    each = (bytes_between_workers() - before) / count
                    del kept
                    cells.setdefault(f"a worker receives for `{name}`", []).append(
                        f"{each / 1024:,.0f} KiB"
                    )
    header = ["workers; `x` is 64 MiB for the bytes", *map(str, COUNTS)]
    contestants.print_table(header, [[name, *row] for name, row in cells.items()])


def main() -> None:
    parser = contestants.make_parser(__doc__, rounds=7)
    parser.add_argument("part", nargs="?", choices=["speed", "scaling"], help="default: both")
    arguments = parser.parse_args()
    if arguments.serve:
        starters = {ONE: lambda: _ours(1), TWO: lambda: _ours(2), HALVES: _halves, DASK: _dask}
        with starters[arguments.serve]() as answer:
            contestants.serve(answer)
        return
    if arguments.part != "scaling":
        speed(arguments.rounds, arguments.peers_python)
    if arguments.part != "speed":
        scaling(arguments.rounds)


if __name__ == "__main__":
    main()
