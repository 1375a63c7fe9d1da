"""What reading and writing a file in parts have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from teletensor._core.device import Device
from teletensor._sharding.regions import even_bounds
from teletensor._wire.errors import (
    FailedPreconditionError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)


def not_shared(path: str, first: Device, second: Device, why: object) -> FailedPreconditionError:
    """Makes the error for two workers that do not see the same file at `path`."""
    return FailedPreconditionError(
        f"{path}: the workers {first.address_space} and {second.address_space} do not share this "
        f"folder ({why}). Each reads and writes its own part, so all need it at the same path"
    )


@contextmanager
def expecting_to_share(path: str, first: Device, second: Device) -> Iterator[None]:
    """Wraps what `second` does with a file that `first` has, and says so if it cannot see that."""
    try:
        with needing_parts(path):
            yield
    except (FileNotFoundError, PermissionDeniedError) as error:
        raise not_shared(path, first, second, f"the second says: {error}") from None


@contextmanager
def needing_parts(path: str) -> Iterator[None]:
    """Wraps a request that an older worker does not know, and says so if that is why it fails."""
    try:
        yield
    except NotFoundError as error:
        if "there is no such op" not in str(error):
            raise
        raise UnimplementedError(
            f"{path}: a worker is too old to read or write its own part of a file; upgrade it"
        ) from None


def byte_ranges(size: int, devices: Sequence[Device]) -> dict[Device, tuple[int, int]]:
    """Shares a tensor's bytes out among devices, in order, for each to take a checksum of."""
    bounds = even_bounds(size, len(devices))
    return {device: (bounds[at], bounds[at + 1]) for at, device in enumerate(devices)}
