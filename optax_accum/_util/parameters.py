"""Which leaves of a model are trained, and how its gradients line up with them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_accum._util.boxes import is_nnx, is_variable, unbox
from optax_accum._util.trees import Tree, differences, is_inexact


@dataclasses.dataclass(frozen=True)
class FloatPartition:
    """A model, and its leaves that have gradients.

    Attributes:
        model: The user's tree, which may also hold integers, functions and settings.
        floats: The same tree with `None` for those.
    """

    model: Tree
    floats: Tree

    @classmethod
    def split(cls, model: Tree) -> Self:
        variables = jax.tree.leaves(model, is_variable) if is_nnx(model, "Module") else []
        if not all(is_nnx(x, "Param") for x in variables):
            raise TypeError(
                "This NNX module has state besides its parameters, such as dropout's random "
                "stream, whose changes would be lost here. Use optax_accum.nnx.make_step, "
                "or nnx.grad with optax_accum.scale_loss."
            )
        # Among arrays a Python float is a setting, such as the rate of Equinox's Dropout.
        has_arrays = any(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(model))

        def keep(leaf: object) -> object:
            return leaf if is_inexact(leaf) and hasattr(leaf, "dtype") == has_arrays else None

        return cls(model, jax.tree.map(keep, model))

    def merge(self, floats: Tree) -> Tree:
        """The model with other values for `floats`."""
        return merge(self.model, floats)

    def select(self, model: Tree) -> Tree:
        """The `floats` of another value of the model."""
        return jax.tree.map(
            lambda _, x, new: None if x is None else new, self.model, self.floats, model
        )


def castable(model: Tree) -> Tree:
    """`Partition.floats`, but of an NNX module its float32 parameters, whatever else it holds."""
    if not is_nnx(model, "Module"):
        return FloatPartition.split(model).floats

    def keep(node: object) -> object:
        is_param = is_nnx(node, "Param")
        return jax.tree.map(lambda x: x if is_param and x.dtype == jnp.float32 else None, node)

    return jax.tree.map(keep, model, is_leaf=is_variable)


def merge(model: Tree, part: Tree) -> Tree:
    """`model` with the leaves of `part` that are not `None`."""
    return jax.tree.map(lambda old, new: old if new is None else new, model, part)


def trained(params: Tree) -> Tree:
    """The part of `params` that gradients are shaped like."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def with_trained(params: Tree, part: Tree) -> Tree:
    """`params` with another `trained` part."""
    return params._replace(fast=part) if isinstance(params, optax.LookaheadParams) else part


def select_differentiated(params: Tree, grads: Tree) -> Tree:
    """`params` without the leaves whose gradient is `None`, such as Equinox's functions."""
    params = trained(params)
    absent = {
        path
        for path, leaf in jax.tree.leaves_with_path(grads, is_leaf=lambda x: x is None)
        if leaf is None
    }
    return jax.tree.map_with_path(lambda path, x: None if path in absent else x, params)


def select_updated(params: Tree, grads: Tree) -> Tree:
    """The part of `params` that an optimizer moves, which includes lookahead's slow weights."""
    return (
        params
        if isinstance(params, optax.LookaheadParams)
        else select_differentiated(params, grads)
    )


def check_not_reduced(params: Tree) -> None:
    for path, x in jax.tree.leaves_with_path(params):
        if isinstance(x, jax.Array) and jax.typeof(x).sharding.spec.reduced:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has a `reduced` spec, so its gradient would "
                "be unreduced, and JAX cannot mask or check such an array. Reshard it to a spec "
                "without `reduced`. For one all-reduce a window, use shard_map and axis_name."
            )


def with_integer_zeros(grads: Tree, like: Tree, params: Tree) -> Tree:
    """`grads` with zeros for the integer leaves of `params` that have a place in `like`."""
    shapes = dict(jax.tree.leaves_with_path(like))
    leaves = jax.tree.leaves_with_path(trained(params))
    missing = {path for path, leaf in leaves if path in shapes and not is_inexact(leaf)}

    def fill(path: jax.tree_util.KeyPath, grad: jax.Array | None) -> jax.Array | None:
        if grad is None and path in missing:
            return jnp.zeros(shapes[path].shape, shapes[path].dtype)
        return grad

    return jax.tree.map_with_path(fill, grads, is_leaf=lambda x: x is None) if missing else grads


def check_gradients(grads: Tree, like: Tree) -> None:
    """Raises, naming each path, unless `grads` has the structure and shapes of `like`."""

    def describe(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path) or "the root": f"shape {np.shape(leaf)}"
            + (", complex" if jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating) else "")
            for path, leaf in jax.tree.leaves_with_path(unbox(tree))
        }

    if problems := differences(describe(grads), describe(like)):
        raise ValueError(
            "The gradients do not match the parameters. Differentiate with respect to the tree "
            f"that was passed to `init`, and pass params if it has integer arrays.{problems}"
        )
