import base64
import json
import re
import socket
import ssl

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import teletensor as tt
from teletensor._wire import worker_pb2 as pb
from tests.support.ops import Gate
from tests.support.web import HOSTILE, get
from tests.support.workers import Daemon, eventually, run, unused_address


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    tokens = tmp_path_factory.mktemp("http") / "tokens"
    tokens.write_text("ann:a\nbob:b\n")
    with Daemon("--token-file", tokens, "--http", "127.0.0.1:0", "--log-format", "json") as daemon:
        assert daemon.address
        daemon.url = re.search(r"http://\S+?/", daemon.output())[0]
        yield daemon
        assert "Traceback" not in daemon.output()


def samples(daemon):
    families = text_string_to_metric_families(get(daemon.url + "metrics", "a")[1])
    return {
        (sample.name.removeprefix("teletensor_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_rules_are_those_of_grpc(daemon):
    assert get(daemon.url + "healthz") == (200, "ok\n")
    password = "Basic " + base64.b64encode(b"anyone:a").decode()
    for path in ("", "metrics"):
        assert [get(daemon.url + path, token)[0] for token in (None, "x", "a")] == [401, 401, 200]
        assert get(daemon.url + path, Authorization=password)[0] == 200
        assert get(daemon.url + path, Authorization="Basic ?")[0] == 401
    assert get(daemon.url + "other", "a")[0] == 404
    refused = run("serve", "--listen", "127.0.0.1:0", "--http", "0.0.0.0:0")
    assert "refusing to listen on 0.0.0.0" in refused.stderr


def test_metrics_count_what_happened_under_fixed_labels(daemon):
    before = samples(daemon)
    with tt.connect(daemon.address, token="a") as ctx:
        x = tt.asarray(np.ones(1 << 18))
        for _ in range(100):
            x = x + 1
        with pytest.raises(tt.errors.InvalidArgumentError):
            tt.raw_ops.CheckNumerics(tensor=np.nan, message=HOSTILE).numpy()
        ctx.sync()
        after = samples(daemon)
        Gate().block() + 1
        eventually(lambda: samples(daemon)[("blocked_executors",)] == 1)
        assert samples(daemon)[("queued_ops",)] >= 1
        ctx.cancel()
    assert after.keys() == before.keys()
    change = {key: after[key] - before[key] for key in after}
    assert change[("ops_total",)] == 101
    assert change[("op_errors_total", "INVALID_ARGUMENT")] == change[("contexts",)] == 1
    assert change[("memory_bytes",)] == x.nbytes <= change[("transfer_bytes_total", "upload")]
    names = re.findall(r"^\w+", get(daemon.url + "metrics", "a")[1], re.M)
    assert all(name.startswith("teletensor_") for name in names)


def test_a_clients_text_stays_text_and_is_shown_to_its_own_name(daemon):
    with tt.connect(daemon.address, token="a") as ctx:
        stub = ctx._backend.members.workers[0].transport.stub
        request = pb.OpenRequest(min_version=1, max_version=1, key=bytes(16), client=HOSTILE)
        stub.open(request)
        code = compile("tt.raw_ops.CheckNumerics(tensor=np.nan, message=HOSTILE)", HOSTILE, "exec")
        exec(code)
        with pytest.raises(tt.errors.InvalidArgumentError):
            ctx.sync()
        page = get(daemon.url, "a")[1]
        assert page.count("&lt;script&gt;alert(1)") >= 3
        assert "<script>alert" not in page
        assert "alert" not in get(daemon.url, "b")[1]
        listed = run("status", daemon.address, "--token", "a", "--contexts").stdout
        evicted = run("evict", daemon.address, "--token", "a").stdout
    assert r"\x1b[2J\n[red]x" in evicted
    assert "\x1b" not in listed + evicted + page + daemon.output()
    entries = [json.loads(line) for line in daemon.output().splitlines()]
    assert any(each.get("user") == "ann" and "alert(1)" in each["message"] for each in entries)


def test_idle_connections_keep_no_health_check_out(daemon):
    port = int(daemon.url.rstrip("/").rpartition(":")[2])
    idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(100)]
    assert get(daemon.url + "healthz")[0] == 200
    for each in idle:
        each.close()


@pytest.mark.long
def test_tls_and_no_token(tmp_path):
    run("certs", tmp_path)
    tls = ["--tls-cert", tmp_path / "server.pem", "--tls-key", tmp_path / "server.key"]
    secure, plain = unused_address(), unused_address()
    with (
        Daemon("--http", secure, *tls, "--tls-client-ca", tmp_path / "ca.pem") as first,
        Daemon("--http", plain, "--grace", "30") as second,
    ):
        assert first.address and second.address
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        assert get(f"https://{secure}/healthz", context=context)[0] == 200
        assert get(f"https://{secure}/", context=context)[0] == 403
        context.load_cert_chain(tmp_path / "client.pem", tmp_path / "client.key")
        assert get(f"https://{secure}/", context=context)[0] == 200

        assert get(f"http://{plain}/")[0] == 200
        assert get(f"http://{plain}/", Host="rebound.example")[0] == 403
        with tt.connect(second.address) as ctx:
            Gate().block()
            tt.asarray(0).numpy()
            second.process.terminate()
            eventually(lambda: get(f"http://{plain}/healthz")[0] == 503)
            ctx.cancel()
        assert "Traceback" not in first.output()
