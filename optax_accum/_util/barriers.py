"""Keeping the compiler from duplicating a computation, or from treating it as a constant."""

import jax
import optax
from jax import lax

from optax_accum._util.trees import Tree


def materialize(tree: Tree, counter: jax.Array) -> Tree:
    """Returns the same arrays, which the compiler now has to store and pass to their readers.

    It would otherwise compute them again in each kernel that reads them, or build them into it.

    Args:
        tree: The arrays.
        counter: Any traced integer scalar that is not negative. Only its sign is read.
    """

    def on_a_cpu() -> Tree:  # Its compiler drops a barrier too early, but keeps a conditional.
        return lax.cond(counter < 0, lambda: optax.tree.zeros_like(tree), lambda: tree)

    def elsewhere() -> Tree:
        return lax.optimization_barrier(tree)

    return lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)
