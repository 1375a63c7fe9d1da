"""Has Linux confine the engine's file access, in case the op policy has a hole."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import teletensor_server
from teletensor import _wire

# From <linux/landlock.h>. The calls have these numbers on every architecture that TensorFlow has.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVS = 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1 << 0, 1 << 1, 1 << 2, 1 << 3
_REMOVE = 1 << 4 | 1 << 5
_MAKE_DIR, _MAKE_FILE, _MAKE_SOCKET = 1 << 7, 1 << 8, 1 << 9
_MAKE_LINK = 1 << 12
_REFER, _TRUNCATE = 1 << 13, 1 << 14
_RIGHTS_BY_VERSION = {1: (1 << 13) - 1, 2: (1 << 14) - 1, 3: (1 << 15) - 1}

READ = _READ_FILE | _READ_DIR
WRITE = READ | _WRITE_FILE | _REMOVE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE
SOCKETS, LINKS = _MAKE_SOCKET, _MAKE_LINK

_SYSTEM = ("/usr", "/lib", "/lib64", "/bin", "/sys", "/proc", "/nix/store", "/opt/cuda")
_SETTINGS = (
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/ssl/certs", "/etc/ssl/openssl.cnf"),
    *("/etc/pki/tls/certs", "/etc/gai.conf", "/etc/host.conf", "/etc/hosts"),
    *("/etc/nsswitch.conf", "/etc/resolv.conf", "/etc/services", "/run/systemd/resolve"),
    "/etc/nvidia",
)
_DEVICES = ("null", "zero", "random", "urandom", "nvidia*", "dri", "kfd", "dxg")


def confine(rights: dict[Path, int]) -> bool:
    """Limits this thread, and those that it starts, to `rights` and what running the code needs.

    Returns whether this Linux has Landlock.
    """
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None, use_errno=True)

    def call(number: int, *arguments: int | bytes | None) -> int:
        words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
        result: int = libc.syscall(ctypes.c_long(number), *words)
        if result < 0:
            raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
        return result

    try:
        handled = _RIGHTS_BY_VERSION[min(call(_CREATE_RULESET, None, 0, _ASK_VERSION), 3)]
    except OSError:
        return False
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    for path, allowed in (*_needed_to_run(), *rights.items()):
        try:
            opened = os.open(path, os.O_PATH)
        except OSError:
            continue
        if not stat.S_ISDIR(os.fstat(opened).st_mode):
            allowed &= _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
        call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed & handled, opened), 0)
        os.close(opened)
    libc.prctl(_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    return True


def _needed_to_run() -> Iterator[tuple[Path, int]]:
    """Yields the paths of code, system settings and devices, each with the rights to it."""
    # `python -m` puts the current folder on the path, and that may be the user's home.
    code = [each for each in sys.path if Path(each).resolve() != Path.cwd()]
    code += (os.path.dirname(_wire.__path__[0]), *teletensor_server.__path__)
    code += (os.path.join(each, "lib") for each in (sys.prefix, sys.base_prefix))
    code += os.environ.get("LD_LIBRARY_PATH", "").split(":")
    code += (os.environ.get(name, "") for name in ("CUDA_HOME", "CUDA_DIR"))
    for path in filter(None, (*_SYSTEM, *code)):
        yield Path(path), READ | _EXECUTE
    for path in _SETTINGS:
        yield Path(path), READ
    for pattern in _DEVICES:
        for device in Path("/dev").glob(pattern):
            yield device, READ | _WRITE_FILE | _TRUNCATE
    yield Path("/proc/self/task"), READ | _WRITE_FILE | _TRUNCATE  # CUDA names its threads there.
