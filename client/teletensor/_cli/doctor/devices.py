"""Runs every check on one device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import teletensor as tt
from teletensor._cli.doctor import hazards
from teletensor._cli.doctor.families import FAMILIES, Case
from teletensor._wire import worker_pb2 as pb
from teletensor._wire.summary import format_bytes

_MOST_FAULTS_SHOWN = 3
_NEEDED_BYTES = 16 << 20


class Finding(NamedTuple):
    """A line of the report."""

    verdict: Literal["ok", "note", "UNRUN", "WRONG"]
    subject: str
    detail: str = ""


def check_device(device: tt.Device, worker: pb.StatusReply) -> Iterator[Finding]:
    """Yields what each check finds on a device of this worker."""
    name = str(device).partition("/device:")[2]
    gpu = next((each for each in worker.gpus if each.device == name), None)
    tf32 = worker.tf32 and gpu is not None
    if gpu is not None and gpu.limit and (free := gpu.limit - gpu.used_bytes) < _NEEDED_BYTES:
        yield Finding("UNRUN", "every check", f"it has only {format_bytes(max(free, 0))} free")
        return
    with tt.device(device), tt.Executor():
        for family, (ops, dtypes) in FAMILIES.items():
            compare = partial(_compare, [Case(ops, each) for each in dtypes], tf32)
            yield _finding(f"{family}, in {len(dtypes)} dtypes", compare)
        for subject, check in hazards.CRASHING.items():
            if name.startswith("GPU") and gpu is None:
                yield Finding("WRONG", subject, "not tried, as it crashes this release: upgrade")
            else:
                yield _finding(subject, check)
        for subject, check in hazards.OTHERS.items():
            yield _finding(subject, check)
        if tf32:
            yield Finding("note", "float32 products have about three digits", "--tf32 is set")
        else:
            yield _finding("float32 products keep their digits", hazards.float32_precision)
        limit = gpu.limit if gpu else worker.max_memory
        if limit and not _fallbacks(device, lambda: tt.ones(4096, dtype=tt.float32)):
            yield _finding("a tensor over the limit is refused", partial(hazards.too_large, limit))
        if gpu is not None:
            x = tt.ones((4, 64), dtype=tt.float32)
            if slow := _fallbacks(device, lambda: [tt.sort(x), tt.argsort(x)]):
                yield Finding("note", "sorting falls back to the CPU", ", ".join(slow))
            else:
                yield Finding("ok", "sorting stays on the GPU")


def _finding(subject: str, check: Callable[[], str]) -> Finding:
    try:
        problem = check()
    except tt.errors.UnavailableError as error:  # Then nothing else can be checked.
        error.add_note(subject)
        raise
    except tt.errors.Error as error:
        return failure(subject, error)
    return Finding("WRONG" if problem else "ok", subject, problem)


def failure(subject: str, error: Exception) -> Finding:
    """Reports an error. A lack of memory says nothing about whether results are right."""
    said = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    is_short = isinstance(error, tt.errors.ResourceExhaustedError)
    return Finding("UNRUN" if is_short else "WRONG", subject, said)


def _compare(cases: list[Case], tf32: bool) -> str:
    results = tt.fetch([case.run(tt) for case in cases])  # In one round trip.
    faults = [
        x for case, its in zip(cases, results, strict=True) for x in case.faults(its, tf32=tf32)
    ]
    more = len(faults) - _MOST_FAULTS_SHOWN
    return "; ".join(faults[:_MOST_FAULTS_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _fallbacks(device: tt.Device, program: Callable[[], object]) -> list[str]:
    """Returns the ops of a program that a GPU has left to the CPU."""
    with tt.profile() as profile:
        tt.fetch(program())
    return sorted({x.name for x in profile.ops if "fallback" in x.how and x.device == str(device)})
