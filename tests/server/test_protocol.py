import contextlib
import threading
import time

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, strategies as st

from teletensor._wire import worker_pb2 as pb
from tests.support.raw_client import FLOAT, NEG, SELECT, TWO, Client
from tests.support.workers import eventually, status


@pytest.fixture
def client(cluster):
    with Client(cluster[0]) as client:
        yield client


def assert_serves(client):
    client.send(signatures=[NEG], values=[TWO], code=[*SELECT, -pb.PUT, 50, 0, 1, 0, 51, 50])
    assert np.frombuffer(client.fetch(51).data, "<f4").tolist() == [-2]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"code": [1, 0, 2, 999]}, "unknown handle 999"),
        ({"code": []}, "unknown handle 2"),
        (
            {"code": [-pb.PUT, 2, 0], "values": [pb.Value(dtype=FLOAT, shape=[3], data=b"1234")]},
            "takes 12 bytes, but 4 were sent",
        ),
        ({"code": [-pb.PUT, 2, 0], "values": [pb.Value(dtype=77)]}, "unknown dtype"),
        ({"code": [-pb.PUT, 2, 0], "values": [pb.Value(dtype=20)]}, "resource"),
        (
            {"code": [1, 0, 2], "signatures": [pb.Signature(id=1, op="Nope", outputs=1)]},
            "no op 'Nope'",
        ),
        (
            {
                "code": [1, 0, 2],
                "signatures": [pb.Signature(id=1, op="Neg", attrs=NEG.attrs, outputs=1)],
            },
            "takes 1 inputs",
        ),
    ],
)
def test_a_bad_instruction_is_an_error_and_the_context_serves_on(client, batch, message):
    client.send(**{"signatures": [NEG]} | batch | {"code": SELECT + batch["code"]})
    assert message in client.fetch(2).error.message
    assert_serves(client)


@pytest.mark.parametrize("sizes", [[4], [8, 8], [12, 1]])
def test_an_upload_whose_bytes_do_not_match_its_shape(client, sizes):
    value = pb.Value(dtype=FLOAT, shape=[3], bulk_size=12)
    chunks = [pb.Chunk(header=pb.Header(context=client.key, handle=2, value=value))]
    chunks += [pb.Chunk(data=bytes(size)) for size in sizes]
    reply = client.call("Upload", iter(chunks), pb.UploadReply, "stream_unary")
    assert reply.error.code == grpc.StatusCode.INVALID_ARGUMENT.value[0]
    assert_serves(client)


@pytest.mark.long
@given(st.lists(st.integers(-13, 4) | st.sampled_from([2**63 - 1, -(2**63)]), max_size=12))
def test_any_code_is_answered_and_harms_no_other_context(cluster, code):
    with Client(cluster[0]) as client:
        client.send(signatures=[NEG], values=[TWO], code=SELECT + code)
        error = client.fetch(77).error.message
        assert "unknown handle 77" in error or "could not read a batch" in error
    assert status(cluster[0])["contexts"] == 0


def test_a_repeated_batch_is_ignored_and_replies_come_again(client):
    first = client.send(values=[TWO], code=[*SELECT, -pb.PUT, 1, 0])
    assert client.fetch(1).data == TWO.data
    client.send(frees=[1])
    assert client.fetch(1).HasField("error")
    client.attach()
    client.queues[-1].put(first)
    again = next(reply for reply in client.replies if reply.number)
    assert (again.number, again.answers[0].value.data) == (1, TWO.data)
    assert "unknown handle" in client.fetch(1).error.message


def test_another_incarnation_is_refused(client):
    client.key.incarnation ^= 1
    client.attach()
    assert "restarted" in next(client.replies).lost.message


def test_versions_that_do_not_overlap_are_both_named(client):
    request = pb.OpenRequest(min_version=7, max_version=9, key=bytes(16))
    message = client.call("Open", request, pb.OpenReply).error.message
    assert "7 to 9" in message
    assert "1 to 4" in message


