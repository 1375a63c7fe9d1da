"""Results on a GPU, whose kernels are fewer than a CPU's, and check nothing."""

import contextlib

import numpy as np
import pytest

import teletensor as tt
from tests.support.gpu import simulated_gpu
from tests.support.workers import Daemon, run

pytestmark = pytest.mark.gpu
modes = pytest.mark.parametrize("mode", [lambda f: f, tt.function], ids=["op by op", "traced"])


def fallbacks(program):
    with tt.profile() as profile:
        tt.fetch(program())
    return {each.name for each in profile.ops if "CPU fallback" in each.how}


def test_the_doctor_finds_nothing_wrong(gpu_worker):
    ended = run("doctor", gpu_worker.address)
    assert (ended.returncode, ended.stderr) == (0, ""), ended.stdout
    assert ("sorting stays on the GPU" in ended.stdout) is gpu_worker.has_kernels


def test_a_dataset_feeds_the_gpu(gpu, tf):
    rows = np.arange(12, dtype="f").reshape(6, 2)
    dataset = tf.data.Dataset.from_tensor_slices({"x": rows, "y": list("abcdef")}).batch(4)
    batches = [((each["x"] * 2).numpy(), each["y"].numpy()) for each in tt.from_tf(dataset)]
    np.testing.assert_array_equal(np.concatenate([x for x, _ in batches]), rows * 2)
    assert batches[1][1].tolist() == [b"e", b"f"]


@modes
@pytest.mark.parametrize(
    "dtype", ["complex64", "complex128", "bfloat16", "int8", "int32", "uint64"]
)
def test_variables_of_any_dtype_are_updated(gpu, mode, dtype):
    variable = tt.Variable(tt.ones(3, dtype=getattr(tt, dtype)))

    def update():
        variable.assign_add(variable + variable)
        variable.assign_sub(tt.ones_like(variable))
        return variable * variable

    assert mode(update)().numpy().tolist() == [4, 4, 4]
    assert variable.numpy().tolist() == [2, 2, 2]


@modes
@pytest.mark.parametrize("dtype", [tt.bfloat16, tt.float16, tt.float32], ids=str)
@pytest.mark.parametrize(
    "kind", [lambda: tt.optim.SGD(0.1, 0.9), tt.optim.Adam], ids=["SGD", "Adam"]
)
def test_optimizers_do_as_on_the_cpu(gpu, mode, dtype, kind):
    def trained():
        weights, optimizer = tt.Variable(tt.arange(4, dtype=dtype)), kind()
        step = mode(lambda: optimizer.apply([weights * 2], [weights]))
        for _ in range(3):
            step()
        return weights.numpy()

    on_gpu = trained()
    with tt.device("CPU:0"):
        np.testing.assert_array_equal(on_gpu, trained())


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint32"])
def test_ops_with_no_kernel_run_inside_control_flow(gpu, dtype):
    @tt.function
    def program(x):
        order = tt.cond(x[0] > 0, lambda: tt.argsort(x), lambda: tt.argsort(x, descending=True))
        return tt.while_loop(lambda n: n < 5, lambda n: n + tt.argmax(x), order[0])

    assert int(program(tt.asarray(np.array([3, 1, 9], dtype)))) == 5


def written(x, index, value=-1.0):
    x = tt.asarray(x, copy=True)
    x[index] = value
    return x


BAD_INDICES = {
    "read": lambda x, i: x[i],
    "read on two axes": lambda x, i: x[i, i * 0],
    "take": lambda x, i: tt.take(x, i, axis=1),
    "take_along_axis": lambda x, i: tt.take_along_axis(x, tt.reshape(i, (1, -1)), axis=1),
    "variable": lambda x, i: tt.Variable(x)[i],
    "write": written,
    "write on two axes": lambda x, i: written(x, (i * 0, i)),
    "cross_entropy": lambda x, i: tt.nn.cross_entropy(x[:2], i),
}


@modes
@pytest.mark.parametrize("bad", [4, -5, 1 << 40])
@pytest.mark.parametrize("name", BAD_INDICES)
def test_an_index_out_of_range_is_an_error(gpu, mode, name, bad):
    x, use = tt.reshape(tt.arange(16.0), (4, 4)), BAD_INDICES[name]
    use = use if name == "variable" else mode(use)
    index = tt.asarray([1, bad]) + 0  # The client would itself refuse one that it knows.
    with tt.device("CPU:0"), pytest.raises(tt.errors.InvalidArgumentError) as on_cpu:
        use(x, index).numpy()
    with pytest.raises(type(on_cpu.value)):
        use(x, index).numpy()
    assert use(x, tt.asarray([1, 3])).numpy().size


