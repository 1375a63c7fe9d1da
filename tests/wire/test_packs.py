import gc

import numpy as np
import psutil
import pytest
from hypothesis import given, strategies as st

from teletensor._wire import chunks, dtypes, packs, worker_pb2 as pb
from teletensor.errors import InvalidArgumentError

KINDS = [dtypes.bool, dtypes.int8, dtypes.bfloat16, dtypes.float32, dtypes.complex128]
SIZES = [0, 1, 63, 64, 65, 5000, 70_001, 600_000]


def members_of(arrays):
    return [packs.Member(dtype, array.shape) for array, dtype in arrays]


@given(st.lists(st.tuples(st.sampled_from(KINDS), st.sampled_from(SIZES)), max_size=5), st.data())
def test_a_pack_may_be_cut_at_any_byte(described, data):
    rng = np.random.default_rng(0)
    arrays = [
        (rng.integers(0, 9, (2, size // dtype.itemsize)).T, dtype) for dtype, size in described
    ]
    arrays.append((np.array(7), dtypes.int64))
    pack = packs.Pack(members_of(arrays))
    for last in (False, False, True):
        start = pack.received
        stream = packs.write_pack(pb.Header(offset=start), arrays)
        pack.check(chunks.read_header(stream).value)
        sent = b"".join(piece for chunk in stream for piece in chunks.pieces_of(chunk))
        assert len(sent) == pack.value.bulk_size - start
        if last:
            pack.fill(iter([memoryview(sent)]), start)
        elif sent:
            with pytest.raises(InvalidArgumentError, match="ended after"):
                pack.fill(
                    iter([memoryview(sent)[: data.draw(st.integers(0, len(sent) - 1))]]), start
                )
    for found, (array, dtype) in zip(pack.unpack(), arrays, strict=True):
        np.testing.assert_array_equal(found, array.astype(dtype.dtype), strict=True)
        assert found.flags.writeable


@pytest.mark.linux
def test_keeping_one_member_keeps_its_values_and_not_the_others_memory():
    arrays = [(np.broadcast_to(np.int32(n), 70_001), dtypes.int32) for n in range(1, 401)]
    gc.collect()
    before = psutil.Process().memory_info().rss
    pack, stream = packs.Pack(members_of(arrays)), packs.write_pack(pb.Header(), arrays)
    next(stream)
    pack.fill(map(chunks.serialize, stream), 0)
    kept = [each[::2] for each in pack.unpack()[::100]]
    del pack
    assert [set(each.tolist()) for each in kept] == [{1}, {101}, {201}, {301}]
    assert psutil.Process().memory_info().rss - before < 20 << 20  # Of 107 MiB.


@pytest.mark.parametrize(
    "members",
    [
        [],
        [(dtypes.string, (3,))],
        [(dtypes.int8, (-1,))],
        [(dtypes.int8, (1 << 62, 4))],
        [(dtypes.int8, (1,))] * 20_000,
    ],
)
def test_members_that_cannot_be(members):
    with pytest.raises(InvalidArgumentError):
        packs.Pack([packs.Member(*each) for each in members])
