"""Cutting a batch by packing several of its sequences into each row, inside one program.

Nothing is copied beforehand. A table says which sequences share a bin, and each microbatch is
picked from the batch when its turn comes. The bins are dealt to the lanes from the fullest on, and
each shape of microbatch, from the widest, takes them until the rest fit the next.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from optax_accum._core import devices, reasons, trees
from optax_accum._core.control import zeros
from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._step.batching import bins, plan, sequences, spans, trips
from optax_accum._step.batching.bins import Bins, Slots
from optax_accum._step.batching.buckets import Buckets, Shape, lead_and_columns
from optax_accum._step.batching.lanes import Lanes, like_rows, size_in_bytes
from optax_accum._step.batching.plan import Carry, Microbatch, PackedRows, Positions
from optax_accum._step.batching.sequences import Sequences

# Fractional weights are added up in other groups when they are packed.
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Packing:
    """A `Plan` for `Buckets` with `pack`.

    Attributes:
        own: This device's sequences.
        lead: The shape of their axes in the batch.
        columns: The batch's width.
        shapes: The microbatches, from the widest.
        lanes: Where they run.
        reason: Why the batch must be rejected, or no two sequences share a bin.
        moves: Whether all lanes share one pool of sequences. If not, each has its own.
        pool: Those sequences, with a leading axis of lanes unless they are shared.
        bins: Their bins, likewise.
        is_apart: Whether each sequence has a bin to itself.
    """

    own: Sequences
    lead: tuple[int, ...]
    columns: int
    shapes: list[Shape]
    lanes: Lanes
    reason: jax.Array
    moves: bool = False
    pool: Any = None
    bins: Any = None
    is_apart: bool = False

    @classmethod
    def of(cls, batch: Tree, buckets: Buckets, axes: devices.Axes, shares: int) -> Self:
        """This batch gets one of `shares` equal parts of the budget."""
        batch = jax.tree.map(jnp.asarray, batch)
        plan.count_rows(batch)
        (lead, columns), own = lead_and_columns(buckets, batch), Sequences.of(buckets, batch)
        widths = sorted({*buckets.widths, max(columns, buckets.widths[-1])}, reverse=True)
        lanes = Lanes.of(batch, buckets.max_tokens // shares // widths[0], axes)
        local, budget = (n // len(lanes.blocks) for n in (len(own.lengths), buckets.max_tokens))

        def shape(width: int) -> Shape:
            most = -(-local // max(1, width // columns))
            return Shape(width, max(1, min(budget // shares // width, most)), lambda rows: rows)

        cuts = devices.anywhere(spans.leaves_out_content(buckets, batch), axes)
        reason = reasons.because(cuts, Reason.WRONG_LENGTHS)
        return cls(own, lead, columns, [*map(shape, widths)], lanes, reason)._packed()

    @property
    def most_microbatches(self) -> int:
        return self._places // min(x.height for x in self.shapes) + len(self.shapes)

    def balanced(self, per_row: list[Any]) -> Self:
        returned = sum(size_in_bytes(x) // math.prod(x.shape[:2]) for x in per_row)
        size = size_in_bytes(self.own.leaves) + returned * len(self.own.lengths) * self.columns
        moves = self.lanes.can_move(size)
        return dataclasses.replace(self, moves=True)._packed() if moves else self

    def loop(
        self,
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Tree]:
        def in_rows(x: Any) -> Any:
            if not plan.is_per_row(x):
                return x
            if self.moves:  # Each lane has zeros for all that the others computed.
                value = x.value.sum(0, _addable(x.value.dtype))
                value = self.lanes.own(devices.total(value, self.lanes.axes)).astype(x.value.dtype)
            else:
                value = plan.from_blocks(x.value)
            rows = jax.typeof(value).sharding.spec[0], *[None] * (len(self.lead) - 1)
            return x.replace(value=plan.reshape(value, 1, self.lead, rows))

        extras = self._pooled(jax.tree.map(lambda x: sequences.flattened(x, self.lead), extras))
        carry, kept = trips.loop(self, 0, self._trips(), body, carry, extras)
        return carry, plan.map_tagged(in_rows, kept)

    def examples(self) -> list[Microbatch]:
        return [self.microbatch(shape, jnp.int32(0), jnp.int32(0), None) for shape in self.shapes]

    def positions(self) -> Positions:
        computed = trips.positions(self.shapes, self._trips()) * len(self.lanes.blocks)
        return Positions(computed, self.own.real)

    def without_empty_rows(self, has_weight: Callable[[Microbatch], jax.Array]) -> Self:
        return self

    def keeping_weight(self, weigh: Callable[[Microbatch], jax.Array]) -> Self:
        table = self._each(bins.one_each)
        widest = self.shapes[0]  # A much wider row would hold little but filling.
        shape = widest if widest.width <= 4 * self.columns else widest._replace(width=self.columns)
        apart = dataclasses.replace(self, shapes=[shape], bins=table, is_apart=True)
        packed, whole = devices.total(
            [plan.total_weight(x, weigh) for x in (self, apart)], self.lanes.axes
        )
        lost = (
            abs(packed - whole) > _ROUNDING * whole if trees.is_inexact(whole) else packed != whole
        )
        reason = reasons.first(self.reason, reasons.because(lost.any(), Reason.UNPACKED))
        table = optax.tree.where(lost.any(), table, self.bins)
        return dataclasses.replace(self, bins=table, reason=reason)

    def microbatch(
        self, shape: Shape, place: jax.Array, number: jax.Array, extras: Tree
    ) -> Microbatch:
        def pick(slots: Slots, pool: Sequences, extras: Tree) -> tuple[PackedRows, Tree]:
            slots, column = pool.located(slots)
            real = slots.segment > 0
            where = slots.sequence, column, real

            def shorter(x: jax.Array) -> jax.Array:
                found = sequences.picked(x, slots.sequence, column, real & (column < x.shape[1]))
                return found[:, : shape.width - self.columns + x.shape[1]]

            rows = jax.tree.map(lambda x: sequences.picked(x, *where), pool.leaves)
            return PackedRows(rows, slots.segment, slots.position), jax.tree.map(shorter, extras)

        found = self._in_lanes(shape, place, pick, extras)
        packed, others = jax.tree.map(plan.from_blocks, found)
        packed = packed._replace(rows=jax.tree.map(like_rows, packed.rows, self.own.leaves))
        return Microbatch(packed, number, others)

    def room(self, name: str, types: list[Any]) -> jax.Array:
        blocks, sizes = len(self.lanes.blocks), set()
        for shape, x in zip(self.shapes, types):
            missing = sequences.missing_columns(name, x, blocks * shape.height, shape.width)
            sizes.add((self.columns - missing, *x.shape[2:]))
        plan.check_one_shape(name, [*sizes])
        size = blocks * self._places * self._sharers, *sizes.pop()
        return plan.to_blocks(zeros(types[0].update(shape=size)), blocks)

    def keep(self, shape: Shape, place: jax.Array, room: jax.Array, x: jax.Array) -> jax.Array:
        def write(slots: Slots, pool: Sequences, _: None, room: Any, x: jax.Array) -> jax.Array:
            slots, column = jax.tree.map(lambda index: index[:, : x.shape[1]], pool.located(slots))
            column = jnp.where(slots.segment > 0, column, self.columns)
            return room.at[slots.sequence, column].set(x, mode="drop")

        return self._in_lanes(shape, place, write, None, room, plan.to_blocks(x, len(room)))

    @property
    def _places(self) -> int:
        """The sequences of one lane, which is also the most bins that it can get."""
        return len(self.own.lengths) // len(self.lanes.blocks)

    @property
    def _sharers(self) -> int:
        return self.lanes.count if self.moves else 1

    def _packed(self) -> Self:
        widths, groups = zip(*((x.width, x.height * self._sharers) for x in self.shapes[::-1]))
        pooled = dataclasses.replace(self, pool=self._pooled(self.own))
        table = pooled._each(lambda lengths: bins.first_fit(lengths, widths, groups))
        return dataclasses.replace(pooled, bins=table)

    def _pooled(self, tree: Tree) -> Tree:
        if self.moves:
            return self.lanes.everyones(tree)
        return self.lanes.as_blocks(tree)

    def _each(self, function: Callable[[jax.Array], Bins]) -> Bins:
        """For the lengths of each pool."""
        if self.moves:
            return function(self.pool.lengths)
        return self.lanes.map(lambda _, lengths: function(lengths), None, self.pool.lengths)

    def _trips(self) -> list[Any]:
        if self.is_apart:  # A count that is known beforehand spares a GPU's host its waits.
            return [-(-self._places // self.shapes[0].height)]
        needed = self.bins.used[:: self._sharers] if self.moves else self.bins.used.max(0)
        needed, place, counts = devices.largest(needed, self.lanes.axes), jnp.int32(0), []
        for shape, narrower in zip(self.shapes, [*(x.width for x in self.shapes[1:]), 0]):
            left = jnp.maximum((needed > narrower).sum(dtype=jnp.int32) - place, 0)
            counts.append(-(-left // shape.height))
            place += counts[-1] * shape.height
        return counts

    def _in_lanes(
        self,
        shape: Shape,
        place: jax.Array,
        function: Callable[..., Tree],
        pooled: Tree,
        *own: Tree,
    ) -> Tree:
        """`function(slots, pool, pooled, *own)` for each lane's part of a microbatch."""

        def lane(shared: Tree, unshared: Tree, number: jax.Array, *own: Tree) -> Tree:
            place, (table, pool, pooled) = shared[0], shared[1] or unshared
            index = (place + jnp.arange(shape.height)) * sharers + number % sharers
            slots = jax.vmap(functools.partial(bins.slots, table, width=shape.width))(index)
            return function(slots, pool, pooled, *own)

        sharers, pools = self._sharers, (self.bins, self.pool, pooled)
        shared, unshared = (pools, None) if self.moves else (None, pools)
        return self.lanes.map(lane, (place, shared), unshared, self.lanes.numbers, *own)


def _addable(dtype: Any) -> Any:
    return jnp.int32 if dtype == jnp.bool_ else dtype
