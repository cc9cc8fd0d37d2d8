"""Measures training in bfloat16 alone. The part `pretrained` needs the `notebooks` extra."""

import argparse
from collections.abc import Iterable

from benchmarks.bfloat16 import cost, quality, sums, tasks

PARTS = {
    "sums": sums.run,
    "cost": cost.run,
    "demo": lambda: quality.run(tasks.demo()),
    "pretrained": lambda: quality.run(tasks.pretrained()),
}


def show(rows: Iterable[list[str]]) -> None:
    for number, row in enumerate(rows):
        print(
            f"| {' | '.join(row)} |" + ("" if number else "\n" + "| --- " * len(row) + "|"),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bfloat16", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    for name in parser.parse_args().only:
        print(f"\n## {name}\n")
        show(PARTS[name]())


if __name__ == "__main__":
    main()
