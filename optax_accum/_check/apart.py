"""A loss for packed rows, as a loss of the padded batch: each sequence in a row of its own."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from optax_accum._batching import plan, sequences
from optax_accum._batching.buckets import Buckets
from optax_accum._batching.lengths import Grid, measure
from optax_accum._batching.plan import PackedRows
from optax_accum._batching.sequences import Sequences, Slots
from optax_accum._step.results import checked_results
from optax_accum._step.whole_batch import LossFn, WholeBatch
from optax_accum._util import boxes, trees
from optax_accum._util.randomness import is_key
from optax_accum._util.trees import Tree

# Where a sequence lies: at the start, after zeros or a copy of itself, or as it does in the batch.
Place = Literal["first", "after zeros", "after a copy", "as given"]


def apart(
    loss_fn: LossFn, buckets: Buckets, least_width: int = 0, place: Place = "first"
) -> LossFn:
    """Returns a loss that takes padded rows, and gives each to `loss_fn` as a packed row.

    Args:
        loss_fn: The loss for packed rows.
        buckets: Its buckets.
        least_width: The rows are filled up to this width, for a model that takes no other.
        place: Where each sequence lies in its row. The rest has the segment 0. "as given" also
            keeps the features of that rest, as plain JAX on the padded batch would.
    """
    whole = loss_fn if isinstance(loss_fn, WholeBatch) else None
    drops_padding = bool(whole and "sum" not in jax.tree.leaves(whole.reduction))

    def microbatch(params: Tree, rows: Tree, /, *args: Tree, **keywords: Any) -> Tree:
        grid = Grid.from_batch(buckets, rows)
        pool = Sequences.from_batch(rows, grid, measure(buckets, rows, grid))
        pool = _without_explicit_axes(Sequences.with_gaps_closed, pool, like=pool.lengths)
        width, is_given = max(least_width, grid.columns), place == "as given"
        alone = _each_by_itself(pool, rows, width, buckets.prefix, is_given, drops_padding)
        given = _moved_right(alone, place == "after a copy") if place.startswith("after") else alone
        out = (whole.encode if whole else loss_fn)(
            params, given.rows, *args, **keywords | given.keywords
        )
        if not whole:
            return out

        def in_rows(x: jax.Array, kind: str) -> jax.Array:
            if kind != "concat":
                return x
            count, width = given.positions.shape
            kept = grid.columns - sequences.missing_columns("A feature", x, count, width)
            x = x[:, width - alone.positions.shape[1] :][:, :kept]
            if not is_given:
                x = _without_explicit_axes(
                    lambda x: x[0].to_columns(x[1], None), (pool, x), pool.lengths
                )
            axes = jax.typeof(x).sharding.spec[0], *[None] * len(grid.lead[1:])
            return plan.reshape(x, 1, grid.lead, axes)

        features, weight, *rest = checked_results(out, whole, True, "model_state" in keywords)
        kinds = boxes.per_leaf_values("reduction", whole.reduction, features)
        features = trees.unflatten_like(features, map(in_rows, jax.tree.leaves(features), kinds))
        return features, pool.lengths.sum() if weight is None else weight, *rest

    return dataclasses.replace(whole, encode=microbatch) if whole else microbatch


def _each_by_itself(
    pool: Sequences,
    rows: Tree,
    width: int,
    has_prefix_ids: bool,
    as_given: bool,
    drops_padding: bool,
) -> PackedRows:
    def gather(pool: Sequences) -> tuple[list[jax.Array], Slots, jax.Array]:
        columns = jnp.arange(width, dtype=jnp.int32)
        is_real = columns < pool.lengths[:, None]
        if as_given:
            is_real = jnp.pad(pool.is_real, ((0, 0), (0, width - pool.width)))
        segment = is_real.astype(jnp.int32)
        numbers = jnp.arange(len(segment), dtype=jnp.int32)[:, None] + 0 * segment
        slots = Slots(numbers, (segment.cumsum(1, jnp.int32) - 1) * segment, segment)
        if as_given:
            column = jnp.minimum(columns, pool.width - 1) + 0 * segment
            return (
                pool.gather_columns(numbers, column, column),
                slots,
                is_real | (columns < pool.width),
            )
        return pool.gather(slots), slots, is_real

    arrays, slots, is_kept = _without_explicit_axes(gather, pool, like=pool.lengths)
    paddings = sequences.padding_values(pool, drops_padding)
    arrays = [sequences.filled(x, is_kept, value) for x, value in zip(arrays, paddings)]
    prefix_ids = 0 * slots.segment if has_prefix_ids else None
    return PackedRows(trees.unflatten_like(rows, arrays), slots.segment, slots.position, prefix_ids)


def _without_explicit_axes(function: Any, argument: Tree, like: jax.Array) -> Tree:
    """Calls a `function` that indexes its rows. Its results are split as the vector `like` is."""
    sharding = jax.typeof(like).sharding
    if axes := sharding.mesh.explicit_axes:
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding)
    return function(argument)


def _moved_right(alone: PackedRows, after_a_copy: bool) -> PackedRows:
    def after(x: jax.Array, copied: bool) -> jax.Array:
        left = x[:, jnp.minimum(jnp.arange(alone.positions.shape[1]), x.shape[1] - 1)]
        return jnp.concatenate([left if copied or is_key(x) else jnp.zeros_like(left), x], axis=1)

    rows = jax.tree.map(lambda x: after(x, after_a_copy), alone.rows)
    return PackedRows(rows, *jax.tree.map(lambda x: after(x, False), alone[1:]))
