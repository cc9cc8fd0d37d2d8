"""Splitting a batch into microbatches of about equal size."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import plan
from optax_accum._batching.batch_arrays import (
    count_rows,
    count_shards,
    divisors,
    from_blocks,
    reshape,
    to_blocks,
)
from optax_accum._batching.plan import Carry, Microbatch, Usage
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True)
class Split:
    """A `Plan` in which the microbatches take the rows of each block in turn.

    Rows are never padded, since only the loss knows how to give a row no weight. Instead there are
    up to two stacks of microbatches, each of one size, with a leading axis to scan over.

    Attributes:
        batch: The rows.
        blocks: The number of blocks.
        stacks: For each stack, its microbatches and the rows that each takes from one block.
        axes: The named axes of the other devices.
    """

    batch: Tree
    blocks: int
    stacks: tuple[tuple[int, int], ...]
    axes: array_types.Axes

    @classmethod
    def from_batch(
        cls, batch: Tree, steps: int | None, size: int | None, axes: array_types.Axes = ()
    ) -> Self:
        """Plans microbatches of `size` of this program's rows, and a smaller one for any remainder.

        Without a `size`, it plans `steps` microbatches that differ by at most one row in each
        block.
        """
        batch = jax.tree.map(jnp.asarray, batch)
        rows = count_rows(batch)
        blocks = _count_blocks(batch, rows, steps, size)
        rows_in_a_block = rows // blocks
        if size is not None:
            full_count, remainder = divmod(rows_in_a_block, size // blocks)
            stacks = [(full_count, size // blocks), (1, remainder)]
        else:
            assert steps is not None
            small_size, large_count = divmod(rows_in_a_block, steps)
            stacks = [(large_count, small_size + 1), (steps - large_count, small_size)]
        nonempty = tuple((count, taken) for count, taken in stacks if count and taken)
        return cls(batch, blocks, nonempty, axes)

    @property
    def most_microbatches(self) -> int:
        """The number of microbatches, which is static here."""
        return sum(count for count, _ in self.stacks)

    @property
    def misfits(self) -> dict[int, str]:
        """Always empty, since any array with rows can be split."""
        return {}

    def examples(self) -> list[Microbatch]:
        """Returns one microbatch of each size."""

        def first(rows_per_block: int) -> Tree:
            return jax.tree.map(lambda x: self._stack(0, 1, rows_per_block, x)[0], self.batch)

        return [
            Microbatch(first(rows_per_block), jnp.int32(0)) for _, rows_per_block in self.stacks
        ]

    def arranged(self, usage: Usage) -> Self:
        """Returns this plan unchanged, since no row has to move."""
        return self

    def loop(
        self, body: Callable[[Carry, Microbatch], tuple[Carry, Tree]], carry: Carry
    ) -> tuple[Carry, Tree]:
        """Scans `body(carry, microbatch)` over each stack in turn, as `Plan.loop` does."""

        def visit(stack: int, first: int, carry: Carry, x: Tree) -> tuple[Carry, Tree]:
            rows, index = x
            size = self.blocks * self.stacks[stack][1]
            write = functools.partial(_write, stack, index)
            return body(carry, Microbatch(rows, first + index, size, write))

        outputs, first_row, first_number = [], 0, 0
        for stack, (count, rows_per_block) in enumerate(self.stacks):
            rows = jax.tree.map(
                functools.partial(self._stack, first_row, count, rows_per_block), self.batch
            )
            indices = jnp.arange(count, dtype=jnp.int32)
            carry, output = lax.scan(
                functools.partial(visit, stack, first_number), carry, (rows, indices)
            )
            outputs.append(output)
            first_row, first_number = first_row + count * rows_per_block, first_number + count
        return carry, plan.concatenate_outputs(*outputs)

    def empty_store(self, name: str, types: list[Any]) -> list[jax.Array]:
        """Returns zeros in which to collect the value `name`, from its `types` on the examples.

        There is one `[microbatches, rows, ...]` array for each stack. It raises `ValueError` unless
        the value has one entry for each row.
        """
        for x, (_, rows_per_block) in zip(types, self.stacks):
            plan.check_per_row(name, x.shape, self.blocks * rows_per_block, types[0].shape[1:])
        store = [
            lax.broadcast(zeros_of_type(x), [count]) for x, (count, _) in zip(types, self.stacks)
        ]
        return array_types.mark_varying(store, self.axes)

    def to_batch(self, store: list[jax.Array]) -> jax.Array:
        """Returns the values in `store` in the rows of the batch of all devices.

        This undoes `_stack`. What other devices compute is 0 here.
        """
        pieces = []
        for x, (count, rows_per_block) in zip(store, self.stacks):
            row_axes = jax.typeof(x).sharding.spec[1]
            x = reshape(x, 2, (count, self.blocks, rows_per_block), (None, row_axes, None))
            x = jnp.moveaxis(x, 0, 2)
            pieces.append(reshape(x, 3, (self.blocks, rows_per_block * count), (row_axes, None)))
        local_rows = from_blocks(jnp.concatenate(pieces, axis=1))
        return collectives.among_all_rows(local_rows, self.axes)

    def positions(self) -> None:
        """Returns `None`, since this plan does not know the rows' lengths."""
        return None

    def _stack(self, start: int, count: int, rows_per_block: int, x: jax.Array) -> jax.Array:
        """Returns `count` microbatches of `x`, as `[count, blocks * rows_per_block, ...]`.

        They take the rows of each block from `start` on, in turn.
        """
        row_axes = jax.typeof(x).sharding.spec[0]
        x = to_blocks(x, self.blocks)
        x = lax.slice_in_dim(x, start, start + count * rows_per_block, axis=1)
        x = reshape(x, 2, (self.blocks, rows_per_block, count), (row_axes, None, None))
        x = jnp.moveaxis(x, 2, 0)
        return reshape(x, 3, (count, self.blocks * rows_per_block), (None, row_axes))


def _write(stack: int, index: jax.Array, store: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    """Returns `store` with one microbatch's value `x` at `index` in the array of its `stack`."""
    old = store[stack]
    new = lax.dynamic_update_slice_in_dim(old, match_type(x, old)[None], index, 0)
    return [*store[:stack], new, *store[stack + 1 :]]


def _count_blocks(batch: Tree, rows: int, steps: int | None, size: int | None) -> int:
    """Returns into how many blocks the `rows` are grouped, so that no row changes its device.

    Each microbatch takes equally many rows from each block. `steps` is the number of microbatches
    and `size` their rows, and either may be `None`. It raises `ValueError` if `size` does not
    divide over the batch's known shards.
    """
    known, auto = count_shards(batch)
    if size is not None and size % known:
        raise ValueError(
            f"microbatch_size={size} does not divide over the {known} shards of the batch. "
            f"Pass a multiple of {known}."
        )
    # Auto axes may split each known shard further, by any of these factors.
    factors = divisors(math.gcd(rows // known, math.prod(auto), (size or 0) // known))
    if size is None:  # Each block needs a row for every microbatch.
        factors = [n for n in factors if n == 1 or rows // (known * n) >= (steps or 1)]
    return known * max(factors)
