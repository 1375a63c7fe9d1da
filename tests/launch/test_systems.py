"""Other systems than Linux on x86-64: what each installs, and how a simulation of it runs."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import teletensor as tt
from teletensor._wire.shortcut import machine
from tests.support.workers import Daemon, eventually, gone, run, run_python, status

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]

# It prints whether each link takes the shortcut.
CLIENT = """
import sys, numpy as np, teletensor as tt
data = np.arange(2 << 20, dtype=np.float64)
with tt.connect(sys.argv[1]) as ctx:
    x = (tt.asarray(data) + 1).to_device(ctx.devices[-1])
    tt.save(sys.argv[2], {"x": x})
    assert (tt.load(sys.argv[2])["x"].numpy() == data + 1).all()
    print(*(worker.is_nearby() for worker in ctx._backend.members.workers))
"""


def simulating(system):
    folders = [str(ROOT / "tests/support/simulated"), *filter(None, [os.getenv("PYTHONPATH")])]
    return os.environ | {"SIMULATED_SYSTEM": system, "PYTHONPATH": os.pathsep.join(folders)}


def tensorflows(system, processor, override=""):
    """What the image and `make wheels` would install, from the [server] extra."""
    command = [sys.executable, "docker/requirements.py", "server"]
    env = os.environ | {"TENSORFLOW": override}
    lines = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    there = {"sys_platform": system, "platform_machine": processor}
    names = [r.name for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(there)]
    assert {"grpcio", "prometheus-client"} <= set(names) and "teletensor" not in names
    return [name for name in names if "tensorflow" in name]


@pytest.mark.parametrize(
    ("system", "processor", "expected"),
    [
        ("linux", "x86_64", ["tensorflow-cpu"]),
        ("linux", "aarch64", ["tensorflow"]),
        ("darwin", "arm64", ["tensorflow"]),
        ("darwin", "x86_64", []),
        ("win32", "AMD64", ["tensorflow-cpu"]),
        ("win32", "ARM64", []),
    ],
)
def test_each_platform_gets_the_tensorflow_that_is_built_for_it(system, processor, expected):
    assert tensorflows(system, processor) == expected


def test_an_image_can_have_another_tensorflow():
    assert tensorflows("linux", "x86_64", "tensorflow[and-cuda]>=2.22,<2.23") == ["tensorflow"]


@pytest.mark.linux
@pytest.mark.parametrize("system", ["windows", "macos", "no memfd"])
def test_a_client_goes_without_shared_memory_quietly(cluster, tmp_path, system):
    file = tmp_path / "x.safetensors"
    result = run_python(CLIENT, ",".join(cluster), file, env=simulating(system))
    assert (result.stderr, result.stdout) == ("", "False False\n")


@pytest.mark.linux
@pytest.mark.parametrize("command", ["serve", "demo", "bench"])
def test_on_windows_a_command_that_needs_a_worker_points_to_wsl(command):
    result = run(command, env=simulating("windows"))
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.count("\n") == 1 and "WSL" in result.stderr


@pytest.mark.linux
def test_on_windows_local_points_to_wsl_and_status_works(cluster):
    source = "import teletensor as tt\ntry: tt.local()\nexcept tt.errors.Error as e: print(e)"
    (line,) = run_python(source, env=simulating("windows")).stdout.splitlines()
    assert "WSL" in line
    assert cluster[0] in run("status", cluster[0], env=simulating("windows")).stdout
    assert "HOST:PORT" in run("status", "unix:/a", env=simulating("windows")).stderr


@pytest.mark.linux
def test_an_intel_mac_is_not_told_to_install_what_does_not_exist():
    hide = "import importlib.util as u; u.find_spec = lambda name: None"
    result = run_python(f"import teletensor as tt; {hide}; tt.local()", env=simulating("intel mac"))
    assert "no build for Intel Macs" in result.stderr


@pytest.mark.linux
def test_macos_has_shorter_socket_paths():
    result = run("serve", "--listen", "unix:/" + "a" * 103, env=simulating("macos"))
    assert "the limit is 103 bytes" in result.stderr


@pytest.mark.linux
@pytest.mark.filterwarnings("error:.*relays")
@pytest.mark.parametrize("system", ["macos", "no memfd"])
def test_a_worker_needs_nothing_that_is_linuxs(cluster, tmp_path, system):
    data = np.arange(2 << 20, dtype=np.float64)
    env = simulating(system) | {"TF_ENABLE_ONEDNN_OPTS": "0"}  # It would print a notice.
    with Daemon("--data-root", tmp_path, env=env) as daemon:
        with tt.connect([daemon.address, cluster[0]]) as ctx:
            assert [worker.is_nearby() for worker in ctx._backend.members.workers] == [
                False,
                bool(machine()),
            ]
            there_and_back = (tt.asarray(data).to_device("/task:1") + 1).to_device("/task:0")
            tt.save("x.npy", there_and_back, remote=True)
            np.testing.assert_array_equal(tt.load("x.npy", remote=True).numpy(), data + 1)
        engine = status(daemon.address)["pid"]
        daemon.process.send_signal(signal.SIGKILL)
        eventually(lambda: gone(engine))
        complaints = [line for line in daemon.output().splitlines() if " INFO " not in line]
        assert [line for line in complaints if "no Landlock" not in line] == []


@pytest.mark.linux
@pytest.mark.slow
def test_the_demo_runs_without_what_is_linuxs():
    result = run("demo", env=simulating("macos"))
    assert "Both workers have stopped" in result.stdout, result.stderr
