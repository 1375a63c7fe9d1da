"""The state folder: who may use it, what is in it, and what its damage costs."""

import json
import signal
import stat

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import WorkerLostError
from teletensor_server.durable import state_pb2 as sp
from tests.support.durable import MARKS, connect
from tests.support.workers import eventually, run, run_python, status

pytestmark = MARKS


def spoil(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def test_it_is_private_locked_and_in_open_formats_with_no_secret(start, tmp_path, tf):
    (tokens := tmp_path / "tokens").write_text("ada:the-secret-of-ada\nbob:the-secret-of-bob\n")
    worker = start("--token-file", tokens, env={"TELETENSOR_TOKEN": "the-secret-of-the-test"})
    with connect(worker, token="the-secret-of-ada") as ctx:
        x = tt.asarray(np.arange(500_000))
        ctx.publish("x", x)
        second = run("serve", "--listen", "127.0.0.1:0", "--state-dir", str(worker.folder))
        assert second.returncode == 1 and "in use by another worker" in second.stderr
        worker.await_snapshot()
        assert x.sum() == 124_999_750_000
        worker.stop(signal.SIGKILL)

        secrets = [b"the-secret-of", ctx._backend.members.workers[0].link.key.key]
        for path in (worker.folder, *worker.folder.rglob("*")):
            assert not stat.S_IMODE(path.stat().st_mode) & 0o077
            assert path.is_dir() or not any(each in path.read_bytes() for each in secrets)
        assert json.loads((worker.folder / "format.json").read_text())["version"] == 1
        np.testing.assert_array_equal(np.load(worker.blocks()[0]).view(int), np.arange(500_000))
        snapshots = tf.data.TFRecordDataset([str(x) for x in worker.folder.glob("*/*/snapshot-*")])
        assert {sp.Snapshot.FromString(each.numpy()).user for each in snapshots} == {"ada"}

        worker.start()
        assert x[-1] == 499_999
        (context,) = status(worker.address, "the-secret-of-ada")["context_list"]
        assert context["user"] == "ada"
        with connect(worker, token="the-secret-of-bob") as other:
            assert other.published() == []


def test_a_folder_that_cannot_be_used_is_refused_with_the_reason(tmp_path):
    for name, file, text in [
        ("busy", "notes.txt", ""),
        ("newer", "format.json", '{"format": "teletensor state", "version": 2}'),
        ("alike", "format.json", '{"indent": 2}'),
    ]:
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(text)
    for flags, message in {
        ("--state-dir", "busy"): "has other files, such as 'notes.txt'",
        ("--state-dir", "alike"): "has other files, such as 'format.json'",
        ("--state-dir", "newer"): "has format version 2, and this release reads 1",
        ("--state-dir", "busy/notes.txt"): "is not a folder",
        ("--state-dir", "busy/state", "--data-root", "busy"): "where clients can reach it",
        ("--max-disk", "1GB"): "--max-disk needs --state-dir",
    }.items():
        done = run("serve", "--listen", "127.0.0.1:0", *flags, cwd=tmp_path)
        assert done.returncode and message in done.stderr, done.stderr
    assert [each.name for each in (tmp_path / "busy").iterdir()] == ["notes.txt"]


def test_a_damaged_tensor_loses_what_needs_it_and_leaves_nothing_stale(start):
    worker = start()
    with connect(worker) as ctx:
        damaged, cut, whole = (tt.arange(size) + 1 for size in (300_000, 200_000, 100_000))
        updated, untouched = tt.Variable(0), tt.Variable(5)
        ctx.sync()
        worker.await_snapshot()
        assert updated.assign_add(damaged[3]) == 4
        worker.stop(signal.SIGKILL)
        was_logged = any(each.stat().st_size for each in worker.folder.glob("contexts/*/log-*"))
        largest, second, _ = worker.blocks()
        spoil(largest)
        second.write_bytes(second.read_bytes()[:1000])
        (worker.folder / "format.json").write_text("{")
        with next(worker.folder.glob("contexts/*/log-*")).open("ab") as log:
            log.write(b"half a record")
        worker.start()
        if was_logged:  # Unless a snapshot was quicker than the kill.
            with pytest.raises(WorkerLostError, match=largest.name):
                ctx.sync()
            with pytest.raises(WorkerLostError, match="an update .* could not be made again"):
                updated.numpy()
        with pytest.raises(WorkerLostError, match=f"{second.name} .* damaged .it is cut short"):
            cut.numpy()
        with pytest.raises(WorkerLostError, match="checksum does not match"):
            (damaged + 1).numpy()
        assert (whole.sum(), untouched.assign_add(1), updated.assign(2)) == (5_000_050_000, 6, 2)
        found = worker.status()
        assert "damaged" in found["state_problem"]
        assert 0 <= found["state_problem_age_seconds"] <= found["uptime_seconds"]
        eventually(lambda: worker.status()["state_problem_age_seconds"] > 1, 60)


@pytest.mark.parametrize("harm", ["snapshot", "log", "end of log"])
def test_a_damaged_context_is_lost_with_what_it_changed_and_no_more(start, harm):
    worker = start()
    with connect(worker) as bystander:
        x, theirs, untouched = tt.arange(50_000) * 2, tt.Variable(1), tt.Variable(2)
        bystander.publish("pair", (theirs, untouched))
        (own_folder,) = worker.folder.glob("contexts/*")
        with connect(worker) as ctx:
            mine, _ = ctx.lookup("pair")
            worker.await_snapshot()
            (folder,) = set(worker.folder.glob("contexts/*")) - {own_folder}
            assert mine.assign_add(10) == 11
            worker.stop(signal.SIGKILL)
            log = max(folder.glob("log-*"), key=lambda each: each.stat().st_size)
            if not log.stat().st_size:
                pytest.skip("a snapshot was quicker than the kill")
            if harm == "end of log":
                log.write_bytes(b"")
            else:
                spoil(log, 20) if harm == "log" else spoil(min(folder.glob("snapshot-*")))
            worker.start()
            with pytest.raises(WorkerLostError, match="is damaged|log was missing"):
                mine.numpy()
            assert tt.ones(2).sum() == 2
        assert (x[-1], untouched + 0) == (99_998, 2)
        with pytest.raises(WorkerLostError, match="context that last changed it"):
            theirs.numpy()


def test_shared_state_whose_log_has_lost_its_end_is_not_stale(start):
    worker = start()
    with connect(worker) as bystander, connect(worker) as ctx:
        with bystander.as_default():
            x = tt.arange(5) * 2
        ctx.publish("count", count := tt.Variable(0))
        assert count.assign_add(1) == 1
        worker.stop(signal.SIGKILL)
        logs = [each for each in worker.folder.glob("shared/*/log-*") if each.stat().st_size]
        if not logs:
            pytest.skip("a snapshot was quicker than the kill")
        for each in logs:
            each.write_bytes(b"")
        worker.start()
        with pytest.raises(WorkerLostError, match="missing|damaged"):
            count.numpy()
        assert x[-1] == 8


def test_a_write_that_cannot_be_made_again_is_not_undone(start):
    worker = start()
    with connect(worker) as ctx:
        large, small, index = tt.zeros(20 << 20) + 0, tt.zeros(4) + 0, tt.arange(100_000) + 1
        ctx.sync()
        worker.await_snapshot()
        large[0] = small[index[:1]] = 5
        ctx.sync()
        worker.stop(signal.SIGKILL)
        if not any(each.stat().st_size for each in worker.folder.glob("contexts/*/log-*")):
            pytest.skip("a snapshot was quicker than the kill")
        spoil(worker.blocks()[-1])
        worker.flags += ["--context-memory", "64MiB"]
        worker.start()
        for _ in range(2):  # An undone write would raise only once.
            with pytest.raises(WorkerLostError, match="could not compute it again.*memory"):
                large.numpy()
            with pytest.raises(WorkerLostError, match="is damaged"):
                small.numpy()


def test_what_is_shared_outlives_its_device(start):
    worker = start("--cpu-devices", 2)
    with connect(worker) as ctx, tt.device(ctx.devices[1]):
        ctx.publish("pair", (tt.Variable([1, 2]), tt.arange(3) + 1))
    worker.flags = []
    worker.restart("stop")
    with connect(worker) as ctx:
        variable, x = ctx.lookup("pair")
        assert (variable.assign_add(1).sum(), x.sum()) == (5, 6)


def test_what_had_no_room_on_the_disk_is_lost_in_a_crash_and_no_more(start):
    worker = start("--max-disk", "8MiB")
    with connect(worker):
        small, large = tt.asarray(np.arange(200_000)), tt.asarray(np.arange(2_000_000))
        assert large[-1] == 1_999_999
        worker.kill_engine()
        assert small[-1] == 199_999
        with pytest.raises(WorkerLostError, match="no room for it.*--max-disk"):
            large.numpy()


def test_a_log_with_no_room_goes_on_and_is_made_good_by_a_snapshot(start):
    worker = start("--max-disk", "1MiB")
    with connect(worker):
        total = tt.Variable(0.0)
        for _ in range(3):
            total.assign_add(tt.asarray(np.ones(250_000, np.float32)).sum())
        assert total == 750_000
        assert "would not survive a restart" in worker.output()
        eventually(lambda: not list(worker.folder.glob("contexts/*/*.short")), 60)
        worker.await_snapshot()
        worker.kill_engine()
        assert total == 750_000


LOCAL = """
import os, psutil, signal, sys, warnings, teletensor as tt
warnings.simplefilter("ignore")
ctx = tt.local(state_dir=sys.argv[1])
if "count" not in ctx.published():
    ctx.publish("count", tt.Variable(0))
count = ctx.lookup("count").assign_add(1)
ctx.sync()
psutil.Process().children()[0].children()[0].kill()
print(int(count), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_local_workers_keep_what_is_published_for_the_next_program(tmp_path):
    for count in (1, 2):
        done = run_python(LOCAL, tmp_path / "new" / "state")
        assert done.stdout == f"{count}\n", done.stderr


def test_a_local_worker_leaves_no_files_of_a_closed_context(tmp_path):
    with tt.local(state_dir=tmp_path) as ctx:
        ctx.kv.set("total", int(tt.asarray(np.ones(1 << 20)).sum()))
    assert not [*tmp_path.glob("*/contexts/*"), *tmp_path.glob("*/blocks/*")]
