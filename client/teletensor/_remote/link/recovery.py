"""The time between a worker losing a context and the client opening another there."""

from teletensor._remote.link.failures import Failures
from teletensor._remote.link.items import Instruction, Item, Op
from teletensor._wire import worker_pb2 as pb


class Recovery:
    """Stands in for the worker. It fails what needs a lost handle, and keeps the rest to be sent.

    Nothing here was ever sent, so no op runs twice. The program learns of the loss at once, even
    if the worker never comes back, and no context is opened until there is work for one.
    """

    def __init__(self, error: pb.Error, failures: Failures) -> None:
        self.error = error
        self.below = error.origin  # Each handle under this is lost, but for the survivors.
        self.kept: list[Item] = []
        self.answers: list[pb.Answer] = []  # For the link to deliver.
        self.ended_copies: list[int] = []  # For the link to report.
        self._survivors: set[int] = set()
        self._busy: set[int] = set()  # Executors with kept ops.
        self._failures = failures

    def took(self, handle: int) -> bool:
        """Whether the handle's value went with the context."""
        return handle < self.below and handle not in self._survivors

    def sift(self, item: Item) -> None:
        """Keeps an item for the next context, or else does what a worker would have done."""
        if isinstance(item, Op):
            keep = self.sift_op(item)
        elif isinstance(item, Instruction):
            keep = item.recover(self)
        else:
            keep = self.has_work  # A free.
        if keep:
            self.kept.append(item)

    # The rest is the `StandIn` that instructions are given.

    def sift_op(self, op: Op) -> bool:
        lane, signature = op.lane, op.signature
        handles = (ref for ref in op.refs[: signature.message.inputs] if type(ref) is int)
        if lane.stopped_by is None and all(map(self.will_have, handles)):
            self.define(op.id, len(signature.outputs))
            self._busy.add(lane.id)
            return True
        self.lose(op.id, len(signature.outputs))
        lane.refund(1)
        if signature.effect or lane.stop_on_error:
            failure = pb.Failure(
                executor=lane.id, op=op.id, error=self.error, no_output=signature.effect
            )
            self._failures.record(lane, failure)
        return False

    @property
    def has_work(self) -> bool:
        return bool(self.kept)

    def will_have(self, handle: int) -> bool:
        return handle in self._survivors

    def will_run(self, executor: int) -> bool:
        return executor in self._busy if executor else bool(self._busy)

    def define(self, first: int, count: int = 1) -> None:
        self._survivors.update(range(first, first + count))

    def lose(self, first: int, count: int = 1) -> None:
        self.below = max(self.below, first + count)

    def end_copy(self, handle: int) -> None:
        self.ended_copies.append(handle)

    def answer(self, request: int, *, lost: bool) -> None:
        value = pb.Value(error=self.error) if lost else None
        self.answers.append(pb.Answer(request=request, value=value))
