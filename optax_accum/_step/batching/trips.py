"""A loop for each shape of microbatch, whose number of trips is known only when the step runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core.control import zeros
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan
from optax_accum._step.batching.buckets import Shape
from optax_accum._step.batching.plan import Carry, Microbatch, Tagged


class Cuts(Protocol):
    """A microbatch takes `shape.height` places from each lane, beginning at `place`."""

    @property
    def shapes(self) -> list[Shape]: ...

    @property
    def most_microbatches(self) -> int: ...

    def microbatch(
        self, shape: Shape, place: jax.Array, number: jax.Array, extras: Tree
    ) -> Microbatch: ...

    def room(self, name: str, types: list[Any]) -> jax.Array:
        """Zeros to hold a "concat" value of all microbatches, from its type for each shape."""

    def keep(self, shape: Shape, place: jax.Array, room: jax.Array, x: jax.Array) -> jax.Array: ...


def loop(
    cuts: Cuts,
    start: jax.Array | int,
    trips: Sequence[jax.Array | int],
    body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
    carry: Carry,
    extras: Tree,
) -> tuple[Carry, Tree]:
    """As `Plan.loop`, but a "concat" value comes back in its room."""

    def visit(shape: Shape, carry: Carry, place: jax.Array, number: jax.Array) -> Tree:
        return body(carry, cuts.microbatch(shape, place, number, extras))

    def trip(visit: Callable[..., Tree], shape: Shape, _: jax.Array, state: Tree) -> Tree:
        def keep(room: Any, x: Any) -> Any:
            if plan.is_per_row(x):
                value = x.value.astype(room.value.dtype)
                return x.replace(value=cuts.keep(shape, place, room.value, value))
            return jax.tree.map(functools.partial(_stack, number), room, x)

        carry, kept, place, number = state
        carry, out = visit(carry, place, number)
        return carry, plan.map_tagged(keep, kept, out), place + shape.height, number + 1

    def room(*pieces: Any) -> Any:
        last, types = pieces[-1], jax.tree.leaves(pieces)
        if plan.is_per_row(last):
            return last.replace(value=cuts.room(last.name, types))
        if isinstance(last, Tagged):
            plan.check_one_shape(last.name, [x.shape for x in types])
        return jax.tree.map(lambda x: lax.broadcast(x, [cuts.most_microbatches]), zeros(last))

    # The cache of `jit` lets one trace serve both `eval_shape` and the loop.
    visits = [jax.jit(functools.partial(visit, shape)) for shape in cuts.shapes]
    first = carry, jnp.int32(start), jnp.int32(0)
    pieces = [visit.eval_shape(*first)[1] for visit in visits]
    state = carry, plan.map_tagged(room, *pieces), *first[1:]
    for shape, visit, count in zip(cuts.shapes, visits, trips):
        state = lax.fori_loop(0, count, functools.partial(trip, visit, shape), state)
    return state[:2]


def positions(shapes: Sequence[Shape], trips: Sequence[jax.Array | int]) -> jax.Array:
    """Those that one lane computes."""
    return jnp.int32(sum(count * x.height * x.width for x, count in zip(shapes, trips)))


def _stack(number: jax.Array, room: jax.Array, x: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(room, jnp.asarray(x, room.dtype)[None], number, 0)
