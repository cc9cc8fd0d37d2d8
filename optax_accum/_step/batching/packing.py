"""Cutting a batch by packing several of its sequences into each row, inside one program.

Nothing is copied beforehand. A table says which sequences share a bin, and each microbatch is
picked from the batch when its turn comes. The bins are dealt to the lanes from the fullest on, and
each shape of microbatch, from the widest, takes them until the rest fit the next.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_accum._core import devices, reasons, trees
from optax_accum._core.control import stored, zeros
from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._step.batching import bins, content, plan, samples, sequences, spans, trips
from optax_accum._step.batching.bins import Bins, Slots
from optax_accum._step.batching.buckets import Buckets, Shape, lead_and_columns
from optax_accum._step.batching.lanes import Lanes, like_rows, size_in_bytes
from optax_accum._step.batching.plan import Carry, Microbatch, PackedRows, Positions
from optax_accum._step.batching.samples import Sample, Sampler
from optax_accum._step.batching.sequences import Sequences

# In a sample, so many positions of one sequence stand before another, which has at least as many
# if the batch allows. The shorter both are, the more a leak between them shows.
SAMPLED = 8
_BOTH, _FIRST, _SECOND, _NEITHER = (1, 1), (1, 0), (0, 1), (0, 0)


@dataclasses.dataclass(frozen=True)
class Packing:
    """A `Plan` for `Buckets` with `pack`.

    Attributes:
        own: This device's sequences.
        paddings: For each leaf, what fills up a packed row.
        lead: The shape of their axes in the batch.
        columns: The batch's width.
        shapes: The microbatches, from the widest.
        lanes: Where they run.
        reason: Why the batch must be rejected, or no two sequences share a bin.
        moves: Whether all lanes share one pool of sequences. If not, each has its own.
        pool: Those sequences, with a leading axis of lanes unless they are shared.
        bins: Their bins, likewise.
        is_apart: Whether each sequence has a bin to itself.
        least_width: No bin that holds anything runs in a narrower row.
    """

    own: Sequences
    paddings: list[Any]
    lead: tuple[int, ...]
    columns: int
    shapes: list[Shape]
    lanes: Lanes
    reason: jax.Array
    moves: bool = False
    pool: Any = None
    bins: Any = None
    is_apart: bool = False
    least_width: jax.Array | int = 0

    @classmethod
    def of(cls, batch: Tree, buckets: Buckets, axes: devices.Axes, shares: int) -> Self:
        """This batch gets one of `shares` equal parts of the budget."""
        batch = jax.tree.map(jnp.asarray, batch)
        plan.count_rows(batch)
        (lead, columns), found = lead_and_columns(buckets, batch), spans.measure(buckets, batch)
        own, paddings = Sequences.of(buckets, batch, found), content.paddings(buckets, batch, found)
        widths = sorted({*buckets.widths, max(columns, buckets.widths[-1])}, reverse=True)
        lanes = Lanes.of(batch, buckets.max_tokens // shares // widths[0], axes)
        local, budget = (n // len(lanes.blocks) for n in (len(own.lengths), buckets.max_tokens))

        def shape(width: int) -> Shape:
            most = -(-local // max(1, width // columns))
            return Shape(width, max(1, min(budget // shares // width, most)), lambda rows: rows)

        outside = content.outside(buckets, batch, found) if buckets.check else {}
        cuts = jnp.array([x.any() for x in outside.values()], bool).any()
        reason = reasons.because(devices.anywhere(cuts, axes), Reason.WRONG_LENGTHS)
        self = cls(own, paddings, lead, columns, [*map(shape, widths)], lanes, reason)
        return self._prepared(buckets, batch)._packed()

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

    def checked(self, sampler: Sampler) -> Self:
        if sampler.weigh is None or self.own.mask is None:
            return self._compared(sampler)
        reason = self._reason_if(self._gap_counts(sampler.weigh), Reason.LABEL_AFTER_GAP)
        return dataclasses.replace(self, reason=reason)._compared(sampler)

    def _gap_counts(self, weigh: Callable[[Microbatch], jax.Array]) -> jax.Array:
        """Whether the token after a sequence's last gap has more weight with that gap before it."""

        def cut(with_gap: jax.Array, own: Any) -> Sequences:
            columns = jnp.arange(1, own.mask.shape[-1], dtype=jnp.int32)
            follows = own.mask[..., 1:] & ~own.mask[..., :-1] & (columns > own.starts[..., None])
            token = (follows * columns).max(-1, initial=0)
            lengths, shared = (token > 0) * (1 + with_gap), optax.tree.zeros_like(own.shared)
            return own._replace(starts=token + 1 - lengths, lengths=lengths, shared=shared)

        def weight_of(with_gap: jax.Array) -> jax.Array:
            return plan.total_weight(self._with(functools.partial(cut, with_gap))._apart(), weigh)

        alone, both = lax.map(weight_of, jnp.arange(2, dtype=jnp.int32))
        return (both > alone).any()

    def _reason_if(self, condition: jax.Array, reason: Reason) -> jax.Array:
        found = reasons.because(devices.anywhere(condition, self.lanes.axes), reason)
        return reasons.first(self.reason, found)

    def _with(self, change: Callable[[Any], Sequences]) -> Self:
        return dataclasses.replace(self, own=change(self.own), pool=change(self.pool))

    def _compared(self, sampler: Sampler) -> Self:
        table, axes = self._each(self._one_each), self.lanes.axes
        rank = sampler.choose(lambda rank: self._sample(_SECOND, rank, self.columns)[0], axes)
        run = functools.partial(self._run_sample, sampler, rank)
        found = lax.map(lambda x: run(x, self.columns), jnp.array([_BOTH, _FIRST, _SECOND]))
        both, first, second = (jax.tree.map(operator.itemgetter(n), found) for n in range(3))
        lost, counts_filling = sampler.differ(both, optax.tree.add(first, second)), jnp.array(False)
        if weigh := sampler.weigh:  # This is cheap enough for every row.
            weights = [plan.total_weight(x, weigh) for x in (self, self._apart())]
            lost |= samples.counts_differ(*devices.total(weights, axes))
            # Rows by themselves would not mend that. Up to 1 may be a floor under the count.
            counts_filling = (weigh(self._sample(_NEITHER, rank, self.columns)[0]) > 1).any()
        lost, counts_filling = devices.anywhere((lost, counts_filling), axes)
        # A row by itself gets the batch's width. If no microbatch has that, width must not matter.
        width = min(x.width for x in self.shapes if x.width >= self.columns)
        if width > self.columns:
            counts_filling |= lax.cond(
                lost,
                lambda: devices.anywhere(sampler.differ(run(_SECOND, width), second), axes),
                lambda: lost,
            )
        reason = reasons.first(
            self.reason,
            reasons.because(counts_filling, Reason.FILLING_COUNTS),
            reasons.because(lost, Reason.UNPACKED),
        )
        table = optax.tree.where(lost, table, self.bins)
        return dataclasses.replace(self, bins=table, reason=reason, least_width=lost * width)

    def microbatch(
        self, shape: Shape, place: jax.Array, number: jax.Array, extras: Tree
    ) -> Microbatch:
        def pick(slots: Slots, pool: Sequences, extras: Tree) -> tuple[PackedRows, Tree]:
            located, column = pool.located(slots)
            where = located.sequence, column, located.is_original
            return pool.packed(slots), jax.tree.map(lambda x: pool.placed(x, *where), extras)

        packed, others = jax.tree.map(plan.from_blocks, self._in_lanes(shape, place, pick, extras))
        # An attention mask reads these for each pair of positions.
        packed = packed._replace(**stored(packed.keywords, number))
        return Microbatch(self._filled(packed), number, others)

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
            column = jnp.where(slots.is_original, column, self.columns)
            return room.at[slots.sequence, column].set(x, mode="drop")

        return self._in_lanes(shape, place, write, None, room, plan.to_blocks(x, len(room)))

    def _prepared(self, buckets: Buckets, batch: Tree) -> Self:
        return self

    def _first_fit(self, pool: Sequences, widths: Sequence[int], groups: Sequence[int]) -> Bins:
        lengths = pool.lengths
        return bins.table(lengths, bins.first_fit(lengths, widths, groups), jnp.argsort(-lengths))

    def _one_each(self, pool: Sequences) -> Bins:
        places = jnp.arange(len(pool.lengths), dtype=jnp.int32)
        return bins.table(pool.lengths, places, places)

    def _apart(self) -> Self:
        """For counting weights. A much wider row would hold little but filling."""
        widest = self.shapes[0]
        shape = widest._replace(width=self.columns) if widest.width > 4 * self.columns else widest
        table = self._each(self._one_each)
        return dataclasses.replace(self, shapes=[shape], bins=table, is_apart=True)

    def _filled(self, packed: PackedRows) -> PackedRows:
        def fill(x: jax.Array, own: jax.Array, padding: jax.Array | None) -> jax.Array:
            x = like_rows(x, own)
            return x if padding is None else jnp.where(packed.segment_ids > 0, x, padding)

        leaves = map(fill, *map(jax.tree.leaves, (packed.rows, self.own.leaves)), self.paddings)
        return packed._replace(rows=trees.with_leaves(packed.rows, leaves))

    def _sample(self, wanted: Any, rank: jax.Array, width: int) -> tuple[Microbatch, jax.Array]:
        """A packed row in each lane, with the end of one sequence and then a short one, or less.

        `wanted` says which of the two are there, and `rank` how many shorter ones are passed over.
        Also returns the column at which the second begins when both are there.
        """

        def lane(shared: Tree, own: Sequences) -> tuple[PackedRows, jax.Array]:
            (wanted, rank), lengths = shared, own.lengths
            columns = jnp.arange(width, dtype=jnp.int32)[None]
            too_short = lengths < jnp.minimum(SAMPLED, lengths.max())
            short = jnp.lexsort((lengths, too_short))[jnp.minimum(rank, len(lengths) - 1)]
            pair = jax.tree.map(lambda x: x[jnp.stack([lengths.argmax(), short])], own)
            second = jnp.minimum(pair.lengths[1], max(self.columns - 2, self.columns // 2))
            first = jnp.minimum(pair.lengths[0], jnp.minimum(SAMPLED, self.columns - second))
            pair = pair._replace(starts=pair.starts.at[0].add(pair.lengths[0] - first))
            start = first * wanted[0]
            later, real = (columns >= start).astype(jnp.int32), columns < start + second * wanted[1]
            slots = Slots(later, (1 + later * (start > 0)) * real, (columns - start * later) * real)
            return pair.packed(slots), first[None]

        found = self.lanes.map(lane, (jnp.asarray(wanted), rank), self.lanes.as_blocks(self.own))
        packed, start = jax.tree.map(plan.from_blocks, found)
        return Microbatch(self._filled(packed), jnp.int32(0)), start

    def _run_sample(self, sampler: Sampler, rank: jax.Array, wanted: Any, width: int) -> Sample:
        """Its values lie where they would if both sequences were there."""
        microbatch, start = self._sample(wanted, rank, width)
        ids, sample = microbatch.rows.segment_ids[:, : self.columns], sampler.run(microbatch)
        # The last position of a sequence has no label, and may hold anything.
        real = (ids[:, :-1] > 0) & (ids[:, :-1] == ids[:, 1:])

        def placed(x: jax.Array) -> jax.Array:
            sequences.missing_columns("A value", x, len(ids), width)
            x, by = sequences.zeroed(x[:, : self.columns - 1], real), start * (1 - wanted[0])
            return self.lanes.map(lambda _, x, by: jnp.roll(x, by, 0), None, x, by)

        return sample._replace(values=[*map(placed, sample.values)])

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
        table = pooled._each(lambda pool: self._first_fit(pool, widths, groups))
        return dataclasses.replace(pooled, bins=table)

    def _pooled(self, tree: Tree) -> Tree:
        if self.moves:
            return self.lanes.everyones(tree)
        return self.lanes.as_blocks(tree)

    def _each(self, function: Callable[[Sequences], Bins]) -> Bins:
        """For each pool."""
        if self.moves:
            return function(self.pool)
        return self.lanes.map(lambda _, pool: function(pool), None, self.pool)

    def _trips(self) -> list[Any]:
        if self.is_apart:  # A count that is known beforehand spares a GPU's host its waits.
            return [-(-self._places // self.shapes[0].height)]
        needed = self.bins.used[:: self._sharers] if self.moves else self.bins.used.max(0)
        needed, place, counts = devices.largest(needed, self.lanes.axes), jnp.int32(0), []
        needed = jnp.maximum(needed, (needed > 0) * self.least_width)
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
