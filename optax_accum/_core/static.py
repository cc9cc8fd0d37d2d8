"""Leafless pytree nodes, which carry facts that are known at trace time through a state.

They are `flax.struct` classes because Flax and Orbax both serialize those without a hook.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


class Static(struct.PyTreeNode):
    """Any hashable value."""

    content: Any = struct.field(pytree_node=False)


class DType(struct.PyTreeNode, eq=False):
    """A dtype. It compares equal to that dtype, and `jnp.dtype()` accepts it."""

    dtype: np.dtype = struct.field(pytree_node=False)

    def __eq__(self, other: Any) -> bool:
        try:
            return other is not None and self.dtype == jnp.dtype(other)
        except (TypeError, ValueError):
            return False

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __repr__(self) -> str:
        return self.dtype.name


class NoBuffer(struct.PyTreeNode):
    """Stands where a window of one microbatch needs no buffer, and remembers its shapes."""

    structure: Any = struct.field(pytree_node=False)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)

    @classmethod
    def like(cls, tree: Any) -> "NoBuffer":
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves))

    def shapes(self) -> Any:
        return self.structure.unflatten(jax.ShapeDtypeStruct(*leaf) for leaf in self.leaves)
