import os

import pytest
from hypothesis import HealthCheck, settings

import teletensor as tt
from tests.support.workers import Daemon

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is imported.
os.environ.pop("TELETENSOR_CLUSTER", None)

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
def cluster():
    """The addresses of the two workers that most tests share. The second has two CPU devices."""
    with Daemon() as first, Daemon("--cpu-devices", "2") as second:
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
