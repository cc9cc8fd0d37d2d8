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


class Prefixes(NamedTuple):
    """For each sequence, the first columns that it shares, and how many of them are real."""

    columns: jax.Array
    positions: jax.Array


class Sequences(NamedTuple):
    """Each leaf has an axis of sequences, and one of positions, which has size 1 for a constant.

    That axis is one shorter for values that go with labels. `mask` is as in `Spans`. A gap in it
    takes up room, but is padding to the loss. `shared` is `None` unless the loss takes prefixes.
    """

    leaves: Tree
    starts: jax.Array
    lengths: jax.Array
    mask: jax.Array | None
    shared: Prefixes | None

    @classmethod
    def of(cls, buckets: Buckets, batch: Tree, found: Spans) -> Self:
        lead, columns = lead_and_columns(buckets, batch)
        lengths = jnp.clip(found.lengths, 0, columns)
        starts = 0 * lengths if found.starts is None else found.starts
        named = jax.tree.map_with_path(
            lambda path, x: flattened(x, lead, f"batch{jax.tree_util.keystr(path)}"), batch
        )
        starts, lengths = (flattened(x, lead)[:, 0] for x in (starts, lengths))
        mask = None if found.mask is None else flattened(found.mask, lead)
        nothing = Prefixes(0 * lengths, 0 * lengths) if buckets.prefix else None
        return cls(named, starts, lengths, mask, nothing)

    @property
    def columns(self) -> int:
        return max(x.shape[1] for x in jax.tree.leaves(self.leaves))

    @property
    def is_real(self) -> jax.Array:
        return jnp.arange(self.columns) < self.lengths[:, None] if self.mask is None else self.mask

    @property
    def real(self) -> jax.Array:
        """How many positions matter."""
        return (self.lengths if self.mask is None else self.mask).sum(dtype=jnp.int32)

    def located(self, slots: Slots) -> tuple[Slots, jax.Array]:
        """Packed rows, whose gaps have no segment and no position; and each slot's own column."""
        (sequence, segment, position, sharing), real = slots, slots.segment > 0
        column = self.starts[sequence] + position + (sharing.columns if sharing else 0)
        if self.mask is not None:
            real = picked(self.mask, sequence, column, real)
            before = real.cumsum(1, dtype=jnp.int32) - real
            first = jnp.arange(real.shape[1]) - position
            position = before - jnp.take_along_axis(before, first, axis=1)
        position += sharing.positions if sharing else 0
        return Slots(sequence, segment * real, position * real, sharing), column

    def packed(self, slots: Slots) -> PackedRows:
        """With zeros in the rest of each row."""
        slots, column = self.located(slots)
        real, distance = slots.segment > 0, slots.sharing.distance if slots.sharing else 0

        def pick(x: jax.Array) -> jax.Array:
            return (picked if x.shape[1] == 1 else self.placed)(x, slots.sequence, column, real)

        prefix_ids = jnp.where(real & (distance > 0), slots.segment - distance, 0)
        rows = jax.tree.map(pick, self.leaves)
        return PackedRows(rows, slots.segment, slots.position, prefix_ids if self.shared else None)

    def placed(self, x: Any, sequence: jax.Array, column: jax.Array, real: jax.Array) -> jax.Array:
        """As `picked`. If `x` has no value for the last position, the packed rows have none."""
        found = picked(x, sequence, column, real & (column < x.shape[1]))
        return found[:, : column.shape[1] - self.columns + x.shape[1]]

    def apart(self) -> PackedRows:
        """Each sequence in a row of its own, at the columns where it is, and with its padding."""

        def repeated(x: jax.Array) -> jax.Array:
            shape = len(x), self.columns if x.shape[1] == 1 else x.shape[1], *x.shape[2:]
            return jnp.broadcast_to(x, shape)

        real, rows = self.is_real.astype(jnp.int32), jax.tree.map(repeated, self.leaves)
        return PackedRows(
            rows, real, (real.cumsum(1) - 1) * real, 0 * real if self.shared else None
        )


def flattened(x: jax.Array, lead: tuple[int, ...], name: str = "") -> jax.Array:
    """`lead` is the shape of the axes before the positions."""
    given, x = x.shape, jnp.expand_dims(x, range(x.ndim, len(lead) + 1))
    if any(n not in (1, size) for n, size in zip(x.shape, lead)):
        raise ValueError(
            f"{name} has the shape {given}, but the rows and answers have {lead}. Give it one "
            "value for each row, each answer or each position, or repeat it for each answer."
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
            "pack=True, return an entry for each position, or for all but the last. Add "
            "them up over a row afterwards, or in the `loss` of whole_batch."
        )
    return width - value.shape[1]
