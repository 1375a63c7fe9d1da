import contextlib

import numpy as np
import pytest
from hypothesis import given, strategies as st

from teletensor._wire import chunks, codec, dtypes, worker_pb2 as pb
from teletensor._wire.errors import Error, InvalidArgumentError
from teletensor._wire.summary import MAX_BYTES, summarize

LARGE = np.arange(700 * 900, dtype=np.float32).reshape(700, 900)


def read_data(value, stream):
    assembly = chunks.Assembly(value)
    assembly.fill(stream, 0)
    return assembly.data


@pytest.mark.parametrize(
    "array", [LARGE, LARGE.T, LARGE[::-1, ::2], LARGE.astype(">f4"), LARGE.astype(np.int64)]
)
def test_chunks_are_valid_protobuf_and_read_back(array):
    written = list(map(chunks.serialize, chunks.write_value(pb.Header(), array, dtypes.float32)))
    assert len(written) > 2
    parsed = b"".join(pb.Chunk.FromString(chunk).data for chunk in written)
    assert parsed == array.astype("<f4").tobytes()
    stream = iter(written)
    assert bytes(read_data(chunks.read_header(stream).value, stream)) == parsed


@given(st.lists(st.binary(max_size=20), max_size=8))
def test_strings_round_trip(strings):
    array = np.array(strings, object)
    data = codec.encode(array, dtypes.string)
    assert len(data) == codec.wire_size(array, dtypes.string)
    assert codec.decode(data, dtypes.string, array.shape).tolist() == strings


@given(
    st.binary(max_size=40),
    st.integers(0, 36),
    st.lists(st.integers(-1, 3) | st.just(2**62), max_size=4),
)
def test_any_bytes_give_an_array_of_the_shape_or_our_error(data, code, shape):
    with contextlib.suppress(Error):
        assert codec.decode(data, dtypes.from_code(code), shape).shape == tuple(shape)


@pytest.mark.parametrize(
    ("pieces", "message"), [([b"1234"], "ended after 4 of its 8"), ([b"123456789"], "more than")]
)
def test_a_stream_of_the_wrong_length_is_refused(pieces, message):
    value = pb.Value(dtype=dtypes.uint8._code, shape=[8], bulk_size=8)
    stream = (pb.Chunk(data=piece).SerializeToString() for piece in pieces)
    with pytest.raises(InvalidArgumentError, match=message):
        read_data(value, stream)


@pytest.mark.parametrize("shape", [(10**9,), (1000,) * 3, (2,) * 30, (7,) * 9, (0, 10**6)])
@pytest.mark.parametrize(
    "element", [np.complex128(1 / 3 + 1j / 7), np.array(b"\xff" * 999, object)]
)
def test_a_summary_is_short_whatever_the_shape(shape, element):
    assert 0 < len(summarize(np.broadcast_to(element, shape))) <= MAX_BYTES + 20
