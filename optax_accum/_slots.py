"""The leading axis of per-device sums, and Flax's sharding annotations, which must follow it."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.core import meta

from optax_accum._trees import Tree

# A PartitionSpec reads this as None. Unlike None, it tells our axis from the parameter's first.
_SLOT = ()


def annotated(tree: Tree) -> Tree:
    """`tree` with annotations that have one more leading axis."""
    return _rename(_with_slot, tree)


def unannotated(tree: Tree) -> Tree:
    """Undoes `annotated`."""
    return _rename(_without_slot, tree)


def _with_slot(names: Any) -> Any:
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_with_slot(names.spec))
    return jax.P(None, *names) if isinstance(names, jax.P) else type(names)((_SLOT, *names))


def _without_slot(names: Any) -> Any:
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_without_slot(names.spec))
    if isinstance(names, jax.P):
        return jax.P(*names[1:])
    return names[1:] if tuple(names[:1]) == (_SLOT,) else names


def _rename(change: Callable[[Any], Any], tree: Tree) -> Tree:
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
