"""All the cases for one op."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import teletensor as tt
from benchmarks.sweep import examples, spoilers
from benchmarks.sweep.calls import Arguments, Data
from benchmarks.sweep.spoilers import Change
from teletensor._core.attr_values import allowed_values
from teletensor._core.opdefs import OpDef

_OTHER_DTYPES = (tt.int32, tt.int64, tt.bfloat16, tt.float64, tt.complex64, tt.string)
_IN_OTHER_DTYPES = re.compile("all: (empty.*0|zero|negative|NaN|huge|vast|least)")
# These ask for long work or a long wait in so many words, so a timeout is no fault of the worker's.
_ASKED_FOR = {
    "For": "start|limit|all",
    ".*SleepDataset": "sleep_microseconds|all",
    "ResourceAccumulatorTakeGradient": "num_required|all",
}


class Case(NamedTuple):
    name: str
    arguments: Arguments
    # Tracing each case takes long, so only those are traced whose constants it could act on.
    as_constants: bool


class Example(NamedTuple):
    types: dict[str, Any]
    shape: tuple[int, ...]
    accepted: bool


def find_example(op: OpDef, accepts: Callable[[Arguments], bool]) -> Example:
    """Arguments that the op accepts, or else the likeliest."""
    for types, shape in examples.candidates(op):
        if accepts(examples.arguments_for(op, types, shape)):
            return Example(types, shape, accepted=True)
    return Example(*next(examples.candidates(op)), accepted=False)


def cases_for(op: OpDef, example: Example, mixtures: int = 0) -> list[Case]:
    good = examples.arguments_for(op, example.types, example.shape)
    changes = spoilers.one_at_a_time(op, good)
    changes += spoilers.together(op, good) if len(op.inputs) > 1 else []
    cases = [Case("as it should be", good, as_constants=True)]
    cases += (Case(each.name, good | each.arguments, _sways_tracing(each)) for each in changes)
    cases += _mixed(op, good, changes, mixtures)
    cases += _in_other_dtypes(op, example)
    for ops, names in _ASKED_FOR.items():
        if re.fullmatch(ops, op.name):
            asks = re.compile(f"({names}): (large|huge|vast|very negative|least)")
            cases = [case for case in cases if not asks.search(case.name)]
    return cases


def _mixed(op: OpDef, good: Arguments, changes: list[Change], count: int) -> Iterator[Case]:
    """Seeded mixtures of two to four changes. An op with few changes has few worth trying."""
    rng = random.Random(op.name)
    for _ in range(count if len(changes) > 30 else 0):
        chosen = rng.sample(changes, rng.choice((2, 2, 3, 4)))
        arguments = {key: value for each in chosen for key, value in each.arguments.items()}
        yield Case(" & ".join(each.name for each in chosen), good | arguments, as_constants=False)


def _sways_tracing(change: Change) -> bool:
    """Shape functions read small integer inputs."""
    given = change.arguments.values()
    return any(isinstance(x, Data) and x.dtype in (tt.int32, tt.int64) for x in given)


def _in_other_dtypes(op: OpDef, example: Example) -> Iterator[Case]:
    """Other dtypes have other kernels, and wider indices hold larger numbers."""
    for attr, usual in example.types.items():
        allowed = allowed_values(op.attrs[attr]) or (tt.int32, tt.string)
        typed = {arg.name for arg in op.inputs if arg.type_attr == attr}
        for dtype in (each for each in _OTHER_DTYPES if each in allowed and each is not usual):
            try:
                good = examples.arguments_for(op, example.types | {attr: dtype}, example.shape)
            except ValueError:  # Its example is text.
                continue
            yield Case(f"{attr} as {dtype}", good, as_constants=False)
            for name, arguments in spoilers.together(op, good):
                bad = {key: value for key, value in arguments.items() if key in typed}
                if bad and _IN_OTHER_DTYPES.fullmatch(name):
                    yield Case(f"{dtype} {name}", good | bad, as_constants=False)
