"""The planner's view of a queue, where values may be spilled."""

import threading
from collections import deque

from teletensor_server.durable.spilling import Spiller
from teletensor_server.state.execution.ops import Marker, Op, id_of, kernel_of
from teletensor_server.state.execution.window import BatchArrivals, Window


class PinningWindow(Window):
    """Pins each op that a planner looks at, and hides those that must be run by themselves."""

    def __init__(
        self,
        queue: deque[Op | Marker],
        queue_lock: threading.Lock,
        arrivals: BatchArrivals,
        spiller: Spiller,
        limit: int,
    ) -> None:
        super().__init__(queue, queue_lock, arrivals)
        self._spiller, self._limit = spiller, limit
        self.seen: list[Op] = []  # By the present plan.
        self.hidden: set[int] = set()
        self.is_shut = False

    def peek(self, position: int = 0) -> Op | None:
        op = super().peek(position)
        if op is None or self.is_shut or id_of(op) in self.hidden:
            return None
        kernel = kernel_of(op)
        if not (kernel.plain or kernel.host):
            return None
        self.seen.append(op)
        if self._spiller.is_emptying:
            self._spiller.await_emptying()
        return op

    def wait_to_save(self, op: Op, size: int, room: float) -> bool:
        """Memory is always full where values spill, so that is no reason to wait for long."""
        return super().wait_to_save(op, size, max(room, self._limit / 4))
