"""Which operating systems can run a worker, and what each needs as one starts."""

import os
import platform
import sys

from teletensor._wire.errors import FailedPreconditionError


def refuse_windows(user: str) -> None:
    """Raises on Windows, as a worker needs `fork`. Call it before importing the server."""
    if sys.platform == "win32":
        raise FailedPreconditionError(
            f"{user} needs a worker on this machine, and workers do not run on Windows: run "
            "`teletensor serve` in WSL (`wsl --install`), and reach it with tt.connect()"
        )


def is_intel_mac() -> bool:
    """Whether this is an Intel Mac, or an Intel build of Python on Apple silicon."""
    return sys.platform == "darwin" and platform.machine() == "x86_64"


def start_variables() -> dict[str, str]:
    """The environment variables to add for a worker, which the system reads only at its start."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and "hugetlb" not in tunables:
        # Faulting in a large result 4 KiB at a time can take longer than computing it.
        return {"GLIBC_TUNABLES": f"{tunables}:glibc.malloc.hugetlb=1".lstrip(":")}
    if sys.platform == "darwin" and "OBJC_DISABLE_INITIALIZE_FORK_SAFETY" not in os.environ:
        # The engine is a fork of the supervisor. If a library has ever started a thread there,
        # macOS would abort the engine at its first use of a system framework.
        return {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}
    return {}
