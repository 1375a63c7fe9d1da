"""One worker, as one context sees it: a link, and the connections under it."""

from collections.abc import Callable

from teletensor._remote.link.link import Link, Listener
from teletensor._remote.link.waits import Waits
from teletensor._remote.transport.driver import Driver
from teletensor._remote.transport.grpc_bulk import Bulk
from teletensor._remote.transport.grpc_calls import Opened
from teletensor._remote.transport.grpc_link import GrpcTransport, is_on_this_machine
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import Address
from teletensor._wire.errors import Error
from teletensor._wire.grpc_stub import Stub, close_context, is_serving

# How long to try to free the context. A link that is down may only just have been cut.
_CLOSE_SECONDS, _CLOSE_SECONDS_IF_DOWN = 2.0, 0.3


class Worker:
    """Joins a link to its transport and its connection for large values, and starts it."""

    def __init__(
        self, opened: Opened, waits: Waits, listener: Listener, *, shared_memory: bool
    ) -> None:
        self.waits = waits
        self.credentials = opened.credentials
        self.closed = self.removed = False
        # Where we started the process ourselves: says how it ended, if it has.
        self.post_mortem: Callable[[], str | None] = lambda: None
        # Where a scheduler may move it: says where it is, if that is known.
        self.locate: Callable[[], Address | None] = lambda: None
        self._address = opened.address
        request = opened.request
        self.link = link = Link(
            request.address_space,
            request.address,
            request.key,
            opened.reply,
            waits.failures,
            listener,
            waits.filling,
            is_proxied=opened.is_proxied,
        )
        # Whether to take the shortcut.
        self.is_nearby: Callable[[], bool] = lambda: False
        if shared_memory and opened.address.ssh is None:
            self.is_nearby = lambda: is_on_this_machine(link.address, link.opened)
        self.transport = GrpcTransport(opened, link, self.is_nearby)
        self.bulk = Bulk(self.link, self._connect_for_bulk(), waits, self.is_nearby)
        self._driver = Driver(self.link, self.transport, request, self._after_break)
        self._driver.start()

    def ticket(self, secret: bytes) -> pb.Ticket:
        """What a peer needs to pull a value that this worker exports under `secret`."""
        opened, is_tunnelled = self.link.opened, self._address.ssh is not None
        return pb.Ticket(
            incarnation=opened.incarnation,
            context=opened.context,
            secret=secret,
            # A tunnel's end means nothing on another machine, so this client relays.
            address="" if is_tunnelled else opened.advertised_address or self.link.address,
            name=self._address.name,
        )

    def answers(self, timeout: float) -> bool:
        """Whether it is serving. This takes a new connection, which no old failure holds back."""
        stub = self._connect()
        try:
            return not self.link.is_ended and is_serving(stub, timeout)
        finally:
            stub.close()

    def close(self, error: Callable[[], Error]) -> None:
        """Frees all that the worker holds. Any later use raises `error()`."""
        link = self.link
        has_context, is_down = not (link.is_ended or link.is_lost), link.is_down
        self.closed = True
        link.end(error)
        if has_context:
            seconds = _CLOSE_SECONDS_IF_DOWN if is_down else _CLOSE_SECONDS
            close_context(self.transport.stub, link.key, seconds)
        self._driver.stop()
        self.bulk.close()

    def _connect(self) -> Stub:
        return Stub(self._address, self.credentials)

    def _connect_for_bulk(self) -> Stub:
        """Makes the stub for large values. It dials nothing for as long as the data port works."""
        data_port = self.transport.stub.data_port
        return Stub(self._address, self.credentials, bulk=True, data_port=data_port)

    def _after_break(self) -> None:
        """Finds out whether the worker has moved or died, and restarts its transfers."""
        if not self.link.is_ended and (address := self.locate()) and address != self._address:
            self._address, self.link.address = address, str(address)
            self.transport.redirect(self._connect())
            self.bulk.redirect(self._connect_for_bulk())
        if not self.link.is_ended and (cause := self.post_mortem()):
            self.link.end_as_lost(cause)
        self.bulk.interrupt()
