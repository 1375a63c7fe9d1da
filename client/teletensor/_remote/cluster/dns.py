"""The workers behind one DNS name."""

import ipaddress
import re
import socket

from teletensor._wire.addresses import Address
from teletensor._wire.errors import WorkerUnreachableError


def addresses_behind(service: Address) -> list[Address]:
    """The workers behind a name, ordered by their own names if they have any, or else by IP."""
    try:
        found = socket.getaddrinfo(service.host, service.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise WorkerUnreachableError(
            f"cannot find the workers behind {service.host}: {reason}", f"dns:{service}"
        ) from None
    ips = {ipaddress.ip_address(each[4][0]) for each in found}
    version = min(ip.version for ip in ips)  # A host with both kinds of address is one worker.
    hosts = [str(ip) for ip in sorted((ip for ip in ips if ip.version == version), key=int)]
    # A pod that is replaced keeps its name and changes its IP address.
    names = []
    for host in hosts:
        if (name := _own_name(host, service.host)) is None or name in names:
            break
        names.append(name)
    else:
        hosts = sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))
    return [Address(host, service.port, service.host) for host in hosts]


def _own_name(ip: str, service: str) -> str | None:
    """A name such as `worker-0.SERVICE...` that resolves to `ip`."""
    try:
        name = socket.gethostbyaddr(ip)[0]
        if name.lower().split(".")[1:2] != service.lower().split(".")[:1]:
            return None
        return name if ip in {each[4][0] for each in socket.getaddrinfo(name, None)} else None
    except OSError:
        return None
