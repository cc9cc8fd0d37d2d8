"""Which columns of each row matter, by what `lengths` says."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_accum._core import trees
from optax_accum._core.trees import Tree
from optax_accum._step.batching.buckets import Buckets, lead_and_columns
from optax_accum._step.batching.plan import count_rows


class Spans(NamedTuple):
    """For each sequence, its first column that matters, or `None` for 0, and how many follow.

    `mask` is what `lengths` gave, if it gave one. It may have gaps inside a span.
    """

    starts: jax.Array | None
    lengths: jax.Array
    mask: jax.Array | None = None

    def of_rows(self) -> "Spans":
        """For each row, the span that holds all of its answers."""
        (starts, lengths, _), answers = self, tuple(range(1, self.lengths.ndim))
        if starts is None:
            return Spans(None, lengths.max(answers))
        ends = jnp.where(lengths > 0, starts + lengths, 0).max(answers)
        starts = jnp.minimum(jnp.where(lengths > 0, starts, 2**30).min(answers), ends)
        return Spans(starts, ends - starts)


def measure(buckets: Buckets, rows: Tree) -> Spans:
    found = jnp.asarray(buckets.lengths(rows))
    lead, columns = ((count_rows(rows),), None) if buckets.trim else lead_and_columns(buckets, rows)
    if found.dtype == bool and found.shape == (*lead, columns):
        starts = found.argmax(-1).astype(jnp.int32)
        ends = (found * jnp.arange(1, found.shape[-1] + 1, dtype=jnp.int32)).max(-1)
        return Spans(starts, ends - starts, found)
    if found.dtype == bool or found.shape not in (lead[:1], lead):
        mask = f", or a boolean mask of the shape {(*lead, columns)}, as in attention_mask == 1"
        other = ". A mask cannot be combined with `trim`" if buckets.trim else mask
        if not buckets.trim and found.ndim > len(lead) + (found.dtype == bool):
            other += f". If the positions are not axis {buckets.axis}, name theirs with `axis`"
        raise ValueError(
            f"`lengths` gave {found.dtype}{list(found.shape)} for {lead[0]} rows. Return one count "
            f"for each row, as in attention_mask.sum(1){other}."
        )
    if trees.is_half(found):
        raise ValueError(f"`lengths` gave {found.dtype}, which rounds. Sum the mask as integers.")
    # A NaN is taken for the longest row, which is not trimmed.
    found = jnp.ceil(jnp.nan_to_num(jax.lax.stop_gradient(found), nan=2**30))
    found = (found.clip(0, 2**30) if found.dtype.itemsize >= 4 else found).astype(jnp.int32)
    return Spans(None, jnp.broadcast_to(jnp.expand_dims(found, range(found.ndim, len(lead))), lead))


def without_stray_labels(buckets: Buckets, batch: Tree, values: Tree) -> Tree:
    """Zeros for a label beyond a sequence's end, where a packed row has the next one's token."""
    found, columns = measure(buckets, batch), lead_and_columns(buckets, batch)[1]
    ends = found.lengths + (0 if found.starts is None else found.starts)
    is_inside = jnp.arange(1, columns) < ends[..., None]

    def cleared(x: jax.Array) -> jax.Array:
        if x.shape[: is_inside.ndim] != is_inside.shape:
            return x
        where = jnp.expand_dims(is_inside, range(is_inside.ndim, x.ndim))
        return jnp.where(where, x, jnp.zeros((), x.dtype))

    return jax.tree.map(cleared, values)


def labels_after_gaps(
    values: Tree, segment_ids: jax.Array, positions: jax.Array, **_: object
) -> list[jax.Array]:
    """For each value of packed rows' labels, the tokens after a gap for which it is not 0.

    Such a value lies in the gap, and so would not come back.
    """
    follows = (segment_ids[:, :-1] == 0) & (positions[:, 1:] > 0)
    labels = (x for x in jax.tree.leaves(values) if jnp.shape(x)[:2] == follows.shape)
    found = (follows & (x != 0).any(tuple(range(2, x.ndim))) for x in labels)
    return [jnp.pad(x, ((0, 0), (1, 0))) for x in found]
