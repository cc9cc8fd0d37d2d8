"""Cutting a batch by the lengths of its rows, inside one program.

The rows of each block are sorted by length. Each shape of microbatch, from the narrowest, then has
a loop with a traced number of trips, and hands the rows that do not fill a microbatch to the next.
All heights are multiples of the last, so what is left at the end has a size known when tracing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import devices, trees
from optax_accum._core.control import zeros
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan
from optax_accum._step.batching.buckets import Buckets, Shape, safe_lengths, shapes_for
from optax_accum._step.batching.plan import Carry, Part, Tagged

# Two sums of the same fractional weights, in different orders, differ by less than this share.
_ROUNDING = 2.0**-19


@dataclasses.dataclass(frozen=True)
class Grouping:
    """A `Plan` for `Buckets`.

    Attributes:
        batch: The rows.
        order: For each block, its rows from the shortest to the longest.
        lengths: For each place in that order, the longest row that any block or device has there.
            So all of them take the same trips, and stay in step.
        shapes: The microbatches. The last is for the remainder, if there is one.
        axes: The named axes of the devices.
        most_microbatches: How many there are if every row is long.
        pads: Whether per-row values may have an axis of positions, which is then filled with zeros.
        skipped: The places at the start that are left out.
    """

    batch: Tree
    order: jax.Array
    lengths: jax.Array
    shapes: list[Shape]
    axes: devices.Axes
    most_microbatches: int
    pads: bool
    skipped: jax.Array | int = 0

    @classmethod
    def of(
        cls,
        batch: Tree,
        buckets: Buckets,
        axes: devices.Axes,
        shares: int = 1,
        taken: devices.Axes = (),
    ) -> Self:
        """This batch gets one of `shares` equal parts of the budget."""
        batch = jax.tree.map(jnp.asarray, batch)
        rows, shapes = plan.count_rows(batch), shapes_for(buckets, batch)
        shapes = [shape._replace(height=shape.height // shares) for shape in shapes]
        blocks = _count_blocks(batch, rows, shapes[-1].height, taken)
        lengths = safe_lengths(buckets, batch, shapes)
        local = rows // blocks
        unit = min(max(1, shapes[-1].height // blocks), local)
        shapes = [
            shape._replace(height=max(unit, min(shape.height // blocks, local) // unit * unit))
            for shape in shapes
        ]
        if local % unit:
            shapes.append(shapes[-1]._replace(height=local % unit))
        lengths = plan.to_blocks(lengths, blocks)
        longest = devices.largest(jax.vmap(jnp.sort)(lengths).max(0), axes)
        order = jax.vmap(jnp.argsort)(lengths)
        return cls(
            batch, order, longest, shapes, axes, -(-local // unit), pads=buckets.trim is None
        )

    def loop(
        self, body: Callable[[Carry, Part], tuple[Carry, Tree]], carry: Carry, beside: Tree = None
    ) -> tuple[Carry, Tree]:
        def visit(shape: Shape, carry: Carry, place: jax.Array, number: jax.Array) -> Tree:
            carry, out = body(carry, self._part(shape, place, number, beside))
            return carry, plan.map_tagged(functools.partial(self._as_piece, shape), out)

        def trip(visit: Callable[..., Tree], shape: Shape, state: Tree) -> Tree:
            carry, kept, place, number = state
            carry, out = visit(carry, place, number)
            kept = plan.map_tagged(functools.partial(_keep, place, number), kept, out)
            return carry, kept, place + shape.height, number + 1

        # The cache of `jit` lets one trace serve both `eval_shape` and the loop.
        visits = [jax.jit(functools.partial(visit, shape)) for shape in self.shapes]
        start = carry, jnp.int32(self.skipped), jnp.int32(0)
        pieces = [visit.eval_shape(*start)[1] for visit in visits]
        state = carry, plan.map_tagged(self._room_for, *pieces), *start[1:]
        for shape, visit in zip(self.shapes, visits):
            fitting = len(self.lengths)
            if shape.width < self.shapes[-1].width:
                fitting = (self.lengths <= shape.width).sum()  # type: ignore[assignment]
            state = lax.while_loop(
                functools.partial(_has_rows, fitting - shape.height),
                functools.partial(trip, visit, shape),
                state,
            )
        return state[0], plan.map_tagged(self._unsort, state[1])

    def examples(self) -> list[Part]:
        return [self._part(shape, jnp.int32(0), jnp.int32(0)) for shape in self.shapes]

    def without_empty_rows(self, has_weight: Callable[[Part], jax.Array]) -> Self:
        shape = self.shapes[0]
        empty = (self.lengths <= 0).sum(dtype=jnp.int32) // shape.height

        def weigh(number: jax.Array, found: jax.Array) -> jax.Array:
            part = self._part(shape, number * shape.height, number)
            return found | devices.anywhere(has_weight(part), self.axes)

        matter = lax.fori_loop(jnp.int32(0), empty, weigh, jnp.array(False))
        return dataclasses.replace(self, skipped=jnp.where(matter, 0, empty * shape.height))

    def keeping_weight(self, weigh: Callable[[Part], jax.Array]) -> Self:
        def total(grouping: Grouping) -> jax.Array:
            _, weights = grouping.loop(lambda _, part: (None, trees.widen(weigh(part))), None)
            return lax.stop_gradient(weights).sum(0)

        widest = self.shapes[-1].width
        if self.shapes[0].width == widest:
            return self
        untrimmed = [shape for shape in self.shapes if shape.width == widest]
        kept, whole = total(self), total(dataclasses.replace(self, shapes=untrimmed, skipped=0))
        lost = abs(kept - whole) > _ROUNDING * whole if trees.is_inexact(whole) else kept != whole
        lost = devices.anywhere(lost.any(), self.axes)
        return dataclasses.replace(
            self,
            lengths=jnp.where(lost, widest, self.lengths),
            skipped=jnp.where(lost, 0, self.skipped),
        )

    def _part(self, shape: Shape, place: jax.Array, number: jax.Array, beside: Tree = None) -> Part:
        # Without the spare column, a slice of all rows would not depend on `place`. The compiler
        # would then lift the model out of its loop, and run it even if the loop has no trip.
        order = jnp.pad(self.order, ((0, 0), (0, 1)))
        chosen = lax.dynamic_slice_in_dim(order, place, shape.height, axis=1)
        rows, others = jax.tree.map(
            lambda x: plan.from_blocks(_pick(plan.to_blocks(x, len(chosen)), chosen)),
            (self.batch, beside),
        )
        return Part(shape.trim(rows), number, others)

    def _as_piece(self, shape: Shape, x: Any) -> Any:
        """An output with a leading axis, or if it is per row with axes of blocks and places."""
        if not plan.is_per_row(x):
            return jax.tree.map(lambda x: jnp.asarray(x)[None], x)
        rows = len(self.order) * shape.height
        plan.check_per_row(x.name, x.value.shape, rows, x.value.shape[1:])
        return x.replace(value=plan.to_blocks(x.value, len(self.order)))

    def _room_for(self, *pieces: Any) -> Any:
        """Zeros to hold one output of all microbatches, from its type for each shape."""
        last, types = pieces[-1], jax.tree.leaves(pieces)
        if plan.is_per_row(last):
            if not self.pads or len({x.ndim for x in types}) > 1:
                _check_no_positions(last.name, types)
            size = *self.order.shape, *map(max, zip(*(x.shape[2:] for x in types)))
        else:
            if isinstance(last, Tagged):
                plan.check_one_shape(last.name, [x.shape for x in types])
            size = self.most_microbatches, *types[0].shape[1:]
        return jax.tree.map(lambda x: zeros(x.update(shape=size)), last)

    def _unsort(self, x: Any) -> Any:
        if not plan.is_per_row(x):
            return x
        return x.replace(value=plan.from_blocks(_pick(x.value, jax.vmap(jnp.argsort)(self.order))))


def _has_rows(last_start: jax.Array | int, state: Tree) -> jax.Array:
    return state[2] <= last_start


def _keep(place: jax.Array, number: jax.Array, kept: Any, piece: Any) -> Any:
    where = (place, 1) if plan.is_per_row(kept) else (number, 0)
    return jax.tree.map(
        lambda room, x: lax.dynamic_update_slice_in_dim(room, x.astype(room.dtype), *where),
        kept,
        piece,
    )


def _pick(x: jax.Array, places: jax.Array) -> jax.Array:
    """`x[block, places[block]]`, for each block on its own device."""
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes:
        places = jax.sharding.reshard(places, sharding.update(spec=jax.P(sharding.spec[0])))
    return jax.vmap(lambda x, places: x.at[places].get(mode="promise_in_bounds"))(x, places)


def _check_no_positions(name: str, types: list[Any]) -> None:
    if len({x.shape[2:] for x in types}) > 1:
        raise ValueError(
            f"{name} has a shape that depends on the width, and with your own `trim` we cannot "
            "tell which positions it stands for. Pad it to the batch's width yourself."
        )


def _count_blocks(batch: Tree, rows: int, widest: int, taken: devices.Axes) -> int:
    """As fine as Auto axes may split the rows, but no finer than the budget or one axis asks."""
    known, auto = plan.count_shards(batch, taken)
    limit = max(1, widest // known, *auto)
    options = plan.divisors(math.gcd(rows // known, math.prod(auto)))
    return known * max(n for n in options if n <= limit)
