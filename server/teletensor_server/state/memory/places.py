"""Where an op runs and its results live."""

from typing import NamedTuple


class Place(NamedTuple):
    """A device, as TensorFlow and as the client know it."""

    local: str
    name: str
    address: str
    is_cpu: bool
