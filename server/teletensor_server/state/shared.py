"""What the clients of one name share: published tensors, queues, barriers and a key-value store."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from teletensor._wire.bell import Bell, Bells
from teletensor._wire.errors import (
    AlreadyExistsError,
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
)
from teletensor_server.policy.limits import MAX_SHARED_VALUE_BYTES
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.memory.quotas import SMALL_BYTES, Account, Charge
from teletensor_server.state.memory.slots import Slot

_LOOK_SECONDS = 0.5  # How often a barrier looks for parties that have come back.


class Client(Protocol):
    """What sharing needs to know of a context."""

    connected: bool

    @property
    def ended(self) -> object: ...


@dataclass(frozen=True)
class Call:
    """One op on what is shared: whose it is, how it is cancelled, and its tensors."""

    client: Client
    token: CancelToken
    slots: Sequence[Slot]


@dataclass(frozen=True)
class SharedItem:
    """A published value, a key's value or an item in a queue, with its tensors."""

    description: Any  # The client's own.
    slots: Sequence[Slot]
    charge: Charge
    expires: float = math.inf


@dataclass
class Queue:
    """A queue's items, and the clients that have it open."""

    capacity: int
    charge: Charge
    items: deque[SharedItem] = field(default_factory=deque)
    clients: set[Client] = field(default_factory=set)
    closed: bool = False


@dataclass
class _Barrier:
    parties: int
    waiting: list[Call] = field(default_factory=list)
    passed: bool = False

    @property
    def arrived(self) -> int:
        """The number of waiting parties that are connected. A dead one must not let others by."""
        return sum(call.client.connected for call in self.waiting)


