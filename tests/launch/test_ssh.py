"""Workers that the system's `ssh` starts, through a real sshd."""

import getpass
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.sshd import Sshd
from tests.support.workers import eventually

pytestmark = [pytest.mark.long, pytest.mark.linux]
outages = pytest.mark.filterwarnings("ignore:.*not answering")


@pytest.fixture
def sshd(tmp_path, monkeypatch):
    with Sshd(tmp_path) as server:
        monkeypatch.setenv("PATH", server.path)
        yield server
    eventually(lambda: not logins(server))


def logins(sshd):
    """The processes on this side that have the configuration on their command line."""
    config = str(sshd.folder / "config")
    return [x for x in psutil.process_iter(["cmdline"]) if config in (x.info["cmdline"] or ())]


def client(source):
    """Starts a program that has connected by the time this returns."""
    head = "import sys, time, teletensor as tt\n"
    process = subprocess.Popen(
        [sys.executable, "-c", head + source],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    assert process.stdout.readline() == "ready\n"
    return process


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        seen += os.read(terminal, 1000)


def test_one_line_gives_a_worker_and_close_stops_it(sshd):
    target = f"ssh://{getpass.getuser()}@127.0.0.1:{sshd.port}"
    value = np.random.default_rng(0).random(1 << 21)
    with tt.connect(target) as ctx:
        before = sshd.network.bytes_up
        np.testing.assert_array_equal((tt.asarray(value) * 2).numpy(), value * 2)
        assert sshd.network.bytes_up - before > value.nbytes  # Nothing went around the tunnel.
        assert ctx.addresses == [target]
        assert tt.connect(target) is ctx

        (worker,) = sshd.workers()
        lines = (" ".join(x.info["cmdline"] or ()) for x in psutil.process_iter(["cmdline"]))
        assert not any(worker["token"] in line for line in lines)
        family = [top := psutil.Process(worker["pid"]), *top.children()]
        listening = [x for each in family for x in each.net_connections() if x.status == "LISTEN"]
        assert {x.laddr.ip.removeprefix("::ffff:") for x in listening} == {"127.0.0.1"}
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.connect(f"127.0.0.1:{worker['port']}")
    assert sshd.workers() == []


@outages
def test_tensors_outlive_cuts_and_silence(sshd):
    value = np.arange(1 << 22, dtype="f")
    with tt.cluster.ssh("hidden"):  # Behind a jump host.
        counter = tt.Variable(0)
        for _ in range(3):
            counter.assign_add(1)
            sshd.network.cut()
        sshd.network.cut_after = value.nbytes // 2
        x = tt.asarray(value)
        sshd.network.cut_after = value.nbytes // 2
        np.testing.assert_array_equal(x.numpy(), value)
        assert sshd.network.cuts == 5

        before = sshd.network.connections  # As when a laptop has slept: nothing says goodbye.
        sshd.network.replies_flow.clear()
        eventually(lambda: sshd.network.connections > before, 60)
        sshd.network.replies_flow.set()
        assert (int(counter), float(x[-1])) == (3, value[-1])


@outages
def test_a_wait_names_sshs_problem_and_the_lease_ends_the_worker(sshd):
    with tt.cluster.ssh("box", lease=6, reconnect_timeout=2):
        x = tt.ones(3)
        x.numpy()
        sshd.network.refusing = True
        sshd.network.cut()
        with pytest.raises(tt.errors.WorkerUnreachableError, match=r"ssh://box.*`ssh box`"):
            (x + 1).numpy()
        eventually(lambda: not sshd.workers(), 60)
        sshd.network.refusing = False

        def has_learnt():
            try:
                x.numpy()
            except tt.errors.UnavailableError as error:
                return "lease" in str(error) and isinstance(error, tt.errors.WorkerLostError)

        eventually(has_learnt, 60)
        with tt.cluster.ssh("box", lease=6, reconnect_timeout=2):  # The same cell, run again.
            assert float(tt.ones(3).sum()) == 3


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_client_leaves_nothing(sshd, kill):
    with client('tt.connect("ssh://box"); print("ready", flush=True); time.sleep(150)') as process:
        assert len(sshd.workers()) == 1
        kill(process.pid, signal.SIGKILL)
    eventually(lambda: not sshd.workers())


def test_a_forked_child_does_not_keep_a_killed_clients_worker(sshd):
    source = """
import os
tt.connect("ssh://box")
if os.fork():
    print("ready", flush=True)
time.sleep(150)
"""
    with client(source) as process:
        (tunnel,) = {x for each in logins(sshd) for x in each.cmdline() if "/tunnel:" in x}
        process.kill()
        try:
            eventually(lambda: not sshd.workers())
            assert not os.path.exists(os.path.dirname(tunnel.partition(":")[0]))
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("how", ["hang up", "kill %1"])
def test_a_client_that_goes_with_its_terminal_leaves_nothing(sshd, how):
    terminal, its_end = os.openpty()
    source = """
import os, time, teletensor as tt
os.login_tty(0)
tt.connect("ssh://box")
print("ready")
time.sleep(150)
"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=its_end) as process:
        os.close(its_end)
        read_until(terminal, b"ready")
        assert len(sshd.workers()) == 1
        if how == "kill %1":
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()
        os.close(terminal)
    eventually(lambda: not sshd.workers())


def test_a_cut_while_the_worker_starts_leaves_nothing(sshd):
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (eventually(sshd.workers), time.sleep(0.2), sshd.network.cut()))
        with pytest.raises(tt.errors.WorkerUnreachableError, match="ssh://box"):
            tt.connect("ssh://box")
    eventually(lambda: not sshd.workers())


@outages
def test_a_shared_connection_that_goes_silent_is_left(sshd):
    control = str(sshd.folder / "control")
    with subprocess.Popen(["ssh", "-M", "-N", "-S", control, "box"]) as master:
        silenced = sshd.network.requests_flow
        try:
            eventually(lambda: os.path.exists(control))
            with tt.cluster.ssh("box", ssh_options=["-S", control], reconnect_timeout=90):
                x = tt.ones(3)
                x.numpy()
                assert sshd.network.connections == 1
                silenced.clear()
                with ThreadPoolExecutor() as pool:
                    total = pool.submit(lambda: float(x.sum()))
                    eventually(lambda: sshd.network.connections > 1, 90)
                    master.kill()
                    silenced.set()
                    assert total.result() == 3
        finally:
            master.kill()
            silenced.set()


def test_the_users_own_settings_do_not_get_in_the_way(sshd):
    taken = f"LocalForward 127.0.0.1:{sshd.port} 127.0.0.1:{sshd.port}"
    with (sshd.folder / "config").open("a") as config:
        config.write(f"{taken}\nExitOnForwardFailure yes\nLogLevel QUIET\n")
    with tt.cluster.ssh("box"):
        assert float(tt.ones(3).sum()) == 3
    with pytest.raises(tt.errors.UnauthenticatedError, match="Permission denied"):
        tt.cluster.ssh("stranger")


def test_ctrl_c_spares_the_tunnel_and_an_exit_ends_it(sshd):
    source = """
tt.connect("ssh://box")
x = tt.ones(3)
try:
    print("ready", flush=True)
    time.sleep(150)
except KeyboardInterrupt:
    print(float(x.sum()))
"""
    with client(source) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.read() == "3.0\n"
    assert (sshd.network.connections, sshd.workers()) == (1, [])


def test_a_kept_worker_is_found_again(sshd):
    with tt.cluster.ssh("box", keep=True, args="--cpu-devices 2") as ctx:
        ctx.publish("weights", tt.arange(3))
    (worker,) = sshd.workers()
    for again in (
        lambda: tt.cluster.ssh("box", keep=True, args=["--cpu-devices", 2]),
        lambda: tt.connect("ssh://box"),
    ):
        with again() as ctx:
            assert ctx.lookup("weights").numpy().tolist() == [0, 1, 2]
        assert sshd.workers() == [worker]
    assert f"pid {worker['pid']}" in sshd.stop_workers()
    assert sshd.workers() == []


def test_a_kept_worker_serves_only_its_own_command_and_one_task(sshd):
    for _ in range(2):
        tt.cluster.ssh(["box", "other"], keep=True).close()
        assert len(sshd.workers()) == 2
    with tt.cluster.ssh("box", ["env", "CUDA_VISIBLE_DEVICES=1", "teletensor"]):
        assert len(sshd.workers()) == 3


def test_copies_between_hosts_go_through_the_client(sshd):
    value = np.arange(1 << 20, dtype="f")
    with tt.cluster.ssh(["box", "other"]) as ctx:
        first, second = ctx.devices
        x = tt.asarray(value, device=first)
        before = ctx.stats().bytes_received
        assert float(x.to_device(second)[-1]) == value[-1]
        assert ctx.stats().bytes_received - before > value.nbytes
        with tt.device(tt.Mesh(ctx.devices)):
            assert float(tt.ones((64, 64)).sum()) == 4096
        assert len({each["token"] for each in sshd.workers()}) == 2
    assert sshd.workers() == []


def test_arguments_and_commands_stay_text(sshd):
    odd = sshd.folder / "a b;$(touch hacked)'\"`id`"
    odd.mkdir()
    np.save(odd / "x.npy", np.arange(3))
    (odd / "tele tensor").symlink_to(f"{sys.prefix}/bin/teletensor")
    with tt.cluster.ssh("box", odd / "tele tensor", ["--data-root", odd]):
        assert tt.load("x.npy", remote=True).numpy().tolist() == [0, 1, 2]
    with pytest.raises(tt.errors.FailedPreconditionError, match="cannot run"):
        tt.cluster.ssh("box", f"true; touch {sshd.folder}/hacked".replace("true", "nothing"))
    assert not (sshd.folder / "hacked").exists()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hosts": "stranger"}, "Unauthenticated", "Permission denied.*Run `ssh stranger`"),
        ({"command": "absent"}, "FailedPrecondition", "cannot run `absent`.*`ssh box`.*install"),
        ({"args": ["--max-memory", "lots"]}, "FailedPrecondition", "could not start.*lots"),
        ({"args": ["--nonsense"]}, "FailedPrecondition", "(?s)could not start.*--nonsense"),
        ({"ssh_options": ["-p", "1"]}, "WorkerUnreachable", "refused.*Try `ssh -p 1 box`"),
        ({"ssh_options": ["-n"]}, "FailedPrecondition", "take out `-n`"),
        ({"hosts": ["box", "stranger"]}, "Unauthenticated", "ssh://stranger"),
    ],
)
def test_a_failure_is_one_message_that_says_what_to_run(sshd, capfd, arguments, error, message):
    with pytest.raises(getattr(tt.errors, f"{error}Error"), match=message):
        tt.cluster.ssh(**{"hosts": "box", **arguments})
    assert capfd.readouterr() == ("", "")
    eventually(lambda: not sshd.workers())


def test_an_sshd_that_forbids_tunnels_is_named(tmp_path, monkeypatch):
    with Sshd(tmp_path, "AllowTcpForwarding no") as sshd:
        monkeypatch.setenv("PATH", sshd.path)
        with pytest.raises(tt.errors.WorkerUnreachableError, match="AllowTcpForwarding"):
            tt.connect("ssh://box", timeout=3)
        assert sshd.workers() == []


def test_a_prompt_is_answered_on_the_terminal(sshd):
    subprocess.run(
        ["ssh-keygen", "-q", "-p", "-N", "sesame", "-f", sshd.folder / "key"], check=True
    )
    terminal, its_end = os.openpty()
    source = """
import os, teletensor as tt
os.login_tty(0)
tt.connect("ssh://box")
print(tt.ones(2).numpy())
"""
    with subprocess.Popen([sys.executable, "-c", source], stdin=its_end):
        os.close(its_end)
        read_until(terminal, b"passphrase")
        time.sleep(0.5)  # It drops what was typed before it turned echoing off.
        os.write(terminal, b"sesame\n")
        read_until(terminal, b"[1. 1.]")
    os.close(terminal)
    assert sshd.workers() == []
