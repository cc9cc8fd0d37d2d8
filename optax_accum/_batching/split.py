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
from optax_accum._batching.plan import Carry, Microbatch, Usage, reshape
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._util.trees import Tree


@dataclasses.dataclass(frozen=True)
class Split:
    """A `Plan` that deals the rows of each block to the microbatches, like cards.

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
        rows = plan.count_rows(batch)
        blocks = _count_blocks(batch, rows, steps, size)
        local = rows // blocks
        if size is not None:
            full, rest = divmod(local, size // blocks)
            stacks = [(full, size // blocks), (1, rest)]
        else:
            assert steps is not None
            small, larger = divmod(local, steps)
            stacks = [(larger, small + 1), (steps - larger, small)]
        return cls(batch, blocks, tuple(stack for stack in stacks if all(stack)), axes)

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

        outputs, row, number = [], 0, 0
        for stack, (count, rows_per_block) in enumerate(self.stacks):
            rows = jax.tree.map(
                functools.partial(self._stack, row, count, rows_per_block), self.batch
            )
            indices = jnp.arange(count, dtype=jnp.int32)
            carry, output = lax.scan(
                functools.partial(visit, stack, number), carry, (rows, indices)
            )
            outputs.append(output)
            row, number = row + count * rows_per_block, number + count
        return carry, plan.concatenate_outputs(*outputs)

    def empty_store(self, name: str, types: list[Any]) -> list[jax.Array]:
        """Returns a `[microbatches, rows, ...]` array for each stack."""
        for x, (_, rows_per_block) in zip(types, self.stacks):
            plan.check_per_row(name, x.shape, self.blocks * rows_per_block, types[0].shape[1:])
        store = [
            lax.broadcast(zeros_of_type(x), [count]) for x, (count, _) in zip(types, self.stacks)
        ]
        return array_types.mark_varying(store, self.axes)

    def to_batch(self, store: list[jax.Array]) -> jax.Array:
        """Undoes `_stack`."""
        pieces = []
        for x, (count, rows_per_block) in zip(store, self.stacks):
            rows = jax.typeof(x).sharding.spec[1]
            x = jnp.moveaxis(
                reshape(x, 2, (count, self.blocks, rows_per_block), (None, rows, None)), 0, 2
            )
            pieces.append(reshape(x, 3, (self.blocks, rows_per_block * count), (rows, None)))
        return collectives._among_all_rows(
            plan.from_blocks(jnp.concatenate(pieces, axis=1)), self.axes
        )

    def positions(self) -> None:
        """Returns `None`, since this plan does not know the rows' lengths."""
        return None

    def _stack(self, start: int, count: int, rows_per_block: int, x: jax.Array) -> jax.Array:
        """Returns `count` microbatches of `x`, as `[count, blocks * rows_per_block, ...]`.

        They take the rows of each block from `start` on, in turn.
        """
        rows = jax.typeof(x).sharding.spec[0]
        x = lax.slice_in_dim(
            plan.to_blocks(x, self.blocks), start, start + count * rows_per_block, axis=1
        )
        x = reshape(x, 2, (self.blocks, rows_per_block, count), (rows, None, None))
        return reshape(
            jnp.moveaxis(x, 2, 0), 3, (count, self.blocks * rows_per_block), (None, rows)
        )


def _write(stack: int, index: jax.Array, store: list[jax.Array], x: jax.Array) -> list[jax.Array]:
    """Returns `store` with one microbatch's value `x` at `index` in the array of its `stack`."""
    old = store[stack]
    new = lax.dynamic_update_slice_in_dim(old, match_type(x, old)[None], index, 0)
    return [*store[:stack], new, *store[stack + 1 :]]


def _count_blocks(batch: Tree, rows: int, steps: int | None, size: int | None) -> int:
    """Returns into how many blocks the `rows` are grouped, so that no row changes its device.

    Each microbatch takes equally many rows from each block. `steps` is the number of microbatches
    and `size` their rows, and either may be `None`.
    """
    known, auto = plan.count_shards(batch)
    if size is not None and size % known:
        raise ValueError(
            f"microbatch_size={size} does not divide over the {known} shards of the batch. "
            f"Pass a multiple of {known}."
        )
    return known * max(
        n
        for n in plan.divisors(math.gcd(rows // known, math.prod(auto), (size or 0) // known))
        if n == 1 or size is not None or rows // (known * n) >= (steps or 1)
    )
