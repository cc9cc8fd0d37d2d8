"""Collectives over named axes of `pmap`, `shard_map` or `vmap`. With no axes they do nothing."""

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._devices import array_types
from optax_accum._devices.array_types import (
    Axes,
    mark_varying,
)
from optax_accum._util.arithmetic import (
    is_overwritten,
)
from optax_accum._util.randomness import is_key
from optax_accum._util.trees import Tree, unflatten_like, widen, zeros_unless


def all_reduce_gradients(
    total: Tree, axes: array_types.Axes, split: list[array_types.Axes] | None = None
) -> Tree:
    """Returns the sum over the devices of each device's `total`, in at least float32.

    FP8 state gets the maximum. `split` gives for each leaf the axes along which the devices hold
    different shards of it, and those are not summed over. Without `axes`, `total` is returned as it
    is.
    """
    if not axes:
        return total
    pairs = jax.tree.leaves_with_path(total)
    leaves = []
    for (path, leaf), shard_axes in zip(pairs, split or [()] * len(pairs)):
        summed_axes = tuple(axis for axis in axes if axis not in shard_axes)
        add = pmax if is_overwritten(path) else psum
        leaves.append(add(widen(leaf), summed_axes))
    return unflatten_like(total, leaves)


def psum(tree: Tree, axes: Axes) -> Tree:
    """Returns the sum of `tree` over the devices along `axes`.

    It raises `ValueError` outside a map over them.
    """
    if not axes:
        return tree
    _check_bound(axes)
    return lax.psum(mark_varying(tree, axes), axes)


def pmax(tree: Tree, axes: Axes) -> Tree:
    """Returns the elementwise maximum of `tree` over the devices along `axes`."""
    return lax.pmax(mark_varying(tree, axes), axes) if axes else tree


def among_all_rows(x: jax.Array, axes: Axes) -> jax.Array:
    """From this device's `[rows, ...]`, returns `[devices * rows, ...]` padded with zeros.

    The device's rows lie where they do in the batch of all devices.
    """
    if not axes:
        return x
    is_mine = jnp.arange(lax.axis_size(axes)) == index_and_count(axes)[0]
    return zeros_unless(is_mine.reshape(-1, *[1] * x.ndim), x[None]).reshape(-1, *x.shape[1:])


def merge_disjoint(x: jax.Array, axes: Axes) -> jax.Array:
    """Joins the devices' arrays `x`, of which each entry is 0 on all devices but one.

    This is an all-reduce, so `shard_map` knows that all devices have the same result.
    """
    if not axes:
        return x
    return psum(x.astype(jnp.int32) if x.dtype == bool else x, axes).astype(x.dtype)


def all_gather(x: Tree, axes: Axes) -> jax.Array:
    """From each device's `[rows, ...]`, returns `[devices * rows, ...]`, the same on all."""
    if is_key(x):
        return jax.random.wrap_key_data(all_gather(jax.random.key_data(x), axes), dtype=x.dtype)
    return merge_disjoint(among_all_rows(x, axes), axes)


def any_device(flags: Tree, axes: Axes) -> Tree:
    """Returns for each boolean scalar in `flags` whether it is true on any device."""
    if not axes:
        return flags
    counts = psum(jnp.stack(jax.tree.leaves(flags)).astype(jnp.int32), axes)
    return unflatten_like(flags, counts > 0)


def index_and_count(axes: Axes) -> jax.Array:
    """Returns an int32 `[2]`: this device's index along `axes`, and the number of devices.

    It raises `ValueError` outside a map over them.
    """
    _check_bound(axes)
    return jnp.stack([lax.axis_index(axes), jnp.int32(lax.axis_size(axes))])


def _check_bound(axes: Axes) -> None:
    """Raises `ValueError` unless an enclosing `pmap`, `shard_map` or `vmap` has these `axes`."""
    try:
        lax.axis_size(axes)
    except NameError:
        raise ValueError(
            f"axis_name names {axes}, but no enclosing pmap or shard_map has such an axis. Call "
            "`update` and `flush` inside it. Or, under plain jit, "
            "leave axis_name out: the gradients of a sharded batch are already global."
        ) from None
