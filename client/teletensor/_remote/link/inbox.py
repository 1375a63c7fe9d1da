"""Where items wait between the program's threads and the link's sender, and when a batch is due."""

from itertools import repeat, starmap
from queue import Empty, SimpleQueue

from teletensor._remote.link.items import Item
from teletensor._wire.bell import Bell

_LINGER_SECONDS = 0.001
_SHARED_LINGER_SECONDS = 0.005
# In one batch, so that the worker can start before it has read them all. The sender gets the GIL
# only every 5 ms from a busy program, and must keep up with what that posts meanwhile.
_MAX_ITEMS = 8192
_FEW_FILLING = 2
_LEAST_SECONDS = 0.01  # See `Bell` for why the queue is given no shorter timeout.


class Inbox:
    """Any thread, and any finalizer, may `post`. One thread at a time gathers and takes.

    Posting is a single call into C, so Ctrl-C cannot leave half an op, and it takes no lock that a
    finalizer could deadlock on. Ops and frees share the queue, and so keep their order.

    Args:
        filling: The context's inboxes that are waiting for a batch to fill. They share this set.
    """

    def __init__(self, filling: set["Inbox"]) -> None:
        self._queue: SimpleQueue[Item | None] = SimpleQueue()  # None only wakes the sender.
        self.post = self._queue.put
        self._gathered: list[Item | None] = []  # These come before what is in the queue.
        self._filling = filling
        self._flushes = Bell()
        self.flush = self._flushes.ring  # Sends what has been posted without waiting for more.

    def wake(self) -> None:
        """Ends the current `gather`, or else the next."""
        self.post(None)

    def flush_unless_crowded(self) -> None:
        """For a lane that has posted a batch's worth. With many links filling, see `_linger`."""
        if len(self._filling) <= _FEW_FILLING:
            self.flush()

    def gather(self, seconds: float, *, linger: bool) -> bool:
        """Readies items for `take`, waiting `seconds` for a first. Returns False if none came."""
        if self._gathered:
            return True
        try:
            self._gathered.append(self._queue.get(timeout=seconds and max(seconds, _LEAST_SECONDS)))
        except Empty:
            return False
        if linger:
            self._linger()
        waiting = self._queue.qsize()
        self._gathered += self._dequeue(min(waiting, _MAX_ITEMS - 1))
        if waiting >= _MAX_ITEMS:
            self.flush()
        return True

    @property
    def has_gathered(self) -> bool:
        return bool(self._gathered)

    def take(self) -> list[Item]:
        """The gathered items, up to a batch's worth."""
        taken, self._gathered = self._gathered[:_MAX_ITEMS], self._gathered[_MAX_ITEMS:]
        return [item for item in taken if item is not None]

    def take_all(self) -> list[Item]:
        """All that has been posted and not taken."""
        taken, self._gathered = self._gathered + self._dequeue(self._queue.qsize()), []
        return [item for item in taken if item is not None]

    def put_back(self, items: list[Item]) -> None:
        """Makes `items` the next to be taken."""
        self._gathered[:0] = items

    def _dequeue(self, count: int) -> list[Item | None]:
        return list(starmap(self._queue.get_nowait, repeat((), count)))

    def _linger(self) -> None:
        """Waits a moment for more items, unless there has been a flush.

        A message costs as much as dozens of ops, and ops dealt out to many links fill none soon. So
        while many are filling and ops keep coming, each waits in proportion to their number.
        """
        self._filling.add(self)
        pause, waited, count = _LINGER_SECONDS, 0.0, 0
        while not self._flushes.wait(pause):
            waited += pause
            before, count = count, self._queue.qsize()
            left = (len(self._filling) - _FEW_FILLING) * _SHARED_LINGER_SECONDS - waited
            if count == before or left <= 0 or count >= _MAX_ITEMS // 8:
                break
            pause = min(8 * pause, left)
        self._filling.discard(self)
