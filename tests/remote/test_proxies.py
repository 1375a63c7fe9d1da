"""Workers behind nginx, and clients whose environment names a proxy."""

import re
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest

import teletensor as tt
from teletensor._wire.addresses import parse_address
from teletensor._wire.http_proxies import proxy_variable
from tests.support.nginx import nginx
from tests.support.workers import Daemon, freeze, run, unused_address

pytestmark = pytest.mark.long

NAMES_THE_SETTING = r"proxy.*client_max_body_size"


def documented_settings():
    page = (Path(__file__).parents[2] / "docs/proxies.md").read_text()
    return re.search(r"(?s)grpc_pass [^;]*;(.*?)}", page)[1]


@pytest.mark.parametrize("count", [1 << 18, 1 << 22])
def test_nginxs_limit_on_size_is_named(cluster, tmp_path, count):
    with nginx(tmp_path, cluster[0]) as address, tt.connect(address, reconnect_timeout=150):
        assert float(tt.ones(3).sum()) == 3
        with pytest.raises(tt.errors.ResourceExhaustedError, match=NAMES_THE_SETTING):
            tt.asarray(np.ones(count, "f")).sum().numpy()
        assert float(tt.ones(3).sum()) == 3


def test_all_that_is_under_nginxs_limit_passes(cluster, tmp_path):
    with nginx(tmp_path, cluster[0]) as address, tt.connect(address, reconnect_timeout=150):
        counts = [5000] * 300 + [60_000] * 20 + [250_000] * 3
        assert float(sum(tt.asarray(np.ones(n, "f")).sum() for n in counts)) == sum(counts)


@pytest.mark.filterwarnings("ignore:.*not answering")
def test_nothing_is_lost_while_the_limit_is_put_right(cluster, tmp_path):
    with nginx(tmp_path, cluster[0]) as address:
        ctx = tt.connect(address)
        ones = np.ones(1 << 18, "f")  # As an attr it is a part of the batch, and no upload.
        total = tt.raw_ops.Const(value=ones, dtype=tt.float32).sum()
        with pytest.raises(tt.errors.ResourceExhaustedError, match=NAMES_THE_SETTING):
            total.numpy()
    with nginx(tmp_path, cluster[0], documented_settings(), address), ctx:
        assert float(total) == 1 << 18


@pytest.mark.parametrize("settings", [None, "client_max_body_size 8m;"])
def test_large_values_pass(cluster, tmp_path, settings):
    value = np.random.default_rng(0).random(1 << 22)
    with nginx(tmp_path, cluster[0], settings or documented_settings()) as address:
        with tt.connect(address):
            np.testing.assert_array_equal((tt.asarray(value) * 2).numpy(), value * 2)
            small = [tt.asarray(np.ones(1 << 14, "f")).sum() for _ in range(300)]
            assert float(sum(small)) == 300 << 14
        assert run("status", address).returncode == 0


@pytest.mark.linux
def test_a_frozen_worker_behind_a_proxy_is_noticed(tmp_path):
    with (
        Daemon() as worker,
        nginx(tmp_path, worker.address, documented_settings()) as address,
        tt.connect(address, reconnect_timeout=6),
    ):
        x = tt.ones(3)
        x.numpy()
        engines = psutil.Process(worker.process.pid).children()
        try:
            for each in engines:
                freeze(each.pid)
            with (
                pytest.warns(RuntimeWarning, match="not answering"),
                pytest.raises(tt.errors.WorkerUnreachableError, match="answers no calls"),
            ):
                (x + 1).numpy()
        finally:
            for each in engines:
                each.resume()
        assert (x + 1).numpy().tolist() == [2, 2, 2]


def test_a_worker_that_is_only_busy_is_left_alone(cluster, tmp_path):
    with (
        nginx(tmp_path, cluster[0], documented_settings()) as address,
        tt.connect(address, reconnect_timeout=1) as ctx,
        pytest.raises(tt.errors.DeadlineExceededError),
    ):
        ctx.kv.get("never set", timeout=9)


def test_a_proxy_with_no_worker_behind_it_says_so(tmp_path):
    with (
        nginx(tmp_path, unused_address()) as address,
        pytest.raises(tt.errors.WorkerUnreachableError, match=r"proxy.*cannot reach it.*502"),
    ):
        tt.connect(address, timeout=2)


@pytest.fixture
def no_proxies(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


@pytest.mark.parametrize("variable", ["http_proxy", "https_proxy", "grpc_proxy"])
def test_an_error_that_a_proxy_variable_causes_names_it(no_proxies, variable):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        port = proxy.getsockname()[1]
    no_proxies.setenv(variable, f"http://ann:secret@127.0.0.1:{port}")
    with pytest.raises(tt.errors.WorkerUnreachableError) as caught:
        tt.connect("box.invalid:7100", timeout=1)  # Only the proxy is dialled.
    assert f"127.0.0.1:{port} that the variable {variable} names" in str(caught.value)
    assert "add box.invalid to no_proxy" in str(caught.value)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("address", "exempt", "is_proxied"),
    [
        ("box.example:1", "", True),
        ("localhost:1", "", False),
        ("box.example:1", "other, .example", False),
        ("10.1.2.3:1", "10.0.0.0/8", False),
        ("11.1.2.3:1", "10.0.0.0/8", True),
    ],
)
def test_no_proxy_is_read_as_grpc_reads_it(no_proxies, address, exempt, is_proxied):
    no_proxies.setenv("http_proxy", "http://127.0.0.1:1")
    no_proxies.setenv("no_proxy", exempt)
    assert bool(proxy_variable(parse_address(address))) is is_proxied
