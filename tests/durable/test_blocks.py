"""The files that hold tensors' bytes."""

import os

import numpy as np
import pytest

from teletensor_server.durable.disk import DamageError, Disk
from teletensor_server.durable.folder import BLOCKS

SIZES = [0, 1, 3968, 3969, 8064, 100_001, (16 << 20) + 3968, (17 << 20) + 5]
pytestmark = pytest.mark.parametrize("past_cache", [False, True])


@pytest.fixture
def disk(tmp_path):
    (tmp_path / BLOCKS).mkdir()
    return Disk(tmp_path, 0)


def memory_at(offset, size):
    """Returns memory that starts so far into a page."""
    whole = np.zeros(size + 4096, np.uint8)
    return whole[(offset - whole.ctypes.data) % 4096 :][:size]


@pytest.mark.parametrize("offset", [0, 1, 128])
@pytest.mark.parametrize("size", SIZES)
def test_bytes_come_back_whatever_their_size_and_address(disk, size, offset, past_cache):
    original, found = memory_at(offset, size), memory_at(offset, size)
    original[:] = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
    original.flags.writeable = False
    block = disk.write_block(original, past_cache=past_cache)
    block.read_into(found)
    for each in (found, block.mapped(), np.load(block.path)):
        assert np.array_equal(each, original)


@pytest.mark.parametrize("length", [0, 200, 4096, 50_000, 100_127])
def test_a_file_that_is_cut_short_is_damaged(disk, length, past_cache):
    block = disk.write_block(np.ones(100_000, np.uint8), past_cache=past_cache)
    os.truncate(block.path, length)
    with pytest.raises(DamageError, match="cut short"):
        block.read_into(np.empty(block.size, np.uint8))
