"""Prints an SVG chart of what `teletensor bench --save FILE` wrote."""

import json
import math
import sys
from html import escape
from pathlib import Path

from teletensor._cli.bench.cases import OURS
from teletensor._cli.bench.report import TITLES, faster_modes, format_seconds

CASES = ("chain", "fetch", "step", "upload", "download", "copy")
PANEL, LABELS, BARS, ROW = 430, 135, 190, 18


def _panel(case: str, results: dict[str, float], x: int, y: int) -> list[str]:
    fastest = min(results.values())
    span = math.log10(max(results.values()) / fastest) + 0.25
    parts = [f'<text x="{x + 10}" y="{y}" font-weight="bold">{escape(TITLES[case])}</text>']
    for name, seconds in sorted(results.items(), key=lambda each: each[1]):
        y += ROW
        width = round(BARS * (math.log10(seconds / fastest) + 0.25) / span)
        colour = "#0b62c4" if name.startswith(OURS) else "#a9b1ba"
        parts += [
            f'<text x="{x + LABELS - 6}" y="{y}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{x + LABELS}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>',
            f'<text x="{x + LABELS + width + 5}" y="{y}">{format_seconds(seconds)}</text>',
        ]
    return parts


def main() -> None:
    medians = json.loads(Path(sys.argv[1]).read_text())
    results = {case: faster_modes(medians[case]) for case in CASES}
    height = ROW * (max(map(len, results.values())) + 2)
    parts = ['<text x="10" y="20">Time, on a logarithmic scale. Shorter is faster.</text>']
    for number, case in enumerate(CASES):
        parts += _panel(case, results[case], PANEL * (number // 3), 48 + height * (number % 3))
    size = f'width="{2 * PANEL}" height="{3 * height + 30}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    print(f'<rect {size} fill="white"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
