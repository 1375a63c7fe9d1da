"""Data that fits no one worker, what crosses between workers, and the loss of one."""

import os
import signal

import numpy as np
import pytest
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

import teletensor as tt
from teletensor.errors import WorkerLostError, WorkerUnreachableError
from tests.support.proxy import Proxy
from tests.support.usage import MIB
from tests.support.workers import Daemon, eventually, status

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error:.* gathers a")]
SHAPE = (1_000_000, 64)  # In float64, 488 MiB.


@pytest.fixture(scope="module")
def small_workers(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    flags = ("--max-memory", "400MiB", "--data-root", root)
    with Daemon(*flags) as first, Daemon(*flags) as second:
        yield [first.address, second.address], root
    for file in root.iterdir():
        file.unlink()


def test_a_file_larger_than_either_worker(small_workers):
    addresses, root = small_workers
    samples = np.lib.format.open_memmap(root / "samples.npy", "w+", np.float64, SHAPE)
    np.random.default_rng(0).random(out=samples)
    mean = samples.mean(axis=0)
    with tt.connect(addresses, placement="explicit") as ctx:
        mesh = tt.Mesh(ctx.devices)
        x = tt.load("samples.npy", remote=True, device=mesh)
        x -= x.mean(axis=0)
        covariance = x.T @ x / len(x)
        expected = samples.T @ samples / len(samples) - np.outer(mean, mean)
        np.testing.assert_allclose(covariance.numpy(), expected, atol=1e-12)
        tt.save("centred.npy", x, remote=True)
        tt.save("centred", {"x": x}, remote=True)
        del x
        columns = tt.load("centred", mesh.layout(None, "x"), remote=True)["x"]
        np.testing.assert_allclose(columns[::99_999].numpy(), samples[::99_999] - mean)
        assert ctx.stats().bytes_sent + ctx.stats().bytes_received < MIB
    saved = np.load(root / "centred.npy", mmap_mode="r")
    np.testing.assert_allclose(saved[::997], samples[::997] - mean, atol=1e-12)


def test_a_load_that_fits_nowhere_is_one_error(small_workers):
    addresses, root = small_workers
    np.lib.format.open_memmap(root / "huge.npy", "w+", np.float64, (2, *SHAPE))
    with tt.connect(addresses) as ctx:
        with pytest.raises(MemoryError):
            tt.load("huge.npy", tt.Mesh(ctx.devices), remote=True)
        ctx.sync()


@pytest.mark.parametrize("names", [("x",), (None, "x")])
def test_nothing_is_made_whole_on_the_way(small_workers, names):
    with tt.connect(small_workers[0], default_float=tt.float64) as ctx:
        layout = tt.Mesh(ctx.devices).layout(*names)
        for make, mean in (
            (lambda: tt.full(SHAPE, 2.0, device=layout), 2),
            (lambda: tt.asarray(np.broadcast_to(3.0, SHAPE), device=layout), 3),
            (lambda: tt.random.default_rng(0, device=layout).normal(5, 2, SHAPE), 5),
            (lambda: tt.Variable(tt.ones(SHAPE, device=layout)), 1),
            (lambda: tt.eye(8000, device=layout), 1 / 8000),
        ):
            assert float(make().mean()) == pytest.approx(mean, rel=1e-3)


@pytest.fixture(scope="module")
def watched():
    """Two workers that reach each other only through proxies, which count the bytes."""
    with (
        Daemon("--no-data-port") as first,
        Daemon("--no-data-port") as second,
        Proxy(first.address) as one,
        Proxy(second.address) as other,
        tt.connect([one.address, other.address], shared_memory=False) as ctx,
    ):
        yield tt.Mesh(ctx.devices), lambda: sum(x.bytes_up + x.bytes_down for x in (one, other))


def stencil(x):
    x[1:-1, 1:-1] = (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4
    return x


def gradient_of_mean(x):
    return tt.grad(lambda x: tt.tanh(x[1:] @ x[0]).mean())(x)


# Each with the most that may cross, as a share of its input. A gather would be a half or more.
@pytest.mark.parametrize(
    ("function", "share"),
    [
        (stencil, 0.01),
        (gradient_of_mean, 0.01),
        (lambda x: (x - x.mean(0)) / x.std(0) * x.max() + x.argmin(), 0.01),
        (lambda x: x.T @ x, 0.02),
        (lambda x: tt.cumsum(x, axis=0).reshape(-1, 2, 32).T, 0.01),
        (lambda x: x[x[:, 0] > 0.5], 0.01),
        (lambda x: x[x > 0.5], 0.01),
        (lambda x: x[np.arange(0, len(x), 1000)], 0.01),
        (lambda x: tt.concat([x[:1], x, x[-1:]]), 0.01),
        (lambda x: tt.concat([x, x], axis=1), 0.01),
        (lambda x: tt.linalg.svd(x, full_matrices=False).U, 0.02),
        (lambda x: tt.linalg.qr(x).Q, 0.02),
        (lambda x: tt.sort(x.ravel()), 0.55),
    ],
)
def test_what_crosses_between_workers(watched, function, share):
    mesh, crossed = watched
    array = np.random.default_rng(0).random((60_000, 64))
    x = tt.asarray(array, device=mesh)
    before, total = crossed(), float(abs(result := function(x)).sum())
    assert crossed() - before < share * array.nbytes
    assert max(each.size for each in result.shards) < 0.6 * result.size or result.nbytes < MIB
    assert total == pytest.approx(
        float(abs(function(tt.asarray(array, device=mesh.devices[0]))).sum())
    )


@pytest.mark.parametrize(
    ("make", "learnt"),
    [
        (StandardScaler, "scale_"),
        (lambda: PCA(3), "components_"),
        (lambda: PCA(3, svd_solver="full"), "components_"),
        (
            lambda: PCA(
                3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0
            ),
            "components_",
        ),
        (lambda: Ridge(solver="svd"), "coef_"),
    ],
)
def test_scikit_learn_fits_unchanged_and_never_gathers(cluster, make, learnt):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(50_001, 12)) * 2.0 ** np.arange(12) + 3
    targets = samples @ rng.normal(size=12)
    theirs = make().fit(samples, targets)
    with tt.connect(cluster, placement="explicit") as ctx, config_context(array_api_dispatch=True):
        x, y = tt.to_device([samples, targets], tt.Mesh(ctx.devices))
        ours = make().fit(x, y)
        method = "predict" if learnt == "coef_" else "transform"
        found = getattr(ours, method)(x)
        assert ctx.stats().bytes_received < 50_000
        assert found.layout == x.layout
        found, fitted = tt.fetch([found, getattr(ours, learnt)])
    np.testing.assert_allclose(fitted, getattr(theirs, learnt), atol=1e-7)
    np.testing.assert_allclose(found, getattr(theirs, method)(samples), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.* is not answering", "ignore:the context closed")
@pytest.mark.parametrize("error", [WorkerLostError, WorkerUnreachableError])
def test_a_lost_worker_fails_what_needs_its_shards(cluster, error):
    patience = 60 if error is WorkerLostError else 1
    with (
        Daemon() as doomed,
        tt.connect([doomed.address, cluster[0]], reconnect_timeout=patience) as ctx,
    ):
        mesh = tt.Mesh(ctx.devices)
        x, copied = tt.arange(8.0, device=mesh), tt.arange(8.0, device=mesh.layout())
        ctx.sync()
        # The supervisor starts another engine, unless it is killed itself.
        os.kill(
            status(doomed.address)["pid"] if patience > 1 else doomed.process.pid, signal.SIGKILL
        )

        def check_the_rest():
            assert (x[5:] * 2).tolist() == [10, 12, 14]
            assert x.shards[1].tolist() == [4, 5, 6, 7]
            assert (copied + 1).tolist() == list(range(1, 9))

        def fails(compute):
            try:
                compute().numpy(timeout=100)
            except error as raised:
                return doomed.address in str(raised)

        eventually(lambda: fails(lambda: x))
        check_the_rest()
        assert all(map(fails, (x.sum, lambda: x[:2], lambda: tt.sort(-x), lambda: x[x > 1])))
        if error is WorkerLostError:  # Otherwise the other worker is still waiting for its part.
            check_the_rest()
            assert float(tt.ones(8, device=mesh).sum()) == 8
