"""Parses network addresses, as people type them."""

import ipaddress
import os
import re
import sys
from typing import NamedTuple

from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError
from teletensor._wire.protocol import DEFAULT_PORT

_ADDRESS = re.compile(
    r"(?:grpc://|tcp://)?(?:\[(?P<ipv6>[0-9A-F:.]+(?:%\w+)?)\]|(?P<host>\w[\w.-]*))"
    r"(?:\s*:\s*(?P<port>\d{1,5}))?/?",
    re.ASCII | re.I,
)
# With only digits after it, "unix" is a host.
_UNIX = re.compile(r"unix:(?!\d+$)(?://(?=/))?(?P<path>[^\0]+)", re.I)
# `::1:7100` is a valid IPv6 address, but more likely one and a port that lack their brackets.
_ENDS_IN_PORT = re.compile(r"[^:]:\d{4}$")
# Nothing that ssh could take for an option, or a shell for syntax in a ProxyCommand.
_SSH = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@+\\-]*)@)?"
    r"(?:\[(?P<ipv6>[0-9A-F:.]+(?:%\w+)?)\]|(?P<host>\w[\w.+-]*))(?::(?P<port>\d{1,5}))?/?",
    re.I,
)
MAX_SOCKET_PATH = 107 if sys.platform == "linux" else 103


class SshHost(NamedTuple):
    """A machine to log in to. What is None is left to ssh's own configuration."""

    host: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        user, port = f"{self.user}@" if self.user else "", f":{self.port}" if self.port else ""
        return f"ssh://{user}{host}{port}"


class Address(NamedTuple):
    """Where a worker listens: a host and a port, or a Unix socket."""

    host: str  # Or the absolute path of a Unix socket.
    port: int
    name: str = ""  # What its certificate is for, if not `host`.
    # If set, the worker is on that machine. The rest is then this end of a tunnel, or still empty.
    ssh: SshHost | None = None

    def __str__(self) -> str:
        if self.ssh is not None:
            return str(self.ssh)
        if self.is_unix:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_unix(self) -> bool:
        return self.host.startswith("/")

    @property
    def is_wildcard(self) -> bool:
        """Whether listening here is listening on every interface."""
        try:
            return ipaddress.ip_address(self.host).is_unspecified
        except ValueError:
            return False

    @property
    def is_loopback(self) -> bool:
        """Whether this is a loopback address, `localhost` or a Unix socket."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.is_unix or self.host.lower() == "localhost"


def parse_address(text: str, *, listening: bool = False) -> Address:
    """Reads `HOST:PORT` or `unix:PATH`. Only a listener may have port 0."""
    bare = text.strip().rstrip(", ") if isinstance(text, str) else ""
    if unix := _UNIX.fullmatch(bare):
        if sys.platform == "win32":
            raise InvalidArgumentError(f"{text!r}: on Windows, reach a worker by HOST:PORT")
        path = os.path.abspath(os.path.expanduser(unix["path"]))
        if len(os.fsencode(path)) > MAX_SOCKET_PATH:
            raise InvalidArgumentError(
                f"{path} is too long for a socket: the limit is {MAX_SOCKET_PATH} bytes"
            )
        return Address(path, 0)
    if _is_ipv6(bare) and not _ENDS_IN_PORT.search(bare):
        bare = f"[{bare}]"
    match = _ADDRESS.fullmatch(bare)
    # Resolvers read a bare number as an IP address, but it is a port without its host.
    if match is None or (match["host"] or "").isdigit() or not _is_ipv6(match["ipv6"] or "::"):
        raise InvalidArgumentError(
            f"{text!r} is not an address: write HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT} or "
            f"[::1]:{DEFAULT_PORT}, or unix:PATH"
        )
    port = int(match["port"] or DEFAULT_PORT)
    lowest_port = 0 if listening else 1
    if not lowest_port <= port <= 65535:
        raise InvalidArgumentError(f"the port in {text!r} must be between 1 and 65535")
    return Address(match["ipv6"] or match["host"], port)


def parse_ssh_host(text: str) -> SshHost:
    """Reads `[ssh://][USER@]HOST[:PORT]`."""
    if not isinstance(text, str):
        raise InvalidTypeError(f'a host is a str such as "user@box", not {text!r}')
    if re.search(r":(?!//).*@", text):  # Do not show it.
        raise InvalidArgumentError("an ssh address takes no password: ssh will ask for it")
    match = _SSH.fullmatch(f"[{text.strip()}]" if _is_ipv6(text.strip()) else text.strip())
    if match is None or not 0 < int(match["port"] or 1) <= 65535:
        raise InvalidArgumentError(
            f"{text!r} is not an ssh host: write ssh://HOST, ssh://USER@HOST or "
            "ssh://USER@HOST:PORT. ssh's options go to tt.cluster.ssh, or in ~/.ssh/config"
        )
    port = int(match["port"]) if match["port"] else None
    return SshHost(match["ipv6"] or match["host"], match["user"], port)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
