"""Finding the selected entries, and a loop over their chunks.

Rows that the compiler splits over devices must not be sorted together, or it would gather them. So
the entries are laid out as `[blocks, entries, ...]`, and a chunk takes as many from each block:

    where     block 0: 0 1 0 1 1      block 1: 1 0 0 0 0
    order              1 3 4 0 2               0 1 2 3 4       the selected entries come first
    chunk 0            1 3                     0 -             with chunk_size=2
    chunk 1            4 -                     - -             "-" is padding
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from optax_accum._devices import collectives, placement
from optax_accum._devices.array_types import with_auto_axes, zeros_of_type
from optax_accum._jaxpr import communication, loop_counts
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True)
class Blocks:
    """How the entries of `where` are split into blocks, one for each device that may hold rows.

    Attributes:
        count: The number of blocks.
        shape: The shape of `where`.
        spec: For each axis of that, the Explicit mesh axes that split it.
        mesh: The mesh, which may be empty.
    """

    count: int
    shape: tuple[int, ...]
    spec: tuple[Any, ...]
    mesh: AbstractMesh

    @classmethod
    def from_arrays(cls, where: jax.Array, arrays: Sequence[jax.Array]) -> Self:
        """Returns the blocks for `where`, by the shardings of it and of the `arrays`."""
        shardings = [jax.typeof(x).sharding for x in (*arrays, where)]
        mesh = placement.current_mesh((arrays, where))
        mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh
        spec = max((tuple(x.spec)[: where.ndim] for x in shardings), key=lambda x: any(x))
        # Which Auto axes split the rows cannot be seen, so there is a block for all of them.
        parts = math.prod(
            mesh.shape[x] for x in (*placement.axes_in_entry(spec[0]), *mesh.auto_axes)
        )
        return cls(math.gcd(len(where), parts), where.shape, spec, mesh)

    def split(self, x: jax.Array) -> jax.Array:
        """Reshapes `[*where.shape, ...]` to `[blocks, entries, ...]`."""
        if size := math.prod(self.shape):
            return self.reshaped(x, len(self.shape), (self.count, size // self.count))
        return jnp.zeros((self.count, 1, *x.shape[len(self.shape) :]), x.dtype)

    def merge(self, x: jax.Array) -> jax.Array:
        """Reshapes `[blocks, entries, ...]` to `[*where.shape, ...]`. This undoes `split`."""
        x = x if math.prod(self.shape) else x[:, :0]
        return self.reshaped(x, 2, self.shape, self.spec)

    def select(self, where: jax.Array, chunk_size: int) -> "Selection":
        """Returns the `Selection` of the true entries of `where`, in chunks of `chunk_size`."""
        where = self.split(where)
        size = min(chunk_size, where.shape[1])
        order = jnp.argsort(~where, axis=1, stable=True)
        return Selection(where, jnp.pad(order, ((0, 0), (0, -where.shape[1] % size))), size, self)

    def reshaped(self, x: jax.Array, axes: int, new: Sequence[int], spec: Any = None) -> jax.Array:
        """Returns `x` with the shape `new` in place of its first `axes` axes.

        On an Explicit mesh, the new axes get the `spec`. By default the first is split as the rows
        are.
        """
        sharding = self.sharding(x, axes, spec or (self.spec[0], *[None] * (len(new) - 1)))
        return lax.reshape(x, (*new, *x.shape[axes:]), out_sharding=sharding)

    def sharding(self, x: jax.Array, axes: int, spec: Sequence[Any]) -> NamedSharding | None:
        """Returns the sharding of `x`, with `spec` in place of its first `axes` entries.

        It is `None` on a mesh without Explicit axes.
        """
        if not self.mesh.explicit_axes:
            return None
        used = tuple(axis for entry in spec for axis in placement.axes_in_entry(entry))
        rest = placement.without_axes(jax.typeof(x).sharding.spec, used)
        return NamedSharding(self.mesh, PartitionSpec(*spec, *tuple(rest)[axes:]))

    def gather(self, x: jax.Array, indices: jax.Array) -> jax.Array:
        """Returns `[blocks, n, ...]`: each block's entries of `x` at `[blocks, n]` `indices`."""

        def gather(x: jax.Array, indices: jax.Array) -> jax.Array:
            return jax.vmap(lambda x, i: x.at[i].get(mode="promise_in_bounds"))(x, indices)

        sharding = self.sharding(x, 2, (self.spec[0], None))
        return with_auto_axes(gather, self.mesh, sharding)(x, indices)


