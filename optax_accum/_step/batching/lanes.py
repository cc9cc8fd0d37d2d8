"""The lanes that a microbatch's rows are dealt to, and how rows get from one to another.

A lane is a block of rows on one device, as in `plan.py`. To move rows, every device gets a copy of
the whole batch, and picks its own from it. For tokens and masks that is small beside a gradient.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._core import checks, devices
from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan

# Rows move if all devices' together hold no more. That is 5 ms on a link of 50 GB/s.
MOST_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Lanes:
    """`blocks` numbers the blocks of this program's batch, and is split over devices as they are.

    `axes` are the named axes of other devices, which run the program on batches of their own.
    """

    blocks: jax.Array
    axes: devices.Axes

    @classmethod
    def of(cls, batch: Tree, height: int, axes: devices.Axes) -> Self:
        """As fine as Auto axes may split the rows, but no finer than `height` or one axis asks."""
        known, auto = plan.count_shards(batch)
        limit = max(1, height // known, *auto)
        options = plan.divisors(math.gcd(plan.count_rows(batch) // known, math.prod(auto)))
        count = known * max(n for n in options if n <= limit)
        leaves = [x for x in jax.tree.leaves(batch) if x.size and not is_key(x)]
        leaf = next((x for x in leaves if jax.typeof(x).sharding.spec[0]), leaves[0])
        # An Auto axis does not tell how the rows are split, so the compiler is led to copy that.
        first = plan.to_blocks(leaf, count)[(slice(None), *[0] * leaf.ndim)] != 0
        never = lax.optimization_barrier(False)
        return cls(jnp.arange(count, dtype=jnp.int32) + (never & first), axes)

    @property
    def count(self) -> int:
        return len(self.blocks) * self._devices

    @property
    def numbers(self) -> jax.Array:
        """Of this program's lanes among all."""
        return self.blocks + (devices.position(self.axes)[0] * len(self.blocks) if self.axes else 0)

    def can_move(self, size: int) -> bool:
        """`size` is the bytes of this program's rows, and of what the loss returns for them."""
        return self.count > 1 and size * self._devices <= MOST_BYTES

    def everyones(self, tree: Tree) -> Tree:
        """The rows of all lanes, whole on each device."""

        def whole(x: Any) -> jax.Array:
            if is_key(x):
                return jax.random.wrap_key_data(whole(jax.random.key_data(x)), dtype=x.dtype)
            if self.axes:
                x = lax.all_gather(devices.vary(x, self.axes), self.axes, tiled=True)
            sharding = jax.typeof(x).sharding
            if sharding.mesh.explicit_axes:
                x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))
            if sharding.mesh.auto_axes and checks.is_traced(x):
                x = lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec()))
            return x

        return jax.tree.map(whole, tree)

    def map(self, function: Callable[..., Tree], shared: Tree, *own: Tree) -> Tree:
        """`function(shared, *own)` for each lane. `own` and the results have an axis of lanes."""
        each = jax.vmap(function, (None, *[0] * len(own)))
        sharding = jax.typeof(self.blocks).sharding
        if axes := sharding.mesh.explicit_axes:  # They have no rule for indexing under `vmap`.
            each = jax.sharding.auto_axes(each, axes=axes, out_sharding=sharding)
        return each(shared, *own)

    def as_blocks(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: plan.to_blocks(x, len(self.blocks)), tree)

    def own(self, x: jax.Array) -> jax.Array:
        """This program's rows, out of `everyones`."""
        blocks = plan.to_blocks(x, self.count)
        return plan.from_blocks(self.map(take, blocks, self.numbers))

    def moved(self, tree: Tree, rows: jax.Array) -> Tree:
        """`everyones(tree)[rows]`, placed as `tree` is."""

        def move(x: jax.Array, whole: jax.Array) -> jax.Array:
            return like_rows(plan.from_blocks(self.map(take, whole, self.as_blocks(rows))), x)

        return jax.tree.map(move, tree, self.everyones(tree))

    @property
    def _devices(self) -> int:
        return lax.axis_size(self.axes) if self.axes else 1


def take(x: jax.Array, *index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def like_rows(x: jax.Array, like: jax.Array) -> jax.Array:
    """With the Explicit sharding of `like`, which has the same rank."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def size_in_bytes(tree: Tree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