class Shared:
    """Holds what one user's contexts share. It outlives them.

    Each public method that takes a `Call` serves one `Shared.*` op, and is reached through
    `perform`. Its other arguments are the fields of the request. It returns JSON data, or a
    `SharedItem`.
    """

    def __init__(self, account: Account) -> None:
        self.account = account  # It belongs to no context, and counts toward its user's limit.
        self._lock = threading.Lock()  # Held for the whole of an op, except while it waits.
        self._waiting = Bells()
        self._published: dict[str, SharedItem] = {}
        self._values: dict[str, SharedItem] = {}
        self._queues: dict[str, Queue] = {}
        self._barriers: dict[str, _Barrier] = {}

    def perform(self, verb: str, call: Call, request: dict[str, Any]) -> Any:
        """Calls the method named `verb` under the lock, and then wakes those who wait."""
        with self._lock:
            try:
                return getattr(self, verb)(call, **request)
            finally:
                self._waiting.ring_all()

    def sweep(self) -> None:
        """Drops what has expired, and the empty queues that nobody has open."""
        with self._lock:
            now = self._now()
            for name in [name for name, each in self._published.items() if each.expires <= now]:
                del self._published[name]
            for name in list(self._queues):
                self._sweep_queue(name)

    def slots(self) -> Iterator[Slot]:
        """Returns the slots of all published and queued tensors."""
        with self._lock:
            queued = (item for queue in self._queues.values() for item in queue.items)
            items = [*self._published.values(), *queued]
        return (slot for item in items for slot in item.slots)

    def _wait(self, call: Call, ready: Callable[[], object], timeout: float | None) -> bool:
        """Waits, with the lock released, until `ready()` is true. Returns False on a timeout."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._waiting.listening() as bell, call.token.interrupting(bell.ring):
            while not ready():
                if call.token.cancelled:
                    raise CancelledError("cancelled")
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._lock.release()
                try:
                    self._sleep(bell, min(left, _LOOK_SECONDS))
                finally:
                    self._lock.acquire()
        return True

    def _sleep(self, bell: Bell, seconds: float) -> None:
        bell.wait(seconds)

    def _now(self) -> float:
        """Reads the clock by which items expire."""
        return time.monotonic()

    def _keep(self, call: Call, description: Any, ttl: float | None = None) -> SharedItem:
        """Makes an item of the call's tensors, and moves their charges to the shared account."""
        size = len(json.dumps(description))
        if size > MAX_SHARED_VALUE_BYTES:
            raise InvalidArgumentError(
                f"it takes {size} bytes when encoded, over the limit of {MAX_SHARED_VALUE_BYTES}"
            )
        charge = self.account.take(size + SMALL_BYTES * (1 + len(call.slots)))
        for slot in call.slots:
            slot.holds += 1  # For good: what has been shared is never written over.
            self.account.adopt(slot.charge)
            if slot.contents is not None:
                slot.contents.shared_account = self.account
                self.account.adopt(slot.contents.charge)
        expires = math.inf if ttl is None else self._now() + ttl
        return SharedItem(description, call.slots, charge, expires)

    def publish(
        self, call: Call, name: str, description: Any, ttl: float | None, replace: bool
    ) -> None:
        if self.lookup(call, name) is not None and not replace:
            raise AlreadyExistsError(f"{name!r} is already published; pass replace=True")
        self._published[name] = self._keep(call, description, ttl)

    def lookup(self, call: Call, name: str) -> SharedItem | None:
        found = self._published.get(name)
        return found if found is not None and found.expires > self._now() else None

    def unpublish(self, call: Call, name: str, description: Any = None) -> bool:
        """Removes a name, and says whether it did. Any `description` given must be the name's."""
        found = self.lookup(call, name)
        if found is None or description not in (None, found.description):
            return False
        del self._published[name]
        return True

    def set(self, call: Call, name: str, value: Any) -> None:
        self._values[name] = self._keep(call, value)

    def get(self, call: Call, name: str, timeout: float | None) -> SharedItem:
        """Returns a key's value, and waits for it to be set if need be."""
        if not self._wait(call, lambda: name in self._values, timeout):
            raise DeadlineExceededError(f"the key {name!r} was not set within {timeout:g} s")
        return self._values[name]

    def delete(self, call: Call, name: str) -> None:
        self._values.pop(name, None)

    def barrier(self, call: Call, name: str, parties: int, timeout: float | None) -> None:
        """Waits until `parties` calls of connected clients are waiting at this name."""
        barrier = self._barriers.get(name)
        if barrier is None or (barrier.parties != parties and not barrier.arrived):
            barrier = self._barriers[name] = _Barrier(parties)
        if barrier.parties != parties:
            raise InvalidArgumentError(
                f"the barrier {name!r} is waiting for {barrier.parties} parties, not {parties}"
            )
        barrier.waiting.append(call)
        most = 0

        def passed() -> bool:
            nonlocal most
            most = max(most, barrier.arrived)  # Others that time out just before us did arrive.
            if not barrier.passed and barrier.arrived >= parties:
                barrier.passed = True
                self._opened(barrier.waiting)
            return barrier.passed

        self._waiting.ring_all()
        try:
            if not self._wait(call, passed, timeout):
                raise DeadlineExceededError(
                    f"the barrier {name!r} timed out after {timeout:g} s: "
                    f"{most} of {parties} parties arrived"
                )
        finally:
            barrier.waiting = [each for each in barrier.waiting if each is not call]
            if (barrier.passed or not barrier.waiting) and self._barriers.get(name) is barrier:
                del self._barriers[name]  # The next to come start another round.

    def _opened(self, calls: Sequence[Call]) -> None:
        """Hears that a barrier has let these calls through."""

    def _sweep_queue(self, name: str) -> None:
        """Drops the queue if it is empty and nobody has a use for it."""
        if queue := self._queues.get(name):
            queue.clients = {each for each in queue.clients if each.ended is None}
            # A closed one is of no more use to a client that is away.
            used = any(each.connected or not queue.closed for each in queue.clients)
            if not (queue.items or used):
                del self._queues[name]

    def _queue(self, call: Call, name: str, capacity: int) -> Queue:
        """Finds or makes the queue, and notes that the caller has it open."""
        self._sweep_queue(name)
        if name not in self._queues:
            self._queues[name] = Queue(capacity, self.account.take(SMALL_BYTES))
        queue = self._queues[name]
        if queue.capacity != capacity:
            raise InvalidArgumentError(
                f"the queue {name!r} has a capacity of {queue.capacity}, not {capacity}"
            )
        queue.clients.add(call.client)
        return queue

    def put(
        self, call: Call, name: str, capacity: int, description: Any, timeout: float | None
    ) -> None:
        """Adds an item to a queue, and waits for room if need be."""
        queue = self._queue(call, name, capacity)
        if not self._wait(call, lambda: queue.closed or len(queue.items) < capacity, timeout):
            raise DeadlineExceededError(f"the queue {name!r} was full for {timeout:g} s")
        if queue.closed:
            raise FailedPreconditionError(f"the queue {name!r} is closed")
        queue.items.append(self._keep(call, description))

    def take(self, call: Call, name: str, capacity: int) -> SharedItem | None:
        """Removes and returns a queue's first item, or None if it is empty. It does not wait."""
        queue = self._queue(call, name, capacity)
        if queue.closed and not queue.items:
            raise OutOfRangeError(f"the queue {name!r} is closed, and empty")
        return queue.items.popleft() if queue.items else None

    def await_(self, call: Call, name: str, capacity: int, timeout: float | None) -> bool:
        """Waits until a queue has an item or is closed. Returns False on a timeout."""
        queue = self._queue(call, name, capacity)
        return self._wait(call, lambda: queue.items or queue.closed, timeout)

    def close(self, call: Call, name: str, capacity: int) -> None:
        """Closes a queue to further items. Those in it can still be taken."""
        self._queue(call, name, capacity).closed = True

    def size(self, call: Call, name: str, capacity: int) -> int:
        """Returns the number of items in a queue."""
        return len(self._queue(call, name, capacity).items)

    def names(self, call: Call) -> list[str]:
        """Lists the published names that have not expired."""
        return [name for name in self._published if self.lookup(call, name) is not None]
