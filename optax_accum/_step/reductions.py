"""Reducing what a loss returns besides its value, over microbatches and devices."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching.plan import Tagged, map_tagged
from optax_accum._devices import array_types, collectives
from optax_accum._state.metrics import Term
from optax_accum._util import boxes, randomness, trees
from optax_accum._util.trees import Tree

_NAMES: dict[Hashable, str] = {
    key: name
    for name in ("mean", "sum", "max", "min")
    for key in (name, getattr(jnp, name), getattr(np, name))
} | {sum: "sum", max: "max", min: "min", "concat": "concat"}


def as_reductions(reductions: Tree, nested: bool = False) -> Tree:
    """Turns `jnp.max` and the like into names. Only the whole tree may be another function."""

    def name(leaf: object) -> object:
        if isinstance(leaf, Hashable) and leaf in _NAMES:
            return _NAMES[leaf]
        library = getattr(leaf, "__module__", "").partition(".")[0] in ("jax", "numpy", "builtins")
        if callable(leaf) and leaf is reductions and not nested and not library:
            return leaf
        raise ValueError(
            f"aux_reduction={leaf!r} is unknown. Use 'concat', 'mean', 'sum', 'max' or 'min'."
        )

    return jax.tree.map(name, reductions)


def tag(name: str, tree: Tree, kinds: Iterable[str]) -> Tree:
    """Marks each leaf of `tree` with its reduction."""
    pairs = zip(jax.tree.leaves_with_path(tree), kinds)
    return trees.unflatten_like(
        tree,
        (Tagged(jnp.asarray(x), name + jax.tree_util.keystr(path), k) for (path, x), k in pairs),
    )


def tag_aux(aux: Tree, reductions: Tree) -> Tree:
    if reductions is None:
        reductions = "mean"
        for path, x in jax.tree.leaves_with_path(aux):
            if not trees.is_inexact(x):
                raise TypeError(
                    f"aux{jax.tree_util.keystr(path)} is {jnp.result_type(x)}, so it may be a "
                    "count, whose mean over microbatches means nothing. Say how to reduce it, as "
                    "in aux_reduction='sum'. The others are 'mean', 'max', 'min' and 'concat'."
                )
    kinds = as_reductions(boxes.per_leaf_values("aux_reduction", reductions, aux), nested=True)
    return tag("aux", aux, kinds)


def reduce_aux(aux: Tree, weights: jax.Array, axes: array_types.Axes) -> Tree:
    """Reduces over the microbatches and devices. But for "concat", padding takes no part."""

    def reduce(x: Tagged) -> Tagged:
        if x.kind == "concat":
            return x.replace(value=collectives.merge_disjoint(x.value, axes))
        return x.replace(value=_reduce(x.value, weights, x.kind, axes))

    return map_tagged(reduce, aux)


def reduce_terms(
    terms: dict[str, Term], weights: jax.Array, axes: array_types.Axes
) -> dict[str, Term]:
    """Each term over those microbatches, of all devices, that have weight."""

    def reduce(term: Term) -> Term:
        own = trees.zeros_unless(weights > 0, term.weight).astype(weights.dtype)
        return Term(_reduce(term.loss, own, "mean", axes), _reduce(own, own, "sum", axes))

    return {name: reduce(term) for name, term in terms.items()}


def sum_of(terms: dict[str, Term]) -> jax.Array:
    """The whole loss. A term without weight adds nothing, but if all are so the loss is NaN."""
    losses, weights = (jnp.stack(column) for column in zip(*terms.values()))
    return jnp.where((weights > 0).any(0), trees.zeros_unless(weights > 0, losses).sum(0), jnp.nan)


def merge_model_state(model_state: Tree, weights: jax.Array, axes: array_types.Axes) -> Tree:
    """One model state for all devices: the weighted mean of floats, and the largest of counters."""
    if not axes:
        return model_state
    weight = weights.sum()

    def merge(x: Any) -> jax.Array:
        if randomness.is_key(x):  # The first device's serves all.
            first = trees.zeros_unless(
                collectives.index_and_count(axes)[0] == 0, jax.random.key_data(x)
            )
            return jax.random.wrap_key_data(collectives.psum(first, axes), dtype=x.dtype)
        kind = "mean" if trees.is_inexact(x) else "max"
        return _reduce(x[None], weight[None], kind, axes).astype(x.dtype)

    return jax.tree.map(merge, model_state)


def spoilt_if(rejected: jax.Array, tree: Tree) -> Tree:
    """If so, NaN throughout, and the lowest of its type for an integer."""

    def spoilt(x: jax.Array) -> jax.Array:
        if trees.is_inexact(x):
            return jnp.where(rejected, jnp.nan, x)
        return jnp.where(rejected, np.array(x.dtype != bool and jnp.iinfo(x.dtype).min, x.dtype), x)

    return jax.tree.map(spoilt, tree)


def _reduce(x: jax.Array, weights: jax.Array, kind: str, axes: array_types.Axes) -> jax.Array:
    is_short = not trees.is_inexact(x) and x.dtype.itemsize < 4
    x = x.astype(jnp.int32) if x.dtype == bool or (is_short and kind == "sum") else trees.widen(x)
    counts = (weights > 0).reshape(-1, *[1] * (x.ndim - 1))
    if kind == "min":  # Both of these reverse the order, and neither can overflow.
        flip = jnp.negative if trees.is_inexact(x) else jnp.invert
        return flip(_reduce(flip(x), weights, "max", axes))
    if kind == "max":
        lowest = -jnp.inf if trees.is_inexact(x) else jnp.iinfo(x.dtype).min
        return collectives.pmax(jnp.where(counts, x, jnp.array(lowest, x.dtype)).max(0), axes)
    if kind == "sum":

        def total_of(x: jax.Array) -> jax.Array:
            return collectives.psum(trees.zeros_unless(counts, x).sum(0), axes)

        if is_short or x.dtype.itemsize > 4 or trees.is_inexact(x):
            return total_of(x)
        # A sum of 32-bit integers can wrap. Those of their halves are exact, and are rounded once.
        high, low = (total_of(half).astype(weights.dtype) for half in (x >> 16, x & 0xFFFF))
        return high * 65536 + low
    x = x if trees.is_inexact(x) else x.astype(weights.dtype)
    weights = weights.reshape(counts.shape).astype(x.dtype)
    total, weight = collectives.psum(
        (trees.zeros_unless(counts, x * weights).sum(0), weights.sum()), axes
    )
    return total / weight
