"""Whether casting the parameters spoils the gradient, and which leaf does it."""

import jax
import jax.numpy as jnp

from optax_accum._check.report import Cause, percent
from optax_accum._check.subject import Subject
from optax_accum._check.trial import Trial
from optax_accum._transforms.gradients import cast_parameters
from optax_accum._util import trees

__tracebackhide__ = True

# The vectors are blamed if rounding them moves the gradient by this much, and by this many times
# what rounding all matrices does.
_LEAST, _FACTOR = 0.01, 3


def check(trial: Trial, subject: Subject) -> str:
    """`trial` is without the cast that `subject` has. Returns a note on its error."""
    params, options = subject.arguments.params, subject.options
    cast = jax.tree.leaves(cast_parameters(params, options.compute_dtype, options.keep_float32))
    paths, leaves = zip(*jax.tree.leaves_with_path(params))
    changed = [i for i, x in enumerate(leaves) if cast[i] is not x]

    def error(chosen: list[int]) -> float:
        rounded = (
            cast[i].astype(jnp.result_type(x)) if i in chosen else x for i, x in enumerate(leaves)
        )
        found = trial.probe(trial.batch, trial.rows, params=trees.unflatten_like(params, rounded))
        return trial.distance(found, trial.whole)

    vectors = [i for i in changed if jnp.ndim(leaves[i]) < 2]
    if (worst := error(vectors) if vectors else 0) > _LEAST:
        rest = error([i for i in changed if i not in vectors])
        while worst > _FACTOR * rest and len(vectors) > 1:
            vectors = max(vectors[::2], vectors[1::2], key=error)
        if worst > _FACTOR * rest:
            name = f"params{jax.tree_util.keystr(paths[vectors[0]])}"
            raise Cause(
                "a leaf needs float32",
                f"Rounding {name} alone moves it by {percent(error(vectors))}, and rounding all "
                f"matrices by {percent(rest)}.",
                f"mark {name}, and any like it, in keep_float32.",
            ).error(f"The cast to {options.compute_dtype} spoils the gradient.")
    gap = trial.distance(trial.probe.of(subject)(trial.batch, trial.rows), trial.whole)
    return (
        f"That is without the cast. In {options.compute_dtype}, the gradient is {percent(gap)} off."
    )
