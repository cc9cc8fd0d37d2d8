"""Half-precision parameters: which parts of an optimizer's state are float32 all the same."""

import collections
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from optax_accum._core import boxes, rounding, trees
from optax_accum._core.reader import States
from optax_accum._core.states import RoundingState
from optax_accum._core.trees import Tree
from optax_accum._transforms import optimizer

_CHAINS = (tuple, collections.OrderedDict)


def initial_state(
    tx: optax.GradientTransformation, params: Tree, dtype: DTypeLike = np.float32
) -> optax.OptState:
    """The state for parameters of at least `dtype`, except inside `stochastic_rounding`."""
    if not (any(map(rounding.is_bfloat16, jax.tree.leaves(params))) and _rounds(tx, params)):
        return optimizer.initial_state(tx, trees.widen(params, dtype))
    state = optimizer.initial_state(tx, params)
    kept = [path for path, _ in States(state).paths(States(state).roundings)]
    return as_if_wide(tx, params, state, lambda path, _: all(path[: len(x)] != x for x in kept))


def _rounds(tx: optax.GradientTransformation, params: Tree) -> bool:
    with warnings.catch_warnings(action="ignore"):  # The real `init` gives them.
        return bool(States(jax.eval_shape(lambda: tx.init(params))).roundings)


def as_if_wide(
    tx: optax.GradientTransformation,
    params: Tree,
    state: optax.OptState,
    chosen: Callable[[KeyPath, jax.Array], bool],
) -> optax.OptState:
    """`state`, with its `chosen` bfloat16 leaves as they would be for float32 parameters.

    A cast would come too late: `optax.inject_hyperparams` has stored Adam's 0.999 as 1.
    """
    pairs = jax.tree.leaves_with_path(state)
    places = [i for i, (path, x) in enumerate(pairs) if rounding.is_bfloat16(x) and chosen(path, x)]
    if not places:
        return state

    @jax.jit  # What is not returned is never computed.
    def wide(params: Tree) -> dict[int, jax.Array]:
        leaves = jax.tree.leaves(optimizer.initial_state(tx, rounding.widened(params)))
        return {i: leaves[i] for i in places}

    leaves = jax.tree.leaves(state)
    for i, x in wide(params).items():
        leaves[i] = leaves[i].astype(x.dtype) if x.ndim else x  # An array keeps its sharding.
    return trees.with_leaves(state, leaves)


def warn_of_rounding(params: Tree, state: optax.OptState) -> None:
    safe = {name for node in _last_roundings(state) for name, _ in node.shapes.content[0]}
    for path, leaf in jax.tree.leaves_with_path(boxes.unbox(params)):
        is_half = getattr(leaf, "dtype", None) in (jnp.dtype(jnp.float16), rounding.BFLOAT16)
        if is_half and trees.path_name(path) not in safe:
            warnings.warn(
                f"params{jax.tree_util.keystr(path)} is {leaf.dtype}, so small updates will round "
                "away: in bfloat16, 1 - 0.001 is 1. To train bfloat16 parameters, wrap the whole "
                "optimizer, with its learning rate, in optax_accum.stochastic_rounding. Or keep "
                "them in float32, and let make_step(compute_dtype=...) or the scaler cast them for "
                "the model. Keep frozen ones out of the tree that `init` gets.",
                stacklevel=3,
            )
            return


def _last_roundings(state: Any) -> Iterator[RoundingState]:
    """Those that no link of a chain follows, which could spoil their updates."""

    def is_node(node: object) -> bool:
        return type(node) in _CHAINS or isinstance(node, RoundingState)

    for node in filter(is_node, jax.tree.leaves(state, is_leaf=is_node)):
        if isinstance(node, RoundingState):
            yield from [node] if hasattr(node.shapes, "content") else []
        else:
            yield from _last_roundings([*(node.values() if isinstance(node, dict) else node)][-1:])
