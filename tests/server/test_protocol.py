"""A client written from docs/protocol.md alone, which also sends what ours never would."""

import secrets
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from hypothesis import given, strategies as st

from teletensor._wire import worker_pb2 as pb
from tests.support.workers import status

FLOAT = 1
NEG = pb.Signature(id=1, op="Neg", attrs=[pb.Attr(name="T", types=[FLOAT])], inputs=1, outputs=1)
SELECT = [-pb.SELECT, 100, 0, 0]
TWO = pb.Value(dtype=FLOAT, shape=[1], data=np.float32(2).tobytes())


class Client:
    def __init__(self, address):
        self.channel = grpc.insecure_channel(address)
        key = secrets.token_bytes(16)
        opened = self.call(
            "Open", pb.OpenRequest(min_version=1, max_version=1, key=key), pb.OpenReply
        )
        self.key = pb.ContextKey(incarnation=opened.incarnation, key=key)
        self.sent = self.epoch = 0
        self.queues = []
        self.attach()

    def call(self, method, request, reply, kind="unary_unary"):
        stub = getattr(self.channel, kind)(
            f"/teletensor.v1.Worker/{method}",
            lambda each: each.SerializeToString(),
            reply.FromString,
        )
        return stub(request, timeout=60)

    def attach(self):
        self.epoch += 1
        self.queues.append(SimpleQueue())
        self.queues[-1].put(pb.Batch(attach=pb.Attach(context=self.key, epoch=self.epoch)))
        self.replies = self.call("Link", iter(self.queues[-1].get, None), pb.Reply, "stream_stream")

    def send(self, **fields):
        self.sent += 1
        batch = pb.Batch(number=self.sent, **fields)
        self.queues[-1].put(batch)
        return batch

    def fetch(self, handle):
        """The value, or the error that ended the context."""
        request = 10**6 + self.sent
        self.send(code=[-pb.FETCH, request, handle])
        for reply in self.replies:
            if reply.HasField("lost"):
                return pb.Value(error=reply.lost)
            for answer in reply.answers:
                if answer.request == request:
                    return answer.value

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.call("Close", self.key, pb.CloseReply)
        for queue in self.queues:
            queue.put(None)
        self.channel.close()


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
    assert "1 to 1" in message
