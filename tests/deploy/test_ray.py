import os
import signal
import warnings

import psutil
import pytest

import teletensor as tt
from tests.support.workers import eventually, gone, live

pytestmark = [
    pytest.mark.tools,
    pytest.mark.timeout(400),
    pytest.mark.filterwarnings("ignore:.*is not answering"),
]


@pytest.fixture(scope="module", autouse=True)
def ray():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # It then keeps to loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20)
    yield ray
    ray.shutdown()


def test_ray_places_and_restarts_workers():
    with tt.cluster.ray(workers=2, num_cpus=1, memory=1 << 30) as ctx:
        token = ctx._backend.members.workers[0].credentials.token
        assert live(ctx.addresses, "max_memory", token) == [1 << 30] * 2
        with pytest.raises(tt.errors.UnauthenticatedError):
            tt.connect(ctx.addresses[0])
        kept = tt.ones(1 << 20)
        for generation in range(3):  # The engine, its supervisor, and the actor.
            doomed = kept.to_device("/task:1")
            ctx.sync()
            engine = psutil.Process(live(ctx.addresses, "pid", token)[1])
            [engine, *engine.parents()][generation].send_signal(signal.SIGKILL)
            eventually(lambda engine=engine: gone(engine.pid))
            with pytest.raises(tt.errors.WorkerLostError, match="restarted"):
                doomed.numpy()
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*relays")
                assert float(tt.max((kept.to_device("/task:1") + 1).to_device("/task:0"))) == 2
                assert float(tt.max(tt.ones(1 << 20, device="/task:1").to_device("/task:0"))) == 1
        assert ctx.stats().bytes_sent < 1 << 20
        pids = live(ctx.addresses, "pid", token)
    eventually(lambda: all(map(gone, pids)))


def test_what_ray_cannot_give_is_named():
    with pytest.raises(tt.errors.UnavailableError, match="num_gpus.*'CPU': 2"):
        tt.cluster.ray(num_gpus=64, timeout=2)
    with pytest.raises(tt.errors.InvalidArgumentError, match="num_cpu"):
        tt.cluster.ray(num_cpu=1)
