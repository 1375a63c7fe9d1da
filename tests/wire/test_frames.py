"""The data port's frame parser, on any bytes, cut anywhere and arriving in any pieces."""

import itertools

import pytest
from hypothesis import given, strategies as st

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.chunks import Unread
from teletensor._wire.frames import DATA, END, HEAD, MESSAGE, Frames
from teletensor._wire.protocol import MAX_MESSAGE_BYTES

# Sizes around those of a frame's head and of the parser's buffer.
SIZES = st.sampled_from([0, 1, 4, 5, 6, 100, 16_378, 16_379, 16_384, 16_385, 40_000])
PAYLOADS = st.builds(
    lambda size, seed: (seed * size)[:size], SIZES, st.binary(min_size=7, max_size=7)
)
CHUNKS = st.tuples(st.sampled_from([MESSAGE, DATA]), PAYLOADS)
STREAMS = st.lists(
    st.tuples(st.lists(CHUNKS, max_size=5), st.integers(0, 16)), min_size=1, max_size=3
)
STEPS = st.lists(st.sampled_from([1, 3, 5, 999, 16_384, 1 << 20]), min_size=1, max_size=4).map(
    lambda steps: [*steps, 5000]
)


def frames_of(data, steps=(1 << 20,), at_the_end=None):
    """A parser whose source gives `data` in pieces of these sizes, over and over."""
    rest, sizes = memoryview(data), itertools.cycle(steps)

    def source(view, fill):
        nonlocal rest
        assert len(view)
        if not rest and at_the_end:
            raise at_the_end
        count = min(len(view), len(rest), next(sizes))
        view[:count], rest = rest[:count], rest[count:]
        return count

    return Frames(source, lambda: None)


def encoded(streams):
    frames = []
    for chunks, code in streams:
        frames += [*chunks, (END, pb.Error(code=code).SerializeToString())]
    return b"".join(HEAD.pack(len(payload), kind) + payload for kind, payload in frames)


def read(chunk, most=None):
    if not isinstance(chunk, Unread):
        return MESSAGE, chunk
    view = memoryview(bytearray(len(chunk) + 9))[:most]
    return DATA, bytes(view[: chunk.read_into(view)])


@given(STREAMS, STEPS)
def test_streams_come_out_as_they_went_in(streams, steps):
    frames = frames_of(encoded(streams), steps)
    for chunks, code in streams:
        assert [read(each) for each in frames.stream()] == chunks
        assert frames.error.code == code
    assert not frames.has_buffered


@given(STREAMS, STEPS, SIZES)
def test_data_that_is_not_read_is_skipped(streams, steps, most):
    frames = frames_of(encoded(streams), steps)
    for chunks, _ in streams:
        expected = [(kind, data[:most] if kind == DATA else data) for kind, data in chunks]
        assert [read(each, most) for each in frames.stream()] == expected


@given(
    st.lists(CHUNKS, max_size=5), STEPS, st.data(), st.sampled_from([None, ConnectionResetError])
)
def test_a_cut_raises_after_giving_all_the_data_that_came(chunks, steps, data, error):
    whole = encoded([(chunks, 3)])
    cut = data.draw(st.integers(0, len(whole) - 1))
    found = []
    with pytest.raises(ConnectionError):
        for chunk in frames_of(whole[:cut], steps, error).stream():
            found.append(read(chunk))
    expected, position = [], 0
    for kind, payload in chunks:
        came = cut - position - HEAD.size
        if came >= (0 if kind == DATA else len(payload)):
            expected.append((kind, payload[:came]))
        position += HEAD.size + len(payload)
    assert found == expected


HEADS = st.builds(HEAD.pack, st.integers(0, 20) | st.integers(0, 2**32 - 1), st.integers(0, 4))


@given(st.lists(HEADS | st.binary(max_size=20)).map(b"".join), STEPS)
def test_garbage_ends_in_a_connection_error_and_gives_no_more_than_it_holds(garbage, steps):
    frames, given_out = frames_of(garbage, steps), 0
    with pytest.raises(ConnectionError):
        for _ in range(len(garbage) + 1):
            for chunk in frames.stream():
                given_out += HEAD.size + len(read(chunk, 1000)[1] if len(chunk) < 1000 else b"")
    assert given_out <= len(garbage)


@pytest.mark.parametrize("head", [HEAD.pack(MAX_MESSAGE_BYTES + 1, MESSAGE), HEAD.pack(1, 1)])
def test_a_bad_head_is_refused_before_anything_more_is_read(head):
    with pytest.raises(ConnectionError, match="not allowed"):
        next(frames_of(head, at_the_end=AssertionError).stream())
