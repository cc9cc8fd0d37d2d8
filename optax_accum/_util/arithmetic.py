"""Arithmetic on trees of gradients: scaling, adding and applying.

It makes one exception, for Flax's FP8 state, which lies among the parameters but is not trained.
The "gradient" of such a leaf is its next value. So it is never weighted, unscaled or summed: over
microbatches and devices the largest counts, and it replaces the leaf.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optax_accum._util.trees import Tree

COLLECTION = "_overwrite_with_gradient"


def is_overwritten(path: jax.tree_util.KeyPath) -> bool:
    """Whether the leaf at `path` is FP8 state, which its "gradient" overwrites."""
    return any(getattr(key, "key", None) == COLLECTION for key in path)


def has_fp8(tree: Tree) -> bool:
    """Whether some leaf of `tree` is FP8 state."""
    return any(is_overwritten(path) for path, _ in jax.tree.leaves_with_path(tree))


def map_by_kind(
    tree: Tree,
    *rest: Tree,
    trained: Callable[..., jax.Array] = lambda x, *_: x,
    overwritten: Callable[..., jax.Array] = lambda x, *_: x,
) -> Tree:
    """Maps one function over the `trained` leaves, and another over the FP8 state.

    Both get the leaves of `tree` and of `rest`, as in `jax.tree.map`. The default leaves a leaf as
    it is.
    """
    return jax.tree.map_with_path(
        lambda path, *xs: (overwritten if is_overwritten(path) else trained)(*xs), tree, *rest
    )


def without_fp8(grads: Tree) -> Tree:
    """Returns `grads` with zeros for the FP8 state, as an optimizer or a norm should see it."""
    return map_by_kind(grads, overwritten=jnp.zeros_like)


def zero_nonfinite_at(paths: frozenset[jax.tree_util.KeyPath], grads: Tree) -> Tree:
    """Returns `grads` with NaNs and infinities set to 0, in the leaves at these `paths`."""
    return jax.tree.map_with_path(
        lambda path, x: jnp.where(jnp.isfinite(x), x, 0) if path in paths else x, grads
    )


def multiply(grads: Tree, factor: jax.Array) -> Tree:
    """Returns `grads` times a scalar `factor`. FP8 state is left as it is."""
    return map_by_kind(grads, trained=lambda x: x * factor.astype(jnp.result_type(x)))


def divide(total: Tree, weight: jax.Array, scale: jax.Array) -> Tree:
    """Returns `total / scale / weight`, for two scalars. FP8 state is left as it is."""
    # XLA would rewrite x / weight / scale as x / (weight * scale), whose product can overflow. The
    # division comes last, since on a CPU it would otherwise be a kernel of its own.
    return map_by_kind(multiply(total, 1 / scale), trained=lambda x: x / weight.astype(x.dtype))


def add(total: Tree, grads: Tree) -> Tree:
    """Returns `total + grads`, but the maximum for FP8 state, which is never negative."""
    return map_by_kind(total, grads, trained=jnp.add, overwritten=jnp.maximum)


def with_fp8_updates(updates: Tree, grads: Tree, params: Tree, applied: jax.Array) -> Tree:
    """Returns `updates`, changed so that they move the FP8 state to its next value.

    That value is in `grads`. Unless the update is `applied`, those leaves get zeros.
    """
    return _overwrite(updates, grads, params, applied, jnp.subtract)


def apply_updates(updates: Tree, grads: Tree, params: Tree, applied: jax.Array) -> Tree:
    """Returns `params + updates`. If `applied`, the FP8 state gets its value from `grads`."""
    return _overwrite(optax.apply_updates(params, updates), grads, params, applied, lambda x, _: x)


def _overwrite(
    result: Tree, grads: Tree, params: Tree, applied: jax.Array, write: Callable[..., jax.Array]
) -> Tree:
    """Returns `result` with `write(next value, old value)` in each leaf of the FP8 state.

    The next value is that in `grads` if the update is `applied` and it is finite, and else the old
    one. With FP8 state, it raises `ValueError` unless `params` are the plain parameters.
    """
    if not has_fp8(grads):
        return result
    if params is None or isinstance(params, optax.LookaheadParams):
        raise ValueError(
            f"The gradients hold Flax's {COLLECTION}, which replaces its old values. Pass those to "
            "`update` as params, and not as LookaheadParams."
        )

    def overwrite(_: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
        return write(jnp.where(applied & jnp.isfinite(new), new.astype(old.dtype), old), old)

    return map_by_kind(result, grads, params, overwritten=overwrite)
