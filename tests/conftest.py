import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

import teletensor as tt
from teletensor._remote.transport.grpc_calls import evict
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.addresses import parse_address
from teletensor._wire.credentials import Credentials
from tests.support.gpu import simulated_gpu
from tests.support.workers import Daemon

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
for name in [name for name in os.environ if name.startswith("TELETENSOR_")]:
    del os.environ[name]
# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on simulated GPUs")
    parser.addoption("--state", action="store_true", help="give the shared workers state folders")


def pytest_configure(config):
    """With --gpu, tests that pick from `ctx.devices` find a GPU in place of each CPU."""
    if config.getoption("--gpu"):
        every = tt.Context.devices.fget
        gpus = lambda ctx: [x for x in every(ctx) if "GPU" in str(x)] or every(ctx)  # noqa: E731
        tt.Context.devices = property(gpus)


def pytest_runtest_setup(item):
    if item.config.getoption("--gpu") and item.get_closest_marker("cpu_only"):
        pytest.skip("it is about CPUs")
    if sys.platform != "linux" and item.get_closest_marker("linux"):
        pytest.skip("it needs Linux")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A test that fails may leave a killed client's tensors, which later tests would count."""
    report = yield
    if report.failed and report.when == "call":
        for address in item.funcargs.get("_daemons", ()):
            evict(pb.EvictRequest(), parse_address(address), Credentials(), 30)
    return report


@pytest.fixture
def no_collections():
    """Turns the garbage collector off.

    With TensorFlow imported and a busy machine, a full collection stops every thread for seconds.
    """
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def mounted(tmp_path_factory):
    return tmp_path_factory.mktemp("a mount")


@pytest.fixture(scope="session")
def _daemons(request, data_root, mounted, tmp_path_factory):
    """The two workers that most tests share. The first has files, and the second two CPUs."""
    files = ("--data-root", data_root, f"--mount=disk={mounted}", "--mount=ram=memory://bucket/in")
    one, two = map(simulated_gpu, (1, 2)) if request.config.getoption("--gpu") else (None, None)
    if request.config.getoption("--state"):
        one, two = (
            {**(x or {}), "TELETENSOR_STATE_DIR": str(tmp_path_factory.mktemp("state"))}
            for x in (one, two)
        )
    with Daemon(*files, env=one) as first, Daemon("--cpu-devices", "2", env=two) as second:
        yield [first.address, second.address]
        assert "Traceback" not in first.output() + second.output()


@pytest.fixture(scope="module")
def cluster(_daemons):
    """Their addresses. What a fault test has left on them is evicted first."""
    for address in _daemons:
        evict(pb.EvictRequest(connected=True), parse_address(address), Credentials(), 30)
    return _daemons


@pytest.fixture
def ctx(cluster):
    with tt.connect(cluster) as context:
        yield context


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow
