"""The data port: that it is used, that it survives faults, and that gRPC takes over without it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor._wire import grpc_data_port, worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials
from teletensor._wire.frames import DATA as DATA_FRAME, HEAD, MESSAGE
from teletensor._wire.grpc_stub import Stub
from tests.remote.test_faults import interrupt_in
from tests.support.ops import Gate
from tests.support.proxy import Proxy
from tests.support.workers import Daemon, eventually, freeze, run, status, unused_address

pytestmark = [
    pytest.mark.long,
    pytest.mark.linux,  # Others have no 127.0.0.2.
    pytest.mark.filterwarnings("ignore:.*is not answering", "error:.*relays"),
]
DATA = np.random.default_rng(0).random((2000, 1001)).T  # 16 MB, and not in order.


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    assert run("certs", folder, "--host", "127.0.0.2").returncode == 0
    return folder


@pytest.fixture(scope="module", params=["plain", "tls"])
def pair(request, certs):
    """Two workers, and the `tls` that they need."""
    flags, tls = ["--context-memory", "256MiB"], None
    if request.param == "tls":
        flags += ["--tls-cert", certs / "server.pem", "--tls-key", certs / "server.key"]
        flags += ["--tls-client-ca", certs / "ca.pem"]
        tls = tt.TLS(certs / "ca.pem", certs / "client.pem", certs / "client.key")
    with Daemon(*flags) as first, Daemon(*flags) as second:
        yield first, second, tls
        assert "Traceback" not in first.output() + second.output()


class Watched:
    """A context whose first worker is behind a proxy for each port, for the peer too."""

    def __init__(self, stack, pair, **options):
        first, second, self.tls = pair
        self.address = first.address
        self.grpc = stack.enter_context(Proxy(first.address, same_port=True))
        self.data = stack.enter_context(Proxy(first.data_address, same_port=True))
        self.connect = lambda: stack.enter_context(
            tt.connect(
                [self.grpc.address, second.address],
                # Peers share what they have learnt of an address, among contexts of one token.
                token=os.urandom(8).hex(),
                tls=self.tls,
                shared_memory=False,
                **options,
            )
        )

    def paths(self):
        contexts = status(self.address, tls=self.tls)["context_list"]
        return [each["path"] for each in contexts if each["connected"]]

    def start(self):
        ctx = self.connect()
        eventually(lambda: self.paths() == ["data port"])
        return ctx

    def live(self):
        return status(self.address, tls=self.tls)["live_tensors"]


@pytest.fixture
def watched(pair):
    with contextlib.ExitStack() as stack:
        yield Watched(stack, pair, reconnect_timeout=60)


def round_trip(data=DATA):
    x = tt.asarray(data)
    np.testing.assert_array_equal(x.numpy(), data)
    np.testing.assert_array_equal(x.to_device("/task:1").numpy(), data)


def test_everything_goes_through_it_on_connections_that_stay_open(watched):
    watched.start()
    round_trip()
    round_trip()
    connections, through_grpc = watched.data.connections, watched.grpc.bytes_down
    up, down = watched.data.bytes_up, watched.data.bytes_down
    for _ in range(3):
        round_trip()
    for number in range(200):
        assert float(tt.full(500, number).to_device("/task:1")[-1]) == number
    assert watched.data.bytes_up - up > 3 * DATA.nbytes
    assert watched.data.bytes_down - down > 6 * DATA.nbytes + 200 * 2000
    assert watched.grpc.bytes_down - through_grpc < 20_000
    assert watched.data.connections <= connections + 1  # A loaded machine may overlap two calls.


def test_with_tls_nothing_is_in_the_clear(watched, monkeypatch):
    seen, send = [], socket.socket.sendall  # The proxy's.
    monkeypatch.setattr(
        socket.socket,
        "sendall",
        lambda self, data, *flags: (seen.append(bytes(data)), send(self, data, *flags))[1],
    )
    watched.start()
    round_trip(np.frombuffer(b"in the clear" * 200_000, np.uint8))
    assert any(b"in the clear" in each for each in seen) == (watched.tls is None)
    assert watched.data.bytes_up > 2_400_000


def test_every_dtype_and_a_nest_arrive(watched):
    watched.start()
    rng = np.random.default_rng(0)
    for dtype in (tt.bool, tt.uint8, tt.bfloat16, tt.float16, tt.uint64, tt.complex128):
        for shape in ((), (0, 3), (100,), (300, 301), (1100, 1001)):
            round_trip(rng.integers(0, 100, shape).astype(dtype.dtype))
    round_trip(np.array([b"x" * 3_000_000, b"", b"y"], object))
    round_trip(np.array([b"x", b""], object))


def test_a_cut_at_any_byte_loses_and_repeats_nothing(watched, monkeypatch):
    monkeypatch.setattr(grpc_data_port, "_MOST_QUICK_BREAKS", 10**6)
    watched.start()
    rng, total, small = random.Random(0), tt.Variable(0), DATA[:70].copy()
    for turn in range(1, 61):  # Through the handshake, a frame's head, and the first messages.
        watched.data.cut_after = turn if turn < 40 else rng.randrange(3000)
        assert int(total.assign_add(1).to_device("/task:1")) == turn
    for _ in range(6):
        watched.data.cut_after = rng.randrange(3 * small.nbytes)
        nest = tt.to_device([small * n for n in range(9)], "/task:0")
        watched.data.cut_after = rng.randrange(9 * small.nbytes)
        np.testing.assert_array_equal(tt.fetch(nest), [small * n for n in range(9)])
    assert watched.data.cuts > 20


@pytest.mark.parametrize("leg", ["up", "down", "across"])
def test_a_transfer_goes_on_from_where_it_was_cut(watched, leg):
    """Starting again would send the first half twice."""
    watched.start()
    round_trip()
    x, data = tt.asarray(DATA), watched.data
    before, cuts = data.bytes_down + watched.grpc.bytes_down, data.cuts
    data.cut_after = DATA.nbytes * 3 // 4
    if leg == "up":
        before = data.bytes_up + watched.grpc.bytes_up
        x = tt.asarray(DATA)
        moved = data.bytes_up + watched.grpc.bytes_up - before
    found = (x.to_device("/task:1") if leg == "across" else x).numpy()
    if leg != "up":
        moved = data.bytes_down + watched.grpc.bytes_down - before
    np.testing.assert_array_equal(found, DATA)
    assert data.cuts == cuts + 1
    assert moved < 1.6 * DATA.nbytes


def test_connections_that_keep_being_cut_are_given_up(watched):
    watched.start()
    watched.data.cut_every = lambda: 50_000
    round_trip()
    # This goes in a batch. It is repeated, as on a busy machine the port's rest may be over.
    eventually(lambda: round_trip(DATA[:100]) or watched.paths() == ["gRPC"], seconds=100)


@pytest.mark.parametrize("direction", ["requests_flow", "replies_flow"])
def test_a_port_that_falls_silent_is_given_up(watched, direction):
    watched.start()
    round_trip()
    getattr(watched.data, direction).clear()
    round_trip()
    assert watched.paths() == ["gRPC"]


def test_nobody_waits_for_a_port_that_never_answers(watched, monkeypatch):
    """The dial would wait for an hour, and so this would hang if anything waited for it."""
    monkeypatch.setattr("teletensor._wire.grpc_dialling.Dialler.dial.__defaults__", (3600,))
    watched.data.requests_flow.clear()
    watched.data.replies_flow.clear()
    watched.connect()
    round_trip()
    assert watched.paths() == ["gRPC"]


def test_a_port_that_opens_later_is_taken_up(watched):
    watched.data.refusing = True
    watched.connect()
    x = tt.asarray(DATA)
    assert watched.paths() == ["gRPC"]
    watched.data.refusing = False
    eventually(lambda: watched.paths() == ["data port"], seconds=60)
    np.testing.assert_array_equal(x.numpy(), DATA)


def test_ctrl_c_in_a_transfer_leaks_nothing(watched):
    watched.start()
    rng, nest = random.Random(0), [DATA[:30].copy() for _ in range(50)]
    for _ in range(12):
        with contextlib.suppress(KeyboardInterrupt):
            interrupt_in(rng.uniform(0.001, 0.15))
            deadline = time.monotonic() + 5  # Python drops an interrupt that lands in a finalizer.
            while time.monotonic() < deadline:
                tt.asarray(DATA).numpy()
                tt.fetch(tt.to_device(nest, "/task:0"))
    round_trip()
    eventually(lambda: watched.live() == 0)


def test_a_refused_upload_says_why_and_is_not_sent_in_full(watched):
    watched.start()
    round_trip()
    before = watched.data.bytes_up
    with pytest.raises(tt.errors.ResourceExhaustedError, match="--context-memory"):
        tt.asarray(np.broadcast_to(np.uint8(1), 8 << 30))
    assert watched.data.bytes_up - before < 1 << 30
    round_trip()


def test_a_frozen_worker_is_noticed_and_may_thaw(pair):
    first, second, tls = pair
    engine = status(first.address, tls=tls)["pid"]
    with tt.connect(
        [first.address, second.address], tls=tls, shared_memory=False, reconnect_timeout=1
    ):
        round_trip()
        x = tt.asarray(DATA)
        freeze(engine)
        try:
            for wait in (x.numpy, lambda: tt.asarray(DATA), x.to_device("/task:1").numpy):
                with pytest.raises(tt.errors.WorkerUnreachableError, match=first.address):
                    wait()
        finally:
            os.kill(engine, signal.SIGCONT)
        eventually(lambda: "shape=(1001, 2000)" in repr(x) and "<" not in repr(x))
        with tt.Executor():
            eventually(lambda: "<" not in repr(x.to_device("/task:1")), seconds=60)


def test_a_cancelled_copy_leaves_nothing(watched):
    ctx, gate = watched.start(), Gate()
    copy = gate.block().to_device("/task:1")
    ctx.cancel()
    with pytest.raises(tt.errors.CancelledError):
        copy.numpy()
    del gate, copy
    eventually(lambda: watched.live() == 0)
    round_trip()


def is_dropped(connection):
    connection.settimeout(30)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(1000):  # TLS may send an alert first.
            pass
    return True


def test_strangers_are_dropped_and_hold_nothing(pair):
    first, _, tls = pair
    engine, target = (
        psutil.Process(status(first.address, tls=tls)["pid"]),
        parse_address(first.data_address)[:2],
    )
    descriptors, threads = engine.num_fds(), engine.num_threads()
    with contextlib.ExitStack() as stack, tt.connect(first.address, tls=tls, shared_memory=False):
        strangers = []
        for hello in [b"", b"x", bytes(16), os.urandom(5000), b"GET / HTTP/1.1\r\n\r\n"] * 40:
            strangers.append(stack.enter_context(socket.create_connection(target)))
            with contextlib.suppress(OSError):
                strangers[-1].sendall(hello)
        assert engine.num_fds() < descriptors + 30
        assert engine.num_threads() < threads + 30
        np.testing.assert_array_equal(tt.asarray(DATA).numpy(), DATA)
        assert all(map(is_dropped, strangers))
    eventually(lambda: engine.num_fds() <= descriptors)


@pytest.fixture
def stub(cluster):
    yield (made := Stub(parse_address(cluster[0]), Credentials()))
    made.close()


def test_a_secret_is_good_for_one_connection_while_its_call_lasts(stub):
    def offer():
        dialler = stub.data_port.dialler
        call = dialler.connect(pb.ConnectRequest(dialled_port=dialler.address.port))
        return call, next(call)

    def answer_to(made):
        with socket.create_connection(("127.0.0.1", made.port), 30) as connection:
            connection.sendall(made.secret[:16])
            return connection.recv(16)

    call, made = offer()
    assert [answer_to(made), answer_to(made)] == [made.secret[16:], b""]
    call, made = offer()
    call.cancel()
    time.sleep(1)
    assert answer_to(made) == b""


@pytest.mark.parametrize(
    "frames",
    [
        b"\xff" * 5,
        HEAD.pack(3, MESSAGE) + b"\xff\xff\xff",
        HEAD.pack(0, MESSAGE),
        HEAD.pack(4, DATA_FRAME) + b"data",
        HEAD.pack(2, MESSAGE) + b"\x08\x01" + HEAD.pack(1, DATA_FRAME) + b"x",  # In a link.
        HEAD.pack(2, MESSAGE) + b"\x28\x01" + HEAD.pack(2, MESSAGE) + b"\xff\xff",  # In a feed.
    ],
)
def test_garbage_from_one_who_was_let_in_ends_its_connection(stub, frames):
    connection = stub.data_port.dialler.dial(30)
    connection.socket.send(frames)
    assert is_dropped(connection.socket.raw)


def test_a_revoked_token_ends_its_connections(tmp_path):
    (tokens := tmp_path / "tokens").write_text("ann:one\nbob:two\n")
    with (
        Daemon("--token-file", tokens) as worker,
        tt.connect(worker.address, token="one", shared_memory=False),
    ):
        x = tt.asarray(DATA)
        x.numpy()
        tokens.write_text("bob:two\n")
        worker.process.send_signal(signal.SIGHUP)
        eventually(lambda: "error" in status(worker.address, "one"))
        for use in (x.numpy, lambda: tt.asarray(DATA)):
            with pytest.raises(tt.errors.UnauthenticatedError):
                use()
        port, engine = (
            int(worker.data_address.split(":")[1]),
            psutil.Process(status(worker.address, "two")["pid"]),
        )
        eventually(
            lambda: not [x for x in engine.net_connections() if x.laddr.port == port and x.raddr]
        )


def test_a_fixed_port_outlasts_a_restart_of_the_engine():
    with Daemon("--data-listen", address := unused_address()) as worker:
        assert worker.data_address == address
        with tt.connect(worker.address, shared_memory=False, reconnect_timeout=120):
            x = tt.asarray(DATA)
            os.kill(status(worker.address)["pid"], signal.SIGKILL)
            with pytest.raises(tt.errors.WorkerLostError):
                x.numpy()
            np.testing.assert_array_equal(tt.asarray(DATA).numpy(), DATA)
            eventually(lambda: status(worker.address)["context_list"][0]["path"] == "data port")
        assert f"the data port {address}" in run("status", worker.address).stdout


def test_it_can_be_turned_off_and_peers_cover_it(cluster):
    with (
        Daemon("--no-data-port") as closed,
        Daemon("--data-listen", unused_address()) as source,
        Proxy(source.address, same_port=True) as grpc,
        Proxy(source.data_address, same_port=True) as data,
        Daemon("--peers", grpc.address) as strict,
    ):
        engine = psutil.Process(status(closed.address)["pid"])
        assert len([x for x in engine.net_connections() if x.status == "LISTEN"]) == 1
        assert "gRPC (it has no data port)" in run("status", closed.address).stdout
        with tt.connect([closed.address, cluster[0]], shared_memory=False):
            round_trip()
        with tt.connect([source.address, strict.address], shared_memory=False) as ctx:
            ctx._backend.members.workers[0].link.opened.advertised_address = grpc.address
            round_trip()
        assert (grpc.bytes_down > DATA.nbytes, data.connections) == (True, 0)


def test_a_proxy_is_not_bypassed(cluster):
    with Proxy(cluster[0]) as proxy, tt.connect([proxy.address, cluster[1]], shared_memory=False):
        for _ in range(2):
            round_trip()
        assert proxy.bytes_down > 4 * DATA.nbytes
        assert "gRPC (a proxy" in run("status", proxy.address).stdout


@pytest.mark.parametrize(
    ("listen", "data", "complaint"),
    [
        ("127.0.0.1:7100", "0.0.0.0:7110", "more widely"),
        ("127.0.0.1:7100", "192.0.2.1:7110", "more widely"),
        ("192.0.2.1:7100", "[::]:7110", "more widely"),
        ("unix:/tmp/never", "127.0.0.1:7110", "more widely"),
        ("127.0.0.1:7100", "127.0.0.1:7100", "a port of its own"),
        ("127.0.0.1:7100", "localhost", "has no port"),
        ("127.0.0.1:7100", "7110", "it takes HOST:PORT"),
    ],
)
def test_it_never_listens_more_widely(listen, data, complaint):
    result = run("serve", "--insecure", "--listen", listen, "--data-listen", data)
    assert (result.returncode, complaint in result.stderr) == (1, True)


def can_make_namespaces():
    probe = "ip link add name probe type veth peer name other && iptables -A INPUT -j DROP"
    with contextlib.suppress(OSError):
        return not subprocess.run(
            ["unshare", "-rn", "sh", "-c", probe], capture_output=True
        ).returncode
    return False


def test_three_machines_of_which_one_has_its_data_port_filtered():
    if not can_make_namespaces():
        pytest.skip("it needs unshare, ip, iptables and the right to make namespaces")
    command = ["unshare", "-rn", sys.executable, "-m", "tests.support.three_machines"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr
