"""A batch as the sequences that get packed: one for each row, or for each answer of a row."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan
from optax_accum._step.batching.bins import Slots
from optax_accum._step.batching.buckets import Buckets, lead_and_columns
from optax_accum._step.batching.lanes import take
from optax_accum._step.batching.plan import PackedRows
from optax_accum._step.batching.spans import Spans


class Sequences(NamedTuple):
    """Each leaf has an axis of sequences, and one of positions, which has size 1 for a constant.

    `mask` is as in `Spans`. A gap in it takes up room, but is padding to the loss.
    """

    leaves: Tree
    starts: jax.Array
    lengths: jax.Array
    mask: jax.Array | None

    @classmethod
    def of(cls, buckets: Buckets, batch: Tree, found: Spans) -> Self:
        lead, columns = lead_and_columns(buckets, batch)
        lengths = jnp.clip(found.lengths, 0, columns)
        starts = 0 * lengths if found.starts is None else found.starts
        named = jax.tree.map_with_path(
            lambda path, x: flattened(x, lead, f"batch{jax.tree_util.keystr(path)}"), batch
        )
        starts, lengths = (flattened(x, lead)[:, 0] for x in (starts, lengths))
        return cls(
            named, starts, lengths, None if found.mask is None else flattened(found.mask, lead)
        )

    @property
    def real(self) -> jax.Array:
        """How many positions matter."""
        return (self.lengths if self.mask is None else self.mask).sum(dtype=jnp.int32)

    def located(self, slots: Slots) -> tuple[Slots, jax.Array]:
        """Packed rows, whose gaps have no segment and no position; and each slot's own column."""
        column = self.starts[slots.sequence] + slots.position
        if self.mask is None:
            return slots, column
        real = picked(self.mask, slots.sequence, column, slots.segment > 0)
        before = real.cumsum(1, dtype=jnp.int32) - real
        first = jnp.arange(real.shape[1]) - slots.position
        position = before - jnp.take_along_axis(before, first, axis=1)
        return Slots(slots.sequence, slots.segment * real, position * real), column

    def packed(self, slots: Slots) -> PackedRows:
        """With zeros in the rest of each row."""
        slots, column = self.located(slots)
        where = slots.sequence, column, slots.segment > 0
        rows = jax.tree.map(lambda x: picked(x, *where), self.leaves)
        return PackedRows(rows, slots.segment, slots.position)

    def apart(self, columns: int) -> PackedRows:
        """Each sequence in a row of its own, at the columns where it is, and with its padding."""
        real = jnp.arange(columns) < self.lengths[:, None] if self.mask is None else self.mask
        rows = jax.tree.map(
            lambda x: jnp.broadcast_to(x, (len(x), columns, *x.shape[2:])), self.leaves
        )
        return PackedRows(
            rows, real.astype(jnp.int32), (real.cumsum(1, dtype=jnp.int32) - 1) * real
        )


def flattened(x: jax.Array, lead: tuple[int, ...], name: str = "") -> jax.Array:
    """`lead` is the shape of the axes before the positions."""
    given, x = x.shape, jnp.expand_dims(x, range(x.ndim, len(lead) + 1))
    if any(n not in (1, size) for n, size in zip(x.shape, lead)):
        raise ValueError(
            f"{name} has the shape {given}, but the sequences to pack have {lead}. Give it one "
            "value for each row, each sequence or each position, or put it into every sequence."
        )
    x = jnp.broadcast_to(x, (*lead, *x.shape[len(lead) :]))
    return plan.reshape(x, len(lead), (math.prod(lead),), (jax.typeof(x).sharding.spec[0],))


def picked(x: jax.Array, sequence: jax.Array, column: jax.Array, real: jax.Array) -> jax.Array:
    """`x[sequence, column]` where it is `real`, and zeros elsewhere."""
    found = take(x, sequence, jnp.minimum(column, x.shape[1] - 1))
    return found if is_key(x) else zeroed(found, real)


def zeroed(x: jax.Array, real: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(real, range(real.ndim, x.ndim)), x, jnp.zeros((), x.dtype))


def missing_columns(name: str, value: Any, rows: int, width: int) -> int:
    """For a "concat" value: 0, or 1 if the last position has none, as after shifting labels."""
    if value.shape[:2] not in ((rows, width), (rows, width - 1)):
        raise ValueError(
            f"{name} has shape {value.shape} on {rows} packed rows of {width} positions. With "
            "pack=True, 'concat' needs an entry for each position, or for all but the last. Add "
            "them up over a sequence afterwards, or in the `loss` of whole_batch."
        )
    return width - value.shape[1]
