"""`teletensor doctor`. tests/gpu runs it on GPUs."""

import numpy as np
import pytest

from teletensor._cli.doctor.families import DTYPES, difference
from teletensor._wire import dtypes
from tests.support.sshd import Sshd
from tests.support.workers import Daemon, run, unused_address, with_modules

# A worker whose NumPy has a fault in one function.
_SABOTAGE = """
import numpy
right = numpy.sort
numpy.sort = lambda *args, **kwargs: right(*args, **kwargs)[..., ::-1].copy()
"""


@pytest.mark.long
def test_it_checks_every_device_and_the_link(cluster):
    ended = run("doctor", ",".join(cluster))
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    for text, count in {"TensorFlow 2.": 2, "ok    sorting,": 3, "latency": 2, "/s up": 2}.items():
        assert ended.stdout.count(text) >= count
    assert "Every result is right" in ended.stdout


@pytest.mark.long
def test_a_wrong_result_is_shown_and_fails_the_command(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_SABOTAGE)
    with Daemon(env=with_modules(tmp_path)) as worker:
        ended = run("doctor", worker.address)
    assert ended.returncode == 1
    assert "WRONG sorting, in 12 dtypes: sort of int8 gives 3 in place of" in ended.stdout


@pytest.mark.long
@pytest.mark.linux
def test_it_starts_a_worker_over_ssh(tmp_path, monkeypatch):
    with Sshd(tmp_path) as sshd:
        monkeypatch.setenv("PATH", sshd.path)
        ended = run("doctor", "ssh://box")
        assert (ended.returncode, sshd.workers()) == (0, [])
    assert "worker at ssh://box" in ended.stdout


@pytest.mark.long
def test_no_worker_is_one_line():
    ended = run("doctor", unused_address())
    assert (ended.returncode, ended.stderr.count("\n")) == (1, 1)
    assert "connection refused" in ended.stderr


def test_it_covers_every_dtype_of_the_array_api():
    every = {
        x.name
        for x in vars(dtypes).values()
        if isinstance(x, dtypes.DType) and x._kind not in ("string", "opaque")
    }
    assert set(DTYPES) == every


@pytest.mark.parametrize(
    ("got", "wanted", "problem"),
    [
        ([1.0, 2.001], [1.0, 2.0], ""),
        ([1.0, 2.1], [1.0, 2.0], "gives 2.1 in place of 2.0"),
        ([np.nan], [0.0], "gives nan in place of 0.0"),
        ([1001], [1000], "gives 1001 in place of 1000"),
        ([[1]], [1], "has shape (1, 1), and should have (1,)"),
    ],
)
def test_what_counts_as_a_difference(got, wanted, problem):
    assert difference(got, wanted, 0.01) == problem
