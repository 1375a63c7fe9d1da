"""Workers with simulated GPUs. `make test-gpu` builds what they need."""

from pathlib import Path

from tests.support.workers import with_modules

_BUILT = Path(__file__).parents[2] / ".venv/gpu"


def simulated_gpu(count=1, mebibytes=4096, *, cuda_build=True):
    """The variables for a worker. Without `cuda_build`, hardly any op has a kernel for the GPU."""
    folders = [_BUILT / name / "site-packages" for name in ("wheel", "simulator")[not cuda_build :]]
    assert all(each.is_dir() for each in folders), "run `make .venv/gpu/ready` first"
    return {
        **with_modules(*folders),
        "SIMULATED_GPUS": str(count),
        "SIMULATED_GPU_MIB": str(mebibytes),
    }
