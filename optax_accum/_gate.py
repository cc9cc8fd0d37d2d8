"""The gate: runs an inner optimizer only if it should, and copies no buffer."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum import _axes, _trees
from optax_accum._checks import is_traced
from optax_accum._trees import Tree


def update_if(
    condition: jax.Array,
    update: Callable[[Tree, Tree], tuple[Tree, Tree]],
    grads: Tree,
    state: Tree,
) -> tuple[Tree, Tree, Tree]:
    """Runs `update(grads, state)` if `condition` holds; else gives zeros and the same state.

    The obvious `lax.cond`, whose other branch makes zeros, has XLA copy the optimizer's state on
    every call. Here the other branch is the identity, so every buffer is aliased. The taken branch
    writes its updates over the gradients, and the zeros are selected outside, where they fuse into
    `optax.apply_updates`.

    Returns:
        The updates; the gradients' buffer, which is intact if `condition` was false and is
        otherwise meaningless; and the state, with the dtypes that it had.
    """

    def step(grads: Tree, state: Tree) -> tuple[Tree, Tree]:
        updates, new_state = update(grads, state)
        return updates, jax.tree.map(conform, new_state, state)

    # jit's cache lets one trace serve both `eval_shape` and the branch.
    traced_step = jax.jit(step, inline=True)
    update_types, state_types = traced_step.eval_shape(grads, state)
    state = jax.tree.map(conform, state, state_types)
    in_place = _same_types(update_types, grads)
    # Updates of another type, such as lookahead's, need a buffer of their own.
    carrier = grads if in_place else zeros(update_types)

    if is_traced(condition):
        # The condition comes back as a result. Otherwise XLA recomputes it, from one norm a leaf,
        # in the kernel of every leaf, and compile time turns quadratic.
        condition, (carrier, state) = lax.cond(
            condition,
            lambda carrier, state: (True, traced_step(carrier if in_place else grads, state)),
            lambda carrier, state: (False, (carrier, state)),
            carrier,
            state,
        )
    elif condition:  # An eager `lax.cond` would compile on every call.
        carrier, state = step(grads, state)
    if in_place:
        return _trees.keep_if(condition, carrier), carrier, state
    return carrier, grads, state


def conform(x: Any, like: Any) -> Any:
    """Gives `x` the dtype, explicit sharding and varying axes of `like`, as branches require."""
    wanted = jax.typeof(like)
    if jax.typeof(x).dtype != wanted.dtype:
        x = jnp.asarray(x).astype(wanted.dtype)
    if jax.typeof(x).sharding.spec != wanted.sharding.spec and jnp.shape(x) == wanted.shape:
        x = jax.sharding.reshard(x, wanted.sharding)
    return _axes.add_varying(x, _axes.varying_axes(like))


def zeros(types: Tree) -> Tree:
    """Zeros of the types that `jax.eval_shape` gave."""
    return jax.tree.map(lambda like: conform(jnp.zeros(like.shape, like.dtype), like), types)


def _same_types(a: Tree, b: Tree) -> bool:
    def types(tree: Tree) -> list[tuple[Any, ...]]:
        avals = map(jax.typeof, jax.tree.leaves(tree))
        return [(t.shape, t.dtype, t.sharding.spec, t.manual_axis_type) for t in avals]

    return _trees.same_structure(a, b) and types(a) == types(b)
