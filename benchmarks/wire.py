"""Times transfers, copies and collectives over TCP, each beside what it is to be held to.

    python -m benchmarks.wire [--rounds 9] [PART ...]

Dask and PyTorch RPC take part if they are installed. `overlap` slows the loopback of a network
namespace of its own, and so needs Linux, `unshare` and `tc`.
"""

import argparse
import contextlib
import io
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

import teletensor as tt
from teletensor._cli.bench.cases import CASES, OVER_TCP, OVER_TLS
from teletensor._cli.bench.report import STOCK, faster_modes, format_seconds, print_table
from teletensor._cli.bench.runner import interleave
from teletensor._cli.certs import make_certificates
from teletensor._launch.process import WorkerProcess

PEERS = Path(__file__).parent / "peers"
OURS = ("-m", "teletensor._cli.bench.ours")
MIB = (1 << 20) // 4  # In float32s.
CHAIN = 1000


class Row(NamedTuple):
    """Our seconds, those of what they are compared with, and the greatest ratio that will do."""

    case: str
    ours: float
    against: str
    theirs: float
    most: float


def medians(rounds: int, *cases: Callable[[], float]) -> list[float]:
    """Runs the cases in turn, round after round. Each returns its seconds."""
    times = [[case() for case in cases] for _ in range(rounds + 2)]
    return [statistics.median(each) for each in zip(*times[2:], strict=True)]


