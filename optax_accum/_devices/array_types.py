"""TODO"""

from collections.abc import Hashable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from optax_accum._util.trees import Tree


def match_type(x: ArrayLike, like: ArrayLike | jax.ShapeDtypeStruct) -> jax.Array:
    """Gives `x` the dtype, explicit sharding and varying axes of `like`, as a loop requires."""
    wanted = jax.typeof(like)
    if jax.typeof(x).dtype != wanted.dtype:
        x = jnp.asarray(x).astype(wanted.dtype)
    if jax.typeof(x).sharding.spec != wanted.sharding.spec and jnp.shape(x) == wanted.shape:
        x = jax.sharding.reshard(x, wanted.sharding)
    return add_varying(x, varying_axes(like))


def zeros_of_type(types: Tree) -> Tree:
    """Zeros of the types that `jax.eval_shape` gave."""
    return jax.tree.map(lambda like: match_type(jnp.zeros(like.shape, like.dtype), like), types)


Axes: TypeAlias = tuple[Hashable, ...]


def as_axes(axis_name: Hashable | Sequence[Hashable] | None) -> Axes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def shard_axes(tree: Tree, scalar: jax.Array) -> Axes:
    """The axes along which devices have different parts of `tree`, and yet the same `scalar`."""
    varying = {axis for x in jax.tree.leaves(tree) for axis in varying_axes(x)}
    return tuple(sorted(varying - varying_axes(scalar), key=str))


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


def _tracked_axes(axes: Axes) -> frozenset[Hashable]:
    """Those of `axes` that are tracked: none under `pmap`, `vmap` or `check_vma=False`."""
    manual = tuple(a for a in axes if a in jax.sharding.get_abstract_mesh().manual_axes)
    return varying_axes(lax.axis_index(manual)) if manual else frozenset()


def untracked_axes() -> Axes:
    """Those of an enclosing `pmap`, or of a `shard_map` that does not track what differs."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if axis not in _tracked_axes(manual))


def mark_varying(tree: Tree, axes: Axes) -> Tree:
    """Marks `tree` as each device's own, so that `shard_map` does not sum its gradients."""
    checked = _tracked_axes(axes)
    return jax.tree.map(lambda x: add_varying(x, checked), tree) if checked else tree


def may_differ(x: object, axes: Axes) -> bool:
    """Whether devices might have different values of it. Only `shard_map` can rule that out."""
    return _tracked_axes(axes) != set(axes) or not varying_axes(x).isdisjoint(axes)


def check_loss_is_local(loss: jax.Array, axes: Axes) -> None:
    if not _tracked_axes(axes) <= varying_axes(loss):
        raise ValueError(
            f"The loss is already reduced over {axes}, and would be counted once for each device. "
            "Return each device's own loss and weight, with no psum or pmean."
        )


def check_not_summed(grads: Tree, axes: Axes) -> None:
    checked = _tracked_axes(axes)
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
