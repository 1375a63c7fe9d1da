"""A worker's contexts and their leases."""

import itertools
import logging
import math
import os
import threading
import time
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import (
    FailedPreconditionError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnavailableError,
    WorkerLostError,
    encode_error,
)
from teletensor._wire.protocol import RELEASE
from teletensor_server.engine.engine import Engine
from teletensor_server.engine.gpu.devices import Gpu
from teletensor_server.policy.access import Caller
from teletensor_server.policy.descriptors import Descriptors
from teletensor_server.policy.limits import default_max_memory
from teletensor_server.policy.settings import Settings
from teletensor_server.state.activity import Activity
from teletensor_server.state.context import Context
from teletensor_server.state.identity import Identity, Lease, identity_for
from teletensor_server.state.journal import Life, fingerprint
from teletensor_server.state.memory.buffer_pool import BufferPool
from teletensor_server.state.memory.quotas import Account, Pool
from teletensor_server.state.shared import Shared
from teletensor_server.state.status import Usage, status_of, usage_of

_log = logging.getLogger(__name__)

_MAX_ENDINGS = 4096
_FIRST_CLIENT_SECONDS = 120
_CONNECTING_SECONDS = 1.0  # From opening a context to attaching its link, or between two links.


def _pool_of(gpu: Gpu, limit: int | None) -> Pool:
    if limit is None:
        return Pool(gpu.name, "the GPU's size, the default for --gpu-memory,", gpu.capacity)
    return Pool(gpu.name, "--gpu-memory", limit)


