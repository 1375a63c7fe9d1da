"""Notices stock clients that have gone, and peers that have frozen."""

import time
from functools import partial
from typing import Any

import grpc

from teletensor._wire.errors import Error
from teletensor_server.engine.stock.splitting import task_of
from teletensor_server.frontends.stock.grpc_peers import Peer
from teletensor_server.frontends.stock.stock_context import StockContext

_ASK_SECONDS = 1.0
_ANSWER_SECONDS = 20.0
_REFUSALS = 2


class LivenessProbe:
    """Checks that one context's client is still there, and that its busy peers answer.

    A client renews its lease only every five minutes, and says nothing when it exits. But it has a
    stream open, as a rule, and it has a port. While either shows that it is there, its lease is
    renewed. Once a port that did answer is closed, it has gone.
    """

    def __init__(self, stock: StockContext) -> None:
        self._stock = stock
        self._asking: set[Peer] = set()
        self._due = 0.0
        self._answered = False
        self._refusals = 0

    @property
    def gone(self) -> bool:
        return self._answered and self._refusals >= _REFUSALS and not self._stock.streams

    def tick(self) -> None:
        """Renews the lease if a stream is open, and asks for statuses once a second."""
        stock, context, now = self._stock, self._stock.context, time.monotonic()
        context.connected = bool(stock.streams) or (self._answered and not self._refusals)
        if stock.streams:
            context.lease.last_heard = now
        if now < self._due:
            return
        self._due = now + _ASK_SECONDS
        peers = {each for each in list(stock.peers.values()) if each.busy}
        try:
            if stock.cluster.client is not None and not (self._answered and stock.streams):
                peers.add(stock.peer(task_of(stock.cluster.client.name)))
        except Error:
            pass  # We may not dial it, so it has only its stream and its lease.
        for peer in peers - self._asking:
            try:
                call = peer.status(_ANSWER_SECONDS)
            except ValueError:  # Its channel has just been closed.
                continue
            self._asking.add(peer)
            call.add_done_callback(partial(self._note, peer))

    def _note(self, peer: Peer, call: Any) -> None:
        """Takes in the result of a status call."""
        self._asking.discard(peer)
        client, code = self._stock.cluster.client, call.code()
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            peer.give_up()
        if client is None or peer.task != task_of(client.name):
            return
        if code != grpc.StatusCode.OK:
            if "Connection refused" in (call.details() or ""):
                self._refusals += 1
        elif any(each.incarnation == client.incarnation for each in call.result().devices):
            self._answered, self._refusals = True, 0
            self._stock.context.lease.renew()
        else:
            self._refusals += 1  # Another process has its port.
