"""Many clients on two workers, through links that are cut, with some clients killed.

    python benchmarks/soak.py [--clients 32] [--seconds 300]

It exits with 1 on a wrong value, an error or a hang, or if the workers' memory does not come back.
It then measures how a flood and a blocked op affect another client. It needs Linux, and the
[dev] extra.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import secrets
import select
import socket
import statistics
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

import teletensor as tt

LEASE_SECONDS = 30
HANG_SECONDS = 90
SPARE_BYTES = 16 << 20  # What allocators and TensorFlow's caches may keep, per worker.
TRIM_SECONDS = 10  # By then idle threads have ended, and freed memory has gone back to the system.
TELETENSOR = [sys.executable, "-m", "teletensor"]


class CuttingProxy:
    """It has its target's port on another host, so that callers take it for the worker itself."""

    def __init__(self, target: str) -> None:
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.2", int(port)), backlog=256)
        self.address = f"127.0.0.2:{port}"
        self.bytes = 0
        self._open: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_one(self, rng: random.Random) -> None:
        with contextlib.suppress(OSError, IndexError):
            rng.choice(list(self._open)).shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while True:
            ends = self._listener.accept()[0], socket.create_connection(self._target)
            for source, sink in (ends, ends[::-1]):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(source, sink), daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        self._open.add(source)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                sink.sendall(data)
                self.bytes += len(data)
        self._open.discard(source)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def work(addresses: list[str], seed: int) -> None:
    """Checks results until its input closes, and prints a line for each round."""
    warnings.filterwarnings("ignore", ".*(is not answering|cannot reach|was retraced)")
    rng = np.random.default_rng(seed)
    with tt.connect(addresses, lease=LEASE_SECONDS, timeout=60, reconnect_timeout=60) as ctx:
        counters = [tt.Variable(tt.asarray(0, device=device)) for device in ctx.devices]
        counts = [0, 0]
        step, parallel = tt.function(lambda x: x * 2 + 1), tt.ParallelDevice(ctx.devices)
        while not select.select([sys.stdin], [], [], 0)[0]:
            here, updates = int(rng.integers(2)), int(rng.integers(1, 200))
            for _ in range(updates):
                counters[here].assign_add(1)
            counts[here] += updates
            array = rng.integers(0, 1000, rng.choice([10, 5000, 400_000]))
            x = tt.asarray(array, device=ctx.devices[here])
            y = step((x + counters[here]).to_device(ctx.devices[1 - here]))
            np.testing.assert_array_equal(y.numpy(), (array + counts[here]) * 2 + 1)
            total = tt.collective.all_reduce(parallel.pack([array, 2 * array]))
            np.testing.assert_array_equal(tt.fetch(parallel.unpack(total)), [3 * array] * 2)
            if rng.random() < 0.05:
                nest = [rng.integers(0, 1000, 30_000) for _ in range(20)]
                np.testing.assert_array_equal(tt.fetch(tt.to_device(nest, ctx.devices[here])), nest)
            print(flush=True)


def flood(addresses: list[str], seed: int) -> None:
    with tt.connect(addresses[0]):
        x = tt.asarray(0)
        print(flush=True)
        while True:
            x = x + 1


