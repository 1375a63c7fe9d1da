"""What a worker says when there is NVIDIA hardware that it cannot use."""

import re
import subprocess

import pytest

from teletensor_server.daemon.nvidia import why_unused
from tests.support.workers import Daemon, run, status

pytestmark = [pytest.mark.gpu, pytest.mark.linux]

# It leaves a file, which a confined process could not write there.
_DRIVER = """
#include <stdio.h>
extern "C" int cuInit(unsigned) { if (FILE* made = fopen("%s", "w")) fclose(made); return 999; }
extern "C" int cuGetErrorName(int, const char** name) { *name = "CUDA_ERROR_UNKNOWN"; return 0; }
"""


def test_the_driver_starts_unconfined_and_a_worker_with_no_gpu_says_why(tmp_path):
    (tmp_path / "driver.cc").write_text(_DRIVER % (tmp_path / "device node"))
    command = ["c++", "-shared", "-fPIC", "driver.cc", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_CACHE_PATH": str(tmp_path / "cache")}
    with Daemon(env=env) as worker:
        problem = status(worker.address)["gpu_problem"]
        assert "NVIDIA GPU" in problem and "[server-gpu]" in problem
        assert problem in worker.output()
        assert "[server-gpu]" in run("status", worker.address).stdout
    assert (tmp_path / "device node").exists() and (tmp_path / "cache").is_dir()


@pytest.mark.parametrize(
    ("problem", "visible", "advice"),
    [
        ("its driver did not start (CUDA_ERROR_UNKNOWN)", None, "CUDA_ERROR_UNKNOWN.*nvidia-smi"),
        ("", "-1", "CUDA_VISIBLE_DEVICES is '-1'"),
        ("", None, "could not load CUDA's libraries.*--no-landlock"),
    ],
)
def test_the_reason_follows_from_the_facts(monkeypatch, problem, visible, advice):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert re.search(advice, why_unused(problem, is_cuda_build=True, is_confined=True))
