import os
import platform

import pytest

from tests.support.workers import run_python

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")

# Each thread frees a block at the end of its arena. It prints the MiB kept around each trim.
THREADS = """
import threading, time, psutil
from teletensor_server.daemon.allocator import Allocator

def work():
    block = b"x" * (8 << 20)
    together.wait()

def kept():
    return psutil.Process().memory_info().rss - start >> 20

allocator, together = Allocator(), threading.Barrier(6)
while psutil.Process().num_threads() > 1:
    time.sleep(0.001)
allocator.trim()
start = psutil.Process().memory_info().rss
for _ in range(3):
    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    while psutil.Process().num_threads() > 1:  # A thread frees its cache after `join` returns.
        time.sleep(0.001)
    before = kept()
    allocator.trim()
    print(before, kept())
"""


def rounds(**variables):
    result = run_python(THREADS, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return [tuple(map(int, line.split())) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("tunables", ["", "glibc.malloc.hugetlb=1"])
def test_what_threads_free_is_kept_for_reuse_until_a_trim(tunables):
    for before, after in rounds(GLIBC_TUNABLES=tunables):
        assert before >= 40
        assert after < 4


@pytest.mark.parametrize(
    "variables",
    [{"MALLOC_MMAP_THRESHOLD_": "65536"}, {"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}],
)
def test_the_operators_own_settings_stand(variables):
    assert all(before < 4 for before, _ in rounds(**variables))
