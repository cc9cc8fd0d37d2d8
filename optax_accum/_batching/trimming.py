"""Splitting a batch by the lengths of its rows, inside one program.

The rows are sorted by length. Each shape of microbatch, from the narrowest, takes the rows that fit
it, and passes those that do not fill a microbatch to the next. With shapes of 4 rows of width 2,
and 2 rows of width 4:

    lengths   1 1 2 2 | 2 3 | 4 4        three microbatches, with 24 positions instead of 32
    width     2       | 4   | 4

Each shape's number of rows is a multiple of the widest one's. So what is left at the end has a size
that is known when tracing, and gets a shape of its own.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._batching import plan
from optax_accum._batching.batch_arrays import (
    added_at,
    count_rows,
    from_blocks,
    named_leaves,
    pad_rows,
    sharded_like,
    size_in_bytes,
    slice_rows,
    take,
    to_blocks,
)
from optax_accum._batching.buckets import Buckets, Grid, measure
from optax_accum._batching.plan import Carry, Microbatch, Positions, Schedule, Shape, Usage
from optax_accum._batching.shards import DataShards
from optax_accum._devices import array_types
from optax_accum._util import trees
from optax_accum._util.trees import Tree


class Rows(NamedTuple):
    """A batch, and what is known of each of its rows.

    Attributes:
        batch: The user's arrays.
        starts: The first column that matters, or `None` if that is always 0.
        lengths: The number of columns from there to the last that matters.
        sizes: The number of real positions.
    """

    batch: Tree
    starts: jax.Array | None
    lengths: jax.Array
    sizes: jax.Array


@dataclasses.dataclass(frozen=True)
class Trimming:
    """A `Plan` for `Buckets` without `pack`.

    Attributes:
        buckets: The user's options.
        grid: The shape of the batch's positions, or `None` if the user gave `trim`.
        local: This program's rows.
        shapes: The microbatches, from the narrowest. The last is for the remainder, if any.
        shards: Where they run.
        pool: The rows, as pooled arrays.
        order: The numbers of each pool's rows, from the shortest to the longest.
        needed: `[places]`, the longest row that any shard has at each place.
        skipped: How many places at the start are left out, because their rows are empty.
    """

    buckets: Buckets
    grid: Grid | None
    local: Rows
    shapes: list[Shape]
    shards: DataShards
    pool: Any = None
    order: Any = None
    needed: Any = None
    skipped: jax.Array | int = 0

    @classmethod
    def from_batch(
        cls, batch: Tree, buckets: Buckets, axes: array_types.Axes, budget_shares: int
    ) -> Self:
        """Measures the rows of `batch`, and returns a plan with each shard's rows sorted by length.

        `axes` are the named axes of the other devices. `max_tokens` is divided by `budget_shares`,
        which under `data_axis` is the number of devices, and otherwise 1.
        """
        batch = jax.tree.map(jnp.asarray, batch)
        row_count = count_rows(batch)
        grid = None if buckets.trim else Grid.from_batch(buckets, batch)
        shapes = shapes_for(buckets, grid, batch)
        shards = DataShards.from_batch(batch, shapes[-1].rows // budget_shares, axes)

        spans = measure(buckets, batch, grid)
        sizes = spans.lengths.clip(0, shapes[-1].width) if spans.mask is None else spans.mask
        sizes = sizes.sum(range(1, sizes.ndim), jnp.int32)
        starts, lengths, _ = spans.for_whole_rows()

        places = row_count // shards.local_count
        parts = budget_shares * shards.local_count
        # The widest microbatch takes `unit` rows from each shard, and the others a multiple of it.
        unit = min(max(1, shapes[-1].rows // parts), places)
        # With a few rows on each of many devices, a large microbatch would never be filled.
        most_rows = places if shards.count == 1 else places // len(shapes)
        shapes = [
            Shape(width, max(unit, min(rows // parts, most_rows) // unit * unit))
            for width, rows in shapes
        ]
        if places % unit:
            shapes.append(Shape(shapes[-1].width, places % unit))
        return cls(buckets, grid, Rows(batch, starts, lengths, sizes), shapes, shards)._sorted()

    @property
    def full_width(self) -> int:
        """The width of the batch, at which nothing is trimmed."""
        return self.shapes[-1].width

    @property
    def most_microbatches(self) -> int:
        """A static upper bound on the microbatches, reached if nothing is trimmed."""
        unit = next(shape.rows for shape in self.shapes if shape.width == self.full_width)
        return -(-len(self.needed) // unit)

    @property
    def misfits(self) -> dict[int, str]:
        """Describes, by index, the batch's leaves whose shape cannot be trimmed."""

        def fits(x: jax.Array) -> bool:
            assert grid
            return x.ndim <= axis or x.shape[axis] == 1 or grid.has_positions(x)

        grid, axis = self.grid, self.buckets.axis
        return grid.describe_misfits(self.local.batch, fits) if grid else {}

    @property
    def schedule(self) -> Schedule:
        """How many microbatches of each shape the sorted rows fill, narrowest first."""
        place, counts = jnp.int32(self.skipped), []
        for shape in self.shapes:
            fits = (self.needed <= shape.width) | (shape.width == self.full_width)
            counts.append(jnp.maximum(fits.sum(dtype=jnp.int32) - place, 0) // shape.rows)
            place += counts[-1] * shape.rows
        return Schedule(self.shapes, counts, self.skipped, self.most_microbatches)

    def examples(self) -> list[Microbatch]:
        """Returns a microbatch of each shape."""
        return [self.microbatch(shape, jnp.int32(0)) for shape in self.shapes]

    def arranged(self, usage: Usage) -> Self:
        """Returns the plan to run, with the rows of all shards sorted together if allowed.

        That needs a model whose `usage` lets rows move between devices, and a small enough batch.
        """
        if self.shapes[0].width == self.full_width or not usage.may_move:
            return self
        rows_of_example = self.shards.local_count * self.shapes[-1].rows
        value_bytes = size_in_bytes(usage.value_types) // rows_of_example * len(self.local.lengths)
        read_arrays = list(itertools.compress(jax.tree.leaves(self.local.batch), usage.reads))
        shards = self.shards.sharing_if_small(size_in_bytes(read_arrays) + value_bytes)
        return dataclasses.replace(self, shards=shards)._sorted() if shards.share_a_pool else self

    def loop(
        self, body: Callable[[Carry, Microbatch], tuple[Carry, Tree]], carry: Carry
    ) -> tuple[Carry, Tree]:
        """Scans `body(carry, microbatch)` over the trimmed microbatches, as `Plan.loop` does."""
        return self.schedule.loop(self.microbatch, body, carry)

    def empty_store(self, name: str, types: list[Any]) -> jax.Array:
        """Returns zeros in which to collect the value `name`, from its `types` on the examples.

        They are `[local shards, rows of a pool, ...]`, and as wide as the widest of those. It
        raises `ValueError` unless the value has one entry for each row, and can be padded to that
        width.
        """
        for shape, x in zip(self.shapes, types):
            plan.check_per_row(name, x.shape, self.shards.local_count * shape.rows, x.shape[1:])
        sizes = [x.shape[1:] for x in types]
        if len(set(sizes)) > 1 and not self._differ_as_positions_do(sizes):
            raise ValueError(
                f"{name} has a shape that depends on the width, and with your own `trim` or a mask "
                "we cannot tell which positions it stands for. Pad it to the batch's width "
                "yourself, or return one entry for each position."
            )
        widest = tuple(map(max, zip(*sizes)))
        return self.shards.empty_store(types[-1], len(self.needed), widest)

    def to_batch(self, store: jax.Array) -> jax.Array:
        """Returns the values in `store` in the rows of the batch of all devices.

        What other devices compute is 0 here.
        """
        return self.shards.to_all_rows(store)

    def positions(self) -> Positions:
        """Returns how many positions this device computes, and how many of its own are real."""
        per_column = self.shards.local_count * (self.grid.answers if self.grid else 1)
        return Positions(self.schedule.positions * per_column, self.local.sizes.sum())

    def untrimmed_if(self, condition: jax.Array) -> Self:
        """Returns a plan that runs every row at the full width, if `condition` holds."""
        needed = jnp.where(condition, self.full_width, self.needed)
        skipped = jnp.where(condition, 0, self.skipped)
        return dataclasses.replace(self, needed=needed, skipped=skipped)

    def microbatch(self, shape: Shape, place: jax.Array) -> Microbatch:
        """Returns the `shape.rows` rows of each shard from `place` on, trimmed to the width."""
        numbers, rows = self._rows_at(shape, place)
        offsets = self._offsets(shape, rows)
        batch = jax.tree.map(sharded_like, rows.batch, self.local.batch)
        trim = functools.partial(self._trim, shape.width)
        if offsets is None:
            batch = trim(batch)
        else:
            sizes = jax.eval_shape(trim, batch)
            batch = jax.tree.map(lambda x, size: slice_rows(x, size.shape, offsets), batch, sizes)

        def write_shard(store: jax.Array, numbers: jax.Array, x: jax.Array) -> jax.Array:
            return added_at(store, (numbers, *map(slice, x.shape[1:])), x, unique_indices=True)

        def write(store: jax.Array, x: jax.Array) -> jax.Array:
            if offsets is not None:
                x = pad_rows(x, (len(x), *store.shape[2:]), offsets)
            x = to_blocks(x.astype(store.dtype), len(store))
            new = self.shards.map_local(write_shard, store, numbers, x)
            return sharded_like(new, store)

        return Microbatch(batch, jnp.int32(0), rows.sizes.sum(), write)

    def columns(self, shape: Shape, place: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        """Returns which columns of the batch the microbatch of this `shape` at this `place` has.

        Returns:
            `[rows]`, the column at which each of its rows begins, or `None` for 0. And a `[rows,
            width]` mask of the columns that lie between a row's first and last real position.
        """
        rows = self._rows_at(shape, place)[1]
        offsets = self._offsets(shape, rows)
        if rows.starts is None or offsets is None:
            first = 0 * rows.lengths
        else:
            first = rows.starts - offsets
        since_first = jnp.arange(shape.width, dtype=jnp.int32) - first[:, None]
        return offsets, (since_first >= 0) & (since_first < rows.lengths[:, None])

    def _rows_at(self, shape: Shape, place: jax.Array) -> tuple[jax.Array, Rows]:
        """Returns the untrimmed rows of the microbatch of this `shape` that starts at `place`.

        A place is a position in each shard's rows, sorted by length. The first result has the rows'
        numbers in the pool, as `[local shards, rows]`.
        """

        def of_shard(place: jax.Array, pool: tuple[jax.Array, Rows], rank: jax.Array) -> Tree:
            order, rows = pool
            places = place + jnp.arange(shape.rows, dtype=jnp.int32)
            numbers = take(order, places * self.shards.per_pool + rank)
            return numbers, jax.tree.map(lambda x: take(x, numbers), rows)

        numbers, rows = self.shards.map_shards(of_shard, place, (self.order, self.pool))
        return numbers, jax.tree.map(from_blocks, rows)

    def _offsets(self, shape: Shape, rows: Rows) -> jax.Array | None:
        """Returns `[rows]`: the column at which each row's slice of `shape.width` columns begins.

        That is its first real column, or an earlier one if too few columns follow. It returns
        `None` if all rows begin at 0.
        """
        if rows.starts is None:
            return None
        return jnp.minimum(rows.starts, self.full_width - shape.width)

    def _trim(self, width: int, batch: Tree) -> Tree:
        """Returns `batch` trimmed to `width` columns."""
        return batch if width == self.full_width else trim(self.buckets, self.grid, batch, width)

    def _sorted(self) -> Self:
        """Returns the plan with each pool's rows sorted by length, and the width each needs."""

        def sort(_: None, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
            order = jnp.argsort(lengths).astype(jnp.int32)
            return order, lengths[order]

        pool = self.shards.pooled(self.local)
        order, lengths = self.shards.map_pools(sort, None, pool.lengths)
        needed = self.shards.largest_at_each_place(lengths)
        return dataclasses.replace(self, pool=pool, order=order, needed=needed)

    def _differ_as_positions_do(self, sizes: list[tuple[int, ...]]) -> bool:
        """Whether a value with these shapes, one on each example, can be padded to the full width.

        `sizes` leave out the axis of rows. If rows may begin at any column, each axis that differs
        between the examples must follow the width exactly.
        """
        if self.grid is None or len(set(map(len, sizes))) > 1:
            return False
        return self.local.starts is None or all(
            len(set(axis)) == 1 or len({n - x.width for n, x in zip(axis, self.shapes)}) == 1
            for axis in zip(*sizes)
        )


def trim(buckets: Buckets, grid: Grid | None, batch: Tree, width: int) -> Tree:
    """Returns the batch with `width` columns: the first ones, or those that `trim` keeps.

    It raises `ValueError` if the user's function changes the tree or the number of rows.
    """

    def narrow(x: jax.Array) -> jax.Array:
        assert grid
        if not grid.has_positions(x) or x.shape[buckets.axis] == 1:
            return x
        missing = grid.columns - x.shape[buckets.axis]  # An array for labels lacks one column.
        return x[*[slice(None)] * buckets.axis, : width - missing]

    if buckets.trim is None:
        return jax.tree.map(narrow, batch)
    trimmed = buckets.trim(batch, width)
    leaves = itertools.chain(*map(jax.tree.leaves, (batch, trimmed)))
    if not trees.same_structure(trimmed, batch) or len({np.shape(x)[:1] for x in leaves}) > 1:
        raise ValueError(
            "`trim` must return the same arrays with all their rows. Shorten only their other axes."
        )
    return trimmed


def shapes_for(buckets: Buckets, grid: Grid | None, batch: Tree) -> list[Shape]:
    """Returns the shapes of microbatch, from the narrowest to one that trims nothing.

    Each has as many rows as `max_tokens` holds. It raises `ValueError` if the widths were evidently
    meant for another axis.
    """
    widths, budget = buckets.widths, buckets.max_tokens
    if grid:
        _check_axis(batch, buckets.axis, grid.columns, widths)
        widths, budget = sorted({min(x, grid.columns) for x in widths}), budget // grid.answers
    shapes = []
    for width in widths:
        shapes.append(Shape(width, budget // width))
        full_width = grid.columns if grid else _full_width(buckets, batch, width)
        if full_width <= width:
            return shapes
    # A divisor of the rows before it, so that this rare shape takes no rows from the others.
    descending = range(budget // full_width, 0, -1)
    rows = next((n for n in descending if shapes[-1].rows % n == 0), 0)
    return [*shapes, Shape(full_width, rows)]


def _full_width(buckets: Buckets, batch: Tree, width: int) -> int:
    """Returns the batch's own width, inferred from what the user's `trim` keeps at this `width`.

    If `trim` keeps a third of an array's entries, that is three times `width`, rounded up. The
    largest result of any array counts.
    """
    trimmed = jax.eval_shape(lambda batch: trim(buckets, None, batch, width), batch)
    pairs = zip(*map(jax.tree.leaves, (batch, trimmed)))
    return max(math.ceil(width * whole.size / max(1, part.size)) for whole, part in pairs)


def _check_axis(batch: Tree, axis: int, columns: int, widths: Sequence[int]) -> None:
    """Raises for widths that were evidently chosen for a later axis of the tokens or their mask."""
    for name, leaf in named_leaves(batch).items():
        fits_better = widths[-1] in leaf.shape[axis + 1 :] and not trees.is_inexact(leaf)
        if fits_better and widths[0] < columns < widths[-1]:
            raise ValueError(
                f"Buckets trims axis {axis}, but {name} has the shape {leaf.shape}, and the widths "
                f"{widths} fit a later axis. Name it, as in "
                f"axis={leaf.shape.index(widths[-1], axis + 1)}."
            )
