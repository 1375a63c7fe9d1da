"""A real nginx in front of a worker."""

import contextlib
import shutil
import subprocess

import pytest

from tests.support.workers import answers, eventually, unused_address

_FRAME = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
    uwsgi_temp_path tmp; scgi_temp_path tmp;
    %s
}
"""


@contextlib.contextmanager
def nginx(folder, worker, settings="", address=None):
    """Gives the address of an nginx whose `location` has these settings."""
    if (program := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")) is None:
        pytest.skip("it needs nginx")
    address = address or unused_address()
    server = f"server {{ listen {address} http2; location / {{ grpc_pass {worker}; {settings} }} }}"
    (folder / "nginx.conf").write_text(_FRAME % server)
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"])
    try:
        eventually(lambda: answers(address))
        yield address
    finally:
        process.kill()
        process.wait()
