"""What `check_loss` makes of one form of a recipe."""

import re
import warnings

import optax_accum as oa
from corpus.recipe import CAUSES, Recipe, parameters


def verdict(recipe: Recipe, wrong: bool, dtype: str) -> str:
    """ "passed" and "named" are right. The rest are the three ways to be wrong."""
    keywords = recipe.keywords(wrong) | {"compute_dtype": dtype}
    try:
        with warnings.catch_warnings():  # What only looks wrong is pointed out by a warning.
            warnings.filterwarnings("error", ".*holds more than padding")
            oa.check_loss(recipe.make(wrong), parameters(), recipe.batch(), **keywords)
    except (AssertionError, UserWarning) as error:
        if not wrong:
            return f"false alarm ({error})"
        return "named" if re.search(CAUSES[recipe.cause], str(error)) else f"wrong cause ({error})"
    return "missed" if wrong else "passed"
