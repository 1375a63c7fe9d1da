"""The commands and their flags. Each imports what it needs when it runs."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from teletensor._wire.errors import Error
from teletensor._wire.protocol import DEFAULT_PORT, RELEASE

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


@app.command()
def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 picks one.")
    ] = f"127.0.0.1:{DEFAULT_PORT}",
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where peers dial, if not where the client does."),
    ] = None,
    cpu_devices: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Logical CPU devices.")
    ] = 1,
    threads: Annotated[
        int | None,
        typer.Option(min=1, max=4096, metavar="N", help="Kernel threads. Default: one per core."),
    ] = None,
    max_lease: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="Keep a silent client's tensors; 0 for ever."),
    ] = 12 * 3600,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Listen beyond loopback, open to anyone.")
    ] = False,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a worker."""
    from teletensor._launch.local import require_server
    from teletensor._wire.addresses import parse_address
    from teletensor_server.daemon.serve import serve
    from teletensor_server.policy.settings import Settings

    settings = Settings(
        listen=parse_address(listen, listening=True),
        advertise=None if advertise is None else parse_address(advertise),
        cpu_devices=cpu_devices,
        threads=threads,
        max_lease=max_lease,
        insecure=insecure,
    )
    require_server("teletensor serve")
    serve(settings, parent)


@app.command()
def status(
    addresses: Annotated[
        list[str] | None,
        typer.Argument(metavar="ADDRESS...", help="Workers. Default: TELETENSOR_CLUSTER."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    timeout: Annotated[float, typer.Option(min=0, max=3600, metavar="SECONDS")] = 5,
) -> None:
    """Show what workers hold. Exits with 1 if one does not answer."""
    from teletensor._cli.status import show_status

    raise typer.Exit(0 if show_status(addresses, as_json, timeout) else 1)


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
) -> None:
    """Compare Teletensor with TensorFlow, remote and local, in one interleaved run."""
    from teletensor._cli.bench.runner import run_benchmark

    run_benchmark(rounds, case or [], peer or [], as_json)


def main() -> None:
    try:
        app(prog_name="teletensor")
    except Error as error:
        sys.exit(f"teletensor: {error}")
