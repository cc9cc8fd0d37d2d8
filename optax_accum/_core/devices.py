"""Helpers for the named axes of `pmap`, `shard_map` and `vmap`."""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree, keep_if, with_leaves

Axes: TypeAlias = tuple[Hashable, ...]


def as_axes(axis_name: Hashable | Sequence[Hashable] | None) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def total(tree: Tree, axes: Axes) -> Tree:
    """Sums over the devices, if there are any."""
    if not axes:
        return tree
    _check_bound(axes)
    return lax.psum(vary(tree, axes), axes)


def largest(tree: Tree, axes: Axes) -> Tree:
    """The maximum over the devices, if there are any."""
    return lax.pmax(vary(tree, axes), axes) if axes else tree


def among_all_rows(x: jax.Array, axes: Axes) -> jax.Array:
    """Returns this device's rows at their place among all devices' rows. The others are zeros."""
    if not axes:
        return x
    is_mine = jnp.arange(lax.axis_size(axes)) == position(axes)[0]
    return keep_if(is_mine.reshape(-1, *[1] * x.ndim), x[None]).reshape(-1, *x.shape[1:])


def merge(x: jax.Array, axes: Axes) -> jax.Array:
    """Completes an array of which each entry is 0 on all devices but one.

    This is a sum, so `shard_map` knows that all devices have the same result.
    """
    if not axes:
        return x
    return total(x.astype(jnp.int32) if x.dtype == bool else x, axes).astype(x.dtype)


def gather(x: Tree, axes: Axes) -> jax.Array:
    """Returns every device's rows, in order."""
    if is_key(x):
        return jax.random.wrap_key_data(gather(jax.random.key_data(x), axes), dtype=x.dtype)
    return merge(among_all_rows(x, axes), axes)


def anywhere(flags: Tree, axes: Axes) -> Tree:
    """Whether each flag is set on any device."""
    if not axes:
        return flags
    counts = total(jnp.stack(jax.tree.leaves(flags)).astype(jnp.int32), axes)
    return with_leaves(flags, counts > 0)


def shard_axes(tree: Tree, scalar: jax.Array) -> Axes:
    """The axes along which devices have different parts of `tree`, and yet the same `scalar`."""
    varying = {axis for x in jax.tree.leaves(tree) for axis in varying_axes(x)}
    return tuple(sorted(varying - varying_axes(scalar), key=str))


def position(axes: Axes) -> jax.Array:
    """This device's index and the number of devices."""
    _check_bound(axes)
    return jnp.stack([lax.axis_index(axes), jnp.int32(lax.axis_size(axes))])


def _check_bound(axes: Axes) -> None:
    try:
        lax.axis_size(axes)
    except NameError:
        raise ValueError(
            f"axis_name names {axes}, but no enclosing pmap or shard_map has such an axis. Call "
            "`update` and `flush` inside it. Or, under plain jit, "
            "leave axis_name out: the gradients of a sharded batch are already global."
        ) from None


def is_local(tree: Tree) -> bool:
    """Whether the compiler splits nothing over devices, here or in `tree`."""
    meshes = (
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)),
    )
    return all(x.shape[axis] == 1 for x in meshes for axis in (*x.auto_axes, *x.explicit_axes))


def varying_axes(x: object) -> frozenset[Hashable]:
    """The axes along which `shard_map` knows that `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def add_varying(x: Tree, axes: frozenset[Hashable]) -> jax.Array:
    missing = axes - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def _checked(axes: Axes) -> frozenset[Hashable]:
    """Those of `axes` that are tracked: none under `pmap`, `vmap` or `check_vma=False`."""
    manual = tuple(a for a in axes if a in jax.sharding.get_abstract_mesh().manual_axes)
    return varying_axes(lax.axis_index(manual)) if manual else frozenset()


def unchecked_axes() -> Axes:
    """Those of an enclosing `pmap`, or of a `shard_map` that does not track what differs."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if axis not in _checked(manual))


def vary(tree: Tree, axes: Axes) -> Tree:
    """Marks `tree` as each device's own, so that `shard_map` does not sum its gradients."""
    checked = _checked(axes)
    return jax.tree.map(lambda x: add_varying(x, checked), tree) if checked else tree


def may_differ(x: object, axes: Axes) -> bool:
    """Whether devices might have different values of it. Only `shard_map` can rule that out."""
    return _checked(axes) != set(axes) or not varying_axes(x).isdisjoint(axes)


def check_own_loss(loss: jax.Array, axes: Axes) -> None:
    if not _checked(axes) <= varying_axes(loss):
        raise ValueError(
            f"The loss is already reduced over {axes}, and would be counted once for each device. "
            "Return each device's own loss and weight, with no psum or pmean."
        )


def check_not_summed(grads: Tree, axes: Axes) -> None:
    checked = _checked(axes)
    for path, leaf in jax.tree.leaves_with_path(grads) if checked else ():
        if not checked <= varying_axes(leaf):
            raise ValueError(
                f"The gradient{jax.tree_util.keystr(path)} is already summed over {axes}: "
                "shard_map does that for replicated parameters, and a second sum would be wrong. "
                "Use optax_accum.value_and_grad, or differentiate with respect to "
                f"jax.lax.pcast(params, {axes}, to='varying'), and do not psum or pmean."
            )


def split_axes(params: Tree, state_scalar: jax.Array, axes: Axes) -> list[Axes]:
    """For each leaf, those of `axes` along which every device has only a shard of it.

    Along an axis where even the state's scalars differ, the devices hold copies, as under `pmap`.
    """
    copied = varying_axes(state_scalar)
    return [
        tuple(axis for axis in axes if axis in varying_axes(leaf) - copied)
        for leaf in jax.tree.leaves(params)
    ]
