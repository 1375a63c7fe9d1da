"""The data port's sockets, on loopback."""

import gc
import socket
import ssl
import threading
import warnings

import numpy as np
import pytest

from teletensor._cli.certs import make_certificates
from teletensor._wire import sockets
from teletensor._wire.chunks import Scattered, in_memory
from teletensor._wire.sockets import Connection, Socket, TlsSocket


def connected(folder):
    """Two ends of a connection, with TLS if there is a `folder` for certificates."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    if folder is None:
        return Connection(Socket(near)), Connection(Socket(far))
    make_certificates(folder, [], [], days=1)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(folder / "server.pem", folder / "server.key")
    client = ssl.create_default_context(cafile=folder / "ca.pem")
    client.check_hostname = False
    ends = TlsSocket(near, client, is_server=False), TlsSocket(far, server, is_server=True)
    greeter = threading.Thread(target=lambda: (ends[0].shake_hands(), ends[0].send(b"x")))
    greeter.start()
    assert ends[1].receive_into(memoryview(bytearray(1)), False) == 1
    greeter.join()
    ends[1].send(b"x")
    assert ends[0].receive_into(memoryview(bytearray(1)), False) == 1
    return Connection(ends[0]), Connection(ends[1])


@pytest.mark.parametrize("has_tls", [False, True])
def test_both_ends_may_send_and_receive_at_once(tmp_path, has_tls, monkeypatch):
    monkeypatch.setattr(sockets, "_STARVED_READS", 10**9)
    rng, found = np.random.default_rng(0), {}
    pieces = [rng.bytes(size) for size in rng.choice([1, 5000, 70_000, 900_000], 60)]

    def send(end):
        for piece in pieces:
            end.send(piece)
            end.send(Scattered([memoryview(piece)[:1], memoryview(piece)[1:]], len(piece)))
        end.send_end()

    def receive(end):
        found[end] = [bytes(chunk) for chunk in in_memory(end.frames.stream())]

    ends = connected(tmp_path if has_tls else None)
    threads = [
        threading.Thread(target=work, args=(end,)) for work in (send, receive) for end in ends
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [found[end] == [x for x in pieces for x in (x, x)] for end in ends] == [True, True]
    assert ends[0].socket.sent == ends[1].socket.received


def test_a_socket_in_a_cycle_is_closed_with_no_warning():
    cycle = [*connected(None)]
    cycle.append(cycle)
    descriptor = cycle[0].socket.raw.fileno()
    gc.collect()
    with warnings.catch_warnings(record=True, action="always") as caught:
        del cycle
        gc.collect()
    assert not [each for each in caught if f"fd={descriptor}," in str(each.message)]


def test_tls_gives_up_where_each_record_waits_for_the_gil(tmp_path, monkeypatch):
    near, far = connected(tmp_path)
    clock = iter(np.arange(10**6) * 0.006)
    monkeypatch.setattr(sockets, "time", type("Slow", (), {"perf_counter": clock.__next__}))
    for _ in range(20):
        near.send(b"small")
    stream = far.frames.stream()
    assert [next(stream) for _ in range(20)] == [b"small"] * 20
    threading.Thread(target=near.send, args=(bytes(200_000),)).start()
    with pytest.raises(ConnectionError):
        next(stream)
    assert far.socket.is_starved
