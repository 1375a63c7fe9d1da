"""Workers with simulated GPUs. `make test-gpu` builds what they need."""

import os
from pathlib import Path

_BUILT = Path(__file__).parents[2] / ".venv/gpu"


def simulated_gpu(count=1, mebibytes=4096, *, cuda_build=True):
    """The variables for a worker. Without `cuda_build`, hardly any op has a kernel for the GPU."""
    folders = [_BUILT / name / "site-packages" for name in ("wheel", "simulator")[not cuda_build :]]
    assert all(each.is_dir() for each in folders), "run `make .venv/gpu/ready` first"
    return {
        "PYTHONPATH": ":".join(filter(None, (*map(str, folders), os.environ.get("PYTHONPATH")))),
        "SIMULATED_GPUS": str(count),
        "SIMULATED_GPU_MIB": str(mebibytes),
    }
