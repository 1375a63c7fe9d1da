"""How one worker is to reach others: the tickets that it is given, and who is relayed instead."""

import secrets
import threading
import time
from typing import Any, NamedTuple

from teletensor._core.callers import warn
from teletensor._remote.link.items import Route
from teletensor._remote.link.link import Link
from teletensor._remote.tensors.worker import Worker
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import HAS_ROUTES

_RELAY_SECONDS = 300.0  # Then the direct path is tried again.
_MAX_GROUPS = 4096


class Group(NamedTuple):
    """Workers that offer values to others."""

    workers: tuple[Worker, ...]
    links: tuple[Link, ...]
    route: Route
    has_routes: bool  # They and their receivers all speak a version that has routes.
    basis: list[Any]  # What the rest follows from, and so goes stale with.


class Routes:
    """Makes a context's routes, and keeps them for as long as their workers stay the same."""

    def __init__(self) -> None:
        self._groups: dict[tuple[tuple[Worker, ...], tuple[Worker, ...]], Group] = {}
        self._relayed: dict[tuple[Worker, Worker], float] = {}  # Until when, by source and target.
        self._lock = threading.Lock()

    def group(self, sources: tuple[Worker, ...], targets: tuple[Worker, ...]) -> Group:
        """Returns the group in which `sources` offer values to `targets`."""
        basis: list[Any] = []
        for worker in sources if targets is sources else (*sources, *targets):
            basis += worker.link.opened, worker.link.status, worker.link.address
        group = self._groups.get((sources, targets))
        if group is None or group.basis != basis:
            if len(self._groups) >= _MAX_GROUPS:
                self._groups.clear()
            group = self._groups[sources, targets] = _new_group(sources, targets, basis)
        return group

    def route_for(self, group: Group, target: Worker) -> Route:
        """Returns the group's route, with no address for a source that `target` cannot reach."""
        if not self._relayed:
            return group.route
        now = time.monotonic()
        is_relayed = [now < self._relayed.get((each, target), 0) for each in group.workers]
        if not any(is_relayed):
            return group.route
        tickets = [pb.Ticket.FromString(each.SerializeToString()) for each in group.route.sources]
        for ticket, relayed in zip(tickets, is_relayed, strict=True):
            if relayed:
                ticket.address = ""
        return Route(tickets)

    def note_relay(self, source: Worker, target: Worker, address: str, reason: str) -> None:
        """Has copies between the two relayed for a while, and warns the first time."""
        with self._lock:
            known = (source, target) in self._relayed
            self._relayed[source, target] = time.monotonic() + _RELAY_SECONDS
        if known:
            return
        advice = "start the source with --advertise and an address that its peers can reach"
        if "--peers" in reason:
            advice = "add that address to the --peers of the worker that receives"
        warn(
            f"worker {target.link.name} cannot reach {source.link.name} at {address} ({reason}), "
            f"so this client relays their copies, which is slower; {advice}"
        )


def _new_group(sources: tuple[Worker, ...], targets: tuple[Worker, ...], basis: list[Any]) -> Group:
    secret, tickets = secrets.token_bytes(16), []
    are_nearby = all(each.is_nearby() for each in targets)
    for source in sources:
        tickets.append(ticket := source.ticket(secret))
        if source.link.is_lost:
            ticket.address = ""
        ticket.nearby = are_nearby and ticket.address == source.link.address and source.is_nearby()
    has_routes = all(each.link.opened.version >= HAS_ROUTES for each in (*sources, *targets))
    return Group(sources, tuple(each.link for each in sources), Route(tickets), has_routes, basis)
