"""Which gradient buffers a checkpoint holds, and whether the windows in a tree are consistent.

A window is open once it has a microbatch. The buffer of an empty window is as large as the
parameters but means nothing, so it is left out on save and filled with zeros on restore.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_accum._state import sums
from optax_accum._state.reader import Node, States
from optax_accum._state.states import AccumulateState
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _layout, _leaves
from optax_accum.checkpoint._manifest import Entry


def drop_empty_buffers(tree: Tree) -> Tree:
    """Returns `tree` without the buffer of any window that has no microbatch."""

    def drop_if_empty(state: AccumulateState) -> AccumulateState:
        """Returns `state` as it is saved, which is with a buffer only if its window is open."""
        is_open = _layout.to_host(state.window.microbatches).any()
        return state if is_open else sums.layout_of(state).unsaved()

    return States(tree).map_accumulators(drop_if_empty)


def unsaved_buffers(
    target: Tree, leaves: dict[str, Any], entries: dict[str, Entry]
) -> dict[str, Any]:
    """Returns those named `leaves` of `target` that belong to a buffer which `entries` lacks."""
    unsaved: dict[str, Any] = {}
    for state_name in _named_accumulators(target):
        if not _buffer_names(state_name, entries):
            unsaved |= {name: leaves[name] for name in _buffer_names(state_name, leaves)}
    return unsaved


def with_buffers_for_open_windows(target: Tree, entries: dict[str, Entry]) -> Tree:
    """Returns `target` with an abstract buffer wherever it has none, but `entries` has one.

    A run with `accumulation_steps=1` stores no sum, but needs one to finish a longer window. With
    `axis_name` no buffer can be added, and this raises `ValueError`.
    """
    state_names = iter(_named_accumulators(target))

    def add_buffer(state: AccumulateState) -> AccumulateState:
        """Returns the next `state` of `target`, with an abstract buffer if it needs one."""
        has_saved_buffer = bool(_buffer_names(next(state_names), entries))
        if not has_saved_buffer or sums.is_stored(state):
            return state
        if state.axes.content:
            raise ValueError(
                "This checkpoint has an open window, and accumulation_steps=1 stores no sum for "
                "it. Pass accumulation_steps=lambda _: 1, which does."
            )
        return sums.layout_of(state).abstract()

    return States(target).map_accumulators(add_buffer)


def check_windows(tree: Tree, context: str, unsaved: frozenset[str] = frozenset()) -> None:
    """Raises `ValueError` if a window or a loss scale has values that no update can produce.

    Args:
        tree: Any tree, in which our states are checked.
        context: The start of the error message, such as "Cannot save".
        unsaved: The names of the leaves of buffers that the checkpoint did not hold.
    """
    problems = []
    scalers = _by_name(tree, States(tree).scalers)
    scales = {f"{name}/current_scale": state.current_scale for name, state in scalers.items()}
    for name, state in _named_accumulators(tree).items():
        scales[f"{name}/window/loss_scale"] = state.window.loss_scale
        weight = _layout.to_host(state.window.total_weight)
        count = _layout.to_host(state.window.microbatches)
        are_in_range = np.isfinite(weight) & (weight >= 0) & (count >= 0)
        are_compatible = (weight == 0) | (count > 0)
        if not (are_in_range & are_compatible).all():
            problems.append(f"{name}/window has total_weight {weight} with {count} microbatches")
        if count.any() and _buffer_names(name, unsaved):
            problems.append(f"{name}/window has {count} microbatches but no sum of gradients")
    for name, stored_scale in scales.items():
        scale = _layout.to_host(stored_scale)
        if not (np.isfinite(scale) & (scale > 0)).all():
            problems.append(f"{name} is {scale}, but a loss scale must be positive and finite")
    if problems:
        raise ValueError(
            f"{context}: the optimizer state is inconsistent. {'; '.join(problems)}. No update "
            "makes such a state, so go back to a checkpoint from before it was edited."
        )


def _by_name(tree: Tree, states: list[Node]) -> dict[str, Node]:
    """Returns `states` by their names in `tree`, such as "/opt_state". The root's name is ""."""
    paths = States(tree).paths(states)
    return {_leaves.name_from_path(path).rstrip("/"): state for path, state in paths}


def _named_accumulators(tree: Tree) -> dict[str, AccumulateState]:
    """Returns each outermost `AccumulateState` in `tree` by its name."""
    return _by_name(tree, States(tree).accumulators)


def _buffer_names(state_name: str, leaf_names: Iterable[str]) -> list[str]:
    """Returns those `leaf_names` that lie in the buffer of the state called `state_name`."""
    return [name for name in leaf_names if f"{name}/".startswith(f"{state_name}/buffer/")]
