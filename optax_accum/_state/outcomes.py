"""Reading what a call did, and keeping that true: unless it is `APPLIED`, nothing has changed.

Our wrappers run their inner optimizer only on an update. A transformation that is chained after one
runs on every call, on zeros. `settle` takes back what that did.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_accum._devices.array_types import match_type
from optax_accum._state.reader import CHAINS, States, outermost
from optax_accum._state.states import (
    WRAPPERS,
    AccumulateState,
    LossScaleState,
    NoBuffer,
    Outcome,
    SkipSpikesState,
    TrackNormsState,
    first_outcome,
)
from optax_accum._util import trees
from optax_accum._util.trees import Tree

_WITH_OUTCOME = (*WRAPPERS, optax.ApplyIfFiniteState)

_HOLDING_BACK = (AccumulateState, LossScaleState, SkipSpikesState, optax.ApplyIfFiniteState)

# Wrappers of Optax's that take each call for an update.
_COUNTING = (
    optax.InjectHyperparamsState,
    optax.InjectStatefulHyperparamsState,
    optax.LookaheadState,
    optax.contrib.ScheduleFreeState,
)


def outcome_of(state: optax.OptState, gave_up: jax.Array | bool = False) -> jax.Array:
    """Returns the `Outcome` of the call that gave `state`. A plain optimizer's is `APPLIED`.

    `gave_up` says whether an `optax.apply_if_finite` in it has passed on a non-finite update.
    """

    def outcome_of_node(node: Tree) -> jax.Array:
        if isinstance(node, optax.ApplyIfFiniteState):
            skipped = (~(node.last_finite | gave_up), Outcome.NONFINITE)
            return first_outcome(skipped, otherwise=outcome_of(node.inner_state, gave_up))
        return node.last_call.outcome

    # Side by side, the first wrapper that held its update back speaks for all.
    return functools.reduce(
        lambda first, other: jnp.where(first == Outcome.APPLIED, other, first),
        map(outcome_of_node, outermost(state, _WITH_OUTCOME)),
        jnp.int32(Outcome.APPLIED),
    )


def settle(
    updates: Tree, state: Tree, old_state: Tree, guarded: frozenset[int] | None = None
) -> tuple[Tree, Tree, jax.Array]:
    """Takes back what foreign transformations did in a call that was not to update.

    Args:
        updates: What the user's transformation returned.
        state: The state that it returned.
        old_state: The state before the call.
        guarded: `None`, or the indices of some leaves of the state. The update is then skipped too
            unless it and those leaves are finite.

    Returns:
        The updates, which are zeros unless they are applied; the corrected state; and the outcome.
    """
    if guarded is None and not outermost(state, _HOLDING_BACK):
        return updates, state, outcome_of(state)
    # `apply_if_finite` does not record that it has run out of patience. Its NaNs show it.
    noticed = [~x.last_finite for x in outermost(state, optax.ApplyIfFiniteState)]
    gave_up = bool(noticed) and jnp.stack(noticed).any() & ~trees.all_finite(updates)
    outcome = outcome_of(state, gave_up)
    if guarded is not None:
        leaves = enumerate(zip(jax.tree.leaves(state), jax.tree.leaves(old_state)))
        # An entry may be infinite from the start, as the best loss of `reduce_on_plateau` is.
        kept = [
            trees.zeros_unless(jnp.isfinite(old), new)
            for number, (new, old) in leaves
            if number in guarded and trees.is_inexact(new)
        ]
        usable = gave_up | trees.all_finite((updates, kept))
        outcome = first_outcome((usable, outcome), otherwise=Outcome.NONFINITE)
    skipped = (outcome == Outcome.NONFINITE) | (outcome == Outcome.SPIKE)
    if len(windows := States(state).accumulators) > 1:  # Each may close at a time of its own.
        updates = functools.reduce(
            _zeros_unless_applied, windows, trees.zeros_unless(~skipped, updates)
        )
    else:
        updates = trees.zeros_unless(outcome == Outcome.APPLIED, updates)
    return updates, _undo(skipped, _without_idle_steps(state, old_state), old_state), outcome


def _zeros_unless_applied(updates: Tree, window: AccumulateState) -> Tree:
    """Returns `updates` with zeros in the leaves of this `window`, unless it has updated."""
    buffer = window.buffer.shapes() if isinstance(window.buffer, NoBuffer) else window.buffer
    summed_paths = {path for path, _ in jax.tree.leaves_with_path(buffer)}
    applied = window.last_call.outcome == Outcome.APPLIED
    return jax.tree.map_with_path(
        lambda path, x: trees.zeros_unless(applied, x) if path in summed_paths else x, updates
    )


def _without_idle_steps(new: Tree, old: Tree) -> Tree:
    """Returns the state `new`, with the `old` one for what has run on an update of zeros.

    That is whatever follows a window or a scaler that gave no update. What comes before one has to
    see every microbatch, and so keeps its new state.
    """
    if isinstance(new, WRAPPERS) or not States(new).scaling:
        return new
    parts = list(map(_without_idle_steps, trees.children(new), trees.children(old)))
    first = next(i for i, part in enumerate(parts) if States(part).scaling)
    applied = outcome_of(parts[first]) == Outcome.APPLIED
    for i, before in enumerate(trees.children(old)):
        if (type(new) in CHAINS and i > first) or (isinstance(new, _COUNTING) and i != first):
            parts[i] = jax.tree.map(
                lambda x, y: jnp.where(applied, x, match_type(y, x)), parts[i], before
            )
    return trees.with_children(new, parts)


def _undo(skipped: jax.Array, state: Tree, old_state: Tree) -> Tree:
    """Returns `old_state` if `skipped`, and else `state`, but for the fields of our wrappers.

    Those stay new, so that the skip is on record. Only `total_updates` and the record of
    `track_norms` go back with the optimizer's state.
    """

    def undo(new: Any, old: Any) -> Any:
        if isinstance(new, TrackNormsState):
            new = new._replace(record=undo_all(new.record, old.record))
        if isinstance(new, AccumulateState):
            updates = undo(new.totals.total_updates, old.totals.total_updates)
            new = new._replace(totals=new.totals._replace(total_updates=updates))
        if isinstance(new, _WITH_OUTCOME):
            return new._replace(inner_state=undo_all(new.inner_state, old.inner_state))
        return jnp.where(skipped, match_type(old, new), new)

    def undo_all(new: Tree, old: Tree) -> Tree:
        return jax.tree.map(undo, new, old, is_leaf=lambda node: isinstance(node, _WITH_OUTCOME))

    return undo_all(state, old_state)
