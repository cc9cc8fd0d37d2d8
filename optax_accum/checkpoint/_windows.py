"""What a checkpoint must know about the windows in a tree."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from optax_accum._state import sums
from optax_accum._state.reader import Node, States
from optax_accum._state.states import AccumulateState
from optax_accum._util.trees import Tree
from optax_accum.checkpoint import _layout, _leaves
from optax_accum.checkpoint._manifest import Entry


def _named(tree: Tree, nodes: list[Node]) -> dict[str, Node]:
    return {_leaves.name_of(path).rstrip("/"): x for path, x in States(tree).paths(nodes)}


def _windows(tree: Tree) -> dict[str, AccumulateState]:
    return _named(tree, States(tree).accumulators)


def _under(prefix: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if f"{name}/".startswith(f"{prefix}/")]


def is_open(node: AccumulateState) -> bool:
    return bool(_layout.to_host(node.window.microbatches).any())


def unsaved_buffers(
    target: Tree, leaves: dict[str, Any], entries: dict[str, Entry]
) -> dict[str, Any]:
    """The named `leaves` of `target` that a checkpoint made at a window's boundary leaves out."""
    names = [f"{name}/buffer" for name in _windows(target)]
    return {n: leaves[n] for b in names if not _under(b, entries) for n in _under(b, leaves)}


def with_buffers_for_open_windows(target: Tree, entries: dict[str, Entry]) -> Tree:
    """Lends a buffer to a run with `accumulation_steps=1` that has a longer window to finish."""

    names = iter(_windows(target))

    def lend(node: AccumulateState) -> AccumulateState:
        if not _under(f"{next(names)}/buffer", entries) or sums.is_stored(node):
            return node
        if node.axes.content:
            raise ValueError(
                "This checkpoint has an open window, and accumulation_steps=1 stores no sum for "
                "it. Pass accumulation_steps=lambda _: 1, which does."
            )
        return sums.layout_of(node).abstract()

    return States(target).map_accumulators(lend)


def check_windows(tree: Tree, context: str, unsaved: frozenset[str] = frozenset()) -> None:
    problems = []
    scales = {
        f"{n}/current_scale": x.current_scale for n, x in _named(tree, States(tree).scalers).items()
    }
    for name, node in _windows(tree).items():
        scales[f"{name}/window/loss_scale"] = node.window.loss_scale
        weight, count = map(_layout.to_host, (node.window.total_weight, node.window.microbatches))
        valid = np.isfinite(weight) & (weight >= 0) & (count >= 0) & ((weight == 0) | (count > 0))
        if not valid.all():
            problems.append(f"{name}/window has total_weight {weight} with {count} microbatches")
        if count.any() and _under(f"{name}/buffer", unsaved):
            problems.append(f"{name}/window has {count} microbatches but no sum of gradients")
    for name, stored in scales.items():
        scale = _layout.to_host(stored)
        if not (np.isfinite(scale) & (scale > 0)).all():
            problems.append(f"{name} is {scale}, but a loss scale must be positive and finite")
    if problems:
        raise ValueError(
            f"{context}: the optimizer state is inconsistent. {'; '.join(problems)}. No update "
            "makes such a state, so go back to a checkpoint from before it was edited."
        )
