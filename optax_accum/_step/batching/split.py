"""Cutting a batch into microbatches of about equal size."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan
from optax_accum._step.batching.plan import Carry, Microbatch, Tagged, reshape
from optax_accum._step.batching.samples import Sampler


@dataclasses.dataclass(frozen=True)
class Split:
    """A `Plan` that deals the rows of each block to the microbatches, like cards.

    Rows are never padded, since only the loss knows how to give a row no weight. Instead there are
    up to two stacks of microbatches, each of one size, with a leading axis to scan over.

    Attributes:
        batch: The rows.
        blocks: The number of blocks.
        stacks: For each stack, its microbatches and the rows that each takes from one block.
    """

    batch: Tree
    blocks: int
    stacks: tuple[tuple[int, int], ...]
    reason = Reason.NONE

    @classmethod
    def of(cls, batch: Tree, steps: int | None, size: int | None) -> Self:
        """Microbatches of `size` rows or, without a size, `steps` of them."""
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
        return cls(batch, blocks, tuple(stack for stack in stacks if all(stack)))

    @property
    def most_microbatches(self) -> int:
        return sum(count for count, _ in self.stacks)

    def loop(
        self,
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Tree]:
        outputs, row, number = [], 0, 0
        for count, height in self.stacks:
            deal = functools.partial(self._deal, row, count, height)
            rows, others = jax.tree.map(deal, (self.batch, extras))
            numbers = jnp.arange(number, number + count, dtype=jnp.int32)
            carry, output = lax.scan(
                lambda carry, x: body(carry, Microbatch(*x)), carry, (rows, numbers, others)
            )
            outputs.append(output)
            row, number = row + count * height, number + count
        return carry, plan.map_tagged(self._collect, *outputs)

    def examples(self) -> list[Microbatch]:
        def first(height: int) -> Tree:
            return jax.tree.map(lambda x: self._deal(0, 1, height, x)[0], self.batch)

        return [Microbatch(first(height), jnp.int32(0)) for _, height in self.stacks]

    def positions(self) -> None:
        return None

    def balanced(self, per_row: list[Any]) -> Self:
        return self

    def without_empty_rows(self, has_weight: Callable[[Microbatch], jax.Array]) -> Self:
        return self

    def checked(self, sampler: Sampler) -> Self:
        return self

    def _deal(self, start: int, count: int, height: int, x: jax.Array) -> jax.Array:
        rows = jax.typeof(x).sharding.spec[0]
        x = lax.slice_in_dim(plan.to_blocks(x, self.blocks), start, start + count * height, axis=1)
        x = reshape(x, 2, (self.blocks, height, count), (rows, None, None))
        return reshape(jnp.moveaxis(x, 2, 0), 3, (count, self.blocks * height), (None, rows))

    def _collect(self, *stacks: Any) -> Tagged | jax.Array:
        if not isinstance(first := stacks[0], Tagged):
            return jnp.concatenate(stacks)
        values = [stack.value for stack in stacks]
        if plan.is_per_row(first):
            return first.replace(value=self._join(first.name, values))
        plan.check_one_shape(first.name, [x.shape[1:] for x in values])
        return first.replace(value=jnp.concatenate(values))

    def _join(self, name: str, stacks: list[jax.Array]) -> jax.Array:
        """Undoes `_deal`."""
        pieces = []
        for x, (count, height) in zip(stacks, self.stacks):
            plan.check_per_row(name, x.shape[1:], self.blocks * height, stacks[0].shape[2:])
            rows = jax.typeof(x).sharding.spec[1]
            x = jnp.moveaxis(reshape(x, 2, (count, self.blocks, height), (None, rows, None)), 0, 2)
            pieces.append(reshape(x, 3, (self.blocks, height * count), (rows, None)))
        return plan.from_blocks(jnp.concatenate(pieces, axis=1))


def _count_blocks(batch: Tree, rows: int, steps: int | None, size: int | None) -> int:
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
