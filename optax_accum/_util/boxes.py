"""The boxes that Flax puts around arrays: NNX's variables, and sharding annotations."""

import sys
from collections.abc import Callable
from typing import Any

import jax
from flax.core import meta

from optax_accum._util.trees import Tree, unflatten_like

Names = tuple[object, ...] | jax.P | jax.NamedSharding

# A PartitionSpec reads this as None. Unlike None, it tells our axis from the parameter's first.
_DEVICES = ()


def is_nnx(node: object, kind: str) -> bool:
    """Whether `node` is an instance of the NNX class named `kind`, without importing NNX."""
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), kind, ()))


def is_variable(node: object) -> bool:
    """Whether `node` is an `nnx.Variable`."""
    return is_nnx(node, "Variable")


def unbox(tree: Tree) -> Tree:
    """Replaces Flax NNX variables by their arrays, as stored and not as a getter shows them."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def rebox(tree: Tree, like: Tree) -> Tree:
    """Returns the arrays of `tree` inside the NNX variables of `like`. This undoes `unbox`."""
    return unflatten_like(like, jax.tree.leaves(tree))


def call_on_copies(
    function: Callable[..., Tree], *args: Tree
) -> tuple[Tree, list[tuple[Tree, Tree]]]:
    """Calls `function` on copies of any NNX objects, whose changes are dropped.

    `nnx.scan` and `nnx.remat` raise for an object that was made outside the current loop.

    Returns:
        Its result, and the old and the new array of each `nnx.Param` that it may have changed.
    """

    def is_object(node: object) -> bool:
        return is_nnx(node, "Pytree")

    copies = jax.tree.map(
        lambda x: sys.modules["flax.nnx"].clone(x) if is_object(x) else x, args, is_leaf=is_object
    )
    parameters = [x for x in jax.tree.leaves(copies, is_variable) if is_nnx(x, "Param")]
    before = jax.tree.leaves(parameters)
    result = function(*copies)
    return result, [(a, b) for a, b in zip(before, jax.tree.leaves(parameters)) if a is not b]


def per_leaf_values(name: str, spec: Tree | Callable[[Tree], Tree], tree: Tree) -> list[Any]:
    """Returns one value for each leaf of `tree`, from an argument such as `keep_float32`.

    Args:
        name: The name of that argument, for the error if it does not fit.
        spec: A tree of values like `tree`, a prefix of one, or a function of `tree` that returns
            one.
        tree: The tree that it describes.
    """
    tree = unbox(tree)
    # An Equinox module of labels is callable too, but its leaves are not.
    if callable(spec) and all(map(callable, jax.tree.leaves(spec))):
        spec = spec(tree)
    try:
        return jax.tree.leaves(jax.tree.broadcast(unbox(spec), tree))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` does not fit the tree that it describes. Pass a tree of the same "
            f"structure, a prefix of it, or a function that returns one. {error}"
        ) from None


def add_device_axis_name(tree: Tree) -> Tree:
    """Returns `tree` with one more leading axis in Flax's sharding annotations.

    That axis is the one along which each device has its own gradient sum. No array changes.
    """
    return _rename(_with_device_axis, tree)


def remove_device_axis_name(tree: Tree) -> Tree:
    """Removes from Flax's sharding annotations what `add_device_axis_name` added."""
    return _rename(_without_device_axis, tree)


def _with_device_axis(names: Names) -> Names:
    """Returns one sharding annotation with an unsplit axis in front."""
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_with_device_axis(names.spec))
    return jax.P(None, *names) if isinstance(names, jax.P) else type(names)((_DEVICES, *names))


def _without_device_axis(names: Names) -> Names:
    """Returns one sharding annotation without the leading axis of devices."""
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_without_device_axis(names.spec))
    if isinstance(names, jax.P):
        return jax.P(*names[1:])
    return names[1:] if tuple(names[:1]) == (_DEVICES,) else names


def _rename(change: Callable[[Names], Names], tree: Tree) -> Tree:
    """Returns `tree` with `change` applied to the sharding annotation of each Flax box."""

    def rename(node: Any) -> Any:
        if isinstance(node, meta.Partitioned):
            return node.replace(names=change(node.names))
        if is_variable(node):
            node = jax.tree.map(lambda x: x, node)  # A copy, since metadata is set in place.
            for key in ("out_sharding", "optimizer_sharding"):
                names = node.get_metadata().get(key)
                if names is not None:
                    node.set_metadata(key, change(names))
        return node

    return jax.tree.map(
        rename, tree, is_leaf=lambda x: isinstance(x, meta.Partitioned) or is_variable(x)
    )
