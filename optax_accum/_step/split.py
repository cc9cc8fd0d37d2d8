"""Cutting a batch into microbatches without moving a row between devices."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._core.trees import Tree


@dataclasses.dataclass(frozen=True)
class Split:
    """Which rows make which microbatch.

    Rows are never padded, since only the loss knows how to give a row no weight. Instead there are
    up to two stacks of microbatches, each of one size, with a leading axis to scan over.

    Attributes:
        blocks: The batch is this many equal blocks of rows, none of which spans two devices.
        stacks: For each stack, its microbatches and the rows that each takes from one block.
    """

    blocks: int
    stacks: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, batch: Tree, steps: int | None, size: int | None) -> Self:
        """Microbatches of `size` rows or, without a size, `steps` of them."""
        batch = jax.tree.map(jnp.asarray, batch)
        rows = _count_rows(batch)
        blocks = _count_blocks(batch, rows, steps, size)
        local = rows // blocks
        if size is not None:
            full, rest = divmod(local, size // blocks)
            stacks = [(full, size // blocks), (1, rest)]
        else:
            assert steps is not None
            small, larger = divmod(local, steps)
            stacks = [(larger, small + 1), (steps - larger, small)]
        return cls(blocks, tuple(stack for stack in stacks if all(stack)))

    def deal(self, batch: Tree) -> list[Tree]:
        """Deals the rows of each block to the microbatches, like cards."""

        def stack(start: int, count: int, height: int, x: jax.Array) -> jax.Array:
            x = jnp.asarray(x)
            rows = jax.typeof(x).sharding.spec[0]
            x = _reshape(x, 1, (self.blocks, x.shape[0] // self.blocks), (rows, None))
            x = lax.slice_in_dim(x, start, start + count * height, axis=1)
            x = _reshape(x, 2, (self.blocks, height, count), (rows, None, None))
            return _reshape(jnp.moveaxis(x, 2, 0), 3, (count, self.blocks * height), (None, rows))

        starts = itertools.accumulate((count * height for count, height in self.stacks), initial=0)
        return [
            jax.tree.map(functools.partial(stack, start, *sizes), batch)
            for start, sizes in zip(starts, self.stacks)
        ]

    def join(self, name: str, parts: Sequence[jax.Array]) -> jax.Array:
        """Undoes `deal` for one array of per-row values from each stack."""
        pieces = []
        for x, (count, height) in zip(parts, self.stacks):
            if x.shape[1:2] != (self.blocks * height,) or x.shape[2:] != parts[0].shape[2:]:
                raise ValueError(
                    f"{name} has shape {x.shape[1:]} on a microbatch of {self.blocks * height} "
                    "rows. For 'concat', return one entry for each row, along the first axis."
                )
            rows = jax.typeof(x).sharding.spec[1]
            x = jnp.moveaxis(_reshape(x, 2, (count, self.blocks, height), (None, rows, None)), 0, 2)
            pieces.append(_reshape(x, 3, (self.blocks, height * count), (rows, None)))
        x = jnp.concatenate(pieces, axis=1)
        return _reshape(x, 2, (x.shape[0] * x.shape[1],), (rows,))


def _reshape(
    x: jax.Array, old: int, lead: tuple[int, ...], axes: tuple[Hashable, ...]
) -> jax.Array:
    """Turns the first `old` axes into `lead`, which on an Explicit mesh are split over `axes`."""
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(*axes, *sharding.spec[old:])
    explicit = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return lax.reshape(x, (*lead, *x.shape[old:]), out_sharding=explicit)


def _count_rows(batch: Tree) -> int:
    rows = {
        f"batch{jax.tree_util.keystr(path)}": jnp.shape(leaf)[:1]
        for path, leaf in jax.tree.leaves_with_path(batch)
    }
    sizes = set(rows.values())
    if len(sizes) != 1 or sizes & {(), (0,)}:
        found = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in rows.items())
        raise ValueError(
            f"Every leaf of the batch needs the same, positive number of rows, but "
            f"{found or 'it has no leaves'}. Pass what is not per row after the batch."
        )
    return sizes.pop()[0]


def _count_blocks(batch: Tree, rows: int, steps: int | None, size: int | None) -> int:
    """A number of equal blocks of rows such that no block spans two devices."""
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(batch)]
    known = math.lcm(*(_shards(s.mesh, s.spec[0]) for s in shardings))
    if size is not None and size % known:
        raise ValueError(
            f"microbatch_size={size} does not divide over the {known} shards of the batch. "
            f"Pass a multiple of {known}."
        )
    # Auto axes do not tell how an array is split, so allow for the finest split that they could.
    possible = math.lcm(*(_shards(s.mesh, s.mesh.auto_axes) for s in shardings))
    most = math.gcd(rows // known, possible, (size or 0) // known)
    return known * max(
        n
        for n in range(1, most + 1)
        if most % n == 0 and (n == 1 or size is not None or rows // (known * n) >= (steps or 1))
    )


def _shards(mesh: jax.sharding.AbstractMesh, axes: Hashable) -> int:
    names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    return math.prod(mesh.shape[name] for name in names)