def timed(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Times `work`. What it returns is freed only afterwards, and given time to go."""
    started = clock()
    result = work()
    seconds = clock() - started
    del result
    time.sleep(0.1)
    return seconds


def bulk(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as certs:
        with contextlib.redirect_stdout(io.StringIO()):
            make_certificates(Path(certs), [], [], days=1)
        raw = str(PEERS / "tcp_peer.py")
        commands = [(*OURS, "tcp"), (raw,), (*OURS, "tls", certs), (raw, certs)]
        libraries = {"distributed": "dask_peer.py", "torch": "torch_rpc_peer.py"}
        commands += [
            (str(PEERS / script),) for name, script in libraries.items() if find_spec(name)
        ]
        results = interleave(commands, ["upload", "download", "copy"], rounds)
    for case, times in results.items():
        title = CASES[case].title
        yield Row(title, times[OVER_TCP], "a bare socket", times["raw TCP"], 1.15)
        if others := [name for name in ("Dask", "PyTorch RPC") if name in times]:
            fastest = min(others, key=times.__getitem__)
            yield Row(title, times[OVER_TCP], fastest, times[fastest], 1)
        yield Row(f"{title}, TLS", times[OVER_TLS], "a bare `ssl` socket", times["raw TLS"], 1.2)


def fetch(rounds: int) -> Iterator[Row]:
    stock = [("-m", "teletensor._cli.bench.stock", mode) for mode in ("sync", "async")]
    times = faster_modes(interleave([(*OURS, "tcp"), *stock], ["fetch"], rounds)["fetch"])
    yield Row(CASES["fetch"].title, times[OVER_TCP], "stock TensorFlow", times[STOCK], 0.5)


def nests(rounds: int) -> Iterator[Row]:
    whole = np.random.default_rng(0).random(256 * MIB, np.float32)
    pieces = [each.copy() for each in np.array_split(whole, 1000)]
    with tt.local(shared_memory=False) as ctx:

        def up(arrays: list[np.ndarray]) -> object:
            tensors = tt.to_device(arrays, ctx.devices[0])
            assert float(tensors[-1][-1]) == whole[-1]
            return tensors

        def down(tensors: list[tt.Tensor]) -> object:
            arrays = tt.fetch(tensors)
            assert arrays[-1][-1] == whole[-1]
            return arrays

        many, one = medians(
            rounds, lambda: timed(lambda: up(pieces)), lambda: timed(lambda: up([whole]))
        )
        yield Row("256 MiB up, as 1,000 tensors", many, "one tensor", one, 1.5)
        held, single = tt.to_device([pieces, [whole]], ctx.devices[0])
        many, one = medians(
            rounds, lambda: timed(lambda: down(held)), lambda: timed(lambda: down(single))
        )
        yield Row("256 MiB down, as 1,000 tensors", many, "one tensor", one, 1.5)


def collectives(rounds: int) -> Iterator[Row]:
    with tt.local(workers=2, shared_memory=False) as ctx:
        parallel = tt.ParallelDevice(ctx.devices)
        small, large = (tt.ones(size, device=parallel) for size in (512, 64 * MIB))
        one, (first, _) = tt.ones(4), parallel.unpack(large)

        def fetches() -> None:
            for _ in range(CHAIN):
                assert (one + one).numpy()[0] == 2

        def chain() -> None:
            x = small * 0
            for _ in range(CHAIN):
                x = tt.collective.all_reduce(x)
            assert not np.any(tt.fetch(parallel.unpack(x)))

        def copy() -> object:
            moved = first.to_device(ctx.devices[1])
            assert float(moved[-1]) == 1
            return moved

        def all_reduce() -> object:
            total = tt.collective.all_reduce(large)
            assert tt.fetch(parallel.unpack(total[-1])) == [2, 2]
            return total

        ours, base = medians(rounds, lambda: timed(chain) / CHAIN, lambda: timed(fetches) / CHAIN)
        yield Row("a chain of 2 KB all-reduces, each", ours, "one op and its fetch", base, 1.5)
        ours, base = medians(rounds, lambda: timed(all_reduce), lambda: timed(copy))
        yield Row("all-reduce of 64 MiB", ours, "a copy of 64 MiB", base, 2)


def client(rounds: int) -> Iterator[Row]:
    """Times the client's own processor, so that workers which share its cores do not count.

    A collective is timed on the program's thread alone. The others' time is mostly waking up, and
    so follows from how slow sixteen contexts on one worker are.
    """
    process = WorkerProcess("bench")
    with contextlib.ExitStack() as stack:
        stack.callback(process.stop)
        address = process.address()
        few, many = (
            tt.ParallelDevice(
                stack.enter_context(tt.connect([address] * count, token="bench")).devices
            )
            for count in (4, 16)
        )

        def all_reduces(parallel: tt.ParallelDevice) -> None:
            x = tt.zeros(8192, device=parallel)
            for _ in range(50):
                x = tt.collective.all_reduce(x)
            assert not np.any(tt.fetch(parallel.unpack(x[0])))

        def cost(parallel: tt.ParallelDevice) -> Callable[[], float]:
            return lambda: timed(lambda: all_reduces(parallel), time.thread_time) / 50

        ours, base = medians(rounds, cost(many), cost(few))
        yield Row("queueing an all-reduce on 16 workers", ours, "on 4", base, 4)

        def ops(x: tt.Tensor) -> None:
            for _ in range(2500):
                x = x + 1
            assert tt.fetch(few.unpack(x)) == [2500] * 4

        def component_ops(x: tt.Tensor) -> None:
            a, b, c, d = few.unpack(x)
            for _ in range(2500):
                a, b, c, d = a + 1, b + 1, c + 1, d + 1
            assert tt.fetch([a, b, c, d]) == [2500] * 4

        zero = tt.asarray(0, device=few)
        ours, base = medians(
            rounds,
            lambda: timed(lambda: ops(zero), time.process_time),
            lambda: timed(lambda: component_ops(zero), time.process_time),
        )
        yield Row("the client's CPU for 2,500 parallel ops", ours, "their component ops", base, 1.5)


def overlap(rounds: int) -> Iterator[Row]:
    if not (shutil.which("unshare") and shutil.which("tc")):
        print("leaving out overlap: it needs unshare and tc", file=sys.stderr)
        return
    slow = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 50ms"
    command = ["unshare", "-rn", "sh", "-c", f'{slow} && exec "$@"', "sh", sys.executable]
    command += ["-m", __spec__.name, "--slowed", f"--rounds={rounds}"]
    first, second, longer = map(float, subprocess.check_output(command).split())
    for order, seconds in (("a copy, then a matmul", first), ("a matmul, then a copy", second)):
        yield Row(f"{order}, at 1 Gbit/s", seconds, "the longer alone", longer, 1.2)


def overlap_on_a_slow_link(rounds: int) -> None:
    """Prints the seconds of a copy with a matmul, in both orders, and of the longer alone."""
    with tt.local(workers=2, shared_memory=False) as ctx:
        target = ctx.devices[1]
        matrix = tt.ones((4096, 4096), device=target)

        def run(*steps: Callable[[], tt.Tensor]) -> float:
            return timed(lambda: tt.fetch([x[(-1,) * x.ndim] for x in [step() for step in steps]]))

        def matmul() -> tt.Tensor:
            return matrix @ matrix

        def copy() -> tt.Tensor:
            return source.to_device(target)

        source = tt.ones(32 * MIB)
        computing, copying = medians(3, lambda: run(matmul), lambda: run(copy))
        source = tt.ones(int(32 * MIB * computing / copying))  # So that it takes as long.
        orders = (copy, matmul), (matmul, copy), (copy,), (matmul,)
        first, second, *alone = medians(rounds, *(partial(run, *steps) for steps in orders))
        print(first, second, max(alone))


PARTS = {part.__name__: part for part in (bulk, fetch, nests, collectives, client, overlap)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--slowed", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()!r}")
    if options.slowed:
        overlap_on_a_slow_link(options.rounds)
        return
    table = [["case", "time", "against", "its time", "ratio", "at most"]]
    for name in options.parts or PARTS:
        for case, ours, against, theirs, most in PARTS[name](options.rounds):
            verdict = f"{most:g}x {'met' if ours <= most * theirs else 'MISSED'}"
            times = format_seconds(ours), against, format_seconds(theirs)
            table.append([case, *times, f"{ours / theirs:.2f}x", verdict])
    print_table(table)


if __name__ == "__main__":
    main()
