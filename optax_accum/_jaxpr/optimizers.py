"""What an optimizer would make of a gradient that is not finite, leaf by leaf.

A NaN in a leaf can reach the updates at once, or through the state in a later call. There are three
cases, of which `optax.adam`, `optax.zero_nans` and `optax.freeze` are examples:

| from the leaf to the updates there is | a NaN in it |
| --- | --- |
| a way that no choice can cut off | spoils the run |
| only ways through a `where` or a `cond` that has a branch without it | may be replaced |
| no way | does not matter |

**On an unknown JAX** a choice counts as arithmetic, and so the gradient is skipped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.tree_util import KeyPath

from optax_accum._jaxpr import primitives
from optax_accum._jaxpr.dataflow import NOTHING, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced


class GradientUse(NamedTuple):
    """The paths of the leaves in which a NaN does not matter, and of those where it may not."""

    frozen: frozenset[KeyPath] = frozenset()
    filtered: frozenset[KeyPath] = frozenset()


def gradient_use(update: Traced) -> GradientUse:
    """`update(grads, state)` returns `(updates, new_state)`."""
    paths = [path for path, _ in jax.tree.leaves_with_path(update.argument_types[0])]
    used = _reaching_the_updates(update, Dataflow())
    spoiling = _reaching_the_updates(update, Dataflow(_in_any_case, either=_intersection))
    return GradientUse(
        frozen=frozenset(path for leaf, path in enumerate(paths) if leaf not in used),
        filtered=frozenset(paths[leaf] for leaf in used - spoiling),
    )


def _reaching_the_updates(update: Traced, dataflow: Dataflow) -> set[int]:
    """The numbers of the gradient's leaves that reach the updates, now or in any later call."""
    grad_count, state_count = (len(jax.tree.leaves(x)) for x in update.argument_types)
    inputs = [frozenset([leaf]) for leaf in range(grad_count + state_count)]
    results = dataflow.analyze(update.function, inputs).results
    update_count = len(jax.tree.leaves(update.result_types[0]))
    new_state = dict(enumerate(results[update_count:], start=grad_count))
    reaching: set[int] = set()
    waiting = union(results[:update_count])
    while waiting:
        reaching.update(waiting)  # type: ignore[arg-type]
        waiting = union(new_state[leaf] for leaf in waiting if leaf in new_state) - reaching
    return {leaf for leaf in reaching if leaf < grad_count}


def _in_any_case(equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
    if primitives.SELECT.matches(equation):
        return _intersection(operands[1:])
    dtypes = [getattr(x.aval, "dtype", None) for x in equation.outvars]
    return NOTHING if dtypes == [np.dtype(bool)] else union(operands)  # A comparison is finite.


def _intersection(sets: Sequence[Dependencies]) -> Dependencies:
    return frozenset.intersection(*sets)
