"""Control flow that every compiler keeps, and that copies no buffer."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from optax_accum._core import devices, trees
from optax_accum._core.checks import is_traced
from optax_accum._core.trees import Tree


def computed_once(flag: jax.Array) -> jax.Array:
    """For a flag that comes from all leaves and goes to all.

    XLA's CPU compiler would repeat its computation in the kernel of each leaf, and so make the
    program quadratic. It keeps this conditional, which a GPU's compiler removes at no cost.
    """
    return conform(lax.cond(flag, lambda: True, lambda: False), flag) if is_traced(flag) else flag


def stored(tree: Tree, count: jax.Array) -> Tree:
    """The same arrays, which the compiler now keeps in memory. `count` is traced and not negative.

    It would otherwise compute them again in each kernel that reads them, for each element there.
    """

    def on_a_cpu() -> Tree:  # Its compiler drops a barrier too early, but keeps a conditional.
        return lax.cond(count < 0, lambda: optax.tree.zeros_like(tree), lambda: tree)

    def elsewhere() -> Tree:
        return lax.optimization_barrier(tree)

    return lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)


def part_by_part(function: Callable[[Tree, list[int]], Tree], tree: Tree, parts: int = 4) -> Tree:
    """`function(part, places)` for parts of about equal size, each after the last has finished.

    So their temporaries never exist together. A part has `None` for the leaves not at its `places`.
    """
    leaves = jax.tree.leaves(tree)
    starts = np.cumsum([0, *(x.size for x in leaves)])
    never: Any = False
    for _, group in itertools.groupby(
        range(len(leaves)), lambda i: starts[i] * parts // (starts[-1] + 1)
    ):
        waiting = {i: trees.keep_if(jnp.logical_not(never), leaves[i]) for i in group}
        part = trees.with_leaves(tree, map(waiting.get, range(len(leaves))))
        done = dict(zip(waiting, jax.tree.leaves(function(part, list(waiting)))))
        # A barrier would make all its operands differ by device, if one of them does.
        alike = {i: x for i, x in done.items() if not devices.varying_axes(x)}
        alike, never = lax.optimization_barrier((alike, never))
        leaves = list((dict(enumerate(leaves)) | done | alike).values())
    return trees.with_leaves(tree, leaves)


def conform(x: ArrayLike, like: ArrayLike | jax.ShapeDtypeStruct) -> jax.Array:
    """Gives `x` the dtype, explicit sharding and varying axes of `like`, as a loop requires."""
    wanted = jax.typeof(like)
    if jax.typeof(x).dtype != wanted.dtype:
        x = jnp.asarray(x).astype(wanted.dtype)
    if jax.typeof(x).sharding.spec != wanted.sharding.spec and jnp.shape(x) == wanted.shape:
        x = jax.sharding.reshard(x, wanted.sharding)
    return devices.add_varying(x, devices.varying_axes(like))


def zeros(types: Tree) -> Tree:
    """Zeros of the types that `jax.eval_shape` gave."""
    return jax.tree.map(lambda like: conform(jnp.zeros(like.shape, like.dtype), like), types)
