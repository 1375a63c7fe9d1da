"""Shared memory and a Unix socket, for a worker on this machine."""

import os
import socket

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor._wire import grpc_shortcut, shortcut, worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials
from teletensor._wire.grpc_stub import Stub
from tests.support.proxy import Proxy
from tests.support.workers import eventually, status

DATA = np.random.default_rng(0).random((1500, 1001)).T  # 12 MB, and not in order.
pytestmark = pytest.mark.skipif(not shortcut.machine(), reason="this system has no shortcut")


@pytest.fixture
def opened(monkeypatch):
    """The shortcuts that this process has taken."""
    pipes, original = [], grpc_shortcut.ShortcutCall._open
    monkeypatch.setattr(
        grpc_shortcut.ShortcutCall, "_open", lambda self: (original(self), pipes.append(1))[0]
    )
    return pipes


def round_trip(ctx):
    x = tt.asarray(DATA).to_device(ctx.devices[-1])
    text = np.array([b"x" * 3_000_000, b"", b"y" * 2_000_000], object)
    found = tt.fetch([x, tt.asarray(text, device=x.device), x[0]])
    for ours, expected in zip(found, (DATA, text, DATA[0]), strict=True):
        np.testing.assert_array_equal(ours, expected)


def rings(pid):
    with open(f"/proc/{pid}/maps") as maps:
        return maps.read().count("memfd:teletensor")


@pytest.mark.parametrize("shared_memory", [True, False])
def test_data_arrives_either_way_and_nothing_is_left(cluster, opened, shared_memory):
    files = set(os.listdir("/dev/shm"))
    with tt.connect(cluster, shared_memory=shared_memory) as ctx:
        round_trip(ctx)
        assert len(opened) == (5 if shared_memory else 0)  # Two links, two uploads, a download.
        for pid in (os.getpid(), *(status(each)["pid"] for each in cluster)):
            eventually(lambda pid=pid: not rings(pid))
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "teletensor" in name]


def test_a_proxy_is_not_bypassed(cluster, opened):
    with Proxy(cluster[0]) as proxy, tt.connect(proxy.address) as ctx:
        round_trip(ctx)
        assert not opened and proxy.bytes_down > DATA.nbytes


def test_it_falls_back_to_tcp(cluster, opened, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(grpc_shortcut.socket, "recv_fds", refuse)
    with tt.connect(cluster) as ctx:
        round_trip(ctx)
    assert not opened


def test_a_broken_socket_loses_and_repeats_nothing(ctx, monkeypatch):
    count, send = iter(range(1 << 30)), grpc_shortcut.Pipe.send

    def unreliable(pipe, chunk):
        if next(count) % 7 == 6:
            pipe.shut()
        send(pipe, chunk)

    monkeypatch.setattr(grpc_shortcut.Pipe, "send", unreliable)
    total = tt.Variable(0)
    for turn in range(1, 30):
        assert int(total.assign_add(1)) == turn
    round_trip(ctx)


def test_a_stranger_gets_nothing_and_does_not_spoil_it(cluster):
    stub = Stub(parse_address(cluster[0]), Credentials())
    call = stub._shortcut(pb.ShortcutRequest(upload=True), timeout=60)
    offer = next(call)
    for secret, expected in ((bytes(16), b""), (offer.secret[:16], offer.secret[16:])):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(offer.socket)
            connection.sendall(secret)
            assert connection.recv(16) == expected
    stub.close()


def test_contexts_leave_no_sockets(cluster):
    worker = psutil.Process(status(cluster[0])["pid"])
    before = [len(each.net_connections("unix")) for each in (worker, psutil.Process())]
    for _ in range(5):
        with tt.connect(cluster[0]):
            assert tt.asarray(DATA).numpy().shape == DATA.shape
    for process, count in zip((worker, psutil.Process()), before, strict=True):
        eventually(lambda p=process, n=count: len(p.net_connections("unix")) <= n)


@pytest.mark.parametrize(
    ("dialled", "listen", "direct"),
    [
        ("localhost:7100", "127.0.0.1:7100", True),
        ("127.0.0.1:7100", "0.0.0.0:7100", True),
        ("unix:/run/w", "unix:/run/w", True),
        ("127.0.0.1:7101", "127.0.0.1:7100", False),
        ("127.0.0.2:7100", "127.0.0.1:7100", False),
        ("192.0.2.1:7100", "0.0.0.0:7100", False),
    ],
)
def test_which_addresses_are_the_workers_own(dialled, listen, direct):
    assert shortcut.is_direct(dialled, listen) == direct
