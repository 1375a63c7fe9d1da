"""One worker, as one context sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from teletensor._remote.grpc_bulk import Bulk
from teletensor._remote.grpc_link import Stream
from teletensor._remote.link import Link, Listener
from teletensor._remote.waits import Waits
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.errors import Error
from teletensor._wire.grpc_stub import Stub, close_context


@dataclass(frozen=True)
class Opened:
    """A context that a worker has just made."""

    address_space: str
    address: Address
    stub: Stub
    key: bytes
    reply: pb.OpenReply


class Worker:
    def __init__(self, opened: Opened, waits: Waits, listener: Listener) -> None:
        self.waits = waits
        self.closed = False
        # Where we started the process ourselves: says how it ended, if it has.
        self.post_mortem: Callable[[], str | None] = lambda: None
        self.link = Link(opened.address_space, str(opened.address), opened.key, opened.reply)
        self.link.listener = listener
        self.link.bytes_received = opened.reply.ByteSize()
        self.bulk = Bulk(self.link, Stub(opened.address, bulk=True), waits)
        self._context_number = opened.reply.context
        self._peer_address = opened.reply.advertised_address or self.link.address
        self._stub = opened.stub
        self._stream = Stream(self.link, opened.stub, self._stream_broke)
        waits.links.append(self.link)
        self._stream.start()

    def ticket(self, secret: bytes) -> pb.Ticket:
        return pb.Ticket(
            incarnation=self.link.key.incarnation,
            context=self._context_number,
            secret=secret,
            address=self._peer_address,
        )

    def _stream_broke(self) -> None:
        if self.link.ended is None and (cause := self.post_mortem()):
            self.link.lose(cause)
        self.bulk.interrupt()

    def close(self, error: Callable[[], Error]) -> None:
        """Frees all that the worker holds. Any later use raises `error()`."""
        reachable = self.link.ended is None and self.link.down is None
        self.closed = True
        self.link.end(error)
        if reachable:
            close_context(self._stub, self.link.key)
        self._stream.stop()
        self.bulk.close()
