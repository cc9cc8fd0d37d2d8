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
            outcomes = [alone.verdict(recipe, wrong) for wrong in (False, True)]
            precisions = _PRECISIONS[1:] if "buckets" in recipe.keywords(False) else ()
            outcomes += [
                f"false alarm in {x}" for x in precisions if alone.has_false_alarm(recipe, x)
            ]
            failed |= outcomes[0] != "right" or len(outcomes) > 2
        else:
            outcomes = [score.verdict(recipe, wrong, "bfloat16") for wrong in (False, True)]
            failed |= outcomes != ["passed", "named"]
        totals[recipe.cause, outcomes[1][:14]] += 1
        print(f"{name:36}{recipe.cause:10}{', '.join(outcomes)}", flush=True)
    print(
        *(f"{count:3} {cause}: {outcomes}" for (cause, outcomes), count in sorted(totals.items())),
        sep="\n",
    )
    sys.exit(failed)


if __name__ == "__main__":
    main()
