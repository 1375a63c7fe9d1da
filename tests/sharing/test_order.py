"""Updates from two clients at once, and calls that must wait for this client's updates."""

import threading

import pytest

import teletensor as tt

ROUNDS = 150


def scale(v):
    v *= 1.0


def floor_divide(v):
    v //= 1.0


def scale_a_view(v):
    row = v[1]
    row **= 1.0


def add_to_an_element(v):
    v[1, 1] += 0.0
    v[1][2] *= 1.0
    v[1:][0] += 0.0


def scale_rows(v):
    v[1] *= 1.0
    v[[1]] /= 1.0


def set_another_row(v):
    v[0] = 5


def assign_what_was_read(v):
    tt.cond(v[0, 0] > -1, lambda: v.assign(v * 1.0) * 0, lambda: v * 0)


@pytest.mark.long
@pytest.mark.parametrize(
    ("update", "traced"),
    [
        *(
            (each, False)
            for each in (scale, floor_divide, scale_a_view, add_to_an_element, scale_rows)
        ),
        *((each, True) for each in (scale, set_another_row, assign_what_was_read)),
    ],
)
def test_no_other_clients_addition_is_lost(ctx, cluster, update, traced):
    v = tt.Variable(tt.zeros((2, 20_000)))
    step = tt.function(lambda: update(v)) if traced else lambda: update(v)
    step()  # Before it is published.
    ctx.publish("v", v, replace=True)
    with tt.connect(cluster) as other:
        theirs = other.lookup("v")
        with ctx.as_default():
            for _ in range(ROUNDS):
                step()
                for _ in range(3):
                    theirs.assign_add(1.0)
        other.sync()
    ctx.unpublish("v")
    assert set(v[1].tolist()) == {3 * ROUNDS}


def test_augmented_assignment_to_a_shared_variable_acts_once(ctx):
    v = tt.Variable([[1.0, 2.0], [3.0, 4.0]])
    ctx.publish("v", v, replace=True)
    v[0] += v[1]
    v[1, 1] *= 2
    v[[1, 1], [0, 0]] -= 1
    row = v[0]
    row += 1
    v.assign_add(10.0)
    v[0] = row
    ctx.unpublish("v")
    assert (v.tolist(), row.tolist()) == ([[5, 7], [12, 18]], [5, 7])


class Gate:
    """A value on the second worker that comes only when it is let through."""

    def __init__(self, ctx):
        self._device, self._executor = ctx.devices[1], tt.Executor()
        with tt.device(self._device), tt.Executor():
            self._queue = tt.raw_ops.FIFOQueueV2(component_types=[tt.int64], shapes=[[]])
            (index,) = tt.raw_ops.QueueDequeueV2(handle=self._queue, component_types=[tt.int64])
            self.value = tt.asarray([5.0])[index.reshape(())]
        self.opened = threading.Event()

    def open_later(self, index):
        def let_through():
            self.opened.set()
            with self._executor:
                tt.raw_ops.QueueEnqueueV2(
                    handle=self._queue, components=[tt.asarray(index, device=self._device)]
                )

        threading.Timer(0.5, let_through).start()  # A worker calls itself blocked after 0.25 s.


CALLS = {
    "barrier": lambda ctx, v: ctx.barrier("b", 1),
    "publish": lambda ctx, v: ctx.publish("p", 1, ttl=1, replace=True),
    "put": lambda ctx, v: tt.Queue("q", 4).put(1),
    "close": lambda ctx, v: tt.Queue("closing", 4).close(),
    "kv.set": lambda ctx, v: ctx.kv.set("k", 1),
    "save": lambda ctx, v: tt.save("order.npy", v, remote=True),
}


@pytest.mark.parametrize("name", CALLS)
def test_telling_others_waits_for_an_update_that_waits_for_another_worker(ctx, name):
    v, gate = tt.Variable(0.0), Gate(ctx)
    v.assign_add(gate.value)
    gate.open_later(index=7)
    with pytest.raises(IndexError):
        CALLS[name](ctx, v)
    assert gate.opened.is_set()


def test_a_timeout_covers_that_wait(ctx):
    v, gate = tt.Variable(0.0), Gate(ctx)
    v.assign_add(gate.value)
    with pytest.raises(TimeoutError, match="updates"):
        ctx.barrier("b", 1, timeout=0.3)
    gate.open_later(index=0)
    ctx.barrier("b", 1)
    assert gate.opened.is_set() and float(v) == 5
