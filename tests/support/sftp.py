"""An SFTP server on loopback, for one folder."""

import os
import socket
import threading
from contextlib import contextmanager, suppress
from functools import wraps

import paramiko

USER, PASSWORD = "someone", "sesame"


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        right = (username, password) == (USER, PASSWORD)
        return paramiko.AUTH_SUCCESSFUL if right else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED


def _answering(method):
    @wraps(method)
    def answer(*args):
        try:
            result = method(*args)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answer


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, server, root):
        self.root = str(root)

    def _real(self, path):
        return self.root + self.canonicalize(path)

    @_answering
    def stat(self, path):
        about = os.stat(self._real(path))
        return paramiko.SFTPAttributes.from_stat(about, os.path.basename(path))

    @_answering
    def list_folder(self, path):
        return [self.stat(f"{path}/{name}") for name in os.listdir(self._real(path))]

    @_answering
    def open(self, path, flags, attr):
        handle = paramiko.SFTPHandle(flags)
        mode = "wb" if flags & os.O_WRONLY else "rb"
        handle.readfile = handle.writefile = open(self._real(path), mode)  # noqa: SIM115
        handle.stat = lambda: self.stat(path)
        return handle

    @_answering
    def remove(self, path):
        os.remove(self._real(path))

    @_answering
    def mkdir(self, path, attr):
        os.mkdir(self._real(path))

    @_answering
    def posix_rename(self, old, new):
        os.replace(self._real(old), self._real(new))


@contextmanager
def serving(root):
    """Gives its URI, and a list of the sessions that it has had."""
    key, sessions = paramiko.ECDSAKey.generate(), []

    def accept():
        with suppress(OSError):
            while True:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sessions.append(session := paramiko.Transport(connection))
                session.add_server_key(key)
                session.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files, root)
                session.start_server(threading.Event(), _Login())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"sftp://{USER}:{PASSWORD}@127.0.0.1:{listener.getsockname()[1]}", sessions
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            for session in sessions:
                session.close()
