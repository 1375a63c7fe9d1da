"""Each GPU's memory has a limit of its own."""

import signal
import subprocess
import sys
import urllib.request

import numpy as np
import psutil
import pytest

import teletensor as tt
from benchmarks.restartable import RestartableWorker
from tests.support.gpu import simulated_gpu
from tests.support.workers import Daemon, eventually, run, status, unused_address

pytestmark = pytest.mark.gpu
MIB = 1 << 20


def filled(mebibytes, device="GPU:0"):
    x = tt.asarray(np.ones(mebibytes * MIB // 4, "f"), device=device)
    x[0].numpy()
    return x


def held(worker):
    return [each["used_bytes"] // MIB for each in status(worker.address)["gpus"]]


@pytest.mark.parametrize("cuda_build", [True, False])
def test_each_gpu_has_its_own_limit_and_shows_it(cuda_build):
    page = unused_address()
    env = simulated_gpu(2, cuda_build=cuda_build)
    with (
        Daemon("--gpu-memory=100MiB", "--http", page, env=env) as worker,
        tt.connect(worker.address),
    ):
        kept = [filled(80), filled(60, "GPU:1"), filled(200, "CPU:0")]
        with pytest.raises(tt.errors.ResourceExhaustedError, match="GPU:0 .* --gpu-memory"):
            filled(40)
        with pytest.raises(tt.errors.ResourceExhaustedError, match="GPU:1 .* --gpu-memory"):
            kept[0].to_device("GPU:1").numpy()
        assert held(worker) == [80, 60]
        assert (
            "GPU:1 (Simulated GPU) holds 60.0 MiB of 100.0 MiB"
            in run("status", worker.address).stdout
        )
        metrics = urllib.request.urlopen(f"http://{page}/metrics").read().decode()
        assert 'teletensor_gpu_memory_limit_bytes{device="GPU:1"} 1.048576e+08' in metrics
        assert "GPU:1" in urllib.request.urlopen(f"http://{page}/").read().decode()
        assert "CPU:0" in worker.output() and "GPU:1" in worker.output()
        kept.clear()
        eventually(lambda: filled(1) is not None and held(worker) == [0, 0])


def test_a_limit_that_the_operator_has_set_counts_every_device():
    with Daemon("--max-memory=100MiB", env=simulated_gpu()) as worker, tt.connect(worker.address):
        kept = filled(80)
        with pytest.raises(tt.errors.ResourceExhaustedError, match="--max-memory"):
            filled(40, "CPU:0")
        assert float(kept[1]) == 1


def test_a_dead_client_gives_way_on_a_full_gpu():
    source = """
import sys, time, teletensor as tt
tt.connect(sys.argv[1])
x = tt.ones(50 << 20)
print(float(x[0]), flush=True)
time.sleep(150)
"""
    with Daemon("--give-way-after=2", env=simulated_gpu(1, 600)) as worker:
        with subprocess.Popen([sys.executable, "-c", source, worker.address], stdout=-1) as dead:
            assert dead.stdout.readline() == b"1.0\n"
            with tt.connect(worker.address), pytest.raises(tt.errors.ResourceExhaustedError):
                filled(200)
            dead.send_signal(signal.SIGKILL)
        eventually(lambda: status(worker.address)["context_list"][0]["silent_seconds"] > 2.5)
        with tt.connect(worker.address):
            kept = filled(200)
            assert (held(worker), float(kept[1])) == ([200], 1)


def test_what_the_gpu_itself_refuses_is_a_plain_error():
    with Daemon("--gpu-memory=0", env=simulated_gpu(1, 400)) as worker, tt.connect(worker.address):
        with pytest.raises(tt.errors.ResourceExhaustedError, match="the GPU has no room"):
            filled(200)
        assert float(filled(10).sum()) == 10 * MIB // 4


def test_the_doctor_says_that_a_full_gpu_was_not_checked():
    with Daemon("--gpu-memory=50MiB", env=simulated_gpu()) as worker, tt.connect(worker.address):
        kept = filled(49)
        report = run("doctor", worker.address)
        assert (report.returncode, float(kept[1])) == (1, 1)
        assert "WRONG" not in report.stdout
        assert "could not run" in report.stdout and "1.0 MiB free" in report.stdout


def test_a_large_tensor_prints_as_on_a_cpu():
    value = np.random.default_rng(0).random((300, 5, 4000), "f")
    with Daemon(env=simulated_gpu()) as worker, tt.connect(worker.address) as ctx:
        on_gpu, on_cpu = (tt.asarray(value, device=each) + 0 for each in ("GPU:0", "CPU:0"))
        ctx.sync()
        assert repr(on_gpu) == repr(on_cpu).replace("CPU:0", "GPU:0")


@pytest.mark.linux
def test_a_fetch_leaves_no_copy_on_the_host():
    with Daemon(env=simulated_gpu()) as worker, tt.connect(worker.address, shared_memory=False):
        kept = [tt.full(16 * MIB, float(number)) for number in range(10)]
        assert kept[0].numpy()[-1] == 0
        tt.fetch([each[0] for each in kept])
        engine = psutil.Process(status(worker.address)["pid"])
        family = [engine, *engine.children()]
        before = sum(each.memory_info().rss for each in family)
        assert [each.numpy()[-1] for each in kept] == list(range(10))
        assert sum(each.memory_info().rss for each in family) - before < 200 * MIB  # Of 640.


@pytest.mark.filterwarnings("ignore:worker .* (is not answering|has restarted)")
def test_with_a_state_folder_tensors_spill_to_the_host_and_the_disk_and_come_back(tmp_path):
    flags = "--gpu-memory", "32MiB", "--max-memory", "64MiB"
    with (
        RestartableWorker(tmp_path / "state", *flags, env=simulated_gpu()) as worker,
        tt.connect(worker.address, reconnect_timeout=150),
    ):
        make = lambda number: tt.full(2 << 20, float(number), dtype=tt.float32)  # noqa: E731
        tensors = [*map(make, range(5))]
        assert float(tensors[-1].max()) == 4
        assert worker.status()["spilled_bytes"] == 0  # The host has room for the rest.
        tensors += (tt.Variable(make(number)) for number in range(5, 12))
        for restarts in range(2):
            for each in tensors:
                each += 1
            assert [float(each.min()) for each in tensors] == [n + 1 + restarts for n in range(12)]
            status = worker.status()
            assert status["spilled_bytes"] >= 32 << 20
            assert 8 << 20 <= status["gpus"][0]["used_bytes"] <= 32 << 20
            worker.kill_engine()
        assert [each.numpy()[-1] for each in tensors] == [*range(2, 14)]
        assert "Traceback" not in worker.output()
