import json
import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest

import teletensor as tt
from teletensor._launch.slurm import expand
from teletensor._remote.cluster.targets import read_target
from tests.support.workers import Daemon, eventually, run, status


def named(target):
    return {name.replace("/replica:0", ""): str(each) for name, each in read_target(target).items()}


@pytest.mark.parametrize(
    "target",
    [
        "a:1,b",
        " grpc://a : 1 , b:7100, ",
        "a:1 b\r\n",
        "'a:1', \"b\"",
        ["a:1,", " b ", ""],
        {"worker": "a:1,b"},
        {"worker": {1: "b", 0: "a:1"}},
    ],
)
def test_targets_as_people_type_them(target):
    assert named(target) == {"/job:worker/task:0": "a:1", "/job:worker/task:1": "b:7100"}


def fake_dns(monkeypatch, forward, backward):
    def getaddrinfo(host, port, **options):
        if host not in forward:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(0, 0, 0, "", (ip, port)) for ip in forward[host]]

    def gethostbyaddr(ip):
        if ip not in backward:
            raise socket.herror
        return backward[ip], [], [ip]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(socket, "gethostbyaddr", gethostbyaddr)


def test_the_addresses_behind_a_name_are_in_a_stable_order(monkeypatch):
    ips = ["10.0.0.10", "fd00::1", "10.0.0.9", "10.0.0.100", "10.0.0.9"]
    for order in (ips, ips[::-1]):
        fake_dns(monkeypatch, {"svc": order}, {"10.0.0.9": "host.example"})
        assert list(named("dns:svc:5").values()) == ["10.0.0.9:5", "10.0.0.10:5", "10.0.0.100:5"]
    with pytest.raises(tt.errors.WorkerUnreachableError, match="behind absent"):
        tt.connect("dns:///absent", timeout=1)


def test_pods_are_dialled_by_their_own_names(monkeypatch):
    pods = {"10.0.0.1": "w-10.svc.ns", "10.0.0.2": "w-2.svc.ns", "10.0.0.3": "w-0.svc.ns"}
    fake_dns(monkeypatch, {"svc": list(pods)} | {name: [ip] for ip, name in pods.items()}, pods)
    found = read_target("dns:svc").values()
    assert [each.host for each in found] == ["w-0.svc.ns", "w-2.svc.ns", "w-10.svc.ns"]
    assert {each.name for each in found} == {"svc"}  # What their certificate is for.


def test_dns_with_the_real_resolver(cluster):
    with tt.connect("dns:localhost:" + cluster[0].rpartition(":")[2]) as ctx:
        assert (ctx.addresses, int(tt.asarray(1) + 1)) == (cluster[:1], 2)


def test_tf_config(cluster, monkeypatch, tf):
    jobs = {"chief": ["absent:1"], "ps": {"3": cluster[1]}, "worker": [cluster[0]]}
    config = {"cluster": jobs, "task": {"type": "chief", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with tt.connect() as ctx:
        assert ctx.addresses == cluster
        assert str(tt.ones(1, device="/job:ps").device) == "/job:ps/replica:0/task:3/device:CPU:0"

    config = {"cluster": {"worker": ["a:1", "b:2"], "ps": ["c:3"]}, "task": {"type": "worker"}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    spec = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    assert named(None) == {
        f"/job:{job}/task:{task}": spec.task_address(job, task)
        for job in spec.jobs
        for task in spec.task_indices(job)
    }
    monkeypatch.setenv("TELETENSOR_CLUSTER", "first:1")
    assert list(named(None).values()) == ["first:1"]


@pytest.mark.parametrize("text", ["{'cluster': {}}", "[]", "{}", '{"cluster": {"worker": 3}}'])
def test_a_bad_tf_config(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(tt.errors.InvalidArgumentError, match="TF_CONFIG"):
        tt.connect()


# As `scontrol show hostnames` expands them.
@pytest.mark.parametrize(
    ("nodes", "hosts"),
    [
        ("login", "login"),
        ("gpu[08-10,12],cpu-1", "gpu08 gpu09 gpu10 gpu12 cpu-1"),
        ("n[9-11]", "n9 n10 n11"),
        ("r[1-2]n[01,03]", "r1n01 r1n03 r2n01 r2n03"),
    ],
)
def test_slurm_node_lists(nodes, hosts):
    assert expand(nodes) == hosts.split()


@pytest.mark.parametrize(
    "nodes", ["n[1-", "n[3-1]", "n[a]", "n[1-99999999999]", "a[1-999]b[1-999]"]
)
def test_a_bad_node_list(nodes):
    with pytest.raises(tt.errors.InvalidArgumentError, match="node list"):
        expand(nodes)


def test_slurm(cluster, monkeypatch):
    for name in ("SLURM_JOB_NODELIST", "SLURM_NODELIST"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(tt.errors.FailedPreconditionError, match="sbatch"):
        tt.cluster.slurm()
    monkeypatch.setenv("SLURM_JOB_NODELIST", "127.0.0.[1],localhost")
    with tt.cluster.slurm(int(cluster[0].rpartition(":")[2]), default_float=tt.float64):
        assert tt.ones(1, device="/task:1").numpy().dtype == "float64"


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.fixture
def short_folder():
    """On macOS, pytest's own are too deep for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*is not answering", "error:.*relays")
def test_a_unix_socket_and_ipv6(short_folder):
    path = short_folder / "a 100%.sock"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    other = "[::1]:0" if has_ipv6() else "127.0.0.1:0"
    with Daemon(listen=f"unix:{path}") as unix, Daemon(listen=other) as ip:
        assert unix.address == f"unix:{path}"
        assert ip.address.startswith(other[:-1])
        assert "already in use" in run("serve", "--listen", unix.address).stderr
        with tt.connect(f"{unix.address},{ip.address}") as ctx:
            assert float(tt.ones(()).to_device("/task:1").to_device("/task:0") + 1) == 2
            os.kill(status(unix.address)["pid"], signal.SIGKILL)
            eventually(lambda: ctx._backend.members.workers[0].link.is_lost, seconds=60)
            assert float(tt.ones(()) + 1) == 2
    assert not path.exists()
