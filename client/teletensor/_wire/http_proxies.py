"""Whether the environment has gRPC dial through an HTTP proxy."""

import contextlib
import ipaddress
import os
from urllib.parse import urlsplit

from teletensor._wire.addresses import Address

_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")  # gRPC takes the first that is set.
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy")


def proxy_variable(address: Address) -> str | None:
    """Returns the name of the variable whose proxy gRPC uses for `address`, if there is one."""
    variable = next((name for name in _VARIABLES if name in os.environ), None)
    if address.is_loopback or variable is None or not os.environ[variable].startswith("http://"):
        return None
    exempt = next((os.environ[name] for name in _EXEMPTIONS if name in os.environ), "")
    entries = filter(None, (each.strip() for each in exempt.split(",")))
    return None if any(_covers(each, address.host) for each in entries) else variable


def proxy_phrase(address: Address) -> str:
    """Returns words to follow the reason that a call failed, if it went through a proxy."""
    if (variable := proxy_variable(address)) is None:
        return ""
    proxy = urlsplit(os.environ[variable]).netloc.rpartition("@")[2]  # Without any password.
    exemptions = next((name for name in _EXEMPTIONS if name in os.environ), "no_proxy")
    return (
        f"through the proxy {proxy} that the variable {variable} names. "
        f"To go around it, add {address.host} to {exemptions}"
    )


def _covers(entry: str, host: str) -> bool:
    """gRPC takes an entry for the end of a name, or for a network."""
    with contextlib.suppress(ValueError):
        if "/" in entry:
            return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return host.lower().endswith(entry.lower())