class Selection(struct.PyTreeNode):
    """The selected entries of each block, in chunks.

    Attributes:
        where: `[blocks, entries]`, whether each entry is selected.
        order: The indices of each block's entries, the selected ones first, padded to whole chunks.
        size: The number of entries that a chunk takes from each block.
        blocks: How the entries are split into blocks.
    """

    where: jax.Array
    order: jax.Array
    size: int = struct.field(pytree_node=False)
    blocks: Blocks = struct.field(pytree_node=False)

    def take(self, arrays: Sequence[jax.Array], number: Any, pad_values: Any = None) -> list[Any]:
        """Returns the chunk with this `number` of each array, as `[blocks * size, ...]`.

        Its padding holds that array's entry in `pad_values`, or without those any entry.
        """
        indices = lax.dynamic_slice_in_dim(self.order, number * self.size, self.size, axis=1)
        taken = [self.blocks.gather(x, indices) for x in arrays]
        if pad_values is not None:
            taken = [_where(self._is_real(number), x, y) for x, y in zip(taken, pad_values)]
        return [self._flat(x) for x in taken]

    def loop(self, visit: Callable[..., tuple[Tree, Tree]], arrays: Sequence[jax.Array]) -> Tree:
        """Calls `visit(mask, chunks)` for each chunk, where `chunks` has that of each of `arrays`.

        `mask(x)` puts zeros in the padding of `x`. `visit` returns a tree of values for each entry,
        and a tree to add up.

        Returns:
            The first as `[blocks, entries, ...]`, with zeros where nothing is selected. And the
            totals of the second, in at least float32.
        """
        counts = self.where.sum(1)
        pad_values = [self._pad_value(x) for x in arrays]

        def on_chunk(number: jax.Array) -> tuple[Tree, Tree]:
            is_real = self._flat(self._is_real(number))
            values, sums = visit(
                lambda x: _where(is_real, x, jnp.zeros((), x.dtype)),
                self.take(arrays, number, pad_values),
            )
            shape = self.blocks.count, self.size
            return jax.tree.map(lambda x: self.blocks.reshaped(x, 1, shape), values), sums

        def iteration(carry: tuple[jax.Array, Tree, Tree]) -> tuple[jax.Array, Tree, Tree]:
            def write(buffer: jax.Array, x: jax.Array) -> jax.Array:
                return lax.dynamic_update_slice_in_dim(buffer, x, number * self.size, axis=1)

            number, buffers, totals = carry
            values, sums = traced(number)
            totals = jax.tree.map(jnp.add, totals, trees.widen(sums))
            return number + 1, jax.tree.map(write, buffers, values), totals

        def has_more(carry: tuple[jax.Array, Tree, Tree]) -> jax.Array:
            number, _, _ = carry
            return number * self.size < entry_count

        first = jnp.int32(0)
        traced = Traced.from_function(on_chunk, first)
        value_types, sum_types = traced.result_types
        length = self.order.shape[1]
        # Devices that communicate in each iteration have to make as many iterations.
        communicating_axes = communication.axes_used_by(traced, only_sending=True)
        entry_count = collectives.pmax(counts.max(), communicating_axes)
        entry_count = loop_counts.safe_count(entry_count, length)
        buffer_types = jax.tree.map(
            lambda x: x.update(shape=(len(x), length, *x.shape[2:])), value_types
        )
        start = first, zeros_of_type(buffer_types), trees.widen(zeros_of_type(sum_types))
        _, buffers, totals = lax.while_loop(has_more, iteration, start)
        return jax.tree.map(self._unsorted, buffers), totals

    def _is_real(self, number: Any) -> jax.Array:
        """Returns `[blocks, size]`: which places of chunk `number` hold a selected entry."""
        return number * self.size + jnp.arange(self.size) < self.where.sum(1)[:, None]

    def _flat(self, x: jax.Array) -> jax.Array:
        """Reshapes one chunk from `[blocks, size, ...]` to `[blocks * size, ...]`."""
        return self.blocks.reshaped(x, 2, (self.blocks.count * self.size,))

    def _pad_value(self, x: jax.Array) -> jax.Array:
        """Returns one selected entry of `x`, to pad a chunk with, or zeros if there is none.

        On any other value the function might give NaN, and so might its gradient.
        """
        firsts = self.blocks.gather(x, self.order[:, :1])
        has_any = self.where.any(1)
        sharding = self.blocks.sharding(firsts, 1, ())
        pick = with_auto_axes(lambda x, i: x[i], self.blocks.mesh, sharding)
        first = pick(firsts, jnp.argmax(has_any))
        return jnp.where(has_any.any(), first, jnp.zeros((), x.dtype))

    def _unsorted(self, buffer: jax.Array) -> jax.Array:
        """Moves values from the order of the chunks back to their entries. Others get 0."""
        taken = self.blocks.gather(buffer, jnp.maximum(self.where.cumsum(1) - 1, 0))
        return _where(self.where, taken, jnp.zeros((), taken.dtype))


def _where(leading: jax.Array, x: jax.Array, other: jax.Array) -> jax.Array:
    """Returns `jnp.where` for a condition `leading` that covers only the first axes of `x`."""
    return jnp.where(jnp.expand_dims(leading, range(leading.ndim, x.ndim)), x, other)
