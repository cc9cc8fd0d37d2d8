"""The boxes that Flax puts around arrays: NNX's variables, and sharding annotations."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx
from flax.core import meta

from optax_accum._core.trees import Tree, with_leaves

Names = tuple[object, ...] | jax.P | jax.NamedSharding
# A PartitionSpec reads this as None. Unlike None, it tells our axis from the parameter's first.
_SLOT = ()


def unbox(tree: Tree) -> Tree:
    """Replaces Flax NNX variables by their arrays."""

    def is_variable(node: object) -> bool:
        return isinstance(node, nnx.Variable)

    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def rebox(tree: Tree, like: Tree) -> Tree:
    """Undoes `unbox`."""
    return with_leaves(like, jax.tree.leaves(tree))


@contextlib.contextmanager
def lent(tree: Tree) -> Iterator[Tree]:
    """`tree` with copies of its NNX objects, whose changes are dropped.

    `nnx.scan` and `nnx.remat` refuse an object that was made outside the current loop.
    """

    def is_object(node: object) -> bool:
        return isinstance(node, nnx.Pytree)

    def counts(tree: Tree) -> list[jax.Array]:
        objects = [x for x in jax.tree.leaves(tree, is_leaf=is_object) if is_object(x)]
        return [x for node in objects for x in jax.tree.leaves(nnx.state(node, nnx.RngCount))]

    copy = jax.tree.map(lambda x: nnx.clone(x) if is_object(x) else x, tree, is_leaf=is_object)
    before = counts(copy)
    yield copy
    if any(old is not new for old, new in zip(before, counts(copy))):
        warnings.warn(
            "The loss seems to draw random numbers from an NNX object that it can only read, so "
            "every microbatch gets the same ones. Turn dropout off with model.eval() or nnx.view, "
            "or pass key= to the step and draw from that.",
            stacklevel=2,
        )


def per_leaf_values(name: str, spec: Tree | Callable[[Tree], Tree], tree: Tree) -> list[Any]:
    """One value for each leaf of `tree`, from a tree, a prefix or a function of `tree`."""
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


def annotated(tree: Tree) -> Tree:
    """`tree` with annotations that allow for the leading axis of per-device sums."""
    return _rename(_with_slot, tree)


def unannotated(tree: Tree) -> Tree:
    """Undoes `annotated`."""
    return _rename(_without_slot, tree)


def _with_slot(names: Names) -> Names:
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_with_slot(names.spec))
    return jax.P(None, *names) if isinstance(names, jax.P) else type(names)((_SLOT, *names))


def _without_slot(names: Names) -> Names:
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_without_slot(names.spec))
    if isinstance(names, jax.P):
        return jax.P(*names[1:])
    return names[1:] if tuple(names[:1]) == (_SLOT,) else names


def _rename(change: Callable[[Names], Names], tree: Tree) -> Tree:
    def rename(node: Any) -> Any:
        if isinstance(node, meta.Partitioned):
            return node.replace(names=change(node.names))
        if isinstance(node, nnx.Variable):
            node = jax.tree.map(lambda x: x, node)  # A copy, since metadata is set in place.
            for key in ("out_sharding", "optimizer_sharding"):
                names = node.get_metadata().get(key)
                if names is not None:
                    node.set_metadata(key, change(names))
        return node

    return jax.tree.map(
        rename, tree, is_leaf=lambda x: isinstance(x, meta.Partitioned | nnx.Variable)
    )
