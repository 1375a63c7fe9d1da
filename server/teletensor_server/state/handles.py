"""The table from a client's handles to their slots, with its uploads, imports and exports."""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import NotFoundError, encode_error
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
        self._secrets: dict[int, bytes] = {}  # Of exports, by handle.
        self._exports: dict[bytes, Slot] = {}  # By secret.
        self._early_pulls: dict[Slot, bytes] = {}  # What each waits on, and the secret it wants.
        # The free of an abandoned upload can overtake it, as they use two connections.
        self._freed_early: deque[int] = deque(maxlen=1024)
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
        if self._secrets:
            for id in self._secrets.keys() & ids:
                self._exports.pop(self._secrets.pop(id), None)
        freed = list(map(self.slots.pop, ids, repeat(None)))
        for slot in filter(None, freed):
            slot.holds -= 1
        if all(freed):
            return ()
        return [id for id, slot in zip(ids, freed, strict=True) if slot is None]

    def refuse_upload(self, handle: int) -> None:
        """Notes that `handle` was freed before its upload ended, so that the value is not kept."""
        self._freed_early.append(handle)

    def wants_upload(self, handle: int, *, relayed: bool) -> bool:
        """Says whether an upload is still of use: it is not a repeat, and has not been freed.

        A `relayed` one is an import's value, which the client carries as its source is out of
        this worker's reach.
        """
        with self._lock:
            slot = (self.imports if relayed else self.slots).get(handle)
            if slot is not None:
                return not slot.done
            return not (relayed or self._closed or handle in self._freed_early)

    def upload_target(self, handle: int, *, relayed: bool) -> Slot:
        """Returns the slot for an uploaded value. If it is unwanted, one that nobody holds."""
        with self._lock:
            if relayed:
                return self.imports.get(handle) or Slot()
            if self._closed or handle in self._freed_early:
                return Slot()
            return self.slots.setdefault(handle, Slot())

    def export(self, handle: int, slot: Slot, secret: bytes) -> None:
        """Lets a peer that knows `secret` pull the slot's value, until `handle` is freed."""
        slot.holds += 1
        self.slots[handle] = self._exports[secret] = slot
        self._secrets[handle] = secret
        for exported in [each for each, wanted in self._early_pulls.items() if wanted == secret]:
            exported.succeed(None)

    def await_export(self, secret: bytes, token: CancelToken) -> Slot | None:
        """Returns the exported slot once it is done, or None if `token` is cancelled first."""
        with self._lock:
            slot = self._exports.get(secret)
            if slot is None:  # A pull can come before the batch that exports its value.
                self._early_pulls[exported := Slot()] = secret
        if slot is None:
            exported.wait(token)
            with self._lock:
                slot = self._exports.get(secret)
                self._early_pulls.pop(exported, None)
        if slot is not None:
            slot.wait(token)
        return slot if slot is not None and slot.done else None

    def close(self) -> None:
        """Drops every value, and refuses uploads from now on."""
        self._closed = True
        self.slots.clear()
        self.uploads.clear()
        self._exports.clear()
        self._early_pulls.clear()