class Worker:
    """Opens, finds and ends the contexts of all clients, whichever front end they come by."""

    def __init__(self, settings: Settings, engine: Engine, life: Life) -> None:
        self.settings = settings
        self.engine = engine
        self.incarnation = life.incarnation
        self.stopping = False
        self.activity = Activity()
        self._sampled = time.monotonic()
        given = settings.max_memory
        self.max_memory = default_max_memory() if given is None else given
        # A limit that the operator has set is for all devices. The default is a share of the host.
        self._total = Pool("this worker", "--max-memory", given or 0)
        host = Pool("this worker", "--max-memory", self.max_memory if given is None else 0)
        self.memory = host if given is None else self._total  # What `max_memory` limits.
        self.gpu_memories = [_pool_of(gpu, settings.gpu_memory) for gpu in engine.gpus.all]
        self._memories = [host, *self.gpu_memories]
        self.gpu_problem = ""  # Why there is no GPU, on a machine that seems to have one.
        self.descriptors = Descriptors(self._count_clients)
        self._users: WeakValueDictionary[str, Pool] = WeakValueDictionary()
        self._shared: dict[str, Shared] = {}  # By user.
        self._buffer_pool = BufferPool()
        self.life = life
        self._started = time.monotonic()
        # A client whose context went with an earlier engine has the usual lease to come back in.
        patience = (settings.max_lease or math.inf) if life.restarts else _FIRST_CLIENT_SECONDS
        self._needed_until = self._started + patience
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._contexts: dict[str, Context] = {}  # By the fingerprints of their keys.
        self._endings: dict[str, str] = {}  # Why recent contexts ended, for clients that return.

    def restore(self) -> None:
        """Brings back the contexts of an earlier engine, if it has a state folder."""

    def open(
        self, request: pb.OpenRequest, caller: Caller, *, can_be_restored: bool = False
    ) -> Context:
        """Returns the context with the request's key, and opens it first if it is new.

        `can_be_restored` says that its client would find it again after a restart.
        """
        if self.stopping:
            raise UnavailableError("it is shutting down")
        most, key = self.settings.max_contexts, fingerprint(request.key)
        if len(self._contexts) >= most and key not in self._contexts:
            candidates = self._giving_way()
            if candidates:
                self._give_way(candidates[0], "its place")
        with self._lock:
            if key not in self._contexts:
                if len(self._contexts) >= most:
                    raise ResourceExhaustedError(
                        f"it has {most} contexts open, which is all that --max-contexts allows"
                    )
                self.descriptors.check_room_for_client()
                identity = identity_for(request, next(self._numbers), key, caller.name)
                lease = self._lease_for(request.lease_seconds)
                self._contexts[key] = self._new_context(identity, lease, request, can_be_restored)
                self.activity.events["opened"] += 1
                who = identity.client or "a client"
                _log.info("%s opened by %s", identity, who, extra=identity.fields)
            return self._owned(self._contexts[key], caller)

    def _count_clients(self) -> int:
        """Counts the clients that are connected, or about to be, and so hold a connection."""
        contexts = self._contexts.copy().values()  # `open` may be holding the lock.
        return sum(each.connected or each.lease.silence < _CONNECTING_SECONDS for each in contexts)

    def _new_context(
        self, identity: Identity, lease: Lease, request: pb.OpenRequest, can_be_restored: bool
    ) -> Context:
        return Context(identity, lease, **self._parts_for(identity, request))

    def _parts_for(self, identity: Identity, request: pb.OpenRequest) -> dict[str, Any]:
        """Returns the keywords for a new context."""
        account = Account(
            Pool("this context", "--context-memory", self.settings.context_memory),
            self._memory_of(identity.user),
            self._total,
            self._memories,
            partial(self._make_room, identity.fingerprint),
        )
        return {
            "engine": self.engine,
            "journal": self.life.journal,
            "activity": self.activity,
            "account": account,
            "buffer_pool": self._buffer_pool,
            "shared": self._shared_by(identity.user),
            "compiles": request.compile and self.engine.fuses,
        }

    def _memory_of(self, user: str) -> Pool:
        pool = Pool(f"the user {user!r}", "--user-memory", self.settings.user_memory)
        return self._users.setdefault(user, pool)

    def _lease_for(self, asked: float) -> Lease:
        """Grants the seconds that a client asked for, if it asked and `--max-lease` allows them."""
        longest = self.settings.max_lease
        if asked > 0 and not 0 < longest < asked:
            return Lease(asked, gives_way=False)
        return Lease(longest, gives_way=True)

    def _shared_by(self, user: str) -> Shared:
        if user not in self._shared:
            own, make_room = Pool("what is shared", "", 0), partial(self._make_room, "")
            account = Account(own, self._memory_of(user), self._total, self._memories, make_room)
            self._shared[user] = self._new_shared(user, account)
        return self._shared[user]

    def _new_shared(self, user: str, account: Account) -> Shared:
        return Shared(account)

    def is_restoring(self, key: pb.ContextKey, caller: Caller) -> bool:
        """Whether the caller has yet to hear that its context is back after a restart."""
        return False

    def find(self, key: pb.ContextKey, caller: Caller) -> Context:
        """Returns the caller's context, and renews its lease. Raises why, if it has been lost."""
        name = fingerprint(key.key)
        if key.incarnation != self.incarnation or (context := self._contexts.get(name)) is None:
            raise WorkerLostError(self._endings.get(name) or self._why_unknown(key), "")
        return self._owned(context, caller)

    def _why_unknown(self, key: pb.ContextKey) -> str:
        if key.incarnation == self.incarnation:
            return "the context's lease ran out"
        death = self.life.deaths.get(key.incarnation)
        return death.told_to(key.key) if death else "it has restarted"

    @staticmethod
    def _owned(context: Context, caller: Caller) -> Context:
        """Checks that the context is the caller's, and notes that its client was heard from."""
        if context.identity.user != caller.name:
            raise PermissionDeniedError("that context belongs to another user")
        context.lease.renew()
        context.token = caller.token
        return context

    def find_exporter(self, ticket: pb.Ticket) -> Context:
        """Returns the context that a peer's ticket names."""
        if ticket.incarnation == self.incarnation:
            for context in self.contexts():
                if context.identity.number == ticket.context:
                    return context
        raise FailedPreconditionError("another worker answers at that address")

    def close(self, key: bytes, caller: Caller) -> None:
        """Ends the context with this key, if it is the caller's."""
        context = self._contexts.get(fingerprint(key))
        if context is not None and context.identity.user == caller.name:
            self.end(context, "the context was closed")

    def end(self, context: Context, why: str) -> None:
        """Ends a context, if it is open, and keeps `why` to tell its client."""
        key = context.identity.fingerprint
        with self._lock:
            if self._contexts.get(key) is not context:
                return
            del self._contexts[key]
            self._endings[key] = why
            if len(self._endings) > _MAX_ENDINGS:
                del self._endings[next(iter(self._endings))]
        context.end(encode_error(WorkerLostError(why, context.identity.address)))
        self._buffer_pool.clear()
        self.activity.events["ended"] += 1
        _log.info("%s ended: %s", context.identity, why, extra=context.identity.fields)

    def stop(self, why: str) -> None:
        """Lets go of every context, as the worker is about to exit."""
        for context in self.contexts():
            self.end(context, why)

    def evict(self, request: pb.EvictRequest, caller: Caller) -> list[pb.ContextStatus]:
        """Ends the contexts that match the request and that the caller may see, and lists them."""
        evicted = []
        for context in self.contexts():
            identity = context.identity
            if (
                caller.may_see(identity.user)
                and (not request.contexts or identity.number in request.contexts)
                and request.user in ("", identity.user)
                and context.lease.silence >= request.silent_seconds
                and (request.connected or not context.connected)
            ):
                evicted.append(status_of(context))
                self.end(
                    context, f"the context was evicted by {caller.name}, which ended its lease"
                )
        return evicted

    def expire_leases(self, stalled: float) -> None:
        """Ends the contexts whose leases have run out, and drops shared items that have expired.

        `stalled` seconds, for which this process did not run, count against no client.
        """
        now = time.monotonic()
        for shared in list(self._shared.values()):
            shared.sweep()
        if leases := [each.lease for each in self.contexts()]:
            self._needed_until = max(x.last_heard + (x.seconds or math.inf) for x in leases)
        for context in self.contexts():
            if stalled:
                context.lease.last_heard = min(context.lease.last_heard + stalled, now)
            if context.lease.expired:
                self.end(context, f"the context's lease of {context.lease.seconds:g} s ran out")

    @property
    def is_unused(self) -> bool:
        """Whether it has no context, and the leases of those that it had would all have ended."""
        return not self._contexts and time.monotonic() >= self._needed_until

    def sample(self) -> None:
        """Samples the counts of ops, and drops unused pooled memory.

        The main loop calls it at every tick, and it acts once a second.
        """
        if (now := time.monotonic()) - self._sampled >= 1:
            self._sampled = now
            self._buffer_pool.expire(now)
            self.activity.gather()
            for rate in (self.activity.ops, *(context.ops for context in self.contexts())):
                rate.sample(now)

    @property
    def uptime(self) -> float:
        return time.monotonic() - self._started

    def _giving_way(self) -> list[Context]:
        """Lists the contexts that may be ended for another's sake, the longest silent first."""
        after = self.settings.give_way_after
        silent = [x for x in self.contexts() if x.lease.gives_way and 0 < after < x.lease.silence]
        return sorted(silent, key=lambda each: each.lease.last_heard)

    def _make_room(self, asker: str, pool: Pool, needed: float) -> bool:
        """Ends silent contexts to free `needed` bytes in `pool`, unless that would not do.

        It returns whether it did. `asker` is the fingerprint of the context that is short.
        """
        chosen = []
        for context in self._giving_way():
            is_other = context.identity.fingerprint != asker
            if needed > 0 and is_other and (used := context.meter.account.used_in(pool)):
                chosen.append(context)
                needed -= used
        if needed <= 0:
            for context in chosen:
                self._give_way(context, "its memory")
        return needed <= 0

    def _give_way(self, context: Context, what: str) -> None:
        self.end(
            context,
            "the context's lease ran out early: it had been silent for "
            f"{context.lease.silence:.0f} s, and another needed {what}",
        )

    @property
    def idle(self) -> bool:
        """Whether no executor has an op queued or running."""
        return all(
            each.idle for context in self.contexts() for each in list(context.executors.values())
        )

    def status(self, caller: Caller) -> pb.StatusReply:
        """Answers a Status call. The totals cover all contexts, and the list only the caller's."""
        contexts = [status_of(context) for context in self.contexts()]
        totals = Usage(
            sum(each.live_tensors for each in contexts),
            sum(each.live_bytes for each in contexts),
        )
        if shared := [slot for each in list(self._shared.values()) for slot in each.slots()]:
            held = (slot for context in self.contexts() for slot in context.handles.held())
            totals = usage_of(self.engine, [*shared, *held])
        return pb.StatusReply(
            pid=os.getpid(),
            contexts=len(contexts),
            live_tensors=totals.tensors,
            live_bytes=totals.bytes,
            devices=self.engine.device_names,
            release=RELEASE,
            tensorflow=self.engine.version,
            functions=max(self.engine.runtime.function_count() - len(self.engine.own_functions), 0),
            fused_ops=self.activity.events["fused"],
            failed_fusions=self.activity.events["fusion failed"],
            uptime_seconds=self.uptime,
            context_list=[each for each in contexts if caller.may_see(each.user)],
            max_memory=self.max_memory,
            restarts=self.life.restarts,
            gpus=self.gpu_statuses(),
            gpu_problem=self.gpu_problem,
            tf32=self.settings.tf32,
            state=self.state_status(),
        )

    def gpu_statuses(self) -> list[pb.GpuStatus]:
        return [
            pb.GpuStatus(
                device=gpu.name,
                model=gpu.model,
                used_bytes=max(pool.used, 0),
                limit=0 if pool.limit == math.inf else int(pool.limit),
            )
            for gpu, pool in zip(self.engine.gpus.all, self.gpu_memories, strict=True)
        ]

    def state_status(self) -> pb.StateStatus | None:
        """Describes the state folder, if there is one. It walks no tensors."""
        return None

    def contexts(self) -> list[Context]:
        with self._lock:
            return list(self._contexts.values())
