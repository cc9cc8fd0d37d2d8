"""Raising an error for orders of transformations that no call can make right.

A transformation is an opaque pair of functions, but its state shows how it is nested and chained.
"""

from collections.abc import Iterator
from typing import Any

import jax
import optax

from optax_accum._state.reader import CHAINS, States, outermost
from optax_accum._state.states import WRAPPERS, RoundingState
from optax_accum._util import bfloat16, trees
from optax_accum._util.trees import Tree

WHOLE_OPTIMIZER = (
    "Put the whole optimizer inside `stochastic_rounding`, with its learning rate and any "
    "partition, and our other wrappers outside."
)

NOT_COVERED = (
    "Some gradients reach the parameters without passing through `accumulate` or "
    "`dynamic_loss_scale`, so they would be neither weighted nor unscaled. Put the partition or "
    "mask inside, as in accumulate(dynamic_loss_scale(partition)). Only frozen parameters, with "
    "optax.set_to_zero, may stand beside them."
)


def check_order(state: Tree) -> None:
    """Raises `ValueError` if the transformations behind `state` are in a wrong order.

    Examples are clipping before `dynamic_loss_scale`, and anything after `stochastic_rounding`.
    `state` may be any tree that holds an optimizer's.
    """
    for earlier, later in _chained_pairs(state):
        if States(later).scalers and not States(earlier).scalers:
            raise ValueError(
                "A transformation comes before `dynamic_loss_scale` in a chain, so it would see "
                "scaled gradients, and could hide an overflow. Put it inside, as in "
                "accumulate(dynamic_loss_scale(chain(clipping, optimizer)))."
            )
        if any(map(_rounds, States(earlier).roundings)):
            raise ValueError(
                "A transformation follows `stochastic_rounding` in a chain, so small updates "
                f"would round away again. {WHOLE_OPTIMIZER}"
            )
        if len(States(earlier).accumulators) > 1 and jax.tree.leaves(later):
            raise ValueError(
                "An optimizer with state follows several uses of `accumulate`, whose windows may "
                "close at different times. Put one `accumulate` around the whole chain."
            )
    for node in _nodes(state):
        if isinstance(node, optax.PartitionState) and States(node).scaling:
            others = (x for x in node.inner_states.values() if not States(x).scaling)
            if not all(isinstance(x.inner_state, optax.EmptyState) for x in others):
                raise ValueError(NOT_COVERED)
    if States(state).roundings and any(map(_has_bfloat16_of_its_own, _nodes(state, RoundingState))):
        raise ValueError(
            "A transformation outside `stochastic_rounding` keeps its state in bfloat16, where "
            f"small changes round away: Adam's second moment never decays. {WHOLE_OPTIMIZER}"
        )


def has_transformation_after_window(state: Tree) -> bool:
    """Whether something is chained after an `accumulate`.

    Chains inside our own wrappers are not looked at.
    """
    return any(States(earlier).accumulators for earlier, _ in _chained_pairs(state, WRAPPERS))


def has_transformation_after_weight_schedule(state: Tree) -> bool:
    """Whether anything follows a `scale_by_weight_schedule`."""
    if not States(state).weight_schedules:
        return False
    return any(States(earlier).weight_schedules for earlier, _ in _chained_pairs(state))


def covers_a_part(state: Tree) -> bool:
    """Whether `accumulate` or a scaler is inside a mask or a partition.

    It then sees only some of the gradients.
    """
    return any(States(x).scaling for x in outermost(state, optax.MaskedState))


def _nodes(tree: Tree, closed: Any = ()) -> Iterator[Any]:
    """Yields every inner node of `tree`, but does not enter those of the types `closed`."""
    if not isinstance(tree, closed) and not jax.tree_util.all_leaves([tree]):
        yield tree
        for child in trees.children(tree):
            yield from _nodes(child, closed)


def _chained_pairs(state: Tree, closed: Any = ()) -> Iterator[tuple[Any, Any]]:
    """Yields `(earlier, later)` for any two states in one chain, outside the types `closed`."""
    for node in _nodes(state, closed):
        if type(node) in CHAINS:
            members = list(filter(_is_transformation_state, trees.children(node)))
            yield from ((x, later) for i, x in enumerate(members) for later in members[i + 1 :])


def _is_transformation_state(node: Any) -> bool:
    """Whether `node` looks like the state of a transformation, or of a chain of them.

    A user's own tuple may hold parameters beside the state.
    """
    if type(node) in CHAINS:
        return all(map(_is_transformation_state, trees.children(node)))
    return isinstance(node, tuple) and type(node).__name__.endswith("State")


def _rounds(state: RoundingState) -> bool:
    """Whether this `stochastic_rounding` has any bfloat16 parameter to round."""
    return bool(getattr(state.shapes, "content", [()])[0])


def _has_bfloat16_of_its_own(node: Any) -> bool:
    """Whether `node` is a state of Optax with bfloat16 leaves outside our states."""
    if not type(node).__module__.startswith("optax."):
        return False
    ours = (*WRAPPERS, RoundingState)
    return any(map(bfloat16.is_bfloat16, jax.tree.leaves(node, lambda x: isinstance(x, ours))))
