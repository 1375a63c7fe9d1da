import importlib.util
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import teletensor as tt
from tests.support.workers import eventually, gone, live


@pytest.mark.filterwarnings("ignore:.*is not answering")
def test_workers_outlive_the_thread_that_started_them_and_stop_at_close(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('shadowed')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TELETENSOR_ALLOW_OP", "PrintV2")
    monkeypatch.setenv("TELETENSOR_TOKEN_FILE", "meant-for-another-worker")
    with ThreadPoolExecutor() as pool:
        ctx = pool.submit(tt.local, workers=2, cpu_devices=2).result()
    with ctx:
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.connect(ctx.addresses[0])
        token = ctx._backend.members.workers[0].credentials.token
        pids = live(ctx.addresses, "pid", token)
        assert token not in " ".join(psutil.Process(pids[0]).cmdline())
        assert len(ctx.devices) == 4
        x = tt.asarray(1, device=ctx.devices[3]) + 1
        assert int(x) == 2
        for _ in range(100):  # More than a pipe holds.
            tt.raw_ops.PrintV2(input="a" * 1000, output_stream="stdout")
        ctx.sync()
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(tt.errors.WorkerLostError, match="SIGKILL"):
            x.numpy()
        assert [int(tt.asarray(2, device=each) + 1) for each in ctx.devices] == [3] * 4
        pids += live(ctx.addresses, "pid", token)
    assert all(map(gone, pids))


@pytest.mark.long
def test_workers_die_with_a_killed_parent():
    script = "import teletensor as tt; print(tt.local().addresses[0], flush=True); input()"
    command = [sys.executable, "-c", script]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        parent.stdout.readline()
        pids = [each.pid for each in psutil.Process(parent.pid).children(recursive=True)]
        assert [os.getsid(pid) for pid in pids] == [pids[0]] * 2  # So that Ctrl-C misses them.
        parent.kill()
    eventually(lambda: all(map(gone, pids)))


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(tt.errors.Error, match=r"teletensor\[server\]"):
        tt.local()


def test_a_worker_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('a broken build')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(tt.errors.UnavailableError, match="TensorFlow 2.*a broken build"):
        tt.local()


@pytest.mark.parametrize("workers", [0, 1.5, "2"])
def test_a_bad_count(workers):
    with pytest.raises(tt.errors.InvalidArgumentError, match="workers"):
        tt.local(workers)
