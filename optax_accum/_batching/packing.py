"""Splitting a batch by packing several of its sequences into each row, inside one program.

Three rows go through it like this, with `prefix=True` and a width of 10:

    the batch      5 6 7 3 0      0 is padding
                   0 0 5 6 4
                   5 6 7 1 2

1. `sequences.py` drops the padding, which leaves `5 6 7 3`, `5 6 4` and `5 6 7 1 2`.
2. `prefix_tree.py` orders them so that each can skip a beginning that the one before it has:
   `5 6 7 3`, then `7 1 2`, then `6 4`. Without `prefix`, none skips anything.
3. `layout.py` decides which sequences share a packed row, and what each of its columns holds:

       tokens         5 6 7 3 7 1 2 6 4 0
       positions      0 1 2 3 2 3 4 1 2 0
       segment_ids    1 2 3 3 4 4 4 5 5 0
       prefix_ids     0 1 2 2 2 2 2 1 1 0

4. Each microbatch is gathered from the batch when its turn comes. Nothing is copied beforehand.
5. A value for each position is stored under the sequence that appended it. `to_batch` then gathers
   it for every sequence that shares the position, so the transpose adds up their cotangents.

The packed rows go to the data shards in turn, the fullest first. Each shape of microbatch, from the
widest, takes them until the rest fit the next.
"""

import dataclasses
import enum
import itertools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from optax_accum._batching import plan, prefix_tree, sequences
from optax_accum._batching.batch_arrays import (
    added_at,
    count_rows,
    from_blocks,
    reshape,
    sharded_like,
    size_in_bytes,
    take,
    to_blocks,
)
from optax_accum._batching.buckets import Buckets, Grid, measure
from optax_accum._batching.layout import Layout, Prefixes
from optax_accum._batching.plan import (
    Carry,
    Microbatch,
    PackedRows,
    Positions,
    Schedule,
    Shape,
    Usage,
)
from optax_accum._batching.sequences import Sequences, Slots
from optax_accum._batching.shards import DataShards
from optax_accum._devices import array_types
from optax_accum._util.barriers import materialize
from optax_accum._util.trees import Tree


class Level(enum.IntEnum):
    """How tightly the sequences are packed, from the fastest way to the plainest.

    Attributes:
        SHARED: Several sequences lie in a row, and a common prefix is computed once.
        PACKED: Several sequences lie in a row, each of them whole.
        APART: Each sequence has a row to itself.
    """

    SHARED = 0
    PACKED = 1
    APART = 2


