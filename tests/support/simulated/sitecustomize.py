"""Makes Python on Linux lack what the system named in SIMULATED_SYSTEM lacks.

Python imports this as it starts, so workers get it too. Only Teletensor's own modules are told the
other `sys.platform`: the libraries here are builds for Linux, and would not load.
"""

import mmap
import os
import platform
import select
import signal
import socket
import sys
import types

SYSTEM = os.environ["SIMULATED_SYSTEM"]

NO_MEMFD = {os: "memfd_create MFD_CLOEXEC MFD_ALLOW_SEALING"}
LINUX_ONLY = {
    os: f"{NO_MEMFD[os]} O_PATH O_TMPFILE sched_getaffinity pidfd_open posix_fadvise eventfd",
    mmap: "MAP_POPULATE MADV_HUGEPAGE",
    socket: "MSG_CMSG_CLOEXEC SO_PEERCRED",
    select: "epoll",
}
UNIX_ONLY = {
    os: "fork register_at_fork fchmod geteuid sysconf killpg pread O_DIRECTORY O_NOFOLLOW",
    mmap: "MAP_SHARED",
    socket: "AF_UNIX MSG_NOSIGNAL MSG_DONTWAIT send_fds recv_fds",
    select: "poll",
    signal: "SIGQUIT SIGHUP SIGCHLD SIGKILL SIGALRM pthread_sigmask",
}


def remove(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            vars(module).pop(name, None)


def hide_linux(event, arguments):
    if event in ("open", "os.listdir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(arguments[0])
    if event in ("socket.bind", "socket.connect") and arguments[1][:1] in ("\0", b"\0"):
        raise FileNotFoundError("there are no abstract sockets")
    if event == "ctypes.dlsym" and arguments[1] in ("prctl", "malloc_trim", "mallopt", "syscall"):
        raise AttributeError(arguments[1])


def pretend(name, machine):
    class Sys(types.ModuleType):
        @property
        def platform(self):
            ours = sys._getframe(1).f_globals.get("__name__", "").startswith("teletensor")
            return name if ours else vars(self)["platform"]

    sys.__class__ = Sys
    platform.machine = lambda: machine
    remove(LINUX_ONLY)
    sys.addaudithook(hide_linux)


if SYSTEM == "no memfd":
    remove(NO_MEMFD)
elif SYSTEM == "windows":
    import asyncio  # noqa: F401  It looks for Unix's modules once, as it is imported.

    pretend("win32", "AMD64")
    remove(UNIX_ONLY)
    sys.modules.update(dict.fromkeys(("fcntl", "resource", "termios", "pwd", "grp")))
else:
    pretend("darwin", {"macos": "arm64", "intel mac": "x86_64"}[SYSTEM])
