"""The benchmark's table, in Markdown."""

import os
import platform

from teletensor._cli.bench.cases import CASES
from teletensor._wire.summary import format_bytes

# Seconds, or bytes for memory, by case and contestant.
Medians = dict[str, dict[str, float]]

IMPORT_TIME, IMPORT_MEMORY = "import_time", "import_memory"
_ROWS = {name: (case.title, case.target) for name, case in CASES.items()} | {
    IMPORT_TIME: ("import, time", 5),
    IMPORT_MEMORY: ("import, memory", 5),
}


def print_report(medians: Medians, rounds: int) -> None:
    names = dict.fromkeys(name for results in medians.values() for name in results)
    others = [name for name in names if name != "Teletensor" and not name.startswith("stock")]
    rows = [["case", "Teletensor", "stock", "vs stock", "target", *others]]
    for case, results in medians.items():
        title, target = _ROWS[case]
        show = format_bytes if case == IMPORT_MEMORY else _format_seconds
        ours = results["Teletensor"]
        stock = min(value for name, value in results.items() if name.startswith("stock"))
        verdict = f"{target:g}x {'met' if stock / ours >= target else 'MISSED'}" if target else ""
        row = [title, show(ours), show(stock), _times(stock / ours), verdict]
        for name in others:
            theirs = results.get(name)
            row.append("" if theirs is None else f"{show(theirs)} ({_times(theirs / ours)})")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in (rows[0], ["-" * width for width in widths], *rows[1:]):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print(
        f"\nMedians of {rounds} interleaved rounds on {os.cpu_count()} cores, "
        f"Python {platform.python_version()}.\n"
        "stock is TensorFlow's own remote execution, in its faster mode for each case.\n"
        "A ratio is their figure over ours, so above 1x Teletensor is ahead."
    )


def _times(ratio: float) -> str:
    return f"{ratio:.1f}x" if ratio >= 2 else f"{ratio:.2f}x"


def _format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e6:.0f} µs"
