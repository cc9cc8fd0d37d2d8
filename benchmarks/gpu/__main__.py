"""Times optax_accum against its peers in half precision. The full size needs a GPU with 80 GB."""

import argparse
import concurrent.futures
import json
import os
import pathlib

import optax

import optax_accum as oa
from benchmarks import measure, show
from benchmarks.gpu import races
from benchmarks.measure import Contender, Json

# How far a gradient may be from the first contender's, as a share of its norm. Each contender
# rounds to half precision in other places.
GRADIENT_TOLERANCE = 0.05


def time_race(race: races.Race, contenders: dict[str, Contender], rounds: int) -> Json:
    """Returns the timings of the compiled `contenders`.

    It raises `AssertionError` if their gradients differ, or if one of our steps skipped an update
    or gave up its packing in any call.
    """
    results = measure.race(contenders, race.params, rounds, agree=False, updates=race.updates)
    for name, result in results.items():
        result.pop("compile_seconds", None)  # All were compiled at once.
        if not result["gradient_error"] < GRADIENT_TOLERANCE:
            raise AssertionError(f"{name} has another gradient: {result['gradient_error']}")
        for m in result.pop("metrics", []):
            if m.outcome != oa.Outcome.APPLIED or m.reason:
                raise AssertionError(f"{name}: {oa.Outcome(m.outcome)!r}, {oa.Reason(m.reason)!r}")
            if m.positions is not None:
                result["positions"] = int(m.positions)
    return {"parameters": optax.tree.size(race.params), "contenders": results}


def main() -> None:
    # The contenders' states are all in memory at once.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.92")
    names = list(races.by_name(races.SIZES["tiny"]))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--size", choices=races.SIZES, default="full", help="default: full")
    parser.add_argument("--rounds", type=int, default=7, help="default: 7")
    parser.add_argument("--out", type=pathlib.Path, default="build/gpu", metavar="DIR")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    args.out.mkdir(parents=True, exist_ok=True)

    chosen = {name: races.by_name(races.SIZES[args.size])[name]() for name in args.only}
    # Compiling takes most of the time, and ends before anything is timed.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        compiling = {
            name: {label: pool.submit(build) for label, build in race.builders.items()}
            for name, race in chosen.items()
        }
    results: Json = {}
    for name, race in chosen.items():
        contenders = {label: job.result() for label, job in compiling[name].items()}
        results[name] = time_race(race, contenders, args.rounds)
        print(f"\n## {name}\n\n{show.table(results[name])}", flush=True)
        document = {"machine": measure.machine(), "rounds": args.rounds, "results": results}
        (args.out / "results.json").write_text(json.dumps(document, indent=1) + "\n")
    print(f"\n{measure.machine()}. Results are in {args.out}.")


if __name__ == "__main__":
    main()
