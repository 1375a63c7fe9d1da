"""Reserves the addresses that a worker listens on, so that they outlast a restart of its engine."""

import errno
import os
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from teletensor._wire.addresses import Address
from teletensor._wire.errors import UnavailableError


def reserve(address: Address, stack: ExitStack, purpose: str = "") -> Address:
    """Claims `address` until `stack` closes, and returns it with its port chosen.

    If the address is taken, it fails at once and with the reason, which gRPC would not.
    """
    try:
        if address.is_unix:
            _check_can_bind(address.host)
            stack.callback(remove_stale_socket, address)
            return address
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, *_, target = found[0]
        holder = stack.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(target)
        if sys.platform == "linux":  # Keeps another worker out while our engine is not listening.
            claim = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            claim.bind("\0teletensor {}:{}".format(*holder.getsockname()))
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).lower()
        raise UnavailableError(f"cannot listen on {address}{purpose}: {reason}") from None
    bound = Address(address.host, holder.getsockname()[1])
    # Linux lets the engine listen beside a socket that is only bound, and gives no outgoing
    # connection its port meanwhile.
    if sys.platform != "linux":
        holder.close()
    return bound


def remove_stale_socket(address: Address) -> None:
    """Removes the file of a Unix socket that nobody listens on. The engine has no right to."""
    if address.is_unix and Path(address.host).is_socket():
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            probe.settimeout(1)
            if probe.connect_ex(address.host) == errno.ECONNREFUSED:  # Nobody listens.
                os.unlink(address.host)


def _check_can_bind(path: str) -> None:
    """Raises unless a Unix socket can be made at `path`."""
    remove_stale_socket(Address(path, 0))
    if os.path.lexists(path) and not Path(path).is_socket():
        raise OSError(errno.EEXIST, "a file that is no socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.bind(path)
    os.unlink(path)
