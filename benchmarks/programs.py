"""Whole programs on Teletensor, beside NumPy, and beside JAX and PyTorch if they are installed.

    python -m benchmarks.programs [--case stencil --case sort] [--rounds 5] [--peers-python PATH]

Inputs start where the library keeps its arrays, and a time ends when the results are complete
there. Each contestant first runs a program once untimed, in which JAX compiles it, and every
result is checked against NumPy's. Floats are float64 unless a case says otherwise.
"""

import contextlib
import inspect
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from benchmarks import contestants
from benchmarks.program_cases import CASES, Case, Program

BASELINE, OURS, COMPILED = "NumPy", "Teletensor", "Teletensor, `compile=True`"
PEERS = {"JAX, `jit`": "jax", "PyTorch": "torch"}


class Library(NamedTuple):
    prepare: Callable[[Case], Program]  # Gives a function of the inputs alone.
    place: Callable[[Any], Any]  # Copies a NumPy array to one of its own.
    wait: Callable[[Any], object] = lambda arrays: None
    fetch: Callable[[Any], Any] = np.asarray


def _with_namespace(xp: Any) -> Callable[[Case], Program]:
    return lambda case: partial(case.program, xp)


def _jax() -> Library:
    import jax

    jax.config.update("jax_enable_x64", True)

    @cache
    def prepare(case: Case) -> Program:
        program = partial(case.in_jax or case.program, jax.numpy)
        return jax.jit(program) if case.can_jit else program

    return Library(prepare, jax.numpy.array, jax.block_until_ready)


def _torch() -> Library:
    import torch

    torch.set_default_dtype(torch.float64)
    renamed = {
        "astype": lambda x, dtype: x.to(dtype),
        "max": torch.amax,
        "sort": lambda x: torch.sort(x).values,
        "unique_counts": partial(torch.unique, return_counts=True),
    }
    namespace = SimpleNamespace(**vars(torch) | renamed)
    return Library(_with_namespace(namespace), torch.tensor, fetch=torch.Tensor.numpy)


@contextlib.contextmanager
def _library(name: str) -> Iterator[Library]:
    if name == BASELINE:
        yield Library(_with_namespace(np), np.array)
    elif name in PEERS:
        yield _jax() if PEERS[name] == "jax" else _torch()
    else:
        import teletensor as tt

        options: dict[str, Any] = {"compile": True} if name == COMPILED else {}
        with tt.local(default_float=tt.float64, **options) as context:
            yield Library(_with_namespace(tt), tt.asarray, lambda _: context.sync(), tt.fetch)


def _run(library: Library, case: Case) -> tuple[float, list[Any]]:
    """The time of one run, and its results as NumPy arrays."""
    program = library.prepare(case)
    inputs = list(map(library.place, case.inputs(np.random.default_rng(0))))
    library.wait(inputs)
    started = time.perf_counter()
    results = program(*inputs)
    library.wait(results)
    seconds = time.perf_counter() - started
    return seconds, list(map(library.fetch, results if isinstance(results, tuple) else [results]))


def _check(name: str, case: str, results: list[Any], expected: list[Any]) -> None:
    for got, right in zip(results, expected, strict=True):
        allowed = CASES[case].tolerance * abs(right).max()
        is_alike = (got.shape, got.dtype) == (right.shape, right.dtype)
        if not (is_alike and abs(got - right).max() <= allowed):
            sys.exit(f"{case}: {name} and NumPy give different results")


def _serve(name: str) -> None:
    with _library(name) as library:

        def answer(request: dict[str, str]) -> float:
            seconds, results = _run(library, CASES[request["case"]])
            truth = Path(request["truth"])
            if name != BASELINE:
                with np.load(truth) as saved:
                    _check(name, request["case"], results, list(saved.values()))
            elif not truth.exists():
                np.savez(truth, *results)
            return seconds

        contestants.serve(answer)


def _entrants(peers_python: str) -> dict[str, str]:
    """The interpreter of each contestant that can run. NumPy is first, as it gives the truth."""
    import teletensor as tt

    ours = [OURS, COMPILED] if "compile" in inspect.signature(tt.local).parameters else [OURS]
    peers = [name for name in PEERS if contestants.is_installed(peers_python, PEERS[name])]
    return dict.fromkeys([BASELINE, *ours], sys.executable) | dict.fromkeys(peers, peers_python)


def _measure(askers: dict[str, contestants.Ask], case: str, rounds: int) -> dict[str, float]:
    """Each contestant's median time. They take turns, so that a slow spell falls on all."""
    print(f"timing {case}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        request = {"case": case, "truth": str(Path(folder, "truth.npz"))}
        turns = [{name: ask(request) for name, ask in askers.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in askers}


def _report(names: list[str], times: dict[str, dict[str, float]]) -> None:
    others = names[1:]
    rows = [
        [
            f"{case}: {CASES[case].about}",
            contestants.time_cell(each[BASELINE]),
            *(contestants.time_cell(each[name], each[BASELINE]) for name in others),
        ]
        for case, each in times.items()
    ]
    ratios = ([each[name] / each[BASELINE] for each in times.values()] for name in others)
    means = [f"{statistics.geometric_mean(each):.2f}x" for each in ratios]
    contestants.print_table(["program", *names], [*rows, ["geometric mean", "", *means]])
    print("\nA ratio is the time over NumPy's, so less is better.")


def main() -> None:
    parser = contestants.make_parser(__doc__, rounds=5)
    parser.add_argument("--case", action="append", choices=CASES, help="repeatable; default: all")
    arguments = parser.parse_args()
    if arguments.serve:
        _serve(arguments.serve)
        return
    with contextlib.ExitStack() as stack:
        askers = {
            name: stack.enter_context(contestants.started("benchmarks.programs", name, python))
            for name, python in _entrants(arguments.peers_python).items()
        }
        times = {case: _measure(askers, case, arguments.rounds) for case in arguments.case or CASES}
    _report(list(askers), times)


if __name__ == "__main__":
    main()
