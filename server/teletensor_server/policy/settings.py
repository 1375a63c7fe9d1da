"""A worker's settings."""

from dataclasses import dataclass

from teletensor._wire.addresses import Address
from teletensor._wire.errors import InvalidArgumentError


@dataclass(frozen=True)
class Settings:
    listen: Address
    advertise: Address | None
    cpu_devices: int
    threads: int | None
    max_lease: float  # Seconds; 0 keeps contexts for ever.
    insecure: bool

    def __post_init__(self) -> None:
        if not (self.listen.is_loopback or self.insecure):
            raise InvalidArgumentError(
                f"refusing to listen on {self.listen}: whoever reaches it could run ops as this "
                "user. Listen on 127.0.0.1, or pass --insecure on a network that you trust"
            )