@modes
@pytest.mark.parametrize("bad", [4, -5])
@pytest.mark.parametrize("device", ["CPU:0", "GPU:0"])
def test_a_gradient_through_a_bad_index_is_an_error(gpu, mode, device, bad):
    gradient = mode(tt.grad(lambda x, i: x[i].sum()))
    with tt.device(device):
        assert gradient(tt.ones(4), tt.asarray([1, -4]) + 0).numpy().tolist() == [1, 1, 0, 0]
        with pytest.raises(tt.errors.InvalidArgumentError):
            gradient(tt.ones(4), tt.asarray([1, bad]) + 0).numpy()
    with contextlib.suppress(IndexError):  # The forward pass has failed too.
        gpu.sync()


@pytest.mark.parametrize("op", ["UnsortedSegmentSum", "UnsortedSegmentMax"])
def test_a_segment_out_of_range_is_an_error_and_a_negative_one_is_left_out(gpu, op):
    def reduced(*ids):
        data, numbers = tt.asarray([1.0, 2.0, 3.0]), tt.asarray(ids) + 0
        return getattr(tt.raw_ops, op)(data=data, segment_ids=numbers, num_segments=2).numpy()

    assert reduced(1, -1, 0).tolist() == [3, 1]
    with pytest.raises(tt.errors.InvalidArgumentError, match=" 2 is out of range"):
        reduced(1, 2, 0)


@modes
def test_the_last_write_to_a_position_wins(gpu, mode):
    rng = np.random.default_rng(0)
    index, values = rng.integers(-50, 50, 10_000), rng.random((10_000, 3), "f")
    wanted = np.zeros((50, 3), "f")
    wanted[index] = values
    got = mode(written)(tt.zeros((50, 3)), tt.asarray(index), tt.asarray(values))
    np.testing.assert_array_equal(got.numpy(), wanted)


@modes
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int64"])
@pytest.mark.parametrize("divide", [tt.floor_divide, tt.remainder])
def test_integer_division_by_zero_is_an_error(gpu, mode, dtype, divide):
    x = tt.asarray(np.array([7, 0], dtype))
    with pytest.raises(tt.errors.InvalidArgumentError, match="division by zero"):
        mode(divide)(x, x).numpy()


def test_the_profile_marks_what_falls_back(gpu, gpu_worker):
    x = tt.asarray(np.random.default_rng(0).random((8, 64), "f"))
    assert fallbacks(lambda: tt.raw_ops.Eig(input=x[:, :8], Tout=tt.complex64)) >= {"Eig"}
    with tt.profile() as profile:
        tt.raw_ops.AsString(input=x).numpy()
    assert "CPU fallback" in repr(profile)
    with tt.device("CPU:0"):
        assert not fallbacks(lambda: tt.raw_ops.AsString(input=x))
    if gpu_worker.has_kernels:
        usual = [tt.sort, tt.argsort, tt.nn.softmax, tt.tanh, lambda x: x @ x.T, tt.argmax]
        usual += [lambda x: tt.sort(x, axis=0, descending=True), tt.grad(lambda x: (x * x).mean())]
        assert not fallbacks(lambda: [each(x) for each in usual])


def test_values_move_between_gpus(gpu):
    value = np.random.default_rng(0).random(5_000_000)  # Several of a download's pieces.
    x = tt.asarray(value).to_device("GPU:1") * 2
    assert str(x.device).endswith("GPU:1")
    np.testing.assert_array_equal(x.numpy(), value * 2)


def test_tf32_is_used_only_when_asked_for():
    a = np.random.default_rng(0).standard_normal((128, 128), "f")
    for flags, least, most in (((), 0, 1e-4), (("--tf32",), 1e-3, 1e-1)):
        with Daemon(*flags, env=simulated_gpu()) as worker, tt.connect(worker.address):
            x = tt.asarray(a)
            assert least <= abs((x @ x).numpy() - a.astype(float) @ a).max() < most
            if flags:
                ended = run("doctor", worker.address)
                assert (ended.returncode, "--tf32 is set" in ended.stdout) == (0, True)
