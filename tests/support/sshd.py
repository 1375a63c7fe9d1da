"""A real sshd on loopback, and an `ssh` whose configuration knows only of it."""

import contextlib
import getpass
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.proxy import Proxy
from tests.support.workers import COMMAND, answers, eventually, gone, unused_address

_SERVER = """
ListenAddress {address}
HostKey {folder}/host
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv {variables}
"""
_CLIENT = """
Host box other
    HostName 127.0.0.1
    Port {port}
    User {user}
Host hidden
    HostName 127.0.0.1
    Port {direct}
    ProxyJump box
Host stranger
    HostName 127.0.0.1
    Port {port}
    PubkeyAuthentication no
Host *
    IdentityFile {folder}/key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    StrictHostKeyChecking accept-new
"""


class Sshd:
    """Logins to `box` and `other` pass through `network`, which can cut them.

    `path` is a PATH on which `ssh` reads this one's configuration, and not the user's.
    """

    def __init__(self, folder, settings=""):
        if not (program := shutil.which("sshd") or shutil.which("/usr/sbin/sshd")):
            pytest.skip("it needs sshd")
        self.folder, address = folder, unused_address()
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        for name in ("host", "key"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
            subprocess.run(command, check=True)
        self.variables = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "XDG_STATE_HOME": str(folder),
        }
        variables = " ".join(f'"{name}={value}"' for name, value in self.variables.items())
        text = _SERVER.format(address=address, folder=folder, variables=variables)
        (folder / "sshd_config").write_text(text + settings)
        self._process = subprocess.Popen([program, "-D", "-f", folder / "sshd_config"])
        eventually(lambda: answers(address))
        self.network = Proxy(address)
        self.port, direct = (each.split(":")[1] for each in (self.network.address, address))
        config = folder / "config"
        user = getpass.getuser()
        config.write_text(_CLIENT.format(port=self.port, direct=direct, user=user, folder=folder))
        (wrapper := folder / "bin/ssh").parent.mkdir()
        real = shlex.join([shutil.which("ssh"), "-F", str(config)])
        wrapper.write_text(f'#!/bin/sh\nexec {real} "$@"\n')
        wrapper.chmod(0o755)
        self.path = f"{wrapper.parent}:{os.environ['PATH']}"

    def workers(self):
        """The records of the workers that are running."""
        records = []
        for file in self.folder.glob("teletensor/*/*.json"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                records.append(json.loads(file.read_text()))
        return [each for each in records if not gone(each["pid"])]

    def stop_workers(self):
        """Runs `teletensor stop` as if on the host."""
        env = os.environ | self.variables
        return subprocess.run([*COMMAND, "stop"], env=env, capture_output=True, text=True).stdout

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        if self.workers():
            self.stop_workers()
        self.network.__exit__()
        self._process.kill()
        self._process.wait()
