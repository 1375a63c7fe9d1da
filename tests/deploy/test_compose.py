"""The Compose cluster, under a project name and ports of its own."""

import json
import os
import re
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest

import teletensor as tt
from tests.support.web import get
from tests.support.workers import eventually, status, unused_address

ROOT = Path(__file__).parents[2]
pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(1800),
    pytest.mark.filterwarnings("ignore:.*is not answering"),
]

PORTS = ("WORKER0", "WORKER1", "WORKER0_HTTP", "WORKER1_HTTP", "PROMETHEUS")
ENV = {f"{name}_PORT": unused_address().rpartition(":")[2] for name in PORTS}
ENV["COMPOSE_PROJECT_NAME"] = f"teletensor-test-{os.getpid()}"

ACROSS = """
import importlib.util, json, os, subprocess, time, warnings, teletensor as tt
warnings.simplefilter("error")
with tt.connect() as ctx:
    x = tt.ones(1 << 22).to_device("/task:1") + 1
    print(float(tt.max(x.to_device("/task:0"))), ctx.stats().bytes_sent < 1 << 20)
    time.sleep(2)
    shown = subprocess.check_output(["teletensor", "status", "--json"])
    assert {x["path"] for each in json.loads(shown) for x in each["context_list"]} == {"data port"}
print(importlib.util.find_spec("tensorflow"), os.getuid())
"""


def sh(*command):
    result = subprocess.run(command, cwd=ROOT, env=os.environ | ENV, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout


def compose(*arguments):
    return sh("docker", "compose", "-f", "docker/compose.yaml", *arguments)


def inspect(service):
    return json.loads(sh("docker", "inspect", compose("ps", "-aq", service).strip()))[0]


@pytest.fixture(scope="module")
def cluster():
    """The target and the token, as the printed lines give them."""
    try:
        exports = "\n".join(re.findall("export .*", sh("make", "cluster")))
        yield sh("sh", "-c", f"{exports}\necho $TELETENSOR_CLUSTER $TELETENSOR_TOKEN").split()
    finally:
        compose("--profile", "*", "down", "--volumes")


def test_the_containers_are_confined(cluster):
    for service in ("worker0", "worker1"):
        container = inspect(service)
        assert container["State"]["Health"]["Status"] == "healthy"
        assert container["Config"]["User"] == "10001:10001"
        (temporary,) = (each for each in container["Mounts"] if each["Destination"] == "/tmp")
        assert temporary["Type"] == "volume"  # A tmpfs would count as the worker's memory.
        bindings = container["HostConfig"]["PortBindings"].values()
        assert {each["HostIp"] for port in bindings for each in port} == {"127.0.0.1"}
    address = cluster[0].split(",")[0]
    if limit := container["HostConfig"]["Memory"]:  # An engine with no cgroups drops it.
        assert status(address, cluster[1])["max_memory"] == limit * 4 // 5
    with pytest.raises(tt.errors.UnauthenticatedError):
        tt.connect(address)
    metrics = f"http://127.0.0.1:{ENV['WORKER0_HTTP_PORT']}/metrics"
    assert [get(metrics, token)[0] for token in (None, cluster[1])] == [401, 200]


def test_the_gpu_variant_changes_both_workers(cluster):
    config = compose("-f", "docker/compose.gpu.yaml", "config", "--format", "json")
    services = json.loads(config)["services"]
    build = services["worker0"]["build"]
    assert (build["target"], build["args"]["EXTRA"]) == ("worker", "server-gpu")
    for each in (services["worker0"], services["worker1"]):
        (wanted,) = each["deploy"]["resources"]["reservations"]["devices"]
        assert (each["image"], wanted["capabilities"]) == ("teletensor-worker-gpu", ["gpu"])


def test_a_client_inside_has_no_tensorflow_and_copies_directly(cluster):
    assert (
        compose("run", "--rm", "-T", "client", "python", "-c", ACROSS) == "2.0 True\nNone 10001\n"
    )


def test_a_client_on_the_host_copies_directly_and_shares_the_volume(cluster):
    with tt.connect(cluster[0], token=cluster[1]) as ctx, warnings.catch_warnings(action="error"):
        assert float(tt.max(tt.ones(1 << 22).to_device("/task:1"))) == 1
        tt.raw_ops.WriteFile(filename="note", contents="shared")
        ctx.sync()
        with tt.device("/task:1"):
            assert tt.raw_ops.ReadFile(filename="note").numpy() == b"shared"
        assert ctx.stats().bytes_sent < 1 << 20
        sockets = compose("exec", "-T", "worker1", "cat", "/proc/net/tcp").splitlines()
        assert any(line.split()[2].endswith(f":{7110:04X}") for line in sockets)  # To its peer.


def test_a_killed_container_is_named_and_works_again(cluster):
    def back(address):
        return "error" not in status(address, cluster[1])

    with tt.connect(cluster[0], token=cluster[1], reconnect_timeout=5) as ctx:
        address = ctx.addresses[1]
        kept, doomed = (tt.asarray(np.arange(4.0), device=each) for each in ctx.devices)
        ctx.sync()
        compose("kill", "worker1")
        with pytest.raises(tt.errors.WorkerUnreachableError, match=address):
            doomed.numpy()
        assert float(tt.sum(kept)) == 6
        compose("start", "worker1")
        eventually(lambda: back(address), seconds=120)
        with pytest.raises(tt.errors.WorkerLostError, match="restarted"):
            doomed.numpy()
        assert float(tt.sum(kept.to_device("/task:1"))) == 6

        # `docker kill` counts as the operator's wish. An exit of its own is for the restart policy.
        compose("exec", "-d", "worker1", "sh", "-c", "kill -QUIT 1")
        eventually(lambda: inspect("worker1")["RestartCount"] == 1 and back(address), seconds=120)
        eventually(lambda: ctx._backend.members.workers[1].link.is_lost)
        assert float(tt.sum(kept.to_device("/task:1"))) == 6


def test_prometheus_scrapes_both_workers(cluster):
    config = json.loads(compose("--profile", "prometheus", "config", "--format", "json"))
    image = config["services"]["prometheus"]["image"]
    fetch = 'docker image inspect "$0" || docker pull "$0"'
    if subprocess.run(["sh", "-c", fetch, image], capture_output=True).returncode:
        pytest.skip(f"{image} cannot be pulled")
    compose("--profile", "prometheus", "up", "--detach", "prometheus")

    def scraped():
        try:
            url = (
                f"http://127.0.0.1:{ENV['PROMETHEUS_PORT']}/api/v1/query?query=teletensor_contexts"
            )
            return len(json.loads(get(url)[1])["data"]["result"]) == 2
        except (OSError, ValueError):
            return False

    eventually(scraped, seconds=90)


@pytest.mark.filterwarnings("ignore:.*has restarted")
def test_with_state_folders_tensors_outlive_their_containers(cluster):
    sh("make", "cluster", "STATE=1")
    with tt.connect(cluster[0], token=cluster[1], reconnect_timeout=120) as ctx:
        counts = [tt.Variable(tt.zeros(1 << 20, device=each)).assign_add(1) for each in ctx.devices]
        ctx.sync()
        compose("kill", "worker1")
        compose("-f", "docker/compose.state.yaml", "up", "--detach", "--force-recreate", "--wait")
        assert [float(each.assign_add(1).min()) for each in counts] == [2, 2]
