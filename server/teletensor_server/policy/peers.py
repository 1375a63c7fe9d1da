"""Decides which addresses a client may make the worker dial."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple

from teletensor._wire.addresses import Address, parse_address

_Network = ipaddress.IPv4Network | ipaddress.IPv6Network


class PeerRule(NamedTuple):
    """One value of `--peers`: a network, a host's name or a socket's path, and maybe a port."""

    target: _Network | str | None  # None matches nothing.
    port: int | None = None  # None matches any.


def read_peer(text: str) -> PeerRule:
    """Parses one value of `--peers`."""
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
    """Returns what to dial for `address`, or None if there are rules and none allows it.

    A name that passes by what it resolves to is replaced by that, so it cannot change in between.
    """
    if not rules:
        return address
    targets = [rule.target for rule in rules if rule.target and rule.port in (None, address.port)]
    if address.is_unix:
        return address if address.host in targets else None
    if address.host.lower() in targets:
        return address
    networks: list[_Network] = []
    for target in targets:
        if isinstance(target, str):
            networks += map(ipaddress.ip_network, _resolve(target))
        else:
            networks.append(target)
    if not networks:
        return None
    for ip in _resolve(address.host):
        if any(ipaddress.ip_address(ip) in network for network in networks):
            return Address(ip, address.port)
    return None


def _resolve(host: str) -> list[str]:
    """Returns a host's IP addresses. A socket's path or an unknown name has none."""
    if host.startswith("/"):
        return []
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(ip) for *_, (ip, *_) in found]
