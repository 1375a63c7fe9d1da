"""The connections that this worker keeps to others."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Certificates, Credentials
from teletensor._wire.errors import PermissionDeniedError
from teletensor._wire.grpc_stub import Stub
from teletensor_server.peers.grpc_feed import Feed
from teletensor_server.peers.grpc_pulls import Peer
from teletensor_server.policy.peers import PeerRule, permitted
from teletensor_server.state.context import Context

_MAX_PEERS = 256


class Peers:
    """Keeps a `Peer` and a feed for each worker. Contexts with the same credentials share them."""

    def __init__(self, rules: Sequence[PeerRule], tls: Certificates | None) -> None:
        self._rules = rules
        self._tls = tls
        self._feeds: OrderedDict[tuple[str, str, int, Credentials], Feed] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, ticket: pb.Ticket, context: Context) -> Feed:
        """Returns the feed from the ticket's worker. Nothing is dialled until it is used."""
        # The client chooses the address, so it is shown the client's token and never one of ours.
        tls = self._tls and replace(self._tls, ca=context.identity.peer_ca or None)
        credentials = Credentials(context.token, tls)
        # By incarnation too: a new worker at an old address must not inherit a reconnect delay.
        key = (ticket.address, ticket.name, ticket.incarnation, credentials)
        with self._lock:
            feed = self._feeds.pop(key, None)
            if feed is None:
                dial = partial(self._dial, ticket.address, ticket.name, credentials)
                feed = Feed(Peer(dial), context.activity)
            self._feeds[key] = feed
            if len(self._feeds) > _MAX_PEERS:
                self._feeds.popitem(last=False)  # It closes when its last user lets go of it.
            return feed

    def _dial(self, text: str, name: str, credentials: Credentials) -> Stub:
        """Makes the stub for an address. Raises if `--peers` forbids that."""
        address = parse_address(text)
        permit = partial(permitted, rules=self._rules)
        if (target := permit(address)) is None:
            raise PermissionDeniedError("that is not among its --peers")
        # If the rules resolved its host, the certificate is still for the host's name.
        target = target._replace(name=name or (address.host if target != address else ""))
        return Stub(target, credentials, bulk=True, permit=permit)