class Client:
    def __init__(self, role: str, addresses: list[str], seed: int) -> None:
        command = [sys.executable, __file__, "--role", role, "--seed", str(seed), *addresses]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.rounds = 0
        self.heard = time.monotonic()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for _ in self.process.stdout or ():
            self.rounds += 1
            self.heard = time.monotonic()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def finish(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()


@contextlib.contextmanager
def worker() -> Iterator[Callable[[], str]]:
    command = [*TELETENSOR, "serve", "--listen", "127.0.0.1:0", "--parent", str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout
        assert output is not None
        try:
            yield lambda: output.readline().split()[-1].decode()
        finally:
            process.terminate()


def statuses(addresses: list[str]) -> Any:
    return json.loads(subprocess.check_output([*TELETENSOR, "status", "--json", *addresses]))


def resident(addresses: list[str]) -> list[int]:
    return [psutil.Process(each["pid"]).memory_info().rss for each in statuses(addresses)]


def soak(
    proxies: list[CuttingProxy],
    data_proxies: list[CuttingProxy],
    count: int,
    seconds: float,
    seed: int,
) -> list[str]:
    """Returns what went wrong."""
    rng, seeds = random.Random(seed), itertools.count(seed)
    routes = [proxy.address for proxy in proxies]  # Workers pull from each other by these too.
    clients = [Client("work", routes, next(seeds)) for _ in range(count)]
    killed: list[Client] = []
    cuts, longest, deadline = 0, 0.0, time.monotonic() + seconds
    try:
        while (now := time.monotonic()) < deadline:
            time.sleep(rng.expovariate(5))
            rng.choice(proxies + data_proxies).cut_one(rng)
            cuts += 1
            if rng.random() < 0.04 and clients[index := rng.randrange(count)].rounds:
                killed.append(clients[index])
                killed[-1].kill()
                clients[index] = Client("work", routes, next(seeds))
            if any(client.process.poll() is not None for client in clients):
                return ["a client failed"]
            longest = max([longest, *(now - each.heard for each in clients if each.rounds)])
            if any(now - client.heard > HANG_SECONDS for client in clients):
                return [f"a client made no progress for {HANG_SECONDS} s"]
        for client in clients:
            client.finish()
        if any(client.process.wait(HANG_SECONDS) for client in clients):
            return ["a client failed as it finished"]
    finally:
        for client in clients:
            client.kill()
    rounds = sum(client.rounds for client in clients + killed)
    print(f"{count} clients for {seconds:g} s: {rounds:,} checked rounds, {cuts:,} cuts, ", end="")
    print(f"{len(killed)} kills; the longest round took {longest:.1f} s")
    through_data, through_grpc = (sum(x.bytes for x in each) for each in (data_proxies, proxies))
    print(f"the data ports carried {through_data / (through_data + through_grpc):.1%} of the bytes")
    return []


def check_memory(addresses: list[str], before: list[int]) -> list[str]:
    deadline = time.monotonic() + LEASE_SECONDS + 10
    while any(each["contexts"] for each in statuses(addresses)) and time.monotonic() < deadline:
        time.sleep(1)
    time.sleep(TRIM_SECONDS)
    problems = []
    for status, start, end in zip(statuses(addresses), before, resident(addresses), strict=True):
        left = {key: status[key] for key in ("contexts", "live_bytes", "functions", "restarts")}
        print(
            f"worker {status['address']}: {start >> 20} MiB before, {end >> 20} MiB after; {left}"
        )
        if any(left.values()) or end > start + SPARE_BYTES:
            problems.append(f"worker {status['address']} did not come back to its start")
    return problems


def neighbours(addresses: list[str]) -> None:
    def round_trip(label: str) -> None:
        times = []
        for _ in range(300):
            started = time.perf_counter()
            assert float(x + 1) == 2
            times.append((time.perf_counter() - started) * 1000)
        median = statistics.median(times)
        print(f"an op and its fetch, {label}: median {median:.1f} ms, worst {max(times):.1f} ms")

    with tt.connect(addresses[0]) as blocked, tt.connect(addresses[0]):
        x = tt.ones(())
        round_trip("alone")
        with blocked.as_default():
            queue = tt.raw_ops.FIFOQueueV2(component_types=[tt.float32])
            tt.raw_ops.QueueDequeueV2(handle=queue, component_types=[tt.float32])
        round_trip("beside a blocked op")
        flooder = Client("flood", addresses, 0)
        try:
            while not flooder.rounds and flooder.process.poll() is None:
                time.sleep(0.1)
            round_trip("beside a flood")
        finally:
            flooder.kill()
        blocked.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--role", choices=["work", "flood"], help=argparse.SUPPRESS)
    parser.add_argument("addresses", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        {"work": work, "flood": flood}[options.role](options.addresses, options.seed)
        return
    os.environ["TELETENSOR_TOKEN"] = secrets.token_hex(16)
    with worker() as first, worker() as second:
        addresses = [first(), second()]
        proxies = [CuttingProxy(address) for address in addresses]
        data_proxies = [CuttingProxy(status["data_port"]) for status in statuses(addresses)]
        # The start is after one client, since TensorFlow loads much of its code on first use.
        problems = soak(proxies, data_proxies, 1, 3, options.seed)
        time.sleep(TRIM_SECONDS)
        before = resident(addresses)
        problems += soak(proxies, data_proxies, options.clients, options.seconds, options.seed)
        problems += check_memory(addresses, before)
        neighbours(addresses)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
