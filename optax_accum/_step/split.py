"""Cutting a batch into microbatches without moving a row between devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._core.trees import Tree


def split(batch: Tree, steps: int | None, size: int | None) -> list[Tree]:
    """Cuts `batch` into microbatches of `size` rows or, without a size, into `steps` of them.

    Rows are never padded, since only the loss knows how to give a row no weight. Instead there are
    up to two stacks of microbatches, each of one size, with a leading axis to scan over.
    """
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

    result, start = [], 0
    for count, height in stacks:
        if count and height:
            result.append(_stack(batch, blocks, start, count, height))
            start += count * height
    return result


def _stack(batch: Tree, blocks: int, start: int, count: int, height: int) -> Tree:
    """Deals `count * height` rows of each block, from `start` on, to `count` microbatches."""

    def deal(x: jax.Array) -> jax.Array:
        sharding, rest = jax.typeof(x).sharding, x.shape[1:]
        row_axes, *other_axes = sharding.spec

        def reshape(x: jax.Array, lead: tuple[int, ...], *axes: Any) -> jax.Array:
            spec = PartitionSpec(*axes, *other_axes)
            explicit = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
            return lax.reshape(x, (*lead, *rest), out_sharding=explicit)

        x = reshape(x, (blocks, x.shape[0] // blocks), row_axes, None)
        x = lax.slice_in_dim(x, start, start + count * height, axis=1)
        x = reshape(x, (blocks, height, count), row_axes, None, None)
        return reshape(jnp.moveaxis(x, 2, 0), (count, blocks * height), None, row_axes)

    return jax.tree.map(deal, batch)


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
            f"{found or 'it has no leaves'}. Close over what is not per row in `loss_fn`."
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


def _shards(mesh: Any, axes: Any) -> int:
    names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    return math.prod(mesh.shape[name] for name in names)
