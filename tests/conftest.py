import os

import pytest
from hypothesis import HealthCheck, settings

import teletensor as tt
from tests.support.workers import Daemon

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
for name in [name for name in os.environ if name.startswith("TELETENSOR_")]:
    del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def cluster(data_root):
    """The two workers that most tests share. The first has files, and the second two CPUs."""
    with Daemon("--data-root", data_root) as first, Daemon("--cpu-devices", "2") as second:
        yield [first.address, second.address]
        assert "Traceback" not in first.output() + second.output()


@pytest.fixture
def ctx(cluster):
    with tt.connect(cluster) as context:
        yield context


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow
