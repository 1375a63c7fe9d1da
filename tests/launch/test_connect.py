import os
import socket

import pytest

import teletensor as tt
from tests.support.workers import eventually, live, run_python, unused_address


def test_what_a_context_says_of_itself(ctx, cluster):
    assert [str(device) for device in ctx.devices] == [
        "/job:worker/replica:0/task:0/device:CPU:0",
        "/job:worker/replica:0/task:1/device:CPU:0",
        "/job:worker/replica:0/task:1/device:CPU:1",
    ]
    assert ctx.devices[2].address_space == "/job:worker/replica:0/task:1"
    assert ctx.host_address_space == "/job:localhost/replica:0/task:0"
    assert str(ctx.host_device) == "/job:localhost/replica:0/task:0/device:CPU:0"
    assert ctx.addresses == cluster


def test_jobs_and_options(ctx, cluster):
    target = {"ps": [cluster[0]], "worker": cluster[1]}
    with tt.connect(target, job="chief", task=3, device="cpu:1") as other:
        assert other.devices[0].address_space == "/job:ps/replica:0/task:0"
        assert other.host_address_space == "/job:chief/replica:0/task:3"
        assert str(tt.asarray(1).device) == "/job:worker/replica:0/task:0/device:CPU:1"
        assert other.devices[1] in set(ctx.devices)


def test_the_environment_names_the_cluster(cluster, monkeypatch):
    monkeypatch.setenv("TELETENSOR_CLUSTER", f" {cluster[0]}, grpc://{cluster[1]},\r\n")
    with tt.connect() as ctx:
        assert ctx.addresses == cluster


FIRST_USE = """
import sys, teletensor as tt
print(int(tt.raw_ops.Neg(x=tt.asarray(2))), "tensorflow" in sys.modules, "rich" in sys.modules)
"""


def test_first_use_connects_without_tensorflow_and_exit_closes(cluster):
    result = run_python(FIRST_USE, env=os.environ | {"TELETENSOR_CLUSTER": cluster[0]})
    assert (result.stdout, result.stderr) == ("-2 False False\n", "")
    assert live(cluster, "contexts") == [0, 0]


def test_with_no_context_the_error_says_how_to_connect():
    with pytest.raises(tt.errors.FailedPreconditionError, match=r"tt\.connect.*tt\.local"):
        tt.asarray(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": None}, "TELETENSOR_CLUSTER"),
        ({"target": []}, "names no worker"),
        ({"target": 7100}, "HOST:PORT"),
        ({"target": {"a job": "box:1"}}, "a job"),
        ({"placement": "quiet"}, "quiet"),
        ({"timeout": -1}, "timeout"),
        ({"lease": "long"}, "lease"),
        ({"default_float": tt.int32}, "int32"),
        ({"device": "/gpu:0"}, "unknown device"),
        ({"job": "worker"}, "both this client and a worker"),
    ],
)
def test_bad_arguments(cluster, arguments, message):
    with pytest.raises(tt.errors.InvalidArgumentError, match=message):
        tt.connect(**{"target": cluster} | arguments)
    assert live(cluster, "contexts") == [0, 0]


def test_an_absent_worker_is_named_and_the_others_are_released(cluster):
    absent = unused_address()
    with pytest.raises(tt.errors.WorkerUnreachableError, match=f"{absent}.*refused") as caught:
        tt.connect([cluster[0], absent], timeout=1)
    assert caught.value.address == absent
    eventually(lambda: live(cluster, "contexts") == [0, 0])


def test_a_port_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(tt.errors.WorkerUnreachableError, match="no answer"):
            tt.connect(address, timeout=0.5)


@pytest.mark.long
def test_op_definitions_are_cached_by_hash(cluster, tmp_path):
    script = "import sys, teletensor as tt; print(tt.connect(sys.argv[1]).stats().bytes_received)"

    def received():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return int(run_python(script, cluster[0], env=environment).stdout)

    assert received() > 100_000
    assert received() < 1000
    next(tmp_path.rglob("*.pb")).write_bytes(b"damaged")
    assert received() > 100_000
