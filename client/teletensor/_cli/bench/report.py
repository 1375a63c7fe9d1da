"""The benchmark's table, in Markdown."""

import os
import platform

from teletensor._cli.bench.cases import CASES, OURS, OVER_TCP
from teletensor._wire.summary import format_bytes

# Seconds, or bytes for memory, by case and contestant.
Medians = dict[str, dict[str, float]]

IMPORT_TIME, IMPORT_MEMORY, START = "import_time", "import_memory", "start"
TITLES = {name: case.title for name, case in CASES.items()} | {
    IMPORT_TIME: "import, time",
    IMPORT_MEMORY: "import, memory",
    START: "tt.local() to a result; stock's import",
}
STOCK, LOCAL = "stock", "local eager"
# A case, our contestant, the other, and how many times faster we have to be.
_TARGETS = [
    ("chain", OURS, STOCK, 20),
    ("chain", OURS, LOCAL, 2),
    ("step", OURS, LOCAL, 2),
    ("step", OURS, STOCK, 8),
    ("traced", OURS, STOCK, 1.5),
    ("fetch", OURS, STOCK, 2),
    ("fetch", OVER_TCP, STOCK, 2),
    ("matmul", OURS, LOCAL, 0.95),
    ("upload", OVER_TCP, STOCK, 5),
    ("download", OVER_TCP, STOCK, 1.2),
    ("copy", OVER_TCP, STOCK, 1.2),
    ("upload", OURS, STOCK, 10),
    ("download", OURS, STOCK, 3),
    (IMPORT_TIME, OURS, STOCK, 5),
    (IMPORT_MEMORY, OURS, STOCK, 5),
    (START, OURS, STOCK, 1 / 1.3),
]


def faster_modes(results: dict[str, float]) -> dict[str, float]:
    """Merges the figures of TensorFlow's sync and async clients, keeping the better."""
    merged: dict[str, float] = {}
    for name, value in results.items():
        name = name.removesuffix(" sync").removesuffix(" async")
        merged[name] = min(value, merged.get(name, value))
    return merged


def print_table(rows: list[list[str]]) -> None:
    """Prints a Markdown table, whose first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def print_report(medians: Medians, rounds: int) -> None:
    """Prints every contestant's figures, and then whether each target was met."""
    medians = {case: faster_modes(results) for case, results in medians.items()}
    others = [*dict.fromkeys(name for each in medians.values() for name in each if name != OURS)]
    rows = [["case", OURS, *others]]
    for case, results in medians.items():
        show = format_bytes if case == IMPORT_MEMORY else format_seconds
        ours = results[OURS]
        rows.append([TITLES[case], show(ours)])
        for theirs in map(results.get, others):
            rows[-1].append(
                "" if theirs is None else f"{show(theirs)} ({format_ratio(theirs / ours)})"
            )
    print_table(rows)
    rows = [["case", "of", "against", "ratio", "target"]]
    for case, own, other, target in _TARGETS:
        if case in medians:
            ratio = medians[case][other] / medians[case][own]
            verdict = f"{target:.3g}x {'met' if ratio >= target else 'MISSED'}"
            rows.append([TITLES[case], own, other, format_ratio(ratio), verdict])
    if len(rows) > 1:
        print()
        print_table(rows)
    print(
        f"\nMedians of {rounds} interleaved rounds on {os.cpu_count()} cores, "
        f"Python {platform.python_version()}.\n"
        "stock is TensorFlow's own remote execution, in its faster mode for each case.\n"
        "Over TCP is with shared_memory=False, as from another machine.\n"
        "A ratio is their figure over ours, so above 1x Teletensor is ahead."
    )


def format_ratio(ratio: float) -> str:
    """Writes a ratio such as `3.5x`, with one more digit below 2."""
    return f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def format_seconds(seconds: float) -> str:
    """Writes a time in seconds, milliseconds or microseconds."""
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e6:.0f} µs"
