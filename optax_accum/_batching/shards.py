"""The data shards that a microbatch's rows are assigned to, and how rows move between them.

A data shard is a block of rows on one device, as in `batch_arrays.py`. A planner picks each shard's
rows from a *pool*. Either each shard's own rows are its pool, or all shards share one pool. For
that, every device gets a copy of the whole batch, which for tokens and masks is small beside a
gradient.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._batching.batch_arrays import (
    count_rows,
    count_shards,
    divisors,
    from_blocks,
    to_blocks,
)
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import zeros_of_type
from optax_accum._util import checks
from optax_accum._util.randomness import is_key
from optax_accum._util.trees import Tree

# Rows move if all devices' together hold no more. That is 5 ms on a link of 50 GB/s.
MOST_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class DataShards:
    """The shards of the batch.

    Attributes:
        blocks: `[local shards]`, the numbers of this program's shards. It is split over devices as
            the rows are.
        axes: The named axes of other devices, which run the program on batches of their own.
        share_a_pool: Whether any shard may compute any row. A pooled array then has the rows of
            all shards. Otherwise it has a leading axis of local shards, and each one's own rows.
    """

    blocks: jax.Array
    axes: array_types.Axes
    share_a_pool: bool = False

    @classmethod
    def from_batch(cls, batch: Tree, microbatch_rows: int, axes: array_types.Axes) -> Self:
        """Divides this program's rows into shards of equal size, each of which is its own pool.

        An Explicit axis says how it splits the rows. An Auto axis does not, so each of the known
        shards is divided further, into as many as the Auto axes might make. That number divides a
        known shard's rows. It is at most its share of `microbatch_rows`, this program's rows in one
        microbatch, or the size of the largest Auto axis if that is more.
        """
        known_shards, auto_sizes = count_shards(batch)
        limit = max(1, microbatch_rows // known_shards, *auto_sizes)
        factors = divisors(math.gcd(count_rows(batch) // known_shards, math.prod(auto_sizes)))
        count = known_shards * max(n for n in factors if n <= limit)
        leaves = [x for x in jax.tree.leaves(batch) if x.size and not is_key(x)]
        leaf = next((x for x in leaves if jax.typeof(x).sharding.spec[0]), leaves[0])
        # An Auto axis does not tell how the rows are split, so the compiler is led to copy that.
        # The shards' numbers get a term that is always 0, but seems to depend on each one's rows.
        first_entries = to_blocks(leaf, count)[(slice(None), *[0] * leaf.ndim)] != 0
        hidden_false = lax.optimization_barrier(False)
        return cls(jnp.arange(count, dtype=jnp.int32) + (hidden_false & first_entries), axes)

    @property
    def local_count(self) -> int:
        """The number of shards that this program holds."""
        return len(self.blocks)

    @property
    def count(self) -> int:
        """The number of shards on all devices."""
        return self.local_count * self._device_count

    @property
    def per_pool(self) -> int:
        """The number of shards that pick from one pool."""
        return self.count if self.share_a_pool else 1

    def sharing_if_small(self, size: int) -> Self:
        """Returns these shards, sharing one pool of rows if those are small enough.

        `size` is the bytes of this program's rows, and of what the model returns for them.
        """
        can_move = self.count > 1 and size * self._device_count <= MOST_BYTES
        return dataclasses.replace(self, share_a_pool=can_move)

    def pooled(self, tree: Tree) -> Tree:
        """Returns arrays of this program's rows as pooled arrays."""
        if self.share_a_pool:
            return jax.tree.map(self._all_gathered, tree)
        return jax.tree.map(lambda x: to_blocks(x, self.local_count), tree)

    def map_pools(self, function: Callable[[Tree, Tree], Tree], common: Tree, pooled: Tree) -> Tree:
        """Calls `function(common, pool)` once for each pool. The results are pooled arrays."""
        if self.share_a_pool:
            return function(common, pooled)
        return self._map(function, common, pooled)

    def map_shards(
        self, function: Callable[..., Tree], common: Tree, pooled: Tree, *local: Tree
    ) -> Tree:
        """Calls `function(common, pool, rank, *local)` for each local shard.

        `rank` numbers the shards that pick from that pool. `local` and the results have a leading
        axis of local shards.
        """

        def of_shard(unmapped: Tree, own_pool: Tree, number: jax.Array, *local: Tree) -> Tree:
            common, shared_pool = unmapped
            pool = shared_pool if self.share_a_pool else own_pool
            return function(common, pool, number % self.per_pool, *local)

        first = collectives.index_and_count(self.axes)[0] * self.local_count if self.axes else 0
        shared_pool, own_pools = (pooled, None) if self.share_a_pool else (None, pooled)
        return self._map(of_shard, (common, shared_pool), own_pools, first + self.blocks, *local)

    def map_local(self, function: Callable[..., Tree], *local: Tree) -> Tree:
        """Calls `function(*local)` for each local shard, along the leading axis of `local`."""
        return self._map(lambda _, *arguments: function(*arguments), None, *local)

    def largest_at_each_place(self, pooled: jax.Array) -> jax.Array:
        """Returns `[places]`: at each place, the largest entry of any shard on any device.

        `pooled` has an entry for each row of a pool. A shard's *place* `n` is entry `n` of a pool
        of its own. Of a shared pool, the shards take the entries in turn. All devices get the same
        result, so their loops can stay in step.
        """
        by_round = pooled.reshape(-1, self.count).max(1) if self.share_a_pool else pooled.max(0)
        return collectives.pmax(by_round, self.axes)

    def empty_store(self, like: Any, rows_per_shard: int, shape: tuple[int, ...]) -> jax.Array:
        """Returns `[local shards, rows of a pool, *shape]` zeros with the dtype of `like`."""
        rows = self.local_count * rows_per_shard * self.per_pool
        store = to_blocks(zeros_of_type(like.update(shape=(rows, *shape))), self.local_count)
        return array_types.mark_varying(store, self.axes)

    def to_all_rows(self, store: jax.Array) -> jax.Array:
        """Returns the values in a store from `empty_store` as `[rows of all devices, ...]`.

        The rows that other devices compute hold zeros.
        """
        if not self.share_a_pool:
            return collectives.among_all_rows(from_blocks(store), self.axes)
        # Each shard has zeros for all that the others have computed.
        total = store.any(0) if store.dtype == bool else store.sum(0, store.dtype)
        sharding = jax.typeof(store).sharding
        if sharding.mesh.explicit_axes:
            spec = PartitionSpec(sharding.spec[0], *sharding.spec[2:])
            total = jax.sharding.reshard(total, sharding.update(spec=spec))
        return total

    @property
    def _device_count(self) -> int:
        """The number of devices along the named axes, each with its own batch."""
        return lax.axis_size(self.axes) if self.axes else 1

    def _all_gathered(self, x: Any) -> jax.Array:
        """All-gathers `x` along its first axis, so that every device has all of it."""
        if is_key(x):
            return jax.random.wrap_key_data(
                self._all_gathered(jax.random.key_data(x)), dtype=x.dtype
            )
        if self.axes:
            x = lax.all_gather(array_types.mark_varying(x, self.axes), self.axes, tiled=True)
        sharding = jax.typeof(x).sharding
        if sharding.mesh.explicit_axes:
            x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec()))
        if sharding.mesh.auto_axes and checks.is_traced(x):
            x = lax.with_sharding_constraint(x, sharding.update(spec=PartitionSpec()))
        return x

    def _map(self, function: Callable[..., Tree], common: Tree, *local: Tree) -> Tree:
        """Maps `function(common, *local)` over the leading axis of shards in `local`."""
        mapped = jax.vmap(function, (None, *[0] * len(local)))
        sharding = jax.typeof(self.blocks).sharding
        # Explicit axes have no rule for indexing under `vmap`.
        return array_types.with_auto_axes(mapped, sharding.mesh, sharding)(common, *local)
