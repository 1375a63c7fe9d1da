"""The addresses that a worker listens on. They stay the same when its engine restarts."""

import socket
import sys
from contextlib import ExitStack

from teletensor._wire.addresses import Address
from teletensor._wire.errors import UnavailableError


def reserve(address: Address, stack: ExitStack) -> Address:
    """`address` with its port chosen. It fails at once and with the reason; gRPC would not."""
    try:
        family, *_, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        holder = stack.enter_context(socket.socket(family))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(target)
    except (OSError, UnicodeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).lower()
        raise UnavailableError(f"cannot listen on {address}: {reason}") from None
    bound = Address(address.host, holder.getsockname()[1])
    # Linux lets the engine listen beside a socket that is only bound, and gives no outgoing
    # connection its port meanwhile.
    if sys.platform != "linux":
        holder.close()
    return bound
