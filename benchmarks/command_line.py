"""The options and the output that `python -m benchmarks` and `python -m benchmarks.gpu` share."""

import argparse
import json
import pathlib
from collections.abc import Iterable

from benchmarks import measure, show
from benchmarks.measure import Json


def parse_options(
    parser: argparse.ArgumentParser,
    names: list[str],
    sizes: Iterable[str],
    *,
    size: str,
    rounds: int,
    out: str,
) -> argparse.Namespace:
    """Returns `--only`, `--size`, `--rounds` and `--out`, and creates the directory of the last.

    `names` and `sizes` are the choices of the first two options, and the keywords are defaults.
    """
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--size", choices=sizes, default=size, help=f"default: {size}")
    parser.add_argument("--rounds", type=int, default=rounds, help=f"default: {rounds}")
    parser.add_argument("--out", type=pathlib.Path, default=out, metavar="DIR")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def report(named_results: Iterable[tuple[str, Json]], args: argparse.Namespace) -> Json:
    """Prints and saves each result as it comes, so a later failure loses none. Returns them all."""
    machine = measure.machine()
    results: Json = {}
    for name, result in named_results:
        results[name] = result
        print(f"\n## {name}\n\n{show.table(result)}", flush=True)
        document = {"machine": machine, "rounds": args.rounds, "results": results}
        (args.out / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    print(f"\n{machine}. Results are in {args.out}.")
    return results
