"""Runs each contestant of a benchmark in a process of its own, so that they share no threads.

The benchmark starts itself again with `--serve NAME`, and the two exchange lines of JSON. A peer
may run in another interpreter, which need not have Teletensor, so this file does not import it.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

# Where these are set, they hold NumPy's BLAS to the kernels of an older processor.
_UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
# Thread pools spin for a while after their work, and would take cores from the next contestant.
_REST_SECONDS = 0.15

Ask = Callable[[Any], Any]


def make_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    """The options that every such benchmark has."""

    def positive(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be at least 1")
        return int(text)

    def interpreter(path: str) -> str:
        if (found := shutil.which(path)) is None:
            raise argparse.ArgumentTypeError(f"{path} is not a program")
        return os.path.abspath(found)

    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--rounds", type=positive, default=rounds, help="the median is reported")
    parser.add_argument(
        "--peers-python",
        type=interpreter,
        default=sys.executable,
        metavar="PATH",
        help="an interpreter that has the other libraries; default: this one",
    )
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    return parser


def is_installed(python: str, *libraries: str) -> bool:
    """Whether that interpreter has all of them. If not, this says so."""
    check = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    if missing := subprocess.run([python, "-c", check, *libraries]).returncode:
        print(f"leaving out {' on '.join(libraries)}: not installed for {python}", file=sys.stderr)
    return not missing


@contextlib.contextmanager
def started(module: str, name: str, python: str = sys.executable) -> Iterator[Ask]:
    """Starts a contestant. Gives a function that sends it a request, and returns its answer."""
    with subprocess.Popen(
        [python, "-m", module, "--serve", name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[1],
        env={key: value for key, value in os.environ.items() if key not in _UNSET},
    ) as process:

        def receive() -> Any:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                sys.exit(f"{name} failed; its error is above")
            return json.loads(line)

        def ask(request: Any) -> Any:
            time.sleep(_REST_SECONDS)
            print(json.dumps(request), file=process.stdin, flush=True)
            return receive()

        receive()  # Its start must not overlap another's timing.
        yield ask


def serve(answer: Ask) -> None:
    """The contestant's side. It returns when the benchmark ends."""
    replies = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # A library's messages are not replies.
        print(json.dumps("ready"), file=replies, flush=True)
        for line in sys.stdin:
            print(json.dumps(answer(json.loads(line))), file=replies, flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def time_cell(seconds: float, baseline: float | None = None) -> str:
    """A time, and how many times the baseline's it is."""
    text = f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"
    return text if baseline is None else f"{text} ({seconds / baseline:.2f}x)"
