"""Control flow that every compiler keeps, and that copies no buffer."""

import jax
import optax
from jax import lax

from optax_accum._util.trees import Tree


def materialize(tree: Tree, count: jax.Array) -> Tree:
    """The same arrays, which the compiler now keeps in memory. `count` is traced and not negative.

    It would otherwise compute them again in each kernel that reads them, for each element there.
    """

    def on_a_cpu() -> Tree:  # Its compiler drops a barrier too early, but keeps a conditional.
        return lax.cond(count < 0, lambda: optax.tree.zeros_like(tree), lambda: tree)

    def elsewhere() -> Tree:
        return lax.optimization_barrier(tree)

    return lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)
