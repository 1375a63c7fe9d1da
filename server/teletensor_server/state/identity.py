"""Whose a context is, and on what lease it is kept."""

import time
from dataclasses import dataclass, field

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.summary import printable
from teletensor_server.policy.limits import MAX_NAME


@dataclass(frozen=True)
class Identity:
    """Says which context this is, who opened it, and how they name this worker."""

    number: int
    fingerprint: str  # Of its key.
    address_space: str  # The worker's, as this client names it.
    address: str  # The worker's, as this client dialled it.
    client: str  # How the client describes itself.
    user: str  # The name of its token or certificate.
    peer_ca: bytes  # The authority by which to check the peers that it names.

    @property
    def fields(self) -> dict[str, object]:
        """The extra fields for a log record about the context."""
        return {"context": self.number, "user": self.user}

    def __str__(self) -> str:
        return f"context {self.number} of {self.user}"


def identity_for(request: pb.OpenRequest, number: int, fingerprint: str, user: str) -> Identity:
    """Makes the identity of the context that `request` opens."""
    space, address = request.address_space[:MAX_NAME], request.address[:MAX_NAME]
    client = printable(request.client)
    return Identity(number, fingerprint, space, address, client, user, request.peer_ca)


@dataclass
class Lease:
    """Says how long a context is kept once its client has fallen silent."""

    seconds: float  # 0 is for ever.
    gives_way: bool  # The worker chose its length, so it may end early for another's sake.
    last_heard: float = field(default_factory=time.monotonic)

    def renew(self) -> None:
        self.last_heard = time.monotonic()

    @property
    def silence(self) -> float:
        """The seconds since the client was last heard from."""
        return max(time.monotonic() - self.last_heard, 0)

    @property
    def expired(self) -> bool:
        return 0 < self.seconds < self.silence
