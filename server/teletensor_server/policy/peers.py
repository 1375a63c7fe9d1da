"""Which addresses a client may make the worker dial."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple

from teletensor._wire.addresses import Address, parse_address

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class PeerRule(NamedTuple):
    target: _Network | str | None  # None matches nothing.
    port: int | None = None  # None matches any.


def read_peer(text: str) -> PeerRule:
    if text.lower() == "none":
        return PeerRule(None)
    try:
        return PeerRule(ipaddress.ip_network(text, strict=False))
    except ValueError:
        address = parse_address(text)
    if address.is_unix:
        return PeerRule(address.host)
    port = address.port if text.rstrip("/").endswith(f":{address.port}") else None
    try:
        return PeerRule(ipaddress.ip_network(address.host), port)
    except ValueError:
        return PeerRule(address.host.lower(), port)


def permitted(address: Address, rules: Sequence[PeerRule]) -> Address | None:
    """What to dial for `address`, if anything.

    A name that passes by what it resolves to is replaced by that, so it cannot change in between.
    """
    if not rules:
        return address
    targets = [rule.target for rule in rules if rule.target and rule.port in (None, address.port)]
    if address.is_unix:
        return address if address.host in targets else None
    if address.host.lower() in targets:
        return address
    networks = [
        network
        for target in targets
        for network in (
            map(ipaddress.ip_network, _resolve(target)) if isinstance(target, str) else [target]
        )
    ]
    for ip in _resolve(address.host) if networks else ():
        if any(ipaddress.ip_address(ip) in network for network in networks):
            return Address(ip, address.port)
    return None


def _resolve(host: str) -> list[str]:
    try:
        found = (
            [] if host.startswith("/") else socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        )
    except (OSError, UnicodeError):
        return []
    return [str(each[4][0]) for each in found]
