"""Gives every allowed op empty, zero, negative, huge, NaN and wrong-rank inputs, and bad attrs.

    python -m benchmarks.sweep [--ops REGEX] [--ways eager arguments constants] [--mixtures N]

It starts a worker of its own, and exits with 1 if any case aborts the engine, or passes the cap on
memory or on time. It needs the [dev] extra.
"""

import argparse
import contextlib
import re
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from importlib import resources

import numpy as np

import teletensor as tt
from benchmarks.sweep import calls
from benchmarks.sweep.calls import Arguments
from benchmarks.sweep.cases import Case, cases_for, find_example
from benchmarks.sweep.worker import Worker
from teletensor._core.opdefs import OpDef
from teletensor_server.policy.ops import PATH_INPUTS

FAULTS = ("abort", "memory", "time")
_BATCH = 32  # Cases are queued together, and tried one by one only if that goes wrong.
# TensorFlow has removed the op, or has no kernel for it on this machine.
_CANNOT_RUN = re.compile("not available in GraphDef|Could not find device|has constraint on attr")


class Sweep:
    def __init__(self, worker: Worker, mixtures: int) -> None:
        self._worker, self._mixtures = worker, mixtures
        self._context = tt.connect(worker.address)
        self._reason = ""  # Why the last attempt did not succeed.
        self.cases: Counter[str] = Counter()  # By way.
        self.faults: Counter[tuple[str, str]] = Counter()  # By way and kind.
        self.ops: dict[str, list[str]] = {"accepted": [], "cannot run": [], "no example": []}

    def sweep(self, name: str, ways: Sequence[str]) -> None:
        op = self._context._backend.catalog[name]
        reasons = []

        def accepts(arguments: Arguments) -> bool:
            outcome = self._attempt(op, [arguments], "eager")
            reasons.append(self._reason)
            return outcome == "accepted"

        example = find_example(op, accepts)
        lacking = "cannot run" if _CANNOT_RUN.search(reasons[0]) else "no example"
        self.ops["accepted" if example.accepted else lacking].append(name)
        cases = cases_for(op, example, self._mixtures)
        for way in ways:
            chosen = [case for case in cases if way != "constants" or case.as_constants]
            self.cases[way] += len(chosen)
            for start in range(0, len(chosen), _BATCH):
                self._try_batch(op, chosen[start : start + _BATCH], way)
        self._reconnect()  # It frees the resources that the cases made.

    def _try_batch(self, op: OpDef, batch: Sequence[Case], way: str) -> None:
        together = self._attempt(op, [case.arguments for case in batch], way)
        if together not in FAULTS:
            return
        found, reason = False, self._reason
        for case in batch:
            if (outcome := self._attempt(op, [case.arguments], way)) in FAULTS:
                found = True
                self._report(outcome, op, way, case.name, self._reason)
        # The caps are for one case, but a kernel that writes out of bounds may abort a later one.
        if together == "abort" and not found:
            self._report(together, op, way, f"one of {batch[0].name} ... {batch[-1].name}", reason)

    def _report(self, fault: str, op: OpDef, way: str, case: str, reason: str) -> None:
        self.faults[way, fault] += 1
        print(f"{fault}: {op.name} ({way}), {case}: {reason[:200]}", flush=True)

    def _attempt(self, op: OpDef, batch: Sequence[Arguments], way: str) -> str:
        """Returns "accepted", "refused" or one of `FAULTS`."""
        errors: list[Exception] = []
        with self._worker.watching() as watch:
            for arguments in batch:
                try:
                    calls.run(op, arguments, way)
                except tt.errors.Error as error:
                    errors.append(error)
            while (
                not self._context._backend.has_lost
            ):  # A wait may raise only the first of the errors.
                try:
                    self._context.sync()
                    break
                except tt.errors.Error as error:
                    errors.append(error)
        if watch.breach or self._context._backend.has_lost:
            self._reason = self._worker.replace_engine()
            self._reconnect()
            return watch.breach or "abort"
        self._reason = str(errors[0]) if errors else ""
        return "refused" if errors else "accepted"

    def _reconnect(self) -> None:
        with contextlib.suppress(tt.errors.Error):
            self._context.close()
        self._context = tt.connect(self._worker.address)


def allowed_ops() -> list[str]:
    listed = resources.files("teletensor_server.policy").joinpath("allowed_ops.txt").read_text()
    return sorted([*re.sub("#.*", "", listed).split(), *PATH_INPUTS])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", default=".*", help="only the ops whose whole names this matches")
    parser.add_argument("--ways", nargs="*", choices=calls.WAYS, default=list(calls.WAYS))
    parser.add_argument("--mixtures", type=int, default=32, help="random cases for each op")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")

    names = [name for name in allowed_ops() if re.fullmatch(options.ops, name)]
    with contextlib.closing(Worker()) as worker:
        sweep = Sweep(worker, options.mixtures)
        for number, name in enumerate(names):
            if number % 50 == 0:
                print(f"op {number + 1} of {len(names)}: {name}", file=sys.stderr, flush=True)
            sweep.sweep(name, options.ways)
    accepted, cannot_run, no_example = sweep.ops.values()
    print(
        f"{len(names)} ops: {len(accepted)} accepted an example, {len(cannot_run)} cannot run here"
    )
    print(f"{len(no_example)} accepted none: {' '.join(no_example)}")
    for way, count in sweep.cases.items():
        faults = ", ".join(f"{fault}: {sweep.faults[way, fault]}" for fault in FAULTS)
        print(f"{way}: {count} cases; {faults}")
    return int(bool(sweep.faults))


if __name__ == "__main__":
    sys.exit(main())
