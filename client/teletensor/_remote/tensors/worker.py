"""One worker, as one context sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from teletensor._remote.link.encoder import Instruction
from teletensor._remote.link.link import Link, Listener
from teletensor._remote.link.waits import Waits
from teletensor._remote.transport.grpc_bulk import Bulk
from teletensor._remote.transport.grpc_link import Stream
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.credentials import Credentials
from teletensor._wire.errors import Error
from teletensor._wire.grpc_stub import Stub, close_context, is_serving


@dataclass(frozen=True)
class Opened:
    """A context that a worker has just made."""

    address_space: str
    address: Address
    stub: Stub
    credentials: Credentials
    request: pb.OpenRequest
    reply: pb.OpenReply
    shared_memory: bool


class Worker:
    def __init__(self, opened: Opened, waits: Waits, listener: Listener) -> None:
        self.waits = waits
        self.closed = self.removed = False
        # Where we started the process ourselves: says how it ended, if it has.
        self.post_mortem: Callable[[], str | None] = lambda: None
        # Where a scheduler may move it: says where it is, if that is known.
        self.locate: Callable[[], Address | None] = lambda: None
        self._address = opened.address
        self.link = Link(
            opened.address_space, str(opened.address), opened.request.key, opened.reply
        )
        self.link.listener, self.link.filling = listener, waits.filling
        self.link.shared_memory = opened.shared_memory
        self.link.bytes_received = opened.reply.ByteSize()
        self.bulk = Bulk(self.link, Stub(opened.address, opened.credentials, bulk=True), waits)
        self.credentials = opened.credentials
        self._stub = opened.stub
        self._stream = Stream(self.link, opened.stub, opened.request, self._stream_broke)
        self._request = opened.request
        if profiles := next((link.profiles for link in waits.links), None):
            self.link.profiles = profiles
            self.link.post(Instruction(pb.PROFILE, (1,)))
        self._stream.start()

    def ticket(self, secret: bytes) -> pb.Ticket:
        opened = self.link.opened
        return pb.Ticket(
            incarnation=opened.incarnation,
            context=opened.context,
            secret=secret,
            address=opened.advertised_address or self.link.address,
            name=self._address.name,
        )

    def _stream_broke(self) -> None:
        if self.link.ended is None and (address := self.locate()) and address != self._address:
            self._move(address)
        if self.link.ended is None and (cause := self.post_mortem()):
            self.link.lose_for_good(cause)
        self.bulk.interrupt()

    def rename(self, name: str) -> None:
        self.link.name = self._request.address_space = name

    def answers(self, timeout: float) -> bool:
        """On a connection of its own, which no earlier failure holds back."""
        stub = Stub(self._address, self.credentials)
        try:
            return self.link.ended is None and is_serving(stub, timeout)
        finally:
            stub.close()

    def _move(self, address: Address) -> None:
        self._address, self.link.address = address, str(address)
        self._stub = Stub(address, self.credentials)
        self._stream.redirect(self._stub)
        self.bulk.redirect(Stub(address, self.credentials, bulk=True))

    def close(self, error: Callable[[], Error]) -> None:
        """Frees all that the worker holds. Any later use raises `error()`."""
        held, down = self.link.ended is None and not self.link.lost, self.link.down
        self.closed = True
        self.link.end(error)
        if held:  # A link that is down may only just have been cut.
            close_context(self._stub, self.link.key, 0.3 if down else 2)
        self._stream.stop()
        self.bulk.close()
