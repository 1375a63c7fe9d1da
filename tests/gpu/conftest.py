import pytest

import teletensor as tt
from tests.support.gpu import simulated_gpu
from tests.support.workers import Daemon, status


@pytest.fixture(scope="module", params=[True, False], ids=["CUDA's kernels", "no kernels"])
def gpu_worker(request):
    """A worker with two GPUs. With no kernels, nearly every op has to fall back to the CPU."""
    with Daemon(env=simulated_gpu(2, 1024, cuda_build=request.param)) as worker:
        worker.has_kernels = request.param
        yield worker
        assert status(worker.address)["restarts"] == 0, worker.output()


@pytest.fixture
def gpu(gpu_worker):
    """A context whose default device is the first GPU."""
    with tt.connect(gpu_worker.address) as context:
        assert str(context.default_device).endswith("GPU:0")
        yield context
