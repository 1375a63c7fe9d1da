"""Times the way to a worker and back."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

import teletensor as tt
from teletensor._cli.doctor.devices import Finding
from teletensor._cli.doctor.families import difference
from teletensor._wire.summary import format_bytes

_ROUND_TRIPS = 15
_FIRST_BYTES, _MOST_BYTES = 1 << 18, 1 << 26
_ENOUGH_SECONDS = 0.4  # A transfer that takes this long is the last, so a slow link is no matter.


def time_link(device: tt.Device, memory_limit: int) -> Iterator[Finding]:
    """Yields the latency and the bandwidth, and whether data comes back as it was sent."""
    one, seconds = tt.ones((), device=device), []
    for _ in range(_ROUND_TRIPS):
        start = time.perf_counter()
        (one + one).numpy()
        seconds.append(time.perf_counter() - start)
    yield Finding("ok", "latency", f"{1000 * statistics.median(seconds):.2f} ms for an op's result")

    size, most = _FIRST_BYTES, min(_MOST_BYTES, memory_limit // 8 or _MOST_BYTES)
    while True:
        sent = np.random.default_rng(0).random(size // 8)  # A compressing tunnel gains nothing.
        start = time.perf_counter()
        tensor = tt.asarray(sent, device=device)
        tensor[0].numpy()
        middle = time.perf_counter()
        received = tensor.numpy()
        up, down = middle - start, time.perf_counter() - middle
        if 4 * size > most or up + down > _ENOUGH_SECONDS:
            break
        size *= 4
    rates = (f"{format_bytes(int(size / each))}/s" for each in (up, down))
    if problem := difference(received, sent):
        yield Finding("WRONG", "a large value", problem)
    yield Finding("ok", "bandwidth", "{} up and {} down, for {}".format(*rates, format_bytes(size)))
