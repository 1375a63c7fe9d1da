"""The worker's side of a link, with integers for tensors and no I/O.

Every op gives one more than the sum of its inputs. Nothing runs until `run` is called.
"""

from collections import Counter, deque

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import CancelledError, encode_error
from teletensor._wire.sequencer import Sequencer

CREDIT = 24


def number(value):
    """An integer as a `Value`. It rides in the shape, which needs no codec."""
    return pb.Value(shape=[value])


class Slot:
    def __init__(self, value=None):
        self.value = value  # A `Value`, which may hold an error, or None while it is pending.


class FakeWorker:
    def __init__(self):
        self.incarnation = 1
        self.contexts = {}
        self.ran = Counter()  # By op id, over all contexts.

    def open(self, key):
        self.contexts.setdefault(key, FakeContext(self.ran))
        return pb.OpenReply(
            incarnation=self.incarnation, credit=CREDIT, lease_seconds=0.4, devices=["CPU:0"]
        )

    def restart(self):
        self.incarnation += 1
        self.contexts = {}

    def attach(self, message):
        """The context and epoch of a new stream, and its first reply. None if it is stale."""
        attach = pb.Batch.FromString(message).attach
        context = self.contexts.get(attach.context.key)
        if context is None or attach.context.incarnation != self.incarnation:
            return None, 0, pb.Reply(lost=pb.Error(message="it has restarted")).SerializeToString()
        if attach.epoch <= context.epoch:
            return None
        context.epoch = attach.epoch
        context.sequencer.restart()
        context.receive(attach.epoch, message)
        return context, attach.epoch, context.sequencer.acknowledge(pb.Reply())


class FakeContext:
    def __init__(self, ran):
        self.epoch = 0
        self.sequencer = Sequencer()
        self.slots = {}
        self.queues = {}  # By executor: each step is its credit, and what to call.
        self.returned = Counter()
        self._ran, self._signatures, self._losses = ran, {}, []
        self._fetches, self._reply = [], pb.Reply()

    def queued_credit(self, executor):
        return sum(credit for credit, _ in self.queues.get(executor, ()))

    def receive(self, epoch, message):
        batch = pb.Batch.FromString(message)
        if epoch == self.epoch and self.sequencer.receive(batch, len(message)):
            self._apply(batch)

    def next_message(self):
        """A reply, or a bare ack, or None if there is nothing to say."""
        for request, slot in self._fetches:
            if slot.value is not None:
                self._reply.answers.add(request=request, value=slot.value)
        self._fetches = [(request, slot) for request, slot in self._fetches if slot.value is None]
        if self._reply.ByteSize():
            self.sequencer.send(self._reply)
            self._reply = pb.Reply()
        message = self.sequencer.next_to_write()
        if message is None and self.sequencer.ack_owed:
            return self.sequencer.acknowledge(pb.Reply())
        return message

    def run(self, executor):
        """Runs the next step of an executor, unless that waits for another. Says whether it did."""
        queue = self.queues[executor]
        if not queue or queue[0][1](False) is False:
            return False
        self._give_back(executor, queue.popleft()[0])
        return True

    def _give_back(self, executor, credit):
        self.returned[executor] += credit
        self._reply.progress.add(executor=executor, returned=self.returned[executor])

    def _slot(self, handle):
        if handle in self.slots:
            return self.slots[handle]
        errors = [loss.error for loss in self._losses if handle < loss.below]
        assert errors, f"handle {handle} was never made, and no loss covers it"
        return Slot(pb.Value(error=errors[0]))

    def _apply(self, batch):
        self._losses = list(batch.losses) or self._losses
        self._signatures |= {each.id: each.inputs for each in batch.signatures}
        words, queue = deque(batch.code), None

        def take(count):
            return [words.popleft() for _ in range(count)]

        while words:
            match -words.popleft():
                case pb.SELECT:
                    queue = self.queues.setdefault(take(3)[0], deque())
                case pb.SPEND:
                    queue.append((words.popleft(), lambda cancelled: None))
                case pb.PUT:
                    handle, index = take(2)
                    self.slots[handle] = Slot(batch.values[index])
                case pb.FETCH:
                    request, handle = take(2)
                    self._fetches.append((request, self._slot(handle)))
                case pb.WAIT:
                    self._wait(*take(2))
                case pb.CANCEL:
                    self._cancel(words.popleft())
                case negated:
                    _site, id, *inputs = take(2 + self._signatures[-negated])
                    queue.append((1, self._op(id, list(map(self._slot, inputs)))))
        for handle in batch.frees:
            self.slots.pop(handle, None)

    def _op(self, id, inputs):
        output = self.slots[id] = Slot()

        def run(cancelled):
            values = [each.value for each in inputs]
            if cancelled:
                output.value = pb.Value(error=encode_error(CancelledError("cancelled")))
            elif None in values:
                return False
            else:
                self._ran[id] += 1
                failed = [each for each in values if each.HasField("error")]
                output.value = failed[0] if failed else number(1 + sum(x.shape[0] for x in values))

        return run

    def _wait(self, request, executor):
        def answer(cancelled):
            self._reply.answers.add(request=request)

        self.queues.setdefault(executor, deque()).append((0, answer))

    def _cancel(self, executor):
        queue = self.queues.get(executor, ())
        while queue:
            credit, step = queue.popleft()
            step(True)
            self._give_back(executor, credit)
