import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import AlreadyExistsError, InvalidArgumentError

NAME = "/job:localhost/replica:0/task:0/device:CUSTOM:0"


class InNumPy(tt.CustomDevice):
    def copy_to(self, tensor):
        return tensor.numpy()

    def copy_from(self, value, device):
        return tt.asarray(value, device=device)

    def execute(self, op, inputs):
        return [{"AddV2": np.add, "MatMul": np.matmul}[op.name](*inputs)]


def test_a_device_of_the_programs_own(ctx):
    device = InNumPy()
    ctx.register_device(device, NAME)
    before = ctx.stats().ops
    x = tt.asarray(np.eye(2) * 2, device="/device:CUSTOM:0")
    y = x @ x + 1
    assert (str(y.device), y.shape, ctx.stats().ops) == (NAME, (2, 2), before)
    assert device.value(y).tolist() == y.numpy().tolist() == [[5, 1], [1, 5]]
    assert "5." in repr(y)
    assert (tt.ones(2, dtype=tt.float64) + y).device is device
    assert float(tt.sum(y.to_device("/task:1"))) == 12
    assert device.tensor(np.ones(3), tt.float64).shape == (3,)


def test_names_and_mixing(ctx):
    first, second = tt.LoggingDevice("/task:0"), tt.LoggingDevice("/task:1")
    with pytest.raises(InvalidArgumentError, match="full name"):
        ctx.register_device(first, "/device:CUSTOM:0")
    ctx.register_device(first, NAME)
    for taken in (NAME, str(ctx.devices[0]), str(ctx.host_device)):
        with pytest.raises(AlreadyExistsError):
            ctx.register_device(second, taken)
    a, b = tt.ones(2, device=first), tt.ones(2, device=second)
    with pytest.raises(InvalidArgumentError, match=f"{first} and {second}"):
        a + b
    assert tt.fetch(a.to_device(second) + b).tolist() == [2, 2]


def test_the_logging_device_works_with_shapes_variables_tapes_and_functions(ctx):
    device = tt.LoggingDevice(ctx.devices[1])
    with tt.device(device):
        w = tt.Variable([1.0, 2.0, 2.0])
    device.log.clear()
    assert tt.sum(w * tt.ones(3)).numpy() == 5
    assert device.log == ["ReadVariableOp", "copy_to", "Mul", "copy_to", "Sum", "copy_from"]
    assert tt.unique_values(w).shape == (2,)

    def step():
        with tt.GradientTape() as tape:
            loss = tt.sum(w * w)
        w.assign_sub(0.25 * tape.gradient(loss, w))
        return loss

    assert [float(step()), float(tt.function(step)())] == [9, 2.25]
    assert w.device is device
    assert w.numpy().tolist() == [0.25, 0.5, 0.5]


def test_a_packed_variable_as_a_graphs_target_is_the_scopes_component(ctx):
    parts = [tt.Variable(0.0, device) for device in ctx.devices[:2]]
    packed = tt.pack(parts)
    with tt.Graph() as graph:
        for part in parts:
            part.assign_add(1.0)
    with tt.device(ctx.devices[1]):
        graph.run([], targets=packed)
    assert [float(each) for each in parts] == [0, 1]


def test_a_packed_variable_is_the_one_on_the_ops_device(ctx):
    parts = [tt.Variable([10.0 * n], device) for n, device in enumerate(ctx.devices[:2])]
    packed, double = tt.pack(parts), tt.function(lambda x: packed * 2 + x)
    for n, device in enumerate(ctx.devices[:2]):
        zero = tt.zeros((), device=device)
        assert ((packed + zero).device, float((packed + zero)[0])) == (device, 10 * n)
        with tt.device(device):
            packed.assign_add(1.0)
            assert float(double(zero)[0]) == 20 * n + 2
    with tt.ParallelDevice(ctx.devices[:2]) as parallel, tt.GradientTape() as tape:
        loss = tt.sum(packed * packed)
    with parallel:
        packed.assign_sub(tape.gradient(loss, packed))
    assert [float(each[0]) for each in parts] == [-1, -11]
    tt.optim.SGD(1, 0.5).apply([tt.ones(1, device=ctx.devices[1])], [packed])
    tt.optim.SGD(1, 0.5).apply([parallel.pack([[1.0], [2.0]])], [packed])
    assert [float(each[0]) for each in parts] == [-2, -14]
    for update in (packed.assign, lambda value: packed.__setitem__(0, value)):
        with pytest.raises(InvalidArgumentError, match="which component"):
            update(0.0)
    with pytest.raises(InvalidArgumentError, match="no component"), tt.device(ctx.devices[1]):
        tt.pack(parts[:1]) + 1
