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
        """Finds the floating-point leaves of `model`, which are differentiated.

        It raises `TypeError` for an NNX module with state besides its parameters.
        """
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
        """Returns the model with other values for its floating-point leaves."""
        return merge(self.model, floats)

    def select(self, model: Tree) -> Tree:
        """Returns another value of the model with `None` wherever `floats` has it."""
        return jax.tree.map(
            lambda _, x, new: None if x is None else new, self.model, self.floats, model
        )


def castable(model: Tree) -> Tree:
    """Returns the leaves that `compute_dtype` may cast, with `None` for all others.

    Those are the floating-point leaves, or of an NNX module only the float32 parameters.
    """
    if not is_nnx(model, "Module"):
        return FloatPartition.split(model).floats

    def keep(node: object) -> object:
        is_param = is_nnx(node, "Param")
        return jax.tree.map(lambda x: x if is_param and x.dtype == jnp.float32 else None, node)

    return jax.tree.map(keep, model, is_leaf=is_variable)


def merge(model: Tree, part: Tree) -> Tree:
    """Returns `model`, with each leaf replaced by that of `part` unless that is `None`."""
    return jax.tree.map(lambda old, new: old if new is None else new, model, part)


def trained(params: Tree) -> Tree:
    """Returns `params`, or under `optax.lookahead` the fast weights, which the gradient is for."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def with_trained(params: Tree, part: Tree) -> Tree:
    """Returns `params` with `part` in place of what `trained(params)` returns."""
    return params._replace(fast=part) if isinstance(params, optax.LookaheadParams) else part


def select_differentiated(params: Tree, grads: Tree) -> Tree:
    """Returns `trained(params)` with `None` wherever `grads` has it.

    Equinox's functions, for example, have the gradient `None`.
    """
    params = trained(params)
    absent = {
        path
        for path, leaf in jax.tree.leaves_with_path(grads, is_leaf=lambda x: x is None)
        if leaf is None
    }
    return jax.tree.map_with_path(lambda path, x: None if path in absent else x, params)


def select_updated(params: Tree, grads: Tree) -> Tree:
    """Returns the parameters that an optimizer moves, with `None` for the others.

    Under `optax.lookahead` that is all of `params`, the slow weights included.
    """
    return (
        params
        if isinstance(params, optax.LookaheadParams)
        else select_differentiated(params, grads)
    )


def check_not_reduced(params: Tree) -> None:
    """Raises `ValueError` if a parameter's sharding has a `reduced` spec."""
    for path, x in jax.tree.leaves_with_path(params):
        if isinstance(x, jax.Array) and jax.typeof(x).sharding.spec.reduced:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has a `reduced` spec, so its gradient would "
                "be unreduced, and JAX cannot mask or check such an array. Reshard it to a spec "
                "without `reduced`. For one all-reduce a window, use shard_map and axis_name."
            )


def with_integer_zeros(grads: Tree, like: Tree, params: Tree) -> Tree:
    """Returns `grads` with zeros in place of `None` for integer parameters.

    Only those are filled in that have a leaf in `like`, which gives the shapes and dtypes.
    """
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
