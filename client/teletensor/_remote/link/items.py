"""What the program posts to a link: ops, frees, and a class for each other instruction.

Each instruction says how it is written into a batch, and what becomes of it if its context is lost
before it is sent. A new one therefore needs no change in the encoder or in recovery.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, Protocol

from teletensor._core.signature import Signature
from teletensor._remote.link.lane import Lane
from teletensor._wire import worker_pb2 as pb


@dataclass(slots=True, init=False)
class Op:
    """One op. Its outputs are the handles `id`, `id + 1` and so on.

    One is made for every op, and setting its fields costs less than a call of `__init__`.
    """

    lane: Lane
    device: int  # Its place in the worker's list.
    signature: Signature
    code: CodeType  # With `offset`, the program's line. Only the sender works that out.
    offset: int
    id: int
    refs: list[Any]  # Each input's `Handle.ref`, and then any immediates.


# The id of a handle or an executor that nothing will name again. It is a bare int because a
# handle's finalizer posts it, and that may run no Python code.
Free = int


@dataclass(frozen=True, eq=False)
class Route:
    """The workers whose offers another may read. It is defined once for each link, by identity."""

    sources: Sequence[pb.Ticket]


class BatchWriter(Protocol):
    """The batch that is being filled."""

    def write(self, opcode: int, *operands: int) -> None: ...

    def ask(self, opcode: int, request: int, subject: int) -> None:
        """Writes an instruction that the worker will answer."""

    def spend(self, lane: Lane, device: int, credit: int) -> None:
        """Selects an executor and a device, and takes credit."""

    def attach(self, payload: pb.Value | pb.Ticket | pb.GraphTask) -> int:
        """Adds an operand that is a message, and returns its index."""

    def drop(self, signature: Signature) -> None: ...

    def route(self, route: Route) -> int:
        """Returns the number of a route, which it defines if need be."""

    def prepare(self, op: Op, credit: int) -> tuple[int, int, int]:
        """Readies an op that an instruction queues. Returns its signature, site and constant."""


class StandIn(Protocol):
    """What acts for a worker that has lost its context."""

    @property
    def has_work(self) -> bool:
        """Whether anything has been kept for a new context."""

    def will_have(self, handle: int) -> bool:
        """Whether a kept item makes this handle."""

    def will_run(self, executor: int) -> bool:
        """Whether this executor, or for 0 any, has a kept op."""

    def define(self, first: int, count: int = 1) -> None:
        """Notes that a kept item makes these handles."""

    def lose(self, first: int, count: int = 1) -> None:
        """Notes that these handles will never be made, and so have the error of the loss."""

    def answer(self, request: int, *, lost: bool) -> None: ...

    def sift_op(self, op: Op) -> bool:
        """Keeps an op or fails it, and says whether it is kept."""

    def end_copy(self, handle: int) -> None:
        """Reports, as the worker would have, that it no longer needs a copy's sources."""


class Instruction:
    """Anything but an op or a free."""

    __slots__ = ()

    def encode(self, batch: BatchWriter) -> None:
        raise NotImplementedError

    def recover(self, stand_in: StandIn) -> bool:
        """Deals with the loss of its context. Returns whether to keep it for the next one.

        By default it matters only beside other work, and is no reason to open a context.
        """
        return stand_in.has_work


@dataclass(slots=True)
class Put(Instruction):
    """Gives a handle a small value. A large one has been uploaded, and only takes its credit."""

    lane: Lane
    device: int
    credit: int
    handle: int
    value: pb.Value | None

    def encode(self, batch: BatchWriter) -> None:
        batch.spend(self.lane, self.device, self.credit)
        if self.value is not None:
            batch.write(pb.PUT, self.handle, batch.attach(self.value))

    def recover(self, stand_in: StandIn) -> bool:
        if self.value is None:
            self.lane.refund(self.credit)
            return False
        stand_in.define(self.handle)
        return True


@dataclass(slots=True)
class AskHandle(Instruction):
    """FETCH, DESCRIBE or SUMMARIZE."""

    opcode: int
    request: int
    handle: int

    def encode(self, batch: BatchWriter) -> None:
        batch.ask(self.opcode, self.request, self.handle)

    def recover(self, stand_in: StandIn) -> bool:
        if stand_in.will_have(self.handle):
            return True
        stand_in.answer(self.request, lost=True)
        return False


@dataclass(slots=True)
class AskExecutor(Instruction):
    """WAIT, SETTLE, FINISH or ACTIVITY, of one executor or for 0 all."""

    opcode: int
    request: int
    executor: int

    def encode(self, batch: BatchWriter) -> None:
        batch.ask(self.opcode, self.request, self.executor)

    def recover(self, stand_in: StandIn) -> bool:
        if stand_in.will_run(self.executor):
            return True
        stand_in.answer(self.request, lost=False)
        return False


@dataclass(slots=True)
class Analyze(Instruction):
    """Asks for a graph task, which needs no handle."""

    request: int
    task: pb.GraphTask

    def encode(self, batch: BatchWriter) -> None:
        batch.ask(pb.ANALYZE, self.request, batch.attach(self.task))

    def recover(self, stand_in: StandIn) -> bool:
        return True


