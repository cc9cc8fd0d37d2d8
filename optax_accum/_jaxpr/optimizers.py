"""What an optimizer would make of a gradient that is not finite, leaf by leaf.

A NaN in a leaf can reach the updates at once, or through the state in a later call. There are three
cases, of which `optax.adam`, `optax.zero_nans` and `optax.freeze` are examples:

| from the leaf to the updates there is | a NaN in it |
| --- | --- |
| a path that nothing can block | ruins the run |
| only paths through a choice with a branch that has no gradient, or a slice | may be replaced |
| no path | does not matter |

**On an unknown JAX** a choice counts as arithmetic, and so the gradient is skipped.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.tree_util import KeyPath

from optax_accum._jaxpr import primitives, walk
from optax_accum._jaxpr.dataflow import NOTHING, Dataflow, Dependencies, union
from optax_accum._jaxpr.traced import Traced


class GradientUse(NamedTuple):
    """What has to be checked for NaNs, besides the leaves of the gradient that are not listed here.

    Attributes:
        frozen: The paths of the gradient's leaves in which a NaN does not matter.
        filtered: The paths of those in which the optimizer may replace it.
        filtered_state: The numbers of the state's leaves that come after such a replacement and
            reach a later update. They and the updates show whether a NaN has got through.
    """

    frozen: frozenset[KeyPath] = frozenset()
    filtered: frozenset[KeyPath] = frozenset()
    filtered_state: frozenset[int] = frozenset()


def gradient_use(update: Traced) -> GradientUse:
    """Returns the gradient's leaves in which an optimizer ignores a NaN, or may replace it.

    `update` is the optimizer's traced `update(grads, state) -> (updates, new_state)`. The result
    also lists the leaves of the state that show whether a NaN has got past such a replacement.
    """
    # The leaves of the gradient are numbered first, and then those of the state.
    leaves = jax.tree.leaves_with_path(update.argument_types[0])
    paths = [path for path, _ in leaves]
    grads = frozenset(range(len(leaves)))
    arrays = frozenset(number for number, (_, leaf) in enumerate(leaves) if leaf.ndim)
    nan_flow = _NanFlow(grads, arrays)

    # The first analysis follows every path, and the second only those that nothing can block.
    may_reach, may_hold = _follow(update, Dataflow())
    must_reach, must_hold = _follow(update, Dataflow(nan_flow.rule, nan_flow.either))
    filtered = (may_reach & grads) - must_reach

    def comes_after_a_filter(state_leaf: int) -> bool:
        holds_filtered = not filtered.isdisjoint(may_hold[state_leaf])
        return holds_filtered and grads.isdisjoint(must_hold[state_leaf])

    state_leaves = filter(comes_after_a_filter, may_reach - grads)
    return GradientUse(
        frozen=frozenset(paths[leaf] for leaf in grads - may_reach),
        filtered=frozenset(paths[leaf] for leaf in filtered),
        filtered_state=frozenset(leaf - len(grads) for leaf in state_leaves),
    )


def _follow(update: Traced, dataflow: Dataflow) -> tuple[frozenset[Any], dict[Any, Dependencies]]:
    """Follows the leaves of the gradient and of the state through an optimizer's `update`.

    They are numbered in that order.

    Returns:
        The numbers of those that reach this update or a later one. And, by the number of each leaf
        of the state, those that its new value depends on.
    """
    grad_count, state_count = (len(jax.tree.leaves(x)) for x in update.argument_types)
    inputs = [frozenset([leaf]) for leaf in range(grad_count + state_count)]
    results = dataflow.analyze(update.function, inputs).results
    update_count = len(jax.tree.leaves(update.result_types[0]))
    new_state: dict[Any, Dependencies] = dict(enumerate(results[update_count:], start=grad_count))
    reaching, waiting = NOTHING, union(results[:update_count])
    while waiting:
        reaching |= waiting
        waiting = union(new_state[leaf] for leaf in waiting if leaf in new_state) - reaching
    return reaching, new_state


class _NanFlow(NamedTuple):
    """The dataflow rules that find the gradient leaves whose NaNs are sure to reach a value.

    Attributes:
        grads: The numbers of the gradient's leaves.
        arrays: The numbers of those that are not scalars.
    """

    grads: Dependencies
    arrays: Dependencies

    def rule(self, equation: JaxprEqn, operands: list[Dependencies]) -> Dependencies:
        """Returns the gradient leaves whose NaNs are sure to reach an equation's results."""
        if primitives.SELECT.matches(equation):
            surviving = self.either(operands[1:])
            # A choice of one number, such as the factor of a clip, filters no array.
            is_scalar = not walk.result_type(equation).shape
            return surviving | (union(operands[1:]) & self.arrays) if is_scalar else surviving
        if primitives.DROPPING.matches(equation):
            return union(operands[1:])
        dtypes = [getattr(x.aval, "dtype", None) for x in equation.outvars]
        return NOTHING if dtypes == [np.dtype(bool)] else union(operands)  # A comparison is finite.

    def either(self, branches: Sequence[Dependencies]) -> Dependencies:
        """Returns the leaves whose NaNs are sure to reach the result of a choice among `branches`.

        If some branch holds no gradient, the choice can replace a NaN, so only the leaves in every
        branch count. If all hold one, as in clipping, the leaves in any branch count.
        """
        can_replace = any(self.grads.isdisjoint(branch) for branch in branches)
        return frozenset.intersection(*branches) if can_replace else union(branches)
