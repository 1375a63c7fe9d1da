"""Tensors that have been sent, and wait for their receivers to ask for them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError


class Delivery(NamedTuple):
    """What a receiver gets: a serialized tensor, or an error. It keeps the tensor's charge."""

    tensor: bytes | None = None  # None, with no error: it is of a branch that was not taken.
    error: pb.Error | None = None
    charge: object = None


Receiver = Callable[[Delivery], object]


@dataclass
class _Step:
    owner: object = None
    deliveries: dict[str, Delivery] = field(default_factory=dict)
    receivers: dict[str, Receiver] = field(default_factory=dict)
    error: pb.Error | None = None


class Rendezvous:
    """Pairs each sent tensor with its receiver, by step and key.

    A request names no context, and may come before its step begins. So there is one for all
    contexts.
    """

    def __init__(self) -> None:
        self._steps: dict[int, _Step] = {}
        self._lock = threading.Lock()

    def begin(self, number: int, owner: object) -> None:
        """Claims a step for `owner`, and raises if another has it."""
        with self._lock:
            step = self._steps.setdefault(number, _Step())
            if step.owner not in (None, owner):
                raise InvalidArgumentError(f"step {number} belongs to another context")
            step.owner = owner

    def send(self, number: int, key: str, delivery: Delivery) -> None:
        """Hands a tensor to its receiver, or keeps it. It is dropped if the step has ended."""
        with self._lock:
            step = self._steps.get(number)
            if step is None or step.error is not None:
                return
            if (receiver := step.receivers.pop(key, None)) is None:
                step.deliveries[key] = delivery
                return
        receiver(delivery)

    def receive(self, number: int, key: str, receiver: Receiver) -> None:
        """Calls `receiver` with the tensor, now or when it is sent."""
        with self._lock:
            step = self._steps.setdefault(number, _Step())
            delivery = (
                step.deliveries.pop(key, None) if step.error is None else Delivery(error=step.error)
            )
            if delivery is None:
                if key in step.receivers:
                    raise InvalidArgumentError("another call is waiting for that tensor")
                step.receivers[key] = receiver
                return
        receiver(delivery)

    def forget(self, number: int, key: str) -> None:
        """Drops a receiver that has stopped waiting."""
        with self._lock:
            if (step := self._steps.get(number)) is not None:
                step.receivers.pop(key, None)
                if step.owner is None and not step.receivers:
                    del self._steps[number]

    def abort(self, number: int, error: pb.Error) -> None:
        """Fails the step's receivers: those who wait, and those who come later."""
        with self._lock:
            if (step := self._steps.get(number)) is None or step.error is not None:
                return
            receivers, step.receivers, step.deliveries, step.error = step.receivers, {}, {}, error
        for receiver in receivers.values():
            receiver(Delivery(error=error))

    def end(self, owner: object, error: pb.Error, number: int | None = None) -> None:
        """Ends that step of `owner`'s, or all of them."""
        for each in list(self._steps) if number is None else [number]:
            if (step := self._steps.get(each)) is not None and step.owner is owner:
                self.abort(each, error)
                self._steps.pop(each, None)
