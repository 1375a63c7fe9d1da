"""Gets NVIDIA's driver ready for a confined engine, and says why a GPU cannot be used.

As a script it starts the driver, and prints what went wrong, if anything.
"""

import contextlib
import ctypes
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_DRIVER_SIGNS = ("/dev/nvidia[0-9]*", "/proc/driver/nvidia/gpus/*")
_START_SECONDS = 120  # With many GPUs and no persistence daemon, it can take a minute.
_NO_LIBRARY = "its driver's library, libcuda.so.1, is not installed"


def start_driver() -> str | None:
    """Starts the driver, and returns what went wrong: "" for nothing, and None if there is no GPU.

    At its first use after a boot, the driver makes its device nodes with a setuid program. A
    confined engine could run none, and is given only the nodes that exist as it starts. This
    process cannot do it either: the driver starts threads, which Landlock would not confine.
    """
    if sys.platform != "linux":
        return None
    command = [sys.executable, "-I", "-S", __file__]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, timeout=_START_SECONDS)
    except subprocess.TimeoutExpired:
        return f"its driver did not start within {_START_SECONDS} s"
    problem = ended.stdout.strip() or (
        "its driver crashed as it started" if ended.returncode else ""
    )
    is_absent = problem == _NO_LIBRARY or "NO_DEVICE" in problem or "STUB" in problem
    return None if is_absent and not _has_hardware() else problem


def cache_folder() -> Path:
    """Returns where the driver keeps the kernels that it has compiled, and makes that if it can.

    Without it, a GPU newer than TensorFlow compiles them again at each start, for many minutes.
    """
    folder = Path(os.environ.get("CUDA_CACHE_PATH") or os.path.expanduser("~/.nv/ComputeCache"))
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def why_unused(driver_problem: str, *, is_cuda_build: bool, is_confined: bool) -> str:
    """Says why TensorFlow has found no GPU, given what `start_driver` returned."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not is_cuda_build:
        why = (
            "this TensorFlow is a build for CPUs: run `pip uninstall tensorflow-cpu`, and install "
            "Teletensor with the extra [server-gpu]"
        )
    elif visible is not None and (visible.strip() in ("", "-1") or "NO_DEVICE" in driver_problem):
        why = f"CUDA_VISIBLE_DEVICES is {visible!r}"
    elif driver_problem:
        why = f"{driver_problem}. Check that `nvidia-smi` works, and give a container `--gpus all`"
    else:
        why = (
            "its driver works, but TensorFlow could not load CUDA's libraries: install Teletensor "
            "with the extra [server-gpu]. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own reason"
        )
        why += ", and --no-landlock whether a file is out of reach" if is_confined else ""
    return f"this machine has an NVIDIA GPU that the worker cannot use: {why}"


def _has_hardware() -> bool:
    if any(map(glob.glob, _DRIVER_SIGNS)):
        return True
    for device in Path("/sys/bus/pci/devices").glob("*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return _lists_a_gpu()


def _lists_a_gpu() -> bool:
    """Asks `nvidia-smi`, which is all that shows a GPU in WSL."""
    if (program := shutil.which("nvidia-smi")) is None:
        return False
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        return b"GPU" in subprocess.run([program, "-L"], capture_output=True, timeout=10).stdout
    return False


def _try_driver() -> str:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return _NO_LIBRARY
    if not (code := cuda.cuInit(0)):
        return ""
    name = ctypes.c_char_p(b"error %d" % code)
    cuda.cuGetErrorName(code, ctypes.byref(name))
    return f"its driver did not start ({(name.value or b'').decode()})"


if __name__ == "__main__":
    print(_try_driver())
