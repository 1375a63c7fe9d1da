"""Many clients, many handles, and the memory that a transfer takes. It needs Linux."""

import multiprocessing
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import teletensor as tt
from teletensor._cli.bench.report import print_table
from teletensor._cli.status import worker_status
from teletensor._launch.process import WorkerProcess
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials

ROUNDS, CLIENTS, OPS = 5, 8, 40_000
SIZE = 256 << 20


def _chain(start: float = 0) -> float:
    """Begins when the monotonic clock reads `start`, and returns its reading at the end."""
    x, one = tt.zeros(4), tt.ones(4)
    time.sleep(max(start - time.monotonic(), 0))
    for _ in range(OPS):
        x = x + one
    assert x.tolist() == [OPS] * 4
    return time.monotonic()


def _connect(address: str, token: str) -> None:
    tt.connect(address, token=token)


def _medians(first: Callable[[], float], second: Callable[[], float]) -> tuple[float, float]:
    pairs = [(first(), second()) for _ in range(ROUNDS + 1)][1:]
    return statistics.median(a for a, _ in pairs), statistics.median(b for _, b in pairs)


def _clients(address: str, token: str) -> list[str]:
    spawning = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        clients = [
            stack.enter_context(ProcessPoolExecutor(1, spawning, _connect, (address, token)))
            for _ in range(CLIENTS)
        ]

        def rate(count: int) -> float:
            start = time.monotonic() + 0.1
            ends = [each.submit(_chain, start) for each in clients[:count]]
            return count * OPS / (max(each.result() for each in ends) - start)

        many, one = _medians(lambda: rate(CLIENTS), lambda: rate(1))
    figures = f"{many:,.0f} against {one:,.0f}"
    return [
        f"ops a second, {CLIENTS} clients against one",
        figures,
        f"{many / one:.2f}x",
        "0.8x or more",
    ]


def _handles(address: str, token: str) -> list[str]:
    def microseconds(handles: int) -> float:
        with tt.connect(address, token=token) as context:
            one = tt.ones(4)
            held = [one + one for _ in range(handles)]
            _chain()
            context.sync()
            started = time.monotonic()
            seconds = _chain() - started
            assert held[-1].tolist() == [2] * 4
        return seconds / OPS * 1e6

    many, few = _medians(lambda: microseconds(100_000), lambda: microseconds(100))
    figures = f"{many:.1f} µs against {few:.1f} µs"
    return ["an op at 100,000 handles against 100", figures, f"{many / few:.2f}x", "the same"]


@contextmanager
def _peaks(pids: list[int | str], found: list[float]) -> Iterator[None]:
    def read(pid: int | str, field: str) -> int:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again.
    before = [read(pid, "VmRSS") for pid in pids]
    yield
    found += ((read(pid, "VmHWM") - each) / SIZE for pid, each in zip(pids, before, strict=True))


def _memory(addresses: list[str], token: str, shared_memory: bool) -> list[str]:
    first, second = (
        worker_status(parse_address(each), Credentials(token), 10)["pid"] for each in addresses
    )
    data, found = np.ones(SIZE, np.uint8), list[float]()
    with tt.connect(addresses, token=token, shared_memory=shared_memory) as context:
        with _peaks(["self", first], found):
            x = tt.asarray(data)
        with _peaks([first, second], found):
            assert int(x.to_device(context.devices[1])[-1]) == 1
        with _peaks([first, "self"], found):
            assert x.numpy()[-1] == 1
    title = f"a transfer's extra memory, {'shared memory' if shared_memory else 'TCP'}"
    figures = f"senders {max(found[::2]):.2f}x, receivers {max(found[1::2]):.2f}x"
    return [title, figures, f"{max(found):.2f}x", "1.2x or less"]


def main() -> None:
    token = secrets.token_hex(16)
    with ExitStack() as stack:
        workers = [WorkerProcess(token) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.stop)
        addresses = [worker.address() for worker in workers]
        rows = []
        if sys.platform == "linux":  # Peaks are read from /proc.
            rows += [_memory(addresses, token, shared) for shared in (True, False)]
        rows += [_clients(addresses[0], token), _handles(addresses[0], token)]
    print_table([["case", "figures", "ratio", "target"], *rows])


if __name__ == "__main__":
    main()
