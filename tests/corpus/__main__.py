"""Scores `check_loss`, or the step alone, on the corpus. It fails on a false alarm or a miss."""

import argparse
import collections
import sys

from corpus import RECIPES, alone, score

_PRECISIONS = ("float32", "bfloat16", "tensorfloat32")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make corpus", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help="default: all")
    parser.add_argument("--step", action="store_true", help="score the step, and not check_loss")
    args, totals, failed = parser.parse_args(), collections.Counter(), False
    for name in args.names or RECIPES:
        recipe = RECIPES[name]
        if args.step:
            found = [alone.verdict(recipe, wrong) for wrong in (False, True)]
            precisions = _PRECISIONS[1:] if "buckets" in recipe.keywords(False) else ()
            found += [f"false alarm in {x}" for x in precisions if alone.has_false_alarm(recipe, x)]
            failed |= found[0] != "right" or len(found) > 2
        else:
            found = [score.verdict(recipe, wrong, "bfloat16") for wrong in (False, True)]
            failed |= found != ["passed", "named"]
        totals[recipe.cause, found[1][:14]] += 1
        print(f"{name:36}{recipe.cause:10}{', '.join(found)}", flush=True)
    print(
        *(f"{count:3} {cause}: {found}" for (cause, found), count in sorted(totals.items())),
        sep="\n",
    )
    sys.exit(failed)


if __name__ == "__main__":
    main()
