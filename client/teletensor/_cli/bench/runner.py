"""Runs the contestants in turn, round after round, so that noise falls on all alike."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from teletensor._cli.bench.cases import CASES, OURS
from teletensor._cli.bench.report import IMPORT_MEMORY, IMPORT_TIME, START, Medians, print_report
from teletensor._launch.local import require_server
from teletensor._wire.errors import InternalError, InvalidArgumentError

# The kernel carries a parent's peak memory over to its child, so ask for the present figure.
_IMPORT = """
import os, resource, sys, time
started = time.perf_counter()
{statement}
seconds = time.perf_counter() - started
if sys.platform == "linux":
    size = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
else:
    size = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(seconds, size, flush=True)
os._exit(0)
"""
_TOO_SLOW_SECONDS = 20  # A contestant that takes longer over a case runs it only once.
_SETTLE_SECONDS = 1.0
_QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3"}


class _Process:
    """A Python process that answers in lines. Its stderr is shown only if it fails."""

    def __init__(self, *arguments: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  `stop` closes it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=_QUIET | os.environ,
        )

    def read(self) -> str:
        """Returns the next line, and raises if the process has ended."""
        assert self._process.stdout is not None
        line: str = self._process.stdout.readline()
        if not line:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=10)  # It may still be writing its traceback.
            self._log.seek(0)
            raise InternalError(f"{self._process.args!r} failed:\n{self._log.read()[-3000:]}")
        return line.strip()

    def run(self, case: str) -> float | None:
        """Has a contestant run a case. Returns the seconds, or None if it does not take part."""
        started = time.monotonic()
        print(case, file=self._process.stdin, flush=True)
        if answer := self.read():
            _let_settle(_SETTLE_SECONDS + time.monotonic() - started)
        return float(answer) if answer else None

    def stop(self) -> None:
        try:
            self._process.communicate(timeout=30)
        except (subprocess.TimeoutExpired, OSError):
            self._process.kill()
        self._log.close()


def _let_settle(at_most: float) -> None:
    """Waits until the machine is idle, for `at_most` seconds.

    Stock and PyTorch go on freeing tensors after a result, the longer the more they ran.
    """

    def busy_ticks() -> int:
        with open("/proc/stat") as counts:
            return sum(map(int, counts.readline().split()[1:4]))

    with contextlib.suppress(OSError):
        deadline = time.monotonic() + at_most
        while time.monotonic() < deadline:
            before = busy_ticks()
            time.sleep(0.05)
            if busy_ticks() - before <= 1:
                return


def run_benchmark(
    rounds: int, cases: Sequence[str], peers: Sequence[Path], as_json: bool, save: Path | None
) -> None:
    """Runs the named cases, or else all, and prints the medians. `peers` are more contestants."""
    known = [*CASES, "import"]
    if unknown := set(cases) - set(known):
        raise InvalidArgumentError(f"no case {unknown.pop()!r}; there are {', '.join(known)}")
    require_server("teletensor bench")
    chosen = [case for case in known if case in cases or not cases]
    ours, stock = (("-m", f"{__package__}.{name}") for name in ("ours", "stock"))
    near = [ours, (*ours, "tcp"), *((*stock, mode) for mode in ("sync", "async", "local"))]
    near += [(str(peer),) for peer in peers]
    far = [(*ours, "far"), (*stock, "sync", "far"), (*stock, "async", "far")]
    medians: Medians = {}
    for commands, is_far in ((near, False), (far, True)):
        if timed := [case for case in chosen if case in CASES and CASES[case].far == is_far]:
            medians |= interleave(commands, timed, rounds)
    if "import" in chosen:
        medians |= _measure_imports(rounds)
    if as_json:
        print(json.dumps(medians, indent=2))
    else:
        print_report(medians, rounds)
    if save is not None:
        save.write_text(json.dumps(medians, indent=2))


def interleave(commands: Sequence[Sequence[str]], cases: Sequence[str], rounds: int) -> Medians:
    """Times each case with the contestants taking turns, and returns the medians.

    Each command is the arguments for a Python that calls `compete`.
    """
    medians: Medians = {}
    with contextlib.ExitStack() as stack:
        contestants = {}
        _say("starting the contestants")
        for command in commands:
            process = _Process(*command)
            stack.callback(process.stop)
            contestants[process.read()] = process
        for case in cases:
            _say(CASES[case].title)
            samples: dict[str, list[float]] = {}
            for _ in range(rounds + 1):
                for name, process in contestants.items():
                    once = name in samples and samples[name][0] > _TOO_SLOW_SECONDS
                    if not once and (seconds := process.run(case)) is not None:
                        samples.setdefault(name, []).append(seconds)
            # The first round only warms up.
            medians[case] = {
                name: statistics.median(each[1:] or each) for name, each in samples.items()
            }
    return medians


def _measure_imports(rounds: int) -> Medians:
    """Measures the time and memory of each import, and the time to a first result."""
    _say("imports")
    statements = {
        OURS: "import teletensor",
        "stock": "import tensorflow",
        START: "import teletensor as tt; tt.local(); assert float(tt.ones(()) + 1) == 2",
    }
    time_samples: dict[str, list[float]] = {name: [] for name in statements}
    size_samples: dict[str, list[float]] = {name: [] for name in statements}
    for _ in range(rounds):
        for name, statement in statements.items():
            process = _Process("-c", _IMPORT.format(statement=statement))
            elapsed, size = map(float, process.read().split())
            time_samples[name].append(elapsed)
            size_samples[name].append(size)
            process.stop()
    seconds = {name: statistics.median(each) for name, each in time_samples.items()}
    sizes = {name: statistics.median(each) for name, each in size_samples.items()}
    del sizes[START]
    start = {OURS: seconds.pop(START), "stock": seconds["stock"]}
    return {IMPORT_TIME: seconds, IMPORT_MEMORY: sizes, START: start}


def _say(text: str) -> None:
    print(f"{text} ...", file=sys.stderr, flush=True)
