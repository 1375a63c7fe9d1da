"""A client written from docs/protocol.md alone, which also sends what ours never would."""

import secrets
from queue import SimpleQueue

import grpc
import numpy as np

from teletensor._wire import worker_pb2 as pb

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
