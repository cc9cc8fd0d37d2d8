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
    """Returns the argument `aux_reduction` with names, such as "max" in place of `jnp.max`.

    It raises for anything unknown. The whole argument may be a function of `aux`, unless it is
    `nested`, which is to say the result of such a function.
    """

    def name(leaf: object) -> object:
        if isinstance(leaf, Hashable) and leaf in _NAMES:
            return _NAMES[leaf]
        package = getattr(leaf, "__module__", "").partition(".")[0]
        is_from_a_library = package in ("jax", "numpy", "builtins")
        if callable(leaf) and leaf is reductions and not nested and not is_from_a_library:
            return leaf
        raise ValueError(
            f"aux_reduction={leaf!r} is unknown. Use 'concat', 'mean', 'sum', 'max' or 'min'."
        )

    return jax.tree.map(name, reductions)


def tag(name: str, tree: Tree, kinds: Iterable[str]) -> Tree:
    """Returns `tree` with each leaf as a `Tagged`, which has its reduction from `kinds`.

    Each is named for messages by `name` and its path, as in "aux['logits']".
    """
    pairs = zip(jax.tree.leaves_with_path(tree), kinds)
    return trees.unflatten_like(
        tree,
        (Tagged(jnp.asarray(x), name + jax.tree_util.keystr(path), k) for (path, x), k in pairs),
    )


def tag_aux(aux: Tree, reductions: Tree) -> Tree:
    """Returns `aux` with each leaf tagged by its reduction, which for floats may be left out.

    Floats are then averaged, and any other leaf raises `TypeError`.
    """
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
    """Reduces the tagged `aux` of all microbatches, over those and over the devices on `axes`.

    Its leaves are `[microbatches, ...]`, and one whose entry in `weights` is 0 takes no part. A
    "concat" leaf is `[rows, ...]` already, with zeros in the rows of other devices, so the devices'
    copies are added up.
    """

    def reduce(x: Tagged) -> Tagged:
        if x.kind == "concat":
            return x.replace(value=collectives.merge_disjoint(x.value, axes))
        return x.replace(value=_reduce(x.value, weights, x.kind, axes))

    return map_tagged(reduce, aux)


def reduce_terms(
    terms: dict[str, Term], weights: jax.Array, axes: array_types.Axes
) -> dict[str, Term]:
    """Returns each term's weighted mean loss and total weight, over microbatches and devices.

    The leaves of `terms` are `[microbatches]`. One whose entry in `weights` is 0 takes no part.
    """

    def reduce(term: Term) -> Term:
        term_weights = trees.zeros_unless(weights > 0, term.weight).astype(weights.dtype)
        return Term(
            _reduce(term.loss, term_weights, "mean", axes),
            _reduce(term_weights, term_weights, "sum", axes),
        )

    return {name: reduce(term) for name, term in terms.items()}


def sum_of(terms: dict[str, Term]) -> jax.Array:
    """Returns the sum of the losses of the terms that have weight, or NaN if none has."""
    losses, weights = (jnp.stack(column) for column in zip(*terms.values()))
    return jnp.where((weights > 0).any(0), trees.zeros_unless(weights > 0, losses).sum(0), jnp.nan)


def merge_model_state(model_state: Tree, weights: jax.Array, axes: array_types.Axes) -> Tree:
    """Returns one model state for all devices on `axes`, from each device's own.

    Floats get the mean by the devices' total `weights`, integers the maximum, and keys the first's.
    """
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


def invalid_if(rejected: jax.Array, tree: Tree) -> Tree:
    """Returns `tree`, or if `rejected` NaN in each float and the lowest value in each integer."""

    def invalidate(x: jax.Array) -> jax.Array:
        if trees.is_inexact(x):
            return jnp.where(rejected, jnp.nan, x)
        lowest = False if x.dtype == bool else jnp.iinfo(x.dtype).min
        return jnp.where(rejected, np.array(lowest, x.dtype), x)

    return jax.tree.map(invalidate, tree)


def _reduce(x: jax.Array, weights: jax.Array, kind: str, axes: array_types.Axes) -> jax.Array:
    """Reduces `[microbatches, ...]` to `[...]` over all devices, by "mean", "sum", "max" or "min".

    The mean is weighted by `weights`, and is NaN if all are 0. A microbatch of weight 0 never takes
    part. Booleans become int32. A mean of integers, or a sum of 32-bit ones, has the dtype of
    `weights`.
    """
    is_short_integer = not trees.is_inexact(x) and x.dtype.itemsize < 4
    needs_int32 = x.dtype == bool or (is_short_integer and kind == "sum")
    x = x.astype(jnp.int32) if needs_int32 else trees.widen(x)
    has_weight = (weights > 0).reshape(-1, *[1] * (x.ndim - 1))
    if kind == "min":  # Both of these reverse the order, and neither can overflow.
        flip = jnp.negative if trees.is_inexact(x) else jnp.invert
        return flip(_reduce(flip(x), weights, "max", axes))
    if kind == "max":
        lowest = -jnp.inf if trees.is_inexact(x) else jnp.iinfo(x.dtype).min
        return collectives.pmax(jnp.where(has_weight, x, jnp.array(lowest, x.dtype)).max(0), axes)
    if kind == "sum":

        def total_of(x: jax.Array) -> jax.Array:
            return collectives.psum(trees.zeros_unless(has_weight, x).sum(0), axes)

        if is_short_integer or x.dtype.itemsize > 4 or trees.is_inexact(x):
            return total_of(x)
        # A sum of 32-bit integers can wrap. Those of their halves are exact, and are rounded once.
        high, low = (total_of(half).astype(weights.dtype) for half in (x >> 16, x & 0xFFFF))
        return high * 65536 + low
    x = x if trees.is_inexact(x) else x.astype(weights.dtype)
    weights = weights.reshape(has_weight.shape).astype(x.dtype)
    total, weight = collectives.psum(
        (trees.zeros_unless(has_weight, x * weights).sum(0), weights.sum()), axes
    )
    return total / weight
