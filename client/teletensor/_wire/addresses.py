"""Network addresses, as people type them."""

import ipaddress
import re
from typing import NamedTuple

from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.protocol import DEFAULT_PORT

_ADDRESS = re.compile(
    r"(?:grpc://)?(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>\w[\w.-]*))(?::(?P<port>\d{1,5}))?/?",
    re.ASCII,
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def parse_address(text: str, *, listening: bool = False) -> Address:
    """Reads `HOST:PORT`. Only a listener may have port 0."""
    match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
    # Resolvers read a bare number as an IP address, but it is a port without its host.
    if match is None or (match["host"] or "").isdigit():
        raise InvalidArgumentError(
            f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT}"
        )
    port = int(match["port"] or DEFAULT_PORT)
    if not (0 if listening else 1) <= port <= 65535:
        raise InvalidArgumentError(f"the port in {text!r} must be between 1 and 65535")
    return Address(match["ipv6"] or match["host"], port)
