import signal
import ssl
import warnings

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import teletensor as tt
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor.errors import UnauthenticatedError, WorkerUnreachableError
from teletensor_server.policy.peers import permitted, read_peer
from tests.support.proxy import Proxy
from tests.support.workers import Daemon, eventually, run, status


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    for name in ("ours", "theirs"):
        assert run("certs", folder / name, "--host", "box", "10.1.2.3").returncode == 0
    assert run("certs", folder / "ours", "--client", "ann").returncode == 0
    (folder / "tokens").write_bytes(
        b"\xef\xbb\xbfann:s3cret-a \r\n\r\n# note\r\nplain-s\xc3\xa9cret\r\n"
    )
    return folder


@pytest.fixture(scope="module")
def daemons(folder):
    """One with tokens; one with TLS and a token; and one that wants certificates."""
    tls = ["--tls-cert", folder / "ours/server.pem", "--tls-key", folder / "ours/server.key"]
    with (
        Daemon("--token-file", folder / "tokens", "--peers", "none") as tokens,
        Daemon(*tls, env={"TELETENSOR_TOKEN": "ann:s3cret-a"}) as secure,
        Daemon(*tls, "--tls-client-ca", folder / "ours/ca.pem") as mutual,
    ):
        yield tokens, secure, mutual
        logs = "".join(each.output() for each in (tokens, secure, mutual))
        assert "s3cret" not in logs and "-secret" not in logs
        assert "Traceback" not in logs


@pytest.mark.long
def test_tokens(daemons, monkeypatch):
    address = daemons[0].address
    for token, name in (
        ("s3cret-a\n", "ann"),
        ("ann:s3cret-a", "ann"),
        ("plain-sécret", "default"),
    ):
        with tt.connect(address, token=token):
            assert tt.asarray(np.ones(1 << 18)).numpy().sum() == 1 << 18
            assert [each["user"] for each in status(address, token)["context_list"]] == [name]
    for token in (None, "", "ann", "s3cret", "bob:s3cret-a", "# note"):
        with pytest.raises(UnauthenticatedError, match=address):
            tt.connect(address, token=token, timeout=100)
    assert "TELETENSOR_TOKEN" in run("status", address).stderr
    monkeypatch.setenv("TELETENSOR_TOKEN", "s3cret-a")
    tt.connect(address).close()
    assert run("status", address).returncode == 0


def test_every_call_but_health_is_checked(daemons):
    service = pb.DESCRIPTOR.services_by_name["Worker"]
    methods = [f"/{service.full_name}/{method.name}" for method in service.methods]
    methods.append("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    with grpc.insecure_channel(daemons[0].address) as channel:
        for method in methods:
            with pytest.raises(grpc.RpcError) as caught:
                list(channel.stream_stream(method)(iter([b""]), timeout=30))
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING


def test_a_key_is_no_use_with_another_name(daemons):
    with tt.connect(daemons[0].address, token="s3cret-a") as ctx:
        x = tt.ones(3)
        link = ctx._backend.members.workers[0].link
        with tt.connect(daemons[0].address, token="plain-sécret") as other:
            stub = other._backend.members.workers[0].transport.stub
            stub.close_context(link.key)
            (chunk,) = stub.download(pb.DownloadRequest(context=link.key, handles=[x._handle.ref]))
            assert "another user" in pb.Chunk.FromString(chunk).header.value.error.message
        assert float(x[0]) == 1


def test_sighup_adds_and_revokes_tokens(daemons, folder):
    daemon, file = daemons[0], folder / "tokens"
    original = file.read_bytes()

    def reload(content):
        reloads = daemon.output().count("SIGHUP")
        file.write_bytes(content)
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: daemon.output().count("SIGHUP") > reloads)

    with tt.connect(daemon.address, token="s3cret-a"):
        x = tt.ones(())
        x.numpy()
        reload("bob:new-secret".encode("utf-16"))
        eventually(lambda: "error" not in status(daemon.address, "new-secret"))
        eventually(lambda: "UnauthenticatedError" in repr(x))
        reload(b"broken:\n")
        assert "line 1" in daemon.output()
        assert "error" not in status(daemon.address, "new-secret")
        reload(original)
        eventually(lambda: "Tensor(1." in repr(x))


