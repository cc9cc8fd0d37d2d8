"""Times optax_accum against its peers in half precision. The full size is meant for an H100."""

import argparse
import concurrent.futures
import os

import optax

import optax_accum as oa
from benchmarks import command_line, measure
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
    args = command_line.parse_options(
        parser, names, races.SIZES, size="full", rounds=7, out="build/gpu"
    )

    chosen = {name: races.by_name(races.SIZES[args.size])[name]() for name in args.only}
    # Compiling takes most of the time, and ends before anything is timed.
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        compiling = {
            name: {label: pool.submit(build) for label, build in race.builders.items()}
            for name, race in chosen.items()
        }

    def timed(name: str) -> tuple[str, Json]:
        contenders = {label: job.result() for label, job in compiling[name].items()}
        return name, time_race(chosen[name], contenders, args.rounds)

    command_line.report(map(timed, chosen), args)


if __name__ == "__main__":
    main()
