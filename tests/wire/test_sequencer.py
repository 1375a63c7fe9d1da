import random
from collections import deque

import pytest

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.sequencer import Sequencer


class End:
    def __init__(self):
        self.sequencer = Sequencer()
        self.sent = 0
        self.delivered = []
        self.wire = deque()

    def send(self):
        self.sequencer.send(pb.Batch(frees=[self.sent]))
        self.sent += 1

    def write(self):
        message = self.sequencer.next_to_write() or self.sequencer.acknowledge(pb.Batch())
        self.wire.append(message)

    def read(self, message):
        batch = pb.Batch.FromString(message)
        if self.sequencer.receive(batch, len(message)):
            self.delivered += batch.frees


@pytest.mark.parametrize("seeds", [range(start, start + 500) for start in range(0, 2000, 500)])
def test_each_message_arrives_once_and_in_order_through_any_faults(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        ends = End(), End()
        for _ in range(120):
            near, far = rng.sample(ends, 2)
            action = rng.choices(["send", "write", "deliver", "repeat", "cut"], [4, 6, 6, 1, 1])[0]
            if action == "send":
                near.send()
            elif action == "write":
                near.write()
            elif action == "cut":
                for end in ends:
                    end.wire.clear()
                    end.sequencer.restart()
            elif near.wire:
                far.read(near.wire.popleft() if action == "deliver" else near.wire[0])
            assert far.delivered == list(range(len(far.delivered))), seed
        for near, far in (ends, ends[::-1], ends):
            for _ in range(near.sequencer.kept + 1):
                near.write()
            while near.wire:
                far.read(near.wire.popleft())
        for near, far in (ends, ends[::-1]):
            assert far.delivered == list(range(near.sent)), seed
            assert near.sequencer.kept == 0, seed


@pytest.mark.parametrize("batch", [pb.Batch(number=2), pb.Batch(ack=1)])
def test_a_gap_or_an_ack_from_the_future_is_refused(batch):
    with pytest.raises(InvalidArgumentError):
        Sequencer().receive(batch, 0)
