"""Workers on machines that the system's `ssh` can log in to."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from teletensor._core.device import Device
from teletensor._launch.connect import open_context
from teletensor._launch.tunnels import Launch
from teletensor._remote.cluster.context import Context
from teletensor._remote.cluster.options import Options, numpy_settings
from teletensor._remote.tensors.device_context import Placement
from teletensor._wire.addresses import Address, parse_ssh_host
from teletensor._wire.credentials import TLS, Credentials
from teletensor._wire.device_names import address_space
from teletensor._wire.errors import InvalidArgumentError, InvalidTypeError

Words = str | Sequence[str | int | os.PathLike[str]]

# Flags that would take the worker from behind its tunnel, or keep us out of it.
_TAKEN = ("--listen", "--advertise", "--token", "--tls-cert", "--tls-key", "--parent")


def ssh(
    hosts: str | Sequence[str],
    command: Words | os.PathLike[str] = "teletensor",
    args: Words = (),
    ssh_options: Words = (),
    keep: bool = False,
    *,
    timeout: float = 10,
    lease: float | None = None,
    device: Device | str | None = None,
    default_float: Any = None,
    placement: Placement = "silent",
    job: str = "localhost",
    task: int = 0,
    reconnect_timeout: float = 30,
    token: str | None = None,
    tls: TLS | None = None,
    shared_memory: bool = True,
    compile: bool = False,
    reuse: bool | None = None,
    numpy: str | None = None,
) -> Context:
    """Logs in to each host, starts a worker on its loopback, and opens a context through tunnels.

    A tunnel that breaks is made again, and the tensors stay. The workers stop when the context
    closes, or when its lease ends.

    Args:
        hosts: `"host"`, `"user@host"` or `"user@host:port"`, or a list of those: the tasks of job
            `worker`. A host may be an alias from `~/.ssh/config`.
        command: What runs Teletensor there, such as `"~/venv/bin/teletensor"`. No shell reads it.
        args: Flags for `teletensor serve`, such as `["--data-root", "data"]`.
        ssh_options: Flags for `ssh`, such as `["-J", "gateway"]`.
        keep: Whether the workers stay when the context closes. Later calls then find them, with
            what was published, until `teletensor stop` is run on the host.
        timeout: Seconds for each host to answer. Prompts and the worker's start do not count.
        token, tls: They do not apply: each worker gets a new token, and ssh encrypts.
        reuse: As for `connect`. `None` means True.
        lease, device, default_float, placement, job, task, reconnect_timeout, shared_memory,
            compile, numpy: As for `connect`.
    """
    named = hosts.split(",") if isinstance(hosts, str) else hosts
    if not isinstance(named, Sequence) or isinstance(named, bytes) or not named:
        raise InvalidArgumentError(f'hosts is "user@host" or a list of those, not {hosts!r}')
    cluster = {
        address_space("worker", number): Address("", 0, ssh=parse_ssh_host(each))
        for number, each in enumerate(named)
    }
    program = [command] if isinstance(command, os.PathLike) else command
    launch = Launch(
        _words("command", program), _words("args", args), _words("ssh_options", ssh_options), keep
    )
    _check(launch)
    numpy, default_float = numpy_settings(numpy, default_float)
    options = Options(
        timeout,
        lease,
        device,
        default_float,
        placement,
        job,
        task,
        reconnect_timeout,
        Credentials.find(token, tls),
        shared_memory,
        compile,
        numpy,
    )
    return open_context(cluster, options, launch, reuse=True if reuse is None else reuse)


def _words(name: str, given: Words) -> tuple[str, ...]:
    """Reads a list of words. A string is split at spaces, unless they are in quotes."""
    if isinstance(given, str):
        try:
            return tuple(shlex.split(given))
        except ValueError as error:
            raise InvalidArgumentError(f"{name}: {str(error).lower()} in {given!r}") from None
    if not (
        isinstance(given, list | tuple)
        and all(isinstance(each, str | int | os.PathLike) for each in given)
    ):
        raise InvalidTypeError(f"{name} must be a list of strings, not {given!r}")
    return tuple(os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in given)


def _check(launch: Launch) -> None:
    if not launch.command:
        raise InvalidArgumentError("command is empty")
    if not isinstance(launch.keep, bool):
        raise InvalidTypeError(f"keep must be True or False, not {launch.keep!r}")
    if any("\0" in each for each in (*launch.command, *launch.args, *launch.ssh_options)):
        raise InvalidArgumentError("a command or a flag cannot have a NUL character")
    if launch.ssh_options and not launch.ssh_options[0].startswith("-"):
        raise InvalidArgumentError(
            f'ssh_options are flags for ssh, such as ["-o", "{launch.ssh_options[0]}"]'
        )
    for flag in (each.partition("=")[0] for each in launch.args):
        if flag in _TAKEN:
            raise InvalidArgumentError(
                f"args cannot have {flag}: a worker that ssh starts is reached only through its "
                "tunnel. For another kind, run `teletensor serve` there yourself"
            )
