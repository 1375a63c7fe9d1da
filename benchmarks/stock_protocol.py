"""TensorFlow's own client on our workers (`--tf-listen`), against the same on its own servers."""

from teletensor._cli.bench.report import TITLES, faster_modes, format_seconds, print_table
from teletensor._cli.bench.runner import interleave

ROUNDS = 5
TARGET = 1.5  # For the traced step: at most this many times as long.


def main() -> None:
    commands = [
        ("-m", "teletensor._cli.bench.stock", mode, *served)
        for served in ((), ("served",))
        for mode in ("sync", "async")
    ]
    rows = [["TensorFlow's client", "on our workers", "on stock servers", "times as long"]]
    for case, results in interleave(commands, ["traced", "step", "fetch"], ROUNDS).items():
        ours, theirs = (faster_modes(results)[name] for name in ("served", "stock"))
        verdict = f" (at most {TARGET}x: {'met' if ours / theirs <= TARGET else 'MISSED'})"
        ratio = f"{ours / theirs:.2f}x" + verdict * (case == "traced")
        rows.append([TITLES[case], format_seconds(ours), format_seconds(theirs), ratio])
    print_table(rows)


if __name__ == "__main__":
    main()
