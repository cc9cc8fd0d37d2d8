"""A loop for each shape of microbatch, whose number of iterations is known only at run time.

Trimming and packing both put each data shard's work in an order. A *place* is an index in that
order: of a row under trimming, and of a packed row under packing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import plan
from optax_accum._batching.plan import Carry, Microbatch, Tagged
from optax_accum._devices.array_types import zeros_of_type
from optax_accum._util.trees import Tree


class Shape(NamedTuple):
    """A kind of microbatch: its number of columns, and of `rows` from each data shard."""

    width: int
    rows: int


class Schedule(NamedTuple):
    """Which microbatches run.

    Attributes:
        shapes: Their shapes, in the order in which they run.
        counts: How many of each shape there are.
        first_place: The place at which the first begins. Each next one follows directly.
        most_microbatches: A static upper bound on the sum of the counts.
    """

    shapes: Sequence[Shape]
    counts: Sequence[jax.Array | int]
    first_place: jax.Array | int
    most_microbatches: int

    @property
    def positions(self) -> jax.Array:
        """The number of positions that one data shard computes."""
        sizes = (count * x.rows * x.width for x, count in zip(self.shapes, self.counts))
        return jnp.int32(sum(sizes))

    def loop(
        self,
        microbatch_at: Callable[[Shape, jax.Array], Microbatch],
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
    ) -> tuple[Carry, Tree]:
        """Scans `body(carry, microbatch)` over the scheduled microbatches, as `Plan.loop` does.

        `microbatch_at(shape, place)` builds one of them.
        """

        def visit(shape: Shape, carry: Carry, place: jax.Array, number: jax.Array) -> Tree:
            return body(carry, microbatch_at(shape, place)._replace(number=number))

        def iteration(visit: Callable[..., Tree], shape: Shape, _: jax.Array, state: Tree) -> Tree:
            carry, stacks, place, number = state
            carry, outputs = visit(carry, place, number)
            stacks = jax.tree.map(functools.partial(_put, number), stacks, outputs)
            return carry, stacks, place + shape.rows, number + 1

        def empty_stack(*outputs: Any) -> Any:
            if isinstance(last := outputs[-1], Tagged):
                plan.check_one_shape(last.name, [x.shape for x in jax.tree.leaves(outputs)])
            return jax.tree.map(
                lambda x: lax.broadcast(x, [self.most_microbatches]), zeros_of_type(last)
            )

        # The cache of `jit` lets one trace serve both `eval_shape` and the loop.
        visits = [jax.jit(functools.partial(visit, shape)) for shape in self.shapes]
        place, number = jnp.int32(self.first_place), jnp.int32(0)
        output_types = [visit.eval_shape(carry, place, number)[1] for visit in visits]
        state = carry, plan.map_tagged(empty_stack, *output_types), place, number
        for shape, visit, count in zip(self.shapes, visits, self.counts):
            state = lax.fori_loop(0, count, functools.partial(iteration, visit, shape), state)
        return state[:2]


def _put(number: jax.Array, stack: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `stack` with `x` written at the index `number` of its first axis."""
    return lax.dynamic_update_slice_in_dim(stack, jnp.asarray(x, stack.dtype)[None], number, 0)
