"""Reducing what a loss returns besides its value, over microbatches and devices."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum import _axes, _trees
from optax_accum._trees import Tree


def check_reductions(reductions: Tree) -> None:
    for reduction in jax.tree.leaves(reductions):
        if reduction not in ("mean", "sum", "max") and not callable(reduction):
            raise ValueError(f"aux_reduction={reduction!r} is unknown. Use 'mean', 'sum' or 'max'.")


def reduce_aux(stacks: list[tuple[Tree, jax.Array]], reductions: Tree, axes: _axes.Axes) -> Tree:
    """Reduces `(values, weights)` over their leading axis. A weight of zero takes no part."""

    def join(path: jax.tree_util.KeyPath, *parts: jax.Array) -> jax.Array:
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"aux{jax.tree_util.keystr(path)} has a shape that depends on the size of the "
                "microbatch. Reduce it over the rows in `loss_fn`."
            )
        return jnp.concatenate(parts)

    values = jax.tree.map_with_path(join, *(values for values, _ in stacks))
    weights = jnp.concatenate([weights for _, weights in stacks])
    kinds = _trees.per_leaf_values("aux_reduction", reductions, values)
    check_reductions(kinds)
    reduced = (_reduce(x, weights, kind, axes) for x, kind in zip(jax.tree.leaves(values), kinds))
    return _trees.with_leaves(values, reduced)


def merge_model_state(model_state: Tree, weight: jax.Array, axes: _axes.Axes) -> Tree:
    """One model state for all devices: the weighted mean of floats, and the largest of counters."""
    if not axes:
        return model_state

    def merge(x: jax.Array) -> jax.Array:
        kind = "mean" if _trees.is_inexact(x) else "max"
        return _reduce(x[None], weight[None], kind, axes).astype(x.dtype)

    return jax.tree.map(merge, model_state)


def _reduce(x: jax.Array, weights: jax.Array, kind: str, axes: _axes.Axes) -> jax.Array:
    x = x.astype(jnp.int32) if x.dtype == bool else _trees.widen(x)
    counts = (weights > 0).reshape(-1, *[1] * (x.ndim - 1))
    if kind == "max":
        lowest = -jnp.inf if _trees.is_inexact(x) else jnp.iinfo(x.dtype).min
        largest = jnp.where(counts, x, jnp.array(lowest, x.dtype)).max(0)
        return lax.pmax(largest, axes) if axes else largest
    if kind == "sum":
        return _axes.total(_trees.keep_if(counts, x).sum(0), axes)
    x = x if _trees.is_inexact(x) else x.astype(weights.dtype)
    weights = weights.reshape(counts.shape).astype(x.dtype)
    total, weight = _axes.total((_trees.keep_if(counts, x * weights).sum(0), weights.sum()), axes)
    return total / weight
