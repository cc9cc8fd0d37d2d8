"""Half-precision parameters: which parts of an optimizer's state are float32 all the same."""

import warnings
from collections.abc import Callable

import jax
import numpy as np
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from optax_accum._core import rounding, trees
from optax_accum._core.reader import States
from optax_accum._core.trees import Tree
from optax_accum._transforms import optimizer


def initial_state(
    tx: optax.GradientTransformation, params: Tree, dtype: DTypeLike = np.float32
) -> optax.OptState:
    """The state for parameters of at least `dtype`, except inside `stochastic_rounding`."""
    if not (any(map(trees.is_half, jax.tree.leaves(params))) and _rounds(tx, params)):
        return optimizer.initial_state(tx, trees.widen(params, dtype))
    params = widened_but_bfloat16(params)
    state = optimizer.initial_state(tx, params)
    kept = [path for path, _ in States(state).paths(States(state).roundings)]
    return as_if_wide(tx, params, state, lambda path, _: all(path[: len(x)] != x for x in kept))


def widened_but_bfloat16(params: Tree) -> Tree:
    return jax.tree.map(lambda x: x if rounding.is_bfloat16(x) else trees.widen(x), params)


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
