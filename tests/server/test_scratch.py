import subprocess
import sys
import tempfile
from pathlib import Path

from teletensor_server.daemon.scratch import scratch_folder

HOLDER = """
import sys
from teletensor_server.daemon.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "weights").write_text("a client's")
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_a_folder_is_removed_once_its_worker_has_been_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    (other := tmp_path / "other").mkdir()
    (link := tmp_path / "teletensor-worker-link").symlink_to(other)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        theirs = Path(holder.stdout.readline().strip())
        with scratch_folder():
            assert (theirs / "weights").exists()
        holder.kill()
    with scratch_folder() as ours:
        assert set(tmp_path.iterdir()) == {ours, other, link}
    assert not ours.exists()
