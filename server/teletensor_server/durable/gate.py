"""Stops executors between two ops, for a snapshot or for an op that must run alone."""

import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from teletensor._wire.bell import Bell


class Runner(Protocol):
    """An executor, as the gate sees it."""

    # It may be changing what a snapshot holds. It sets this, and then looks at `Gate.pauses`.
    is_inside: bool


@dataclass(eq=False)
class Pause:
    """A wish that some runners stay outside. It lapses once one has waited `patience` seconds."""

    runners: Callable[[], Collection[Runner]]
    patience: float
    bell: Bell  # Rung as each stops.
    deadline: float = math.inf

    @property
    def has_lapsed(self) -> bool:
        return time.monotonic() >= self.deadline


class Gate:
    """The pauses of a worker's executors. With none, an op only looks at `pauses`."""

    def __init__(self) -> None:
        self.pauses: list[Pause] = []  # Replaced and never changed.
        self._changed = threading.Condition()

    def begin(self, pause: Pause) -> None:
        with self._changed:
            self.pauses = [*self.pauses, pause]

    def end(self, pause: Pause) -> None:
        with self._changed:
            self.pauses = [each for each in self.pauses if each is not pause]
            self._changed.notify_all()

    def hold(self, pause: Pause) -> bool:
        """If all its runners are outside, keeps them there until `end`. Says whether it did."""
        with self._changed:
            if pause.has_lapsed or any(each.is_inside for each in pause.runners()):
                return False
            pause.deadline = pause.patience = math.inf
            return True

    def pass_through(self, runner: Runner) -> None:
        """Has a runner wait outside for as long as any pause is meant for it."""
        with self._changed:
            while pause := self.pause_for(runner):
                runner.is_inside, now = False, time.monotonic()
                pause.deadline = min(pause.deadline, now + pause.patience)
                pause.bell.ring()
                self._changed.wait(min(pause.deadline - now, threading.TIMEOUT_MAX))
            runner.is_inside = True

    def pause_for(self, runner: Runner) -> Pause | None:
        """Returns a pause that would stop this runner now, if there is one."""
        return next((x for x in self.pauses if not x.has_lapsed and runner in x.runners()), None)
