"""Scores `check_loss` on the corpus, in float32 and bfloat16. It fails unless all is right."""

import argparse
import collections
import sys

from corpus import RECIPES, truth
from corpus.score import verdict


def main() -> None:
    parser = argparse.ArgumentParser(prog="make corpus", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="RECIPE", help="default: all")
    totals: collections.Counter[str] = collections.Counter()
    for name in parser.parse_args().names or RECIPES:
        for wrong in (False, True):
            error = truth.error(RECIPES[name], wrong)
            assert error > 1e-4 if wrong else error < 1e-6, f"{name} is mislabelled: {error}"
            found = [verdict(RECIPES[name], wrong, dtype) for dtype in ("float32", "bfloat16")]
            totals.update(found)
            form = RECIPES[name].cause if wrong else "right"
            print(f"{name:30}{form:10}{error:9.1e}  {', '.join(found)}", flush=True)
    print(dict(totals))
    sys.exit(not set(totals) <= {"passed", "named"})


if __name__ == "__main__":
    main()
