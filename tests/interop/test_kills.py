"""What needs a worker of its own: its memory, and its death."""

import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import teletensor as tt
from tests.support.workers import Daemon, eventually, status

pytestmark = pytest.mark.long

SIZE = 192 << 20


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture
def worker(root):
    """A new one for each test, since memory that the last had yet to free would hide a peak."""
    with Daemon("--data-root", root, "--context-memory", "512MiB") as daemon:
        yield daemon.address


def kibibytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


@pytest.mark.linux
@pytest.mark.parametrize("name", ["m.safetensors", "m.npz", "m.npy", "m"])
def test_a_load_takes_little_more_than_the_file_and_is_counted(worker, root, name):
    pid = status(worker)["pid"]
    with tt.connect(worker) as ctx:
        if name == "m.npy":
            np.save(root / name, np.zeros((SIZE // 4096, 1024), ">f4").T)
        else:
            tt.save(name, [tt.ones(SIZE // 4)], remote=True)
        ctx.sync()
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again.
        before = kibibytes(pid, "VmRSS")
        held = [tt.load(name, remote=True)]
        assert 0.9 < (kibibytes(pid, "VmHWM") - before) * 1024 / SIZE < 1.3
        held.append(tt.load(name, remote=True))
        with pytest.raises(MemoryError, match="--context-memory"):
            tt.load(name, remote=True)
    for file in root.iterdir():
        file.unlink()


class Run:
    def __init__(self):
        self.rng = tt.random.default_rng(1)
        self.weights = [tt.Variable(self.rng.normal(size=size)) for size in ((4, 3), (3,))]
        self.optimizer = tt.optim.Adam(0.05)
        self.step = tt.Variable(0, trainable=False)
        self.state = {"w": self.weights, "opt": self.optimizer.state, "step": self.step}
        self.state["rng"] = self.rng.state

    def train(self, until):
        for _ in range(int(self.step), until):
            x = self.rng.normal(size=(8, 4))
            with tt.GradientTape() as tape:
                loss = ((x @ self.weights[0] + self.weights[1] - x[:, :3]) ** 2).mean()
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            self.step.assign_add(1)
        return tt.fetch(self.weights)


def test_a_run_killed_while_it_saves_ends_as_an_unbroken_one(worker, root):
    engine = psutil.Process(status(worker)["pid"])

    def kill_midway():
        eventually(lambda: any(root.glob(".teletensor-saving-*/*")))
        engine.kill()

    with tt.connect(worker):
        expected = Run().train(20)
        run = Run()
        run.train(8)
        tt.save("run", run.state, remote=True)
        run.train(12)
        ballast = tt.ones(SIZE // 4)
        (killer := threading.Thread(target=kill_midway)).start()
        with pytest.raises(tt.errors.WorkerLostError):
            for _ in range(100):
                tt.save("run", run.state | {"ballast": [ballast] * 4}, remote=True)
        killer.join()
    with tt.connect(worker, timeout=90):
        run = Run()
        tt.load("run", remote=True, into=run.state)
        assert int(run.step) in (8, 12)  # The kill may come too late for the first save.
        for ours, theirs in zip(run.train(20), expected, strict=True):
            np.testing.assert_array_equal(ours, theirs)
        tt.save("run", run.state, remote=True)
    assert sorted(os.listdir(root)) == ["run.data-00000-of-00001", "run.index"]
