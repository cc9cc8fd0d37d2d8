"""A loss for packed rows, as a loss of the padded batch: each sequence in a row of its own."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp

from optax_accum._core import boxes, trees
from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan, sequences, spans
from optax_accum._step.batching.buckets import Buckets, lead_and_columns
from optax_accum._step.batching.plan import PackedRows
from optax_accum._step.whole_batch import LossFn, WholeBatch

Before = Literal["nothing", "zeros", "a copy"]


def apart(loss_fn: LossFn, buckets: Buckets, before: Before = "nothing") -> LossFn:
    """`before` is what stands to the left of each row, with the segment 0."""
    whole = loss_fn if isinstance(loss_fn, WholeBatch) else None

    def microbatch(params: Tree, rows: Tree, /, *args: Tree, **keywords: Any) -> Tree:
        lead, columns = lead_and_columns(buckets, rows)
        alone = sequences.Sequences.of(buckets, rows, spans.measure(buckets, rows)).apart()
        given = alone if before == "nothing" else _moved_right(alone, before)
        keywords |= given.keywords
        value, *rest = (whole.encode if whole else loss_fn)(params, given.rows, *args, **keywords)

        def in_rows(x: jax.Array, kind: str) -> jax.Array:
            if kind != "concat":
                return x
            count, width = given.positions.shape
            kept = columns - sequences.missing_columns("A feature", x, count, width)
            x = sequences.zeroed(x[:, width - columns :], alone.segment_ids[:, :kept] > 0)
            return plan.reshape(
                x, 1, lead, (jax.typeof(x).sharding.spec[0], *[None] * len(lead[1:]))
            )

        if whole:
            kinds = boxes.per_leaf_values("reduction", whole.reduction, value)
            value = trees.with_leaves(value, map(in_rows, jax.tree.leaves(value), kinds))
        return value, *rest

    return dataclasses.replace(whole, encode=microbatch) if whole else microbatch


def _moved_right(alone: PackedRows, before: Before) -> PackedRows:
    def after(x: jax.Array, copied: bool) -> jax.Array:
        left = x[:, jnp.minimum(jnp.arange(alone.positions.shape[1]), x.shape[1] - 1)]
        return jnp.concatenate([left if copied or is_key(x) else jnp.zeros_like(left), x], axis=1)

    rows = jax.tree.map(lambda x: after(x, before == "a copy"), alone.rows)
    return PackedRows(rows, *jax.tree.map(lambda x: after(x, False), alone[1:]))