_WORDS = st.integers(0, 4) | st.sampled_from([2**31, 2**63 - 1])
_VALUES = st.builds(
    pb.Value,
    dtype=st.sampled_from([0, 1, 7, 9, 10, 20, 21, 101]),
    shape=st.lists(st.integers(-1, 3) | st.just(2**62), max_size=3),
    data=st.binary(max_size=24),
    bulk_size=_WORDS,
)
_ATTRS = st.builds(
    pb.Attr,
    name=st.sampled_from(["T", "N", "dtype", "value", "f", "Tin", "Tout", "axis"]),
    types=st.lists(st.sampled_from([0, 1, 20, 21]), max_size=2),
    ints=st.lists(st.integers(-1, 2**40), max_size=1),
    tensors=st.lists(st.builds(pb.TensorAttr, proto=st.binary(max_size=12)), max_size=1),
    funcs=st.lists(st.builds(pb.Graph, results=st.lists(st.integers(-2, 2))), max_size=1),
)
_SIGNATURES = st.builds(
    pb.Signature,
    id=st.integers(0, 2),
    op=st.sampled_from(["Neg", "Const", "Pack", "StatefulPartitionedCall", ""]),
    attrs=st.lists(_ATTRS, max_size=4),
    inputs=st.integers(0, 2),
    outputs=st.integers(0, 2),
)


@pytest.mark.long
@given(
    st.lists(_SIGNATURES, max_size=3),
    st.lists(_VALUES, min_size=1, max_size=2),
    st.lists(st.integers(-2, 2), max_size=8),
    st.binary(max_size=8),
)
def test_any_batch_gives_a_value_or_an_error(cluster, signatures, values, code, tail):
    with Client(cluster[0]) as client:
        batch = pb.Batch(signatures=signatures, values=values, code=[*SELECT, -pb.PUT, 1, 0, *code])
        with contextlib.suppress(DecodeError):
            batch.MergeFromString(tail)
        client.send(**{field.name: each for field, each in batch.ListFields() if field.number > 3})
        answer = client.fetch(1)
        assert answer.dtype or answer.error.code not in (0, grpc.StatusCode.INTERNAL.value[0])
    assert status(cluster[0])["restarts"] == 0


def test_a_client_that_ignores_its_credit_is_ended(client, cluster):
    ticket = pb.Ticket(secret=bytes(16))  # Nobody relays it, so the ops wait.
    client.send(signatures=[NEG], tickets=[ticket], code=[-pb.IMPORT, 1, 0])
    client.send(code=SELECT + [word for id in range(200, 70_000) for word in (1, 0, id, 1)])
    assert "ops queued on one executor, over the limit of 65536" in client.fetch(1).error.message


def test_replies_stop_until_they_are_acknowledged(client):
    large = pb.Value(dtype=FLOAT, shape=[1 << 18], data=bytes(1 << 20))
    fetches = [word for request in range(1, 101) for word in (-pb.FETCH, request, 1)]
    client.send(values=[large], code=[*SELECT, -pb.PUT, 1, 0, *fetches])
    answers, last = [], []

    def read():
        for reply in client.replies:
            answers.extend(answer.request for answer in reply.answers)
            last.append(reply.number)
            if len(answers) == 100:
                return

    threading.Thread(target=read, daemon=True).start()
    eventually(lambda: len(answers) >= 32)
    time.sleep(0.5)
    assert len(answers) < 40
    eventually(lambda: client.queues[-1].put(pb.Batch(ack=max(last))) or len(answers) == 100)


def test_ids_reach_only_the_contexts_own_handles(client, cluster):
    assert_serves(client)
    with Client(cluster[0]) as other:
        other.send(frees=[50, 51], code=[-pb.CANCEL, 100])
        assert "unknown handle" in other.fetch(51).error.message
    assert client.fetch(50).data == TWO.data
