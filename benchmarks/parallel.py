"""What the parallel device costs, against the same work done without it, on two workers."""

import statistics
import time
from collections.abc import Callable

import teletensor as tt

ELEMENTS = (64 << 20) // 4
OPS = 5000
ROUNDS = 11


def main() -> None:
    with tt.local(workers=2) as ctx:
        parallel = tt.ParallelDevice(ctx.devices)
        large, small = tt.ones(ELEMENTS, device=parallel), tt.asarray(0, device=parallel)
        first, _ = parallel.unpack(large)

        def copy() -> None:
            assert float(first.to_device(ctx.devices[1])[-1]) == 1

        def all_reduce() -> None:
            assert tt.fetch(parallel.unpack(tt.collective.all_reduce(large)[-1])) == [2, 2]

        def component_ops() -> None:
            a, b = parallel.unpack(small)
            for _ in range(OPS):
                a, b = a + 1, b + 1
            assert tt.fetch([a, b]) == [OPS, OPS]

        def parallel_ops() -> None:
            x = small
            for _ in range(OPS):
                x = x + 1
            assert tt.fetch(parallel.unpack(x)) == [OPS, OPS]

        compare("all-reduce of 64 MiB, against a copy", all_reduce, copy, time.perf_counter, 3)
        title = f"the client's CPU for {OPS:,} parallel ops, against their component ops"
        compare(title, parallel_ops, component_ops, time.process_time, 1.5)


def compare(
    title: str,
    ours: Callable[[], None],
    base: Callable[[], None],
    clock: Callable[[], float],
    most: float,
) -> None:
    times: dict[Callable[[], None], list[float]] = {ours: [], base: []}
    for _ in range(ROUNDS + 1):
        for case, taken in times.items():
            started = clock()
            case()
            taken.append((clock() - started) * 1000)
    a, b = (statistics.median(taken[1:]) for taken in times.values())
    print(f"{title}: {a:.0f} ms and {b:.0f} ms, {a / b:.2f} times (target: at most {most})")


if __name__ == "__main__":
    main()
