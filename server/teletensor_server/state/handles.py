"""The table from a client's handles to their slots, with its uploads, imports and exports."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.bell import Bell
from teletensor._wire.errors import NotFoundError, encode_error
from teletensor._wire.packs import MAX_MEMBERS
from teletensor_server.state.cancelling import CancelToken
from teletensor_server.state.memory.slots import Slot


class Loss(NamedTuple):
    """The handles under `below` were lost with an earlier context, for the reason in `error`."""

    below: int
    error: pb.Error


class HandleTable:
    """Maps one context's handles to slots.

    `lock` is the context's. The link's reader holds it for a whole batch, so the methods that a
    batch calls do not take it again. Those for transfers, which have other threads, do.
    """

    def __init__(self, lock: threading.RLock) -> None:
        self._lock = lock
        self.slots: dict[int, Slot] = {}
        self.constants: list[int] = []  # Their keys in `slots`, which are negative.
        self.losses: list[Loss] = []
        self.uploads: dict[tuple[int, bool], Any] = {}  # Unfinished, by handle and `relayed`.
        # An op may wait for an import whose handle has been freed.
        self.imports: WeakValueDictionary[int, Slot] = WeakValueDictionary()
        self.secrets: dict[int, bytes] = {}  # Of exports, by handle.
        self._exports: dict[bytes, Slot] = {}  # By secret.
        self._early_pulls: dict[bytes, list[Callable[[Slot | None], None]]] = {}  # By secret.
        # The free of an abandoned upload can overtake it, as they use two connections.
        self.freed_early: deque[int] = deque(maxlen=2 * MAX_MEMBERS)
        self._closed = False

    @property
    def count(self) -> int:
        """The number of handles, apart from constants."""
        return max(len(self.slots) - len(self.constants), 0)

    def find(self, handle: int) -> Slot:
        """Returns the slot of `handle`, or a failed one that says why there is none."""
        slot = self.slots.get(handle)
        if slot is None:
            slot = Slot()
            lost = next((loss.error for loss in self.losses if 0 < handle < loss.below), None)
            slot.fail(lost or encode_error(NotFoundError(f"unknown handle {handle}")))
        return slot

    def held(self) -> list[Slot]:
        """Returns the slots that the client has handles to."""
        with self._lock:
            return [slot for handle, slot in self.slots.items() if handle > 0]

    def free(self, ids: Sequence[int]) -> Sequence[int]:
        """Frees handles, with their uploads and exports. Returns the ids that had no slot."""
        if self.uploads:
            for id in ids:
                self.uploads.pop((id, False), None)
        if self.secrets:
            for id in self.secrets.keys() & ids:
                self._exports.pop(self.secrets.pop(id), None)
        freed = list(map(self.slots.pop, ids, repeat(None)))
        for slot in filter(None, freed):
            slot.holds -= 1
        if all(freed):
            return ()
        return [id for id, slot in zip(ids, freed, strict=True) if slot is None]

    def refuse_upload(self, handle: int) -> None:
        """Notes that `handle` was freed before its upload ended, so that the value is not kept."""
        self.freed_early.append(handle)

    def wants_upload(self, handle: int, *, relayed: bool) -> bool:
        """Says whether an upload is still of use: it is not a repeat, and has not been freed.

        A `relayed` one is an import's value, which the client carries as its source is out of
        this worker's reach.
        """
        with self._lock:
            slot = (self.imports if relayed else self.slots).get(handle)
            if slot is not None:
                return not slot.done
            return not (relayed or self._closed or handle in self.freed_early)

    def finish_upload(self, first: int, arrived: Sequence[Slot], *, relayed: bool) -> None:
        """Gives the handles from `first` on their uploaded values, unless they are unwanted."""
        with self._lock:
            self.uploads.pop((first, relayed), None)
            if not self.wants_upload(first, relayed=relayed):  # Another call finished first.
                return
            if not relayed:
                freed = set(self.freed_early) if len(arrived) > 1 else ()
                made = ((h, slot) for h, slot in enumerate(arrived, first) if h not in freed)
                for handle, slot in made:
                    self.slots.setdefault(handle, slot)
            elif (target := self.imports.get(first)) is not None:
                if arrived[0].error is None:
                    target.take_value(arrived[0])
                else:
                    target.fail(arrived[0].error)

    def export(self, handle: int, slot: Slot, secret: bytes) -> None:
        """Lets a peer that knows `secret` pull the slot's value, until `handle` is freed."""
        slot.holds += 1
        self.slots[handle] = self._exports[secret] = slot
        self.secrets[handle] = secret
        for take in self._early_pulls.pop(secret, ()):
            take(slot)

    def when_exported(self, secret: bytes, take: Callable[[Slot | None], None]) -> None:
        """Gives `take` the exported slot, or None if the context ends first. It must not block.

        A peer can ask before the batch that exports the value has come.
        """
        with self._lock:
            slot = self._exports.get(secret)
            if slot is None and not self._closed:
                self._early_pulls.setdefault(secret, []).append(take)
                return
        take(slot)

    def forget_wait(self, secret: bytes, take: Callable[[Slot | None], None]) -> None:
        """Undoes `when_exported`, if that is still waiting."""
        with self._lock:
            others = [each for each in self._early_pulls.pop(secret, ()) if each is not take]
            if others:
                self._early_pulls[secret] = others

    def await_export(self, secret: bytes, token: CancelToken) -> Slot | None:
        """Returns the exported slot once it is done, or None if `token` is cancelled first."""
        slot, bell = None, Bell()

        def take(exported: Slot | None) -> None:
            nonlocal slot
            slot = exported
            bell.ring()

        self.when_exported(secret, take)
        token.wait_on(bell)
        self.forget_wait(secret, take)
        if slot is not None:
            slot.wait(token)
        return slot if slot is not None and slot.done else None

    def close(self) -> None:
        """Drops every value, and refuses uploads from now on."""
        self._closed = True
        self.slots.clear()
        self.uploads.clear()
        self._exports.clear()
        early, self._early_pulls = self._early_pulls, {}
        for take in chain(*early.values()):
            take(None)
