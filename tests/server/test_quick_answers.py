"""The link's reader answers small fetches itself, and must never be held up by that."""

import socket
import time

import numpy as np
import pytest

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.shortcut import SECRET_BYTES, Pipe, machine
from tests.support.raw_client import NEG, SELECT, TWO, Client
from tests.support.workers import eventually, live

DOUBLE = 2
MOD = pb.Signature(
    id=2, op="FloorMod", attrs=[pb.Attr(name="T", types=[DOUBLE])], inputs=2, outputs=1
)


def test_small_inputs_with_a_large_result_are_left_to_the_executor(cluster):
    column, row = (  # Remainders like these take microseconds each.
        pb.Value(dtype=DOUBLE, shape=shape, data=np.full(shape, value).tobytes())
        for shape, value in (((1024, 1), 1e308), ((1, 1024), 3.3e-308))
    )
    with Client(cluster[0]) as client:
        puts = [word for n in range(3) for word in (-pb.PUT, n + 1, n)]
        client.send(signatures=[NEG, MOD], values=[column, row, TWO], code=[*SELECT, *puts])
        client.send(code=[*SELECT, NEG.id, 0, 4, 3])
        assert client.fetch(4).data == np.float32(-2).tobytes()
        client.send(code=[*SELECT, MOD.id, 0, 5, 1, 2, -pb.DESCRIBE, 1, 5])
        client.send(code=[-pb.DESCRIBE, 2, 4])
        answered = (answer.request for reply in client.replies for answer in reply.answers)
        assert [next(answered), next(answered)] == [2, 1]


@pytest.mark.skipif(not machine(), reason="this system has no shortcut")
def test_a_client_may_read_its_answers_late(cluster):
    with Client(cluster[0]) as client, socket.socket(socket.AF_UNIX) as connection:
        next(client.replies)
        request = pb.ShortcutRequest(link=True)
        call = client.call("Shortcut", request, pb.ShortcutReply, "unary_stream")
        offer = next(call)
        connection.connect(offer.socket)
        connection.sendall(offer.secret[:SECRET_BYTES])
        connection.recv(SECRET_BYTES)
        pipe = Pipe(connection, None)
        connection.settimeout(20)

        def send(**fields):
            pipe.send(pb.Batch(**fields).SerializeToString())

        send(attach=pb.Attach(context=client.key, epoch=2))
        send(number=1, values=[TWO], code=[*SELECT, -pb.PUT, 1, 0])
        eventually(lambda: live(cluster[:1]) == [1])
        for number in range(2, 1000):
            send(number=number, code=[-pb.FETCH, number, 1])
            time.sleep(0.0002)  # So that each has a reply of its own.
        send(number=1000, frees=[1])
        eventually(lambda: live(cluster[:1]) == [0])
        call.cancel()
