"""Installs into fresh environments, as a user would."""

import subprocess
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture
def run(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)

    def run(program, *arguments, check=True):
        command = [tmp_path / "env" / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0 or not check, result.stderr
        return result

    return run


def test_the_wheel_is_thin_until_the_extra_is_added(run, tmp_path):
    run("pip", "wheel", "--no-deps", ROOT)
    wheel = next(tmp_path.glob("teletensor-*.whl"))
    run("pip", "install", wheel)
    assert "tensorflow" not in run("pip", "list").stdout
    local = run("python", "-c", "import teletensor as tt; tt.local()", check=False)
    assert "teletensor[server]" in local.stderr
    # With the oldest protobuf that TensorFlow allows.
    run("pip", "install", f"{wheel}[server]", "protobuf==6.31.1")
    assert "Both workers have stopped" in run("teletensor", "demo").stdout


def test_installing_from_git(run):
    # Older pips refuse a URL with no host.
    run("pip", "install", f"teletensor[server] @ git+file://localhost{ROOT}")
    assert "Both workers have stopped" in run("teletensor", "demo").stdout