@dataclasses.dataclass(frozen=True)
class Packing:
    """A `Plan` for `Buckets` with `pack`.

    Attributes:
        buckets: The user's options.
        grid: The shape of the batch's positions.
        structure: The batch's tree structure.
        local: This program's sequences.
        paddings: For each leaf, what fills up a packed row. With `None`, real values do.
        shapes: The microbatches, from the widest.
        shards: Where they run.
        has_mask: Whether `lengths` gave a mask, so that positions and columns may differ.
        misfits: As in `Plan`.
        pool: The sequences, as pooled arrays.
        prefixes: What each pool's sequences can share, or `None` if none will.
        level: The `Level` of the layout.
        layout: Each pool's packed rows. Until the plan is `arranged`, there are none.
    """

    buckets: Buckets
    grid: Grid
    structure: Any
    local: Sequences
    paddings: list[Any]
    shapes: list[Shape]
    shards: DataShards
    has_mask: bool
    misfits: dict[int, str]
    pool: Any = None
    prefixes: Any = None
    level: Any = None
    layout: Any = None

    @classmethod
    def from_batch(
        cls, batch: Tree, buckets: Buckets, axes: array_types.Axes, budget_shares: int
    ) -> Self:
        """Measures the sequences of `batch`, and returns a plan that has not laid them out yet.

        `axes` are the named axes of the other devices. `max_tokens` is divided by `budget_shares`,
        which under `data_axis` is the number of devices, and otherwise 1.
        """
        batch = jax.tree.map(jnp.asarray, batch)
        count_rows(batch)  # It raises unless all leaves have the same rows.
        grid = Grid.from_batch(buckets, batch)
        spans = measure(buckets, batch, grid)
        local = Sequences.from_batch(batch, grid, spans)
        widths = sorted({*buckets.widths, max(grid.columns, buckets.widths[-1])}, reverse=True)
        shards = DataShards.from_batch(
            batch, buckets.max_tokens // budget_shares // widths[0], axes
        )
        places = len(local.lengths) // shards.local_count
        budget = buckets.max_tokens // shards.local_count // budget_shares

        def shape(width: int) -> Shape:
            most_rows = -(-places // max(1, width // grid.columns))
            return Shape(width, max(1, min(budget // width, most_rows)))

        return cls(
            buckets=buckets,
            grid=grid,
            structure=jax.tree.structure(batch),
            local=local,
            paddings=sequences.padding_values(local),
            shapes=[shape(width) for width in widths],
            shards=shards,
            has_mask=spans.mask is not None,
            misfits=grid.describe_misfits(batch, grid.fits),
        )

    @property
    def places(self) -> int:
        """The number of one shard's sequences, which is the most packed rows that it can get."""
        return len(self.local.lengths) // self.shards.local_count

    @property
    def most_microbatches(self) -> int:
        """A static upper bound on the microbatches, reached if no two rows are joined."""
        return self.places // min(x.rows for x in self.shapes) + len(self.shapes)

    @property
    def best_level(self) -> Level:
        """The tightest packing that this plan can have: `SHARED` if it has found prefixes."""
        return Level.PACKED if self.prefixes is None else Level.SHARED

    @property
    def apart_width(self) -> int:
        """The width at which sequences run by themselves: the nearest to the batch's own."""
        return min(x.width for x in self.shapes if x.width >= self.grid.columns)

    @property
    def schedule(self) -> Schedule:
        """How many microbatches of each shape it takes to cover the packed rows, widest first."""
        needed = self.shards.largest_at_each_place(self.layout.used)
        needed = jnp.where((needed > 0) & (self.level == Level.APART), self.apart_width, needed)
        place, counts = jnp.int32(0), []
        for shape, narrower in zip(self.shapes, [*(x.width for x in self.shapes[1:]), 0]):
            remaining = jnp.maximum((needed > narrower).sum(dtype=jnp.int32) - place, 0)
            counts.append(-(-remaining // shape.rows))
            place += counts[-1] * shape.rows
        return Schedule(self.shapes, counts, 0, self.most_microbatches)

    def examples(self) -> list[Microbatch]:
        """Returns a microbatch of each shape, which holds only padding."""

        def example(shape: Shape) -> Microbatch:
            def of_shard(_: None, pool: Sequences, rank: jax.Array) -> tuple[list[Any], Slots]:
                zeros = jnp.zeros((shape.rows, shape.width), jnp.int32) * pool.lengths[0]
                slots = Slots(zeros, zeros, zeros)
                return pool.gather(slots), slots

            pool = self.shards.pooled(self.local) if self.pool is None else self.pool
            return self.assembled(*self.shards.map_shards(of_shard, None, pool))

        return [example(shape) for shape in self.shapes]

    def arranged(self, usage: Usage) -> Self:
        """Returns the plan to run, with the rows pooled, gaps closed and prefixes found.

        `usage` says what the model allows. The rows are laid out here only if no check is going to
        do that.
        """
        # What the model returns for one position has to travel back.
        value_bytes = sum(size_in_bytes(x) // math.prod(x.shape[:2]) for x in usage.value_types)
        read_arrays = list(itertools.compress(self.local.arrays, usage.reads))
        moved_bytes = size_in_bytes(read_arrays) + value_bytes * self.local.is_real.size
        shards = self.shards.sharing_if_small(moved_bytes) if usage.may_move else self.shards
        # One value for each position may have been shifted either way, so both of its neighbours
        # have to be the same as in a row by itself. A value for a label needs only the next one.
        recomputed = 1 + any(x.shape[1:2] == (self.shapes[-1].width,) for x in usage.value_types)

        def prepare(_: None, pool: Sequences) -> tuple[Sequences, Prefixes | None]:
            if self.has_mask:
                pool = pool.with_gaps_closed()
            else:  # Then the mask need not be sent between devices.
                pool = pool._replace(
                    is_real=jnp.arange(pool.width, dtype=jnp.int32) < pool.lengths[:, None]
                )
            shares_prefixes = self.buckets.prefix and usage.may_share
            prefixes = _find_prefixes(pool, usage.reads, recomputed) if shares_prefixes else None
            return pool._replace(arrays=[]), prefixes

        pool = shards.pooled(self.local)
        without_arrays, prefixes = shards.map_pools(prepare, None, pool)
        pool = without_arrays._replace(arrays=pool.arrays)
        paddings = sequences.padding_values(self.local, usage.drops_padding)
        prepared = dataclasses.replace(
            self, paddings=paddings, shards=shards, pool=pool, prefixes=prefixes
        )
        return prepared if self.buckets.check else prepared.at_level(prepared.best_level)

    def at_level(self, level: jax.Array | int) -> Self:
        """Returns the plan with its layout, for a `Level` that may be traced."""
        narrowest_first = self.shapes[::-1]
        widths = [shape.width for shape in narrowest_first]
        group_sizes = [shape.rows * self.shards.per_pool for shape in narrowest_first]

        def lay_out(level: jax.Array, pool: tuple[jax.Array, Prefixes | None]) -> Layout:
            lengths, prefixes = pool
            if prefixes:
                prefixes = prefixes._replace(skips=prefixes.skips * (level == Level.SHARED))
            is_apart = level == Level.APART
            return Layout.from_lengths(
                lengths, prefixes, self.grid.columns, widths, group_sizes, is_apart
            )

        level = jnp.asarray(level, jnp.int32)
        layout = self.shards.map_pools(lay_out, level, (self.pool.lengths, self.prefixes))
        return dataclasses.replace(self, level=level, layout=layout)

    def loop(
        self, body: Callable[[Carry, Microbatch], tuple[Carry, Tree]], carry: Carry
    ) -> tuple[Carry, Tree]:
        """Scans `body(carry, microbatch)` over the packed microbatches, as `Plan.loop` does."""
        return self.schedule.loop(self.microbatch, body, carry)

    def empty_store(self, name: str, types: list[Any]) -> jax.Array:
        """Returns zeros in which to collect the value `name`, from its `types` on the examples.

        They are `[local shards, sequences of a pool, positions, ...]`. It raises `ValueError`
        unless the value has an entry for each position or for each label.
        """
        sizes = []
        for shape, x in zip(self.shapes, types):
            rows = self.shards.local_count * shape.rows
            missing = sequences.missing_columns(name, x, rows, shape.width)
            sizes.append((self.grid.columns - missing, *x.shape[2:]))
        plan.check_one_shape(name, sizes)
        return self.shards.empty_store(types[0], self.places, sizes[0])

    def to_batch(self, store: jax.Array) -> jax.Array:
        """Moves the values in `store` from packed rows to the rows and columns of the batch.

        The result covers the batch of all devices, with zeros for what other devices compute.
        """

        def of_shard(_: None, pooled: Tree, rank: jax.Array, values: jax.Array) -> jax.Array:
            pool, tree = pooled
            return pool.to_columns(values, tree.owners if tree else None)

        placed = self.shards.map_shards(of_shard, None, (self.pool, self.layout.tree), store)
        values = self.shards.to_all_rows(sharded_like(placed, store))
        lead = len(values) // self.grid.answers, *self.grid.lead[1:]
        axes = jax.typeof(values).sharding.spec[0], *[None] * (len(lead) - 1)
        return reshape(values, 1, lead, axes)

    def positions(self) -> Positions:
        """Returns how many positions this device computes, and how many of them are not padding.

        A position that several rows share counts once for each time that it is computed.
        """

        def real(_: None, used: jax.Array, rank: jax.Array) -> jax.Array:
            return take(used.reshape(-1, self.shards.per_pool).sum(0, jnp.int32), rank)

        computed = self.schedule.positions * self.shards.local_count
        return Positions(computed, self.shards.map_shards(real, None, self.layout.used).sum())

    def microbatch(self, shape: Shape, place: jax.Array) -> Microbatch:
        """Returns the `shape.rows` packed rows of each shard from `place` on."""

        def of_shard(place: jax.Array, pooled: tuple[Sequences, Layout], rank: jax.Array) -> Tree:
            pool, layout = pooled
            rows = (place + jnp.arange(shape.rows, dtype=jnp.int32)) * self.shards.per_pool + rank
            slots = jax.vmap(lambda row: layout.slots(row, shape.width))(rows)
            sizes = layout.sizes.at[rows].get(mode="fill", fill_value=0)
            return pool.gather(slots), slots, sizes.sum(dtype=jnp.int32)

        def write_shard(store: jax.Array, slots: Slots, x: jax.Array) -> jax.Array:
            # Padding gets a position past the last, where it is dropped.
            position = jnp.where(slots.segment > 0, slots.position, self.grid.columns)
            index = slots.sequence[:, : x.shape[1]], position[:, : x.shape[1]]
            return added_at(store, index, x, mode="drop")

        def write(store: jax.Array, x: jax.Array) -> jax.Array:
            x = to_blocks(x.astype(store.dtype), len(store))
            new = self.shards.map_local(write_shard, store, slots, x)
            return sharded_like(new, store)

        arrays, slots, sizes = self.shards.map_shards(of_shard, place, (self.pool, self.layout))
        packed = self.assembled(arrays, slots).rows
        # An attention mask reads these for each pair of positions.
        packed = packed._replace(**materialize(packed.keywords, place))
        return Microbatch(packed, jnp.int32(0), sizes.sum(), write)

    def assembled(
        self, arrays: list[jax.Array], slots: Slots, is_kept: list[jax.Array] | None = None
    ) -> Microbatch:
        """Returns a microbatch from what each shard has gathered for its slots.

        Args:
            arrays: The leaves of the batch, each `[local shards, rows, width, ...]`.
            slots: `[local shards, rows, width]`.
            is_kept: For each leaf, where it keeps its value and gets no padding. By default that is
                wherever the segment is not 0.
        """
        is_kept = is_kept or [slots.segment > 0] * len(arrays)
        arrays, slots, is_kept = jax.tree.map(from_blocks, (arrays, slots, is_kept))
        arrays = [*map(sharded_like, arrays, self.local.arrays)]
        rows = self.structure.unflatten(map(sequences.with_padding, arrays, is_kept, self.paddings))
        parents = 0 * slots.segment if slots.parent is None else slots.parent
        prefix_ids = parents if self.buckets.prefix else None
        return Microbatch(PackedRows(rows, slots.segment, slots.position, prefix_ids), jnp.int32(0))


def _find_prefixes(pool: Sequences, reads: list[bool], recomputed: int) -> Prefixes:
    """Returns a depth-first order of the pool's sequences, and what each can skip.

    Only the leaves that the model `reads` are compared. Each branch computes the last `recomputed`
    common positions again.
    """
    contents = pool.contents(reads)
    order = prefix_tree.depth_first_order(
        sequences.fingerprints(contents, pool.lengths, pool.width)
    )
    common = prefix_tree.common_lengths(contents, pool.lengths, order, pool.width)
    return Prefixes(order, jnp.maximum(common - recomputed, 0))