@pytest.mark.long
def test_tls_and_client_certificates(daemons, folder):
    plain, secure, mutual = (each.address for each in daemons)
    ours, theirs = folder / "ours", folder / "theirs"
    trust = tt.TLS(ca=ours / "ca.pem")
    ann = tt.TLS(ours / "ca.pem", str(ours / "ann.pem"), ours / "ann.key")
    with (
        tt.connect([secure, mutual], tls=ann, token="s3cret-a") as ctx,
        warnings.catch_warnings(action="error"),
    ):
        there_and_back = (tt.ones(1 << 20).to_device("/task:1") + 1).to_device("/task:0")
        assert float(tt.max(there_and_back)) == 2
        assert ctx.stats().bytes_sent < 1 << 20  # They pulled from each other.
        assert status(mutual, tls=ann)["context_list"][0]["user"] == "ann"

    stranger = tt.TLS(ours / "ca.pem", theirs / "client.pem", theirs / "client.key")
    for address, tls, message in (
        (secure, None, "tls=tt.TLS"),
        (secure, tt.TLS(ca=theirs / "ca.pem"), "not from the given CA"),
        (plain, trust, "TLS"),
        (mutual, trust, "client certificate"),
        (mutual, stranger, "client certificate"),
    ):
        with pytest.raises(WorkerUnreachableError, match=message):
            tt.connect(address, tls=tls, token="s3cret-a", timeout=1)
    with pytest.raises(UnauthenticatedError):
        tt.connect(secure, tls=trust)
    with pytest.raises(tt.errors.InvalidArgumentError, match="do not belong together"):
        tt.connect(mutual, tls=tt.TLS(ours / "ca.pem", ours / "ann.pem", ours / "client.key"))
    assert run("status", secure, "--token", "s3cret-a", "--tls-ca", trust.ca).returncode == 0


@pytest.mark.parametrize(("host", "valid"), [("box", True), ("10.1.2.3", True), ("other", False)])
def test_the_certificates_pass_openssls_strict_checks(folder, host, valid):
    ours = folder / "ours"
    assert (ours / "server.key").stat().st_mode & 0o077 == 0
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(ours / "server.pem", ours / "server.key")
    client = ssl.create_default_context(cafile=ours / "ca.pem")
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, True)
    for end in ends:
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    if valid:
        ends[0].do_handshake()
    else:
        with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
            ends[0].do_handshake()


def test_a_worker_dials_only_its_peers(daemons, cluster):
    with (
        Proxy(cluster[0]) as proxy,
        tt.connect([proxy.address, daemons[0].address], token="s3cret-a") as ctx,
        pytest.warns(RuntimeWarning, match="--peers"),
    ):
        assert float(tt.max(tt.ones(1 << 20).to_device("/task:1"))) == 1
        assert ctx.stats().bytes_sent > 4 << 20
        assert proxy.bytes_down < 5 << 20


@pytest.mark.parametrize(
    ("rules", "address", "dialled"),
    [
        ("", "box:1", "box:1"),
        ("BOX", "box:1", "box:1"),
        ("10.0.0.0/8", "10.1.2.3:1", "10.1.2.3:1"),
        ("10.0.0.0/8 fd00::/8", "[fd00::1]:1", "[fd00::1]:1"),
        ("10.0.0.0/8", "11.0.0.1:1", None),
        ("10.0.0.1:7100", "10.0.0.1:7100", "10.0.0.1:7100"),
        ("10.0.0.1:7100", "10.0.0.1:7101", None),
        ("127.0.0.0/8", "localhost:1", "127.0.0.1:1"),
        ("localhost:1", "127.0.0.1:1", "127.0.0.1:1"),
        ("none", "127.0.0.1:1", None),
    ],
)
def test_peer_rules(rules, address, dialled):
    found = permitted(parse_address(address), [read_peer(each) for each in rules.split()])
    assert (found and str(found)) == dialled
