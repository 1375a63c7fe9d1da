"""Queues between clients."""

import time
from collections.abc import Iterator
from typing import Any

from teletensor._array.rules.conversion import target_device
from teletensor._core.arguments import check_count, check_seconds
from teletensor._core.device import Device
from teletensor._remote.tensors.devices import RemoteDevice
from teletensor._sharing.calls import call, call_all, check_name
from teletensor._sharing.nest_codec import pack_nest, unpack_nest
from teletensor._wire.errors import DeadlineExceededError, InvalidArgumentError, OutOfRangeError


class Queue:
    """A first-in, first-out queue of nests of tensors, which stay on its worker.

    Clients of one token name that give the same `name` on the same worker share it. Iterating
    gets items until it is closed and empty.

    Args:
        capacity: How many items it holds before `put` waits.
        device: Where it is. `None` is the device of the scope, or the default one.
    """

    def __init__(self, name: str, capacity: int, device: Device | str | None = None) -> None:
        check_count("capacity", capacity, least=1)
        home = target_device(device)
        if not isinstance(home, RemoteDevice):
            raise InvalidArgumentError(f"a queue lives on a worker's device, and not on {home}")
        self.name, self.capacity = check_name("Queue", name), int(capacity)
        self._home = home
        self.size()

    @property
    def device(self) -> Device:
        return self._home

    @property
    def _which(self) -> dict[str, Any]:
        return {"name": self.name, "capacity": self.capacity}

    def put(self, item: Any, timeout: float | None = None) -> None:
        """Waits until `item` is computed and has a place. A closed queue refuses it."""
        timeout = check_seconds("timeout", timeout)
        description, handles = pack_nest("put", item, self._home)
        timeout = self._home._context.settle(timeout)
        call(self._home, "Put", handles, description=description, timeout=timeout, **self._which)

    def get(self, timeout: float | None = None) -> Any:
        """Waits for the next item. A queue that is closed and empty raises `OutOfRangeError`."""
        timeout, home = check_seconds("timeout", timeout), self._home
        started = time.monotonic()
        while True:
            ((description, bundle),) = call_all([home], "Take", **self._which)
            if description is not None:
                return unpack_nest(description, bundle, home)
            # Waiting takes nothing, so a client that dies meanwhile costs no item.
            left = None if timeout is None else max(started + timeout - time.monotonic(), 0)
            if left == 0 or not call(home, "Await", timeout=left, **self._which):
                raise DeadlineExceededError(f"the queue {self.name!r} was empty for {timeout:g} s")

    def close(self) -> None:
        """Ends it for all clients. What it holds can still be got."""
        self._home._context.settle()
        call(self._home, "Close", **self._which)

    def size(self) -> int:
        """How many items it holds."""
        return int(call(self._home, "Size", **self._which))

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                yield self.get()
            except OutOfRangeError:
                return

    def __repr__(self) -> str:
        return f'Queue({self.name!r}, capacity={self.capacity}, device="{self._home}")'