@dataclass(slots=True)
class Export(Instruction):
    """Lets peers pull the value of `source` for as long as `handle` lives."""

    handle: int
    source: int
    ticket: pb.Ticket

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.EXPORT, self.handle, self.source, batch.attach(self.ticket))

    def recover(self, stand_in: StandIn) -> bool:
        return _recover_export(self.handle, self.source, stand_in)


@dataclass(slots=True)
class Offer(Instruction):
    """An `Export` to the workers that have `route`, in which this one has the place `rank`."""

    handle: int
    source: int
    route: Route
    rank: int

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.OFFER, self.handle, self.source, batch.route(self.route), self.rank)

    def recover(self, stand_in: StandIn) -> bool:
        return _recover_export(self.handle, self.source, stand_in)


def _recover_export(handle: int, source: int, stand_in: StandIn) -> bool:
    if stand_in.will_have(source):
        stand_in.define(handle)
        return True
    stand_in.lose(handle)
    return False


@dataclass(slots=True)
class Receive(Instruction):
    """Makes a handle for the value that a route's source offers as `offered`."""

    handle: int
    route: Route
    offered: int

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.RECEIVE, self.handle, batch.route(self.route), self.offered)

    def recover(self, stand_in: StandIn) -> bool:
        stand_in.define(self.handle)
        return True


@dataclass(slots=True)
class Collect(Instruction):
    """Runs `op` on a part of what each of a route's sources offers.

    The op's `refs` are the handle of those offers, and then any constant that it takes.
    """

    op: Op
    credit: int
    route: Route
    rank: int
    spare: int  # The first of two ids for each source, which the worker uses.
    part: pb.Part | None

    def encode(self, batch: BatchWriter) -> None:
        op, part = self.op, self.part
        signature, site, constant = batch.prepare(op, self.credit)
        cut = (0, 0, 0) if part is None else (part.axis + 1, part.start, part.stop)
        where = batch.route(self.route), self.rank, op.refs[0], self.spare
        batch.write(pb.COLLECT, *where, *cut, signature, site, op.id, constant)

    def recover(self, stand_in: StandIn) -> bool:
        if stand_in.sift_op(self.op):
            stand_in.define(self.spare, len(self.route.sources))
            return True
        self.op.lane.refund(self.credit - 1)
        stand_in.end_copy(self.op.id)
        return False


@dataclass(slots=True)
class Import(Instruction):
    """Makes a handle whose value the worker pulls from a peer."""

    handle: int
    ticket: pb.Ticket

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.IMPORT, self.handle, batch.attach(self.ticket))

    def recover(self, stand_in: StandIn) -> bool:
        stand_in.define(self.handle)
        return True


@dataclass(slots=True)
class Redirect(Instruction):
    """Gives an import another ticket to try."""

    handle: int
    ticket: pb.Ticket

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.REDIRECT, self.handle, batch.attach(self.ticket))


@dataclass(slots=True)
class Abandon(Instruction):
    """Gives an import the error in `value`, as its source has lost what it offered."""

    handle: int
    value: pb.Value

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.ABANDON, self.handle, batch.attach(self.value))


@dataclass(slots=True)
class Replace(Instruction):
    """Says that `new` is a write to `old`, so that the worker can undo it if it fails."""

    executor: int
    new: int
    old: int
    operand: int  # The right-hand side, or 0.
    began: int  # The write's ops have ids above this.

    def encode(self, batch: BatchWriter) -> None:
        batch.write(pb.REPLACE, self.executor, self.new, self.old, self.operand, self.began)

    def recover(self, stand_in: StandIn) -> bool:
        return stand_in.will_have(self.new)


@dataclass(slots=True)
class Control(Instruction):
    """CANCEL or CLEAR of an executor, RESTORE of an error's origin, or PROFILE of 1 or 0."""

    opcode: int
    operand: int

    def encode(self, batch: BatchWriter) -> None:
        batch.write(self.opcode, self.operand)


@dataclass(slots=True)
class Halt(Instruction):
    """Stops an executor on a new context, as it was stopped on the lost one."""

    lane: Lane

    def encode(self, batch: BatchWriter) -> None:
        batch.spend(self.lane, 0, 0)  # An executor exists once it has been selected.
        batch.write(pb.HALT, self.lane.id)

    def recover(self, stand_in: StandIn) -> bool:
        return False  # The link makes these afresh for each context.


@dataclass(slots=True)
class DropSignature(Instruction):
    """Frees what the worker has made of a signature, such as a traced function."""

    signature: Signature

    def encode(self, batch: BatchWriter) -> None:
        batch.drop(self.signature)


Item = Op | Free | Instruction


def effects_in(items: Sequence[Item], lane: Lane) -> int:
    """How many of the items are ops of `lane` that have no output."""
    return sum(type(item) is Op and item.lane is lane and item.signature.effect for item in items)
