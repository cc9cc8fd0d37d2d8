"""Cutting a batch by the lengths of its rows, inside one program.

The rows of each lane are sorted by length. Each shape of microbatch, from the narrowest, then has
a loop with a traced number of trips, and hands the rows that do not fill a microbatch to the next.
All heights are multiples of the last, so what is left at the end has a size known when tracing.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import devices, reasons
from optax_accum._core.control import zeros
from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._step.batching import content, plan, samples, spans, trips
from optax_accum._step.batching.buckets import Buckets, Shape, count_answers, shapes_for
from optax_accum._step.batching.lanes import Lanes, size_in_bytes
from optax_accum._step.batching.plan import Carry, Microbatch, Positions
from optax_accum._step.batching.samples import Sample, Sampler
from optax_accum._step.batching.spans import Spans

# The rows of each lane that are computed both trimmed and whole.
_SAMPLED = 2


@dataclasses.dataclass(frozen=True)
class Grouping:
    """A `Plan` for `Buckets` without `pack`.

    Attributes:
        batch: The rows, after any move between lanes.
        lengths: Theirs.
        starts: If `lengths` gave a mask, the first column of each that matters.
        shapes: The microbatches. The last is for the remainder, if there is one.
        lanes: Where they run.
        answers: How many positions one column of a row stands for.
        real: How many positions of this device's rows matter.
        most_microbatches: How many there are if every row is long.
        pads: Whether per-row values may have an axis of positions, which is then filled with zeros.
        reason: Why rows are trimmed less than their lengths allow.
        order: For each lane, its rows from the shortest to the longest.
        needed: For each place in that order, the longest row that any lane has there. So all of
            them take the same trips, and stay in step.
        skipped: The places at the start that are left out.
        moves: If rows have moved, where each came from, and where each has gone.
    """

    batch: Tree
    lengths: jax.Array
    starts: jax.Array | None
    shapes: list[Shape]
    lanes: Lanes
    answers: int
    real: jax.Array
    most_microbatches: int
    pads: bool
    reason: jax.Array
    order: Any = None
    needed: Any = None
    skipped: jax.Array | int = 0
    moves: tuple[jax.Array, jax.Array] | None = None

    @classmethod
    def of(cls, batch: Tree, buckets: Buckets, axes: devices.Axes, shares: int) -> Self:
        """This batch gets one of `shares` equal parts of the budget."""
        batch = jax.tree.map(jnp.asarray, batch)
        rows, shapes = plan.count_rows(batch), shapes_for(buckets, batch)
        lanes = Lanes.of(batch, shapes[-1].height // shares, axes)
        found = spans.measure(buckets, batch)
        real = jnp.clip(found.lengths, 0, shapes[-1].width).sum(dtype=jnp.int32)
        starts, lengths, _ = found.of_rows()
        safe = _safe_lengths(buckets, batch, found, shapes) if buckets.check else lengths
        reason = reasons.because(devices.anywhere((safe > lengths).any(), axes), Reason.UNTRIMMED)
        local, parts = rows // len(lanes.blocks), shares * len(lanes.blocks)
        unit = min(max(1, shapes[-1].height // parts), local)
        # With a few rows on each of many devices, a tall microbatch would never be filled.
        most = local if lanes.count == 1 else local // len(shapes)
        shapes = [
            shape._replace(height=max(unit, min(shape.height // parts, most) // unit * unit))
            for shape in shapes
        ]
        if local % unit:
            shapes.append(shapes[-1]._replace(height=local % unit))
        answers, pads = count_answers(buckets, batch), buckets.trim is None
        count = -(-local // unit)
        return cls(batch, safe, starts, shapes, lanes, answers, real, count, pads, reason)._sorted()

    def balanced(self, per_row: list[Any]) -> Self:
        lanes = self.lanes
        returned = size_in_bytes(per_row) // (len(lanes.blocks) * self.shapes[-1].height)
        size = size_in_bytes(self.batch) + returned * len(self.lengths)
        if self.shapes[0].width == self.shapes[-1].width or not lanes.can_move(size):
            return self
        dealt = jnp.argsort(lanes.everyones(self.lengths)).reshape(-1, lanes.count).T.ravel()
        moves = lanes.own(dealt), lanes.own(jnp.argsort(dealt))
        batch, lengths, starts = lanes.moved((self.batch, self.lengths, self.starts), moves[0])
        moved = dataclasses.replace(self, batch=batch, lengths=lengths, starts=starts, moves=moves)
        return moved._sorted()

    def loop(
        self,
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Tree]:
        def unsort(x: Any) -> Any:
            if not plan.is_per_row(x):
                return x
            rows = plan.from_blocks(_pick(x.value, jax.vmap(jnp.argsort)(self.order)))
            return x.replace(value=self.lanes.moved(rows, self.moves[1]) if self.moves else rows)

        extras = self.lanes.moved(extras, self.moves[0]) if self.moves else extras
        carry, kept = trips.loop(self, self.skipped, self._trips(), body, carry, extras)
        return carry, plan.map_tagged(unsort, kept)

    def examples(self) -> list[Microbatch]:
        return [self.microbatch(shape, jnp.int32(0), jnp.int32(0), None) for shape in self.shapes]

    def positions(self) -> Positions:
        computed = trips.positions(self.shapes, self._trips()) * len(self.order) * self.answers
        return Positions(computed, self.real)

    def without_empty_rows(self, has_weight: Callable[[Microbatch], jax.Array]) -> Self:
        shape = self.shapes[0]
        empty = (self.needed <= 0).sum(dtype=jnp.int32) // shape.height

        def weigh(number: jax.Array, found: jax.Array) -> jax.Array:
            part = self.microbatch(shape, number * shape.height, number, None)
            return found | has_weight(part)

        axes = self.lanes.axes
        matter = lax.fori_loop(jnp.int32(0), empty, weigh, devices.vary(jnp.array(False), axes))
        matter = devices.anywhere(matter, axes)
        return dataclasses.replace(self, skipped=jnp.where(matter, 0, empty * shape.height))

    def checked(self, sampler: Sampler) -> Self:
        widest = self.shapes[-1].width
        if self.shapes[0].width == widest:
            return self
        lost = self._sample_differs(sampler)
        if sampler.weigh:  # This is cheap enough for every row.
            untrimmed = [shape for shape in self.shapes if shape.width == widest]
            plans = self, dataclasses.replace(self, shapes=untrimmed, skipped=0)
            lost |= samples.counts_differ(*(plan.total_weight(x, sampler.weigh) for x in plans))
        lost = devices.anywhere(lost, self.lanes.axes)
        return dataclasses.replace(
            self,
            needed=jnp.where(lost, widest, self.needed),
            skipped=jnp.where(lost, 0, self.skipped),
            reason=reasons.first(self.reason, reasons.because(lost, Reason.UNTRIMMED)),
        )

    def microbatch(
        self, shape: Shape, place: jax.Array, number: jax.Array, extras: Tree
    ) -> Microbatch:
        rows, others = self._picked(shape, place, (self.batch, extras))
        if (offsets := self._offsets(shape, place)) is None:
            return Microbatch(shape.trim(rows), number, others)
        sizes = jax.eval_shape(shape.trim, rows)
        rows = jax.tree.map(lambda x, size: plan.window(x, size.shape, offsets), rows, sizes)
        return Microbatch(rows, number, others, offsets)

    def room(self, name: str, types: list[Any]) -> jax.Array:
        for shape, x in zip(self.shapes, types):
            plan.check_per_row(name, x.shape, len(self.order) * shape.height, x.shape[1:])
        sizes = [x.shape[1:] for x in types]
        if len(set(sizes)) > 1 and not (self.pads and self._are_positions(sizes)):
            raise ValueError(
                f"{name} has a shape that depends on the width, and with your own `trim` or a mask "
                "we cannot tell which positions it stands for. Pad it to the batch's width "
                "yourself, or return one entry for each position."
            )
        size = self.order.size, *map(max, zip(*sizes))
        return plan.to_blocks(zeros(types[-1].update(shape=size)), len(self.order))

    def keep(self, shape: Shape, place: jax.Array, room: jax.Array, x: jax.Array) -> jax.Array:
        if (offsets := self._offsets(shape, place)) is not None:
            x = plan.from_window(x, (len(x), *room.shape[2:]), offsets)
        return lax.dynamic_update_slice_in_dim(room, plan.to_blocks(x, len(room)), place, 1)

    def _sample_differs(self, sampler: Sampler) -> jax.Array:
        """Whether the shortest rows that have a loss give another result when trimmed."""
        narrow = [shape for shape in self.shapes if shape.width < self.shapes[-1].width]
        whole = self.shapes[len(narrow)]
        height = min(_SAMPLED, whole.height)
        empty, axes = (self.needed <= 0).sum(dtype=jnp.int32), self.lanes.axes

        def start(number: jax.Array) -> jax.Array:
            return jnp.minimum(empty + number * height, len(self.needed) - height)

        def rows(shape: Shape, place: jax.Array) -> Microbatch:
            return self.microbatch(shape._replace(height=height), place, jnp.int32(0), None)

        place = start(sampler.choose(lambda number: rows(whole, start(number)), axes))
        index = (self.needed[place + height - 1] > jnp.array([x.width for x in narrow])).sum()

        def compare(shape: Shape, given: Sample) -> jax.Array:
            trimmed = sampler.run(microbatch := rows(shape, place))
            # Values of any other shape are refused when they are collected.
            values = [
                plan.window(x, y.shape, microbatch.offsets) if _fits_into(y, x) else y
                for x, y in zip(given.values, trimmed.values)
            ]
            return devices.vary(sampler.differ(trimmed, given._replace(values=values)), axes)

        def differs() -> jax.Array:
            branches = [functools.partial(compare, shape) for shape in narrow]
            return lax.switch(index, branches, sampler.run(rows(whole, place)))

        return lax.cond(index < len(narrow), differs, lambda: devices.vary(jnp.array(False), axes))

    def _sorted(self) -> Self:
        lengths = plan.to_blocks(self.lengths, len(self.lanes.blocks))
        needed = devices.largest(jax.vmap(jnp.sort)(lengths).max(0), self.lanes.axes)
        return dataclasses.replace(self, order=jax.vmap(jnp.argsort)(lengths), needed=needed)

    def _trips(self) -> list[jax.Array]:
        place, counts = jnp.int32(self.skipped), []
        for shape in self.shapes:
            fits = (self.needed <= shape.width) | (shape.width == self.shapes[-1].width)
            counts.append(jnp.maximum(fits.sum(dtype=jnp.int32) - place, 0) // shape.height)
            place += counts[-1] * shape.height
        return counts

    def _picked(self, shape: Shape, place: jax.Array, tree: Tree) -> Tree:
        # Without the spare column, a slice of all rows would not depend on `place`. The compiler
        # would then lift the model out of its loop, and run it even if the loop has no trip.
        order = jnp.pad(self.order, ((0, 0), (0, 1)))
        chosen = lax.dynamic_slice_in_dim(order, place, shape.height, axis=1)
        return jax.tree.map(
            lambda x: plan.from_blocks(_pick(plan.to_blocks(x, len(chosen)), chosen)), tree
        )

    def _offsets(self, shape: Shape, place: jax.Array) -> jax.Array | None:
        """A row is cut from where it starts, or from as near to that as leaves enough columns."""
        if self.starts is None:
            return None
        starts = self._picked(shape, place, self.starts)
        return jnp.minimum(starts, self.shapes[-1].width - shape.width)

    def _are_positions(self, sizes: list[tuple[int, ...]]) -> bool:
        """Whether these shapes differ only as an axis of positions does."""
        if len(set(map(len, sizes))) > 1:
            return False
        return self.starts is None or all(
            len(set(axis)) == 1 or len({n - x.width for n, x in zip(axis, self.shapes)}) == 1
            for axis in zip(*sizes)
        )


def _safe_lengths(buckets: Buckets, batch: Tree, found: Spans, shapes: list[Shape]) -> jax.Array:
    """The rows' lengths, or the full width for a row from which they would cut content."""
    lengths, full = found.of_rows().lengths, shapes[-1].width
    if buckets.trim:
        cuts = [content.cut_off(shapes, batch, lengths)]
    else:
        cuts = [x.any(range(1, x.ndim)) for x in content.outside(buckets, batch, found).values()]
    return functools.reduce(
        lambda safe, cut: jnp.where(cut, jnp.maximum(safe, full), safe), cuts, lengths
    )


def _fits_into(part: jax.Array, whole: jax.Array) -> bool:
    return part.ndim == whole.ndim and all(map(operator.le, part.shape, whole.shape))


def _pick(x: jax.Array, places: jax.Array) -> jax.Array:
    """`x[block, places[block]]`, for each block on its own device."""
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:
        places = jax.sharding.reshard(places, sharding.update(spec=jax.P(sharding.spec[0])))
    return jax.vmap(lambda x, places: x.at[places].get(mode="promise_in_bounds"))(x, places)
