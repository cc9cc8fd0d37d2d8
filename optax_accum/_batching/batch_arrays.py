"""Counting, reshaping and slicing the arrays of a batch, so that their sharding is kept.

A batch is seen as equal *blocks* of rows, none of which spans two devices. A microbatch takes the
same number of rows from each block, so splitting a batch needs no communication.
"""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from optax_accum._util.trees import Tree


def slice_rows(x: jax.Array, shape: tuple[int, ...], offsets: jax.Array | None) -> jax.Array:
    """Returns a slice of `x` that has the given `shape`, with the same number of rows.

    Along each axis that `shape` shortens, a row's slice begins at its entry in `offsets`, which is
    `[rows]`. With `None`, all begin at 0.
    """
    if offsets is None or x.shape == shape:
        return x[tuple(map(slice, shape))]

    def slice_row(row: jax.Array, offset: jax.Array) -> jax.Array:
        return lax.dynamic_slice(row, _corner(row.shape, shape[1:], offset), shape[1:])

    return jax.vmap(slice_row)(x, offsets)


def pad_rows(x: jax.Array, shape: tuple[int, ...], offsets: jax.Array) -> jax.Array:
    """Returns zeros of the given `shape`, with each row of `x` put in at its entry in `offsets`.

    This undoes `slice_rows`.
    """

    def pad_row(part: jax.Array, offset: jax.Array) -> jax.Array:
        row = jnp.zeros_like(part, shape=shape[1:])
        return lax.dynamic_update_slice(row, part, _corner(row.shape, part.shape, offset))

    return x if x.shape == shape else jax.vmap(pad_row)(x, offsets)


def _corner(whole: tuple[int, ...], part: tuple[int, ...], offset: jax.Array) -> list[Any]:
    """Returns where a slice of the shape `part` starts: at `offset` on its shorter axes."""
    return [offset if n != m else jnp.zeros((), offset.dtype) for n, m in zip(whole, part)]


def added_at(store: jax.Array, index: tuple[Any, ...], x: jax.Array, **options: Any) -> jax.Array:
    """Returns `store` with `x` added at `index`, where it must have held zeros.

    Unlike a `set`, this is linear, and so has a transpose. The `options` are those of `.at[].add`.
    """
    places = store.at[index]
    return places.max(x, **options) if store.dtype == bool else places.add(x, **options)


def zeroed(x: jax.Array, keep: jax.Array) -> jax.Array:
    """Returns `x` with zeros where `keep`, which has only its leading axes, is false."""
    return jnp.where(jnp.expand_dims(keep, range(keep.ndim, x.ndim)), x, jnp.zeros((), x.dtype))


def named_leaves(batch: Tree) -> dict[str, Any]:
    """Returns the leaves of the batch in their order, by the names that an error gives them."""
    return {f"batch{jax.tree_util.keystr(path)}": x for path, x in jax.tree.leaves_with_path(batch)}


def reshape(
    x: jax.Array, axis_count: int, leading_shape: tuple[int, ...], mesh_axes: tuple[Hashable, ...]
) -> jax.Array:
    """Reshapes the first `axis_count` axes of `x` to `leading_shape`, and keeps the others.

    On an Explicit mesh, `mesh_axes` has the entry of a `PartitionSpec` for each new axis.
    """
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(*mesh_axes, *sharding.spec[axis_count:])
    out_sharding = sharding.update(spec=spec) if sharding.mesh.explicit_axes else None
    return lax.reshape(x, (*leading_shape, *x.shape[axis_count:]), out_sharding=out_sharding)


def to_blocks(x: jax.Array, blocks: int) -> jax.Array:
    """Reshapes `[rows, ...]` to `[blocks, rows / blocks, ...]`, split over devices by block."""
    return reshape(x, 1, (blocks, len(x) // blocks), (jax.typeof(x).sharding.spec[0], None))


def from_blocks(x: jax.Array) -> jax.Array:
    """Reshapes `[blocks, rows, ...]` to `[blocks * rows, ...]`. This undoes `to_blocks`."""
    return reshape(x, 2, (x.shape[0] * x.shape[1],), (jax.typeof(x).sharding.spec[0],))


def count_rows(batch: Tree) -> int:
    """Returns the batch's number of rows, or raises unless all leaves have the same, above 0."""
    rows = {name: jnp.shape(leaf)[:1] for name, leaf in named_leaves(batch).items()}
    sizes = set(rows.values())
    if len(sizes) != 1 or sizes & {(), (0,)}:
        counts = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in rows.items())
        raise ValueError(
            f"Every leaf of the batch needs the same, positive number of rows, but "
            f"{counts or 'it has no leaves'}. Pass what is not per row after the batch."
        )
    return sizes.pop()[0]


def count_shards(batch: Tree) -> tuple[int, list[int]]:
    """Returns the known number of shards of the batch's rows, and the sizes of the Auto axes.

    An Auto axis does not tell how an array is split, so any of them may split the rows further.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(batch)]
    known = math.lcm(*(_devices_along(s.mesh, s.spec[0]) for s in shardings))
    auto = {name: s.mesh.shape[name] for s in shardings for name in s.mesh.auto_axes}
    return known, list(auto.values())


def divisors(number: int) -> list[int]:
    """Returns the positive divisors of `number`, ascending."""
    return [n for n in range(1, number + 1) if number % n == 0]


def _devices_along(mesh: jax.sharding.AbstractMesh, axes: Hashable) -> int:
    """Returns the number of devices along `axes`, which is one entry of a `PartitionSpec`."""
    names = axes if isinstance(axes, tuple) else () if axes is None else (axes,)
    return math.prod(mesh.shape[name] for name in names)


def take(x: jax.Array, *index: jax.Array) -> jax.Array:
    """Returns `x[index]`, for indices that are known to be in range and not negative."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sharded_like(x: jax.Array, like: Any) -> jax.Array:
    """Returns `x` with the Explicit sharding of `like`, which has the same rank."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(x, sharding) if sharding.mesh.explicit_axes else x


def size_in_bytes(tree: Tree) -> int:
    """Returns the total size of the leaves of `tree`, which may be arrays or their types."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))
