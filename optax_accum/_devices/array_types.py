"""What an array's type says about devices, and making two such types match.

Inside `shard_map`, JAX tracks the axes along which a value *varies*: those along which devices may
hold different values of it. That matters here in two ways. A loop's carry has to keep its type. And
the gradient for a value that does not vary is all-reduced automatically, which would happen for
each microbatch. `pmap` and `check_vma=False` track nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from optax_accum._util.trees import Tree

# The names of some axes of devices, of a mesh or of `pmap`.
Axes: TypeAlias = tuple[Hashable, ...]


def match_type(x: ArrayLike, like: ArrayLike | jax.ShapeDtypeStruct) -> jax.Array:
    """Returns `x` with the dtype, Explicit sharding and varying axes of `like`.

    A loop requires that of its carry. Axes along which `x` varies already are kept.
    """
    wanted = jax.typeof(like)
    if jax.typeof(x).dtype != wanted.dtype:
        x = jnp.asarray(x).astype(wanted.dtype)
    if jax.typeof(x).sharding.spec != wanted.sharding.spec and jnp.shape(x) == wanted.shape:
        x = jax.sharding.reshard(x, wanted.sharding)
    return add_varying(x, varying_axes(like))


def zeros_of_type(types: Tree) -> Tree:
    """Returns zeros for a tree of types from `jax.eval_shape`, sharded and varying alike."""
    return jax.tree.map(lambda like: match_type(jnp.zeros(like.shape, like.dtype), like), types)


def as_axes(axis_name: Hashable | Sequence[Hashable] | None) -> Axes:
    """Returns an `axis_name` argument, which may be `None`, one name or several, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def shard_axes(tree: Tree, scalar: jax.Array) -> Axes:
    """Returns the axes along which `tree` is split into shards inside `shard_map`.

    Those are the axes along which some leaf varies, though `scalar`, a counter of the state, does
    not.
    """
    varying = {axis for x in jax.tree.leaves(tree) for axis in varying_axes(x)}
    return tuple(sorted(varying - varying_axes(scalar), key=str))


def is_local(tree: Tree) -> bool:
    """Whether no Auto or Explicit axis has several devices, in the current mesh or in `tree`."""
    meshes = (
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)),
    )
    return all(x.shape[axis] == 1 for x in meshes for axis in (*x.auto_axes, *x.explicit_axes))


def with_auto_axes(
    function: Callable[..., Tree], mesh: AbstractMesh, out_sharding: Tree
) -> Callable[..., Tree]:
    """Returns `function`, wrapped so that the Explicit axes of `mesh` are Auto inside it.

    On an Explicit axis, indexing and many other operations need each sharding spelled out. On an
    Auto axis the compiler picks them. The results get `out_sharding`, which is a prefix tree of
    them. Without Explicit axes, `function` is returned as it is.
    """
    if not mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_sharding)


def varying_axes(x: object) -> frozenset[Hashable]:
    """Returns the axes along which `shard_map` knows that `x` may differ by device."""
    return jax.typeof(x).manual_axis_type.varying


def add_varying(x: Tree, axes: frozenset[Hashable]) -> jax.Array:
    """Returns the array `x`, typed as varying along `axes` too. No value changes."""
    missing = axes - varying_axes(x)
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


def _tracked_axes(axes: Axes) -> frozenset[Hashable]:
    """Returns those of `axes` for which JAX tracks which values vary.

    There are none under `pmap`, `vmap` or `check_vma=False`.
    """
    manual = tuple(a for a in axes if a in jax.sharding.get_abstract_mesh().manual_axes)
    return varying_axes(lax.axis_index(manual)) if manual else frozenset()


def untracked_axes() -> Axes:
    """Returns the axes of an enclosing `pmap`, or of a `shard_map` with `check_vma=False`."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return tuple(axis for axis in manual if axis not in _tracked_axes(manual))


def mark_varying(tree: Tree, axes: Axes) -> Tree:
    """Returns `tree`, typed as varying along `axes` where JAX tracks that.

    `shard_map` then does not all-reduce the gradients for it. No value changes.
    """
    tracked = _tracked_axes(axes)
    return jax.tree.map(lambda x: add_varying(x, tracked), tree) if tracked else tree


def may_differ(x: object, axes: Axes) -> bool:
    """Whether the devices along `axes` might hold different values of `x`.

    Only a `shard_map` that tracks those axes can rule that out.
    """
    return _tracked_axes(axes) != set(axes) or not varying_axes(x).isdisjoint(axes)


def check_loss_is_local(loss: jax.Array, axes: Axes) -> None:
    """Raises `ValueError` if `loss` has already been all-reduced over `axes`."""
    if not _tracked_axes(axes) <= varying_axes(loss):
        raise ValueError(
            f"The loss is already reduced over {axes}, and would be counted once for each device. "
            "Return each device's own loss and weight, with no psum or pmean."
        )


def check_not_summed(grads: Tree, axes: Axes) -> None:
    """Raises `ValueError` if a gradient has already been all-reduced over `axes`."""
    tracked = _tracked_axes(axes)
    for path, leaf in jax.tree.leaves_with_path(grads) if tracked else ():
        if not tracked <= varying_axes(leaf):
            raise ValueError(
                f"The gradient{jax.tree_util.keystr(path)} is already summed over {axes}: "
                "shard_map does that for replicated parameters, and a second sum would be wrong. "
                "Use optax_accum.value_and_grad, or differentiate with respect to "
                f"jax.lax.pcast(params, {axes}, to='varying'), and do not psum or pmean."
            )


def split_axes(params: Tree, state_scalar: jax.Array, axes: Axes) -> list[Axes]:
    """Returns for each parameter those of `axes` along which a device has only a shard of it.

    `state_scalar` is any scalar of the optimizer's state. Along an axis where even that varies, the
    devices hold copies, as under `pmap`.
    """
    copied = varying_axes(state_scalar)
    return [
        tuple(axis for axis in axes if axis in varying_axes(leaf) - copied)
        for leaf in jax.tree.leaves(params)
    ]
