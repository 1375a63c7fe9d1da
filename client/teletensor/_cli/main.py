"""The commands and their flags. Each imports what it needs when it runs."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from teletensor._launch.systems import refuse_windows, start_variables
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.credentials import TLS, Credentials
from teletensor._wire.errors import Error, wire_text
from teletensor._wire.protocol import RELEASE

app = typer.Typer(
    help="Run tensor operations on other machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"teletensor {RELEASE}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


_Timeout = Annotated[float, typer.Option(min=0, max=3600, metavar="SECONDS")]
_Token = Annotated[str | None, typer.Option(metavar="SECRET", help="Default: TELETENSOR_TOKEN.")]
_Ca = Annotated[Path | None, typer.Option(metavar="FILE", help="Use TLS, and trust this CA.")]
_Cert = Annotated[Path | None, typer.Option(metavar="FILE", help="A client certificate.")]
_Key = Annotated[Path | None, typer.Option(metavar="FILE", help="Its key.")]


def _tls(ca: Path | None, cert: Path | None, key: Path | None) -> TLS | None:
    return TLS(ca, cert, key) if ca or cert or key else None


# Its flags, and their help, come from the server's table of settings.
@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def serve(command: typer.Context) -> None:
    """Run a worker."""
    refuse_windows("this command")

    from teletensor._launch.local import require_server
    from teletensor_server.daemon.supervisor import serve

    serve(command.args, lambda: require_server("teletensor serve"))


@app.command()
def status(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ADDRESS...", help="Workers. Default: TELETENSOR_CLUSTER, or else TF_CONFIG."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    contexts: Annotated[bool, typer.Option("--contexts", help="List the contexts too.")] = False,
    timeout: _Timeout = 5,
    token: _Token = None,
    tls_ca: _Ca = None,
    tls_cert: _Cert = None,
    tls_key: _Key = None,
) -> None:
    """Show what workers hold. Exits with 1 if one does not answer."""
    from teletensor._cli.status import show_status

    credentials = Credentials.find(token, _tls(tls_ca, tls_cert, tls_key))
    raise typer.Exit(0 if show_status(addresses, credentials, timeout, as_json, contexts) else 1)


@app.command()
def evict(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(metavar="ADDRESS...", help="Workers. Default: TELETENSOR_CLUSTER."),
    ] = None,
    context: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=1 << 62, metavar="N", help="This one, even if connected; repeatable."
        ),
    ] = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this token name's.")] = "",
    idle: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Those whose clients are silent this long."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Connected ones too.")] = False,
    timeout: _Timeout = 5,
    token: _Token = None,
    tls_ca: _Ca = None,
    tls_cert: _Cert = None,
    tls_key: _Key = None,
) -> None:
    """Free the contexts of clients that are gone, or those that are named."""
    from teletensor._cli.evict import evict_contexts

    request = pb.EvictRequest(
        contexts=context,
        user=wire_text(user),
        silent_seconds=idle,
        connected=everything or bool(context) or idle is not None,
    )
    credentials = Credentials.find(token, _tls(tls_ca, tls_cert, tls_key))
    raise typer.Exit(0 if evict_contexts(addresses, request, credentials, timeout) else 1)


@app.command(context_settings={"allow_extra_args": True})
def certs(
    command: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME...", help="Names and IP addresses that workers are dialled by."),
    ] = None,
    client: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Make a client certificate for this user; repeatable."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long they are valid.")] = 825,
) -> None:
    """Make a certificate authority and certificates. An authority already in DIR is kept."""
    from teletensor._cli.certs import make_certificates

    make_certificates(folder, [*(host or ()), *command.args], client or [], days)


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    remote: Annotated[bool, typer.Option("--remote", help="The path is the worker's.")] = False,
    cluster: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Who reads TensorFlow's formats. Default: TELETENSOR_CLUSTER, or a local worker.",
        ),
    ] = None,
    token: _Token = None,
    tls_ca: _Ca = None,
    tls_cert: _Cert = None,
    tls_key: _Key = None,
) -> None:
    """List a SavedModel's signatures, or the tensors of a checkpoint or another file."""
    from teletensor._cli.inspection import inspect_path

    inspect_path(path, remote, cluster, token, _tls(tls_ca, tls_cert, tls_key))


@app.command()
def doctor(
    address: Annotated[
        str | None,
        typer.Argument(
            metavar="[ADDRESS]",
            help="A worker, or ssh://HOST. Default: TELETENSOR_CLUSTER, or a local worker.",
        ),
    ] = None,
    token: _Token = None,
    tls_ca: _Ca = None,
    tls_cert: _Cert = None,
    tls_key: _Key = None,
) -> None:
    """Check a worker's devices against NumPy, and time the link. Exits with 1 on a fault."""
    from teletensor._cli.doctor.report import examine

    raise typer.Exit(0 if examine(address, token, _tls(tls_ca, tls_cert, tls_key)) else 1)


@app.command()
def stop() -> None:
    """Stop the workers that ssh has started on this machine for you, kept ones too."""
    refuse_windows("this command")

    from teletensor._cli.attach import stop_workers

    stop_workers()


@app.command(hidden=True)
def attach() -> None:
    """Be the far end of a client's ssh login."""
    refuse_windows("ssh://")

    from teletensor._cli.attach import attach

    attach()


@app.command()
def demo() -> None:
    """Start two workers, and run a small network across them."""
    from teletensor._cli.demo import run_demo

    run_demo()


@app.command()
def bench(
    rounds: Annotated[int, typer.Option(min=1, help="Timed runs of each case.")] = 5,
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Run only this case; repeatable.")
    ] = None,
    peer: Annotated[
        list[Path] | None,
        typer.Option(exists=True, dir_okay=False, help="A script that adds a column; repeatable."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the medians as JSON.")] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Write them here too.")
    ] = None,
) -> None:
    """Compare Teletensor with TensorFlow, remote and local, in one interleaved run."""
    from teletensor._cli.bench.runner import run_benchmark

    run_benchmark(rounds, case or [], peer or [], as_json, save)


def main() -> None:
    """Runs the command line, and reports any of our errors as one line."""
    if sys.argv[1:2] == ["serve"] and (variables := start_variables()):
        # The system reads these only as a process starts, so start again with them.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
    try:
        app(prog_name="teletensor")
    except Error as error:
        sys.exit(f"teletensor: {error}")
