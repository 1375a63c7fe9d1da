import json
import signal
import subprocess

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import teletensor as tt
from tests.support.workers import COMMAND, Daemon, run, status, unused_address


def test_status(ctx, cluster):
    x = tt.asarray(np.ones(100)) + 1
    ctx.sync()
    first, second = json.loads(run("status", *cluster, "--json").stdout)
    expected = {"address": cluster[0], "contexts": 1, "live_tensors": 1, "live_bytes": x.nbytes}
    assert first.items() >= expected.items()
    assert "serve" in psutil.Process(first["pid"]).cmdline()
    assert second["devices"] == ["CPU:0", "CPU:1"]
    assert "800 B" in run("status", cluster[0]).stdout


@pytest.mark.long
def test_status_with_no_address_reads_the_variables_that_connect_does(cluster, monkeypatch):
    def addresses():
        return [worker["address"] for worker in json.loads(run("status", "--json").stdout)]

    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert "set TELETENSOR_CLUSTER or TF_CONFIG" in run("status").stderr
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {"worker": list(cluster)}}))
    assert addresses() == list(cluster)
    monkeypatch.setenv("TELETENSOR_CLUSTER", cluster[1])
    assert addresses() == [cluster[1]]


def test_status_of_an_absent_worker(cluster):
    absent = unused_address()
    result = run("status", absent, cluster[0], "--json")
    assert result.returncode == 1
    assert absent in result.stderr
    assert ["error" in worker for worker in json.loads(result.stdout)] == [True, False]


@pytest.mark.long
@pytest.mark.parametrize(
    ("listen", "message"),
    [(None, "address already in use"), ("0.0.0.0:0", "--insecure"), ("7100", "HOST:PORT")],
)
def test_a_bad_listen_address_is_one_line(cluster, listen, message):
    result = run("serve", "--listen", listen or cluster[0])
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.long
def test_the_thread_count_is_set_and_ctrl_c_stops_cleanly():
    with Daemon("--threads", "1") as daemon, Daemon("--threads", "40") as wide:
        counts = []
        for each in (daemon, wide):
            with tt.connect(each.address):
                x = tt.asarray(np.eye(500))
                assert (x @ x).numpy().trace() == 500
            counts.append(psutil.Process(status(each.address)["pid"]).num_threads())
        assert counts[1] - counts[0] >= 39
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait() == 0
        assert "Traceback" not in daemon.output()


def test_health_and_reflection(cluster):
    with grpc.insecure_channel(cluster[0]) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "teletensor.v1.Worker" in database.get_services()
        service = database.FindFileContainingSymbol("teletensor.v1.Worker").service[0]
        assert "Link" in [method.name for method in service.method]


@pytest.mark.long
def test_demo():
    result = run("demo")
    assert result.returncode == 0, result.stderr
    for text in ("task:0/device:CPU:0", "task:1/device:CPU:0", "round trips 1", "total is 10,000"):
        assert text in result.stdout
    pids = [int(part.partition(")")[0]) for part in result.stdout.split("(pid ")[1:]]
    assert [psutil.pid_exists(pid) for pid in pids] == [False, False]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_bench_reports_every_contestant():
    command = [*COMMAND, "bench", "--rounds", "1", "--json"]
    medians = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert set(medians["chain"]) == {
        "Teletensor",
        "Teletensor over TCP",
        "stock sync",
        "stock async",
        "local eager",
    }
    assert len(medians) == 16
