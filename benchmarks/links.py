"""What an op costs the client with many workers, against two.

    python benchmarks/links.py [--workers 16]

The figure is this process's CPU time, all threads included, so workers that share its cores do not
count. Each worker needs about 600 MB.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import teletensor as tt
from teletensor._launch.process import WorkerProcess

OPS = 64_000
FETCHES = 300


def on_one(ctx: tt.Context) -> int:
    x = tt.asarray(0, device=ctx.devices[-1])
    for _ in range(OPS):
        x = x + 1
    assert int(x) == OPS
    return OPS


def in_turn(ctx: tt.Context) -> int:
    xs = [tt.asarray(0, device=device) for device in ctx.devices]
    turns = OPS // len(xs)
    for _ in range(turns):
        xs = [x + 1 for x in xs]
    assert tt.fetch(xs) == [turns] * len(xs)
    return turns * len(xs)


def fetching(ctx: tt.Context) -> int:
    x = tt.asarray(0, device=ctx.devices[-1])
    assert all(int(x + n) == n for n in range(FETCHES))
    return FETCHES


CASES: dict[str, Callable[[tt.Context], int]] = {
    "a chain on one worker": on_one,
    "each worker in turn": in_turn,
    "an op and its fetch": fetching,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    processes = [WorkerProcess("bench") for _ in range(options.workers)]
    try:
        addresses = [process.address() for process in processes]
        costs: dict[tuple[str, int], list[float]] = {}
        for _ in range(options.rounds):
            for count in (2, options.workers):
                with tt.connect(addresses[:count], token="bench") as ctx:
                    in_turn(ctx)
                    for name, case in CASES.items():
                        started = time.process_time()
                        ops = case(ctx)
                        cost = (time.process_time() - started) / ops * 1e6
                        costs.setdefault((name, count), []).append(cost)
    finally:
        for process in processes:
            process.stop()
    print(f"{'µs an op':<24}{'2 workers':>12}{f'{options.workers} workers':>12}{'ratio':>8}")
    for name in CASES:
        few, many = (statistics.median(costs[name, count]) for count in (2, options.workers))
        print(f"{name:<24}{few:>12.1f}{many:>12.1f}{many / few:>8.2f}")


if __name__ == "__main__":
    main()
