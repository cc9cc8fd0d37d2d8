"""What an optimizer would make of a gradient that is not finite, leaf by leaf.

A NaN in a leaf can reach the updates at once, or through the state in a later call. There are three
cases, of which `optax.adam`, `optax.zero_nans` and `optax.freeze` are examples:

| from the leaf to the updates there is | a NaN in it |
| --- | --- |
| a way that no choice can cut off | spoils the run |
| only ways through a `where` or a `cond` that has a branch without any gradient | may be replaced |
| no way | does not matter |

**On an unknown JAX** a choice counts as arithmetic, and so the gradient is skipped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.tree_util import KeyPath

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.dataflow import NOTHING, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced


class GradientUse(NamedTuple):
    """The paths of the leaves in which a NaN does not matter, and of those where it may not."""

    frozen: frozenset[KeyPath] = frozenset()
    filtered: frozenset[KeyPath] = frozenset()


def gradient_use(update: Traced) -> GradientUse:
    """`update(grads, state)` returns `(updates, new_state)`."""
    leaves = jax.tree.leaves_with_path(update.argument_types[0])
    paths = [path for path, _ in leaves]
    arrays = frozenset(number for number, (_, x) in enumerate(leaves) if x.size > 1)
    nans = _NanFlow(frozenset(range(len(leaves))), arrays)
    used = _reaching_the_updates(update, Dataflow())
    spoiling = _reaching_the_updates(update, Dataflow(nans.rule, nans.either))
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


class _NanFlow(NamedTuple):
    """Which leaves' NaNs reach a value in any case.

    Attributes:
        grads: The numbers of the gradient's leaves.
        arrays: The numbers of those that have several entries.
    """

    grads: Dependencies
    arrays: Dependencies

    def rule(self, equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        if primitives.SELECT.matches(equation):
            surviving = self.either(operands[1:])
            # A choice of one number, such as the factor of a clip, filters no array.
            is_scalar = walk.result_type(equation).size == 1
            return surviving | (union(operands[1:]) & self.arrays) if is_scalar else surviving
        dtypes = [getattr(x.aval, "dtype", None) for x in equation.outvars]
        return NOTHING if dtypes == [np.dtype(bool)] else union(operands)  # A comparison is finite.

    def either(self, branches: Sequence[Dependencies]) -> Dependencies:
        """A choice between two forms of the gradient replaces no NaN."""
        can_replace = any(self.grads.isdisjoint(branch) for branch in branches)
        return frozenset.intersection(*branches) if can_replace else union(branches)
