"""Keeping the outcome true: unless it is `APPLIED`, nothing has moved."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import trees
from optax_accum._core.control import conform
from optax_accum._core.reader import CHAINS, Kind, States, outermost
from optax_accum._core.states import (
    WRAPPERS,
    AccumulateState,
    LossScaleState,
    Outcome,
    RoundingState,
    SkipSpikesState,
    TrackNormsState,
    WeightScheduleState,
    choose,
)
from optax_accum._core.trees import Tree

_WITH_OUTCOME = (*WRAPPERS, optax.ApplyIfFiniteState)
_HOLDING_BACK = (AccumulateState, LossScaleState, SkipSpikesState, optax.ApplyIfFiniteState)


def outcome_of(state: optax.OptState, gave_up: jax.Array | bool = False) -> jax.Array:
    """What the call that returned `state` did. A plain optimizer always applies its update."""

    def own(node: Tree) -> jax.Array:
        if isinstance(node, optax.ApplyIfFiniteState):
            skipped = (~(node.last_finite | gave_up), Outcome.NONFINITE)
            return choose(skipped, otherwise=outcome_of(node.inner_state, gave_up))
        return node.last_call.outcome

    # Side by side, the first wrapper that held its update back speaks for all.
    return functools.reduce(
        lambda first, other: jnp.where(first == Outcome.APPLIED, other, first),
        map(own, outermost(state, _WITH_OUTCOME)),
        jnp.int32(Outcome.APPLIED),
    )


def settle(
    updates: Tree, state: Tree, old_state: Tree, guarded: bool = False
) -> tuple[Tree, Tree, jax.Array]:
    """Extends a guard's skip to the links after it and beside it, and returns the outcome too.

    If `guarded`, updates that are not finite are skipped as well.
    """
    if not outermost(state, _HOLDING_BACK):
        return updates, state, outcome_of(state)
    # `apply_if_finite` does not record that it has run out of patience. Its NaNs show it.
    gave_up = bool(outermost(state, optax.ApplyIfFiniteState)) and ~trees.all_finite(updates)
    outcome = outcome_of(state, gave_up)
    if guarded:
        outcome = choose((trees.all_finite(updates), outcome), otherwise=Outcome.NONFINITE)
    skipped = (outcome == Outcome.NONFINITE) | (outcome == Outcome.SPIKE)
    return trees.keep_if(~skipped, updates), _undo(skipped, state, old_state), outcome


def _undo(skipped: jax.Array, state: Tree, old_state: Tree) -> Tree:
    """The old state if `skipped`, but for what the wrappers have counted."""

    def undo(new: Any, old: Any) -> Any:
        if isinstance(new, TrackNormsState):
            new = new._replace(record=undo_all(new.record, old.record))
        if isinstance(new, AccumulateState):
            updates = undo(new.totals.total_updates, old.totals.total_updates)
            new = new._replace(totals=new.totals._replace(total_updates=updates))
        if isinstance(new, _WITH_OUTCOME):
            return new._replace(inner_state=undo_all(new.inner_state, old.inner_state))
        return jnp.where(skipped, conform(old, new), new)

    def undo_all(new: Tree, old: Tree) -> Tree:
        return jax.tree.map(undo, new, old, is_leaf=lambda node: isinstance(node, _WITH_OUTCOME))

    return undo_all(state, old_state)


def warn_of_what_escapes(state: optax.OptState, reach: Kind = _HOLDING_BACK) -> None:
    """Warns of an optimizer that moves on a call whose outcome says that nothing did."""

    def holds_links(node: object) -> bool:
        return type(node) in CHAINS or isinstance(node, (*_WITH_OUTCOME, optax.PartitionState))

    for node in filter(holds_links, jax.tree.leaves(state, is_leaf=holds_links)):
        if isinstance(node, WRAPPERS):  # In here a skip is extended, but an open window is not.
            warn_of_what_escapes(node.inner_state, AccumulateState)
            continue
        if isinstance(node, optax.ApplyIfFiniteState):
            links, escapes = (
                [node.inner_state],
                reach is _HOLDING_BACK and bool(States(node).wrappers),
            )
        else:
            beside = isinstance(node, optax.PartitionState)
            named = node.inner_states if beside else node
            links = list(named.values() if isinstance(named, dict) else named)
            escapes = any(
                _is_optimizer(other)
                for index, link in enumerate(links)
                if outermost(link, reach)
                for other in links[: index * beside] + links[index + 1 :]
            )
        if escapes:
            warnings.warn(
                "A transformation with state stands outside `accumulate`, `dynamic_loss_scale` or "
                "`skip_spikes`, so it can move the parameters when the outcome says that nothing "
                "moved. Put it inside, as in accumulate(chain_or_partition).",
                stacklevel=2,
            )
        for link in links:
            warn_of_what_escapes(link, reach)


def _is_optimizer(link: optax.OptState) -> bool:
    """Whether `link` is Optax's own state, with an array in it, and not the user's parameters."""
    if type(link) in CHAINS:
        return any(map(_is_optimizer, link.values() if isinstance(link, dict) else link))
    is_ours = isinstance(link, WeightScheduleState | RoundingState)
    is_state = is_ours or type(link).__module__.startswith("optax.")
    return is_state and bool(jax.tree.leaves(link)) and not States(link).accumulators
