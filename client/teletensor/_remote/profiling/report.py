"""A profile's records, and those as tables of text and as a trace file."""

import json
import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from teletensor._wire.summary import format_bytes, printable

_ROWS = 10


class _OpFields(NamedTuple):
    name: str
    worker: str  # Its address space.
    device: str
    start: float
    seconds: float
    waited: float  # For inputs from other executors and workers, before `start`.
    bytes: int  # Of its results.
    file: str
    line: int
    executor: int
    failed: bool


class OpRecord(_OpFields):
    """One op that ran. Times are in seconds. `start` counts from the start of the profile."""

    how = ""  # Such as "fused", "in place", "view" or "NumPy". An older worker does not say.


class WaitRecord(NamedTuple):
    """One time that the program waited for a worker."""

    kind: str  # "fetch", "shape", "print", "sync", "upload", "download", "credit" or "graph".
    start: float
    seconds: float
    file: str
    line: int
    thread: str


_Record = TypeVar("_Record", OpRecord, WaitRecord)


def tables(
    ops: Sequence[OpRecord], waits: Sequence[WaitRecord], seconds: float, complete: bool
) -> str:
    """A summary, and the costliest waits, ops, lines and workers."""
    waited = sum(wait.seconds for wait in waits)
    parts = [
        f"{_count(len(ops), 'op')} ran in {_time(seconds)}. "
        f"The program waited {_count(len(waits), 'time')}, for {_time(waited)}."
        + ("" if complete else " Ops that were blocked, lost or out of reach may be missing.")
    ]

    def work(group: Sequence[OpRecord]) -> list[str]:
        return [*_totals(group), format_bytes(sum(op.bytes for op in group))]

    def lines(title: str, last: str, rows: list[list[str]]) -> None:
        parts.append(_table([title, "count", "time", last, ""], rows))

    if waits:
        by_line = _groups(waits, lambda wait: (wait.file, wait.line))
        rows = [
            [_place(g[0]), *_totals(g), "+".join(dict.fromkeys(w.kind for w in g)), _source(g[0])]
            for g in by_line
        ]
        lines("waited at", "for", rows)
    if ops:
        by_name = _groups(ops, lambda op: op.name)
        lines("op", "results", [[g[0].name, *work(g), _ways(g)] for g in by_name])
        by_site = _groups(ops, lambda op: (op.file, op.line))
        lines("queued at", "results", [[_place(g[0]), *work(g), _source(g[0])] for g in by_site])
        by_worker = _groups(ops, lambda op: op.worker)
        lines("worker", "results", [[g[0].worker, *work(g), ""] for g in by_worker])
    return "\n\n".join(parts)


def _groups(records: Iterable[_Record], key: Callable[[_Record], Hashable]) -> list[list[_Record]]:
    """The records that share a key, with the costliest group first."""
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return sorted(groups.values(), key=lambda group: -sum(each.seconds for each in group))


def _totals(group: Sequence[_Record]) -> list[str]:
    return [f"{len(group):,}", _time(sum(each.seconds for each in group))]


def _ways(group: Sequence[OpRecord]) -> str:
    counts = Counter("failed" if op.failed else op.how for op in group)
    return ", ".join(f"{count:,} {how}" for how, count in counts.most_common() if how)


def _table(header: list[str], rows: list[list[str]]) -> str:
    shown = [header, *([printable(cell) for cell in row] for row in rows[:_ROWS])]
    a, b, c, d, _ = (max(map(len, column)) for column in zip(*shown, strict=True))
    lines = [f"{r[0]:<{a}}  {r[1]:>{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]}".rstrip() for r in shown]
    if len(rows) > _ROWS:
        lines.append(f"and {len(rows) - _ROWS:,} more")
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"


def _place(record: _Record) -> str:
    return f"{os.path.basename(record.file)}:{record.line}"


def _source(record: _Record) -> str:
    return printable(linecache.getline(record.file, record.line).strip(), 60)


def save_trace(
    ops: Sequence[OpRecord], waits: Sequence[WaitRecord], path: str | os.PathLike[str]
) -> None:
    """Writes Chrome's trace format, with a process for each worker and a thread per executor."""
    events: list[dict[str, Any]] = []
    pids: dict[str, int] = {}
    tids: dict[tuple[str, Hashable], int] = {}

    def track(process: str, thread: Hashable, label: str) -> dict[str, int]:
        if process not in pids:
            pid = pids[process] = len(pids) + 1
            events.append(
                {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}
            )
        new = (process, thread) not in tids
        ids = {"pid": pids[process], "tid": tids.setdefault((process, thread), 1000 + len(tids))}
        if new:
            events.append({"ph": "M", "name": "thread_name", **ids, "args": {"name": label}})
        return ids

    def span(name: str, kind: str, start: float, seconds: float, **more: Any) -> None:
        times = {"ts": round(max(start, 0) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
        events.append({"ph": "X", "name": name, "cat": kind, **times, **more})

    for wait in waits:
        ids = track("client", wait.thread, wait.thread)
        details: dict[str, Any] = {"line": f"{wait.file}:{wait.line}"}
        span(
            f"{wait.kind} at {_place(wait)}", "wait", wait.start, wait.seconds, args=details, **ids
        )
    for op in ops:
        ids = track(op.worker, op.executor, f"executor {op.executor}")
        if op.waited:
            span("waiting for inputs", "wait", op.start - op.waited, op.waited, **ids)
        details = {"line": f"{op.file}:{op.line}", "device": op.device, "bytes": op.bytes}
        details |= {"failed": True} if op.failed else {"how": op.how}
        span(op.name, "op", op.start, op.seconds, args=details, **ids)
    with open(os.path.expanduser(path), "w", encoding="utf-8") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)
