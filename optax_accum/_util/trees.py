"""Helpers for trees of arrays."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

# Wider than `optax.Params`: a model may also hold functions and settings, as Equinox's do.
Tree: TypeAlias = Any


def is_inexact(leaf: object) -> bool:
    """Whether `leaf` is a real or complex floating-point value, and so can have a gradient."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex) and bool(
        jnp.issubdtype(dtype, jnp.inexact)
    )


def only_floats(tree: Tree) -> Tree:
    """Returns `tree` with `None` in place of each leaf that is not floating-point."""
    return jax.tree.map(lambda x: x if is_inexact(x) else None, tree)


def cast(tree: Tree, dtype: DTypeLike) -> Tree:
    """Casts real leaves to `dtype`, and complex leaves to its complex counterpart."""
    complex_dtype = np.complex128 if jnp.finfo(dtype).bits > 32 else np.complex64
    return jax.tree.map(
        lambda x: jnp.asarray(x).astype(complex_dtype if jnp.iscomplexobj(x) else dtype), tree
    )


def is_half(leaf: object) -> bool:
    """Whether `leaf` is an array of float16 or bfloat16."""
    return getattr(leaf, "dtype", None) in (jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16))


def is_quantized(leaf: Any) -> bool:
    """Whether `leaf` is an array of anything but floats wider than 8 bits, such as integers."""
    return hasattr(leaf, "dtype") and not (is_inexact(leaf) and leaf.dtype.itemsize > 1)


def widen(tree: Tree, dtype: DTypeLike = np.float32) -> Tree:
    """Casts each floating-point leaf that is less precise than `dtype` to `dtype`."""

    def widen_leaf(x: jax.Array) -> jax.Array:
        if is_inexact(x) and jnp.finfo(jnp.result_type(x)).bits < jnp.finfo(dtype).bits:
            return cast(x, dtype)
        return x

    return jax.tree.map(widen_leaf, tree)


def at_least_float32(dtype: DTypeLike) -> np.dtype:
    """Returns the real `dtype`, or float32 if that is more precise.

    Unlike `jnp.promote_types`, this works under strict promotion.
    """
    return np.dtype(dtype if jnp.finfo(dtype).bits >= 32 else np.float32)


def working_dtype(tree: Tree) -> np.dtype:
    """Returns float64 if any leaf has that precision, and otherwise float32."""
    leaves = filter(is_inexact, jax.tree.leaves(tree))
    is_double = any(jnp.finfo(jnp.result_type(leaf)).bits == 64 for leaf in leaves)
    return np.dtype(np.float64 if is_double else np.float32)


def zeros_unless(condition: ArrayLike, tree: Tree) -> Tree:
    """Returns `tree` where `condition` holds, and zeros elsewhere.

    This is a `where` and not a product, since 0 * NaN would keep the NaN.
    """
    # Where it is chosen, the condition is 0. A constant 0 would be shared with the model's by an
    # H100's compiler, and become a real array that is copied for each microbatch.
    return jax.tree.map(
        lambda x: jnp.where(condition, x, jnp.asarray(condition).astype(jnp.result_type(x))), tree
    )


def all_finite(tree: Tree) -> jax.Array:
    """Returns a boolean scalar: whether no leaf has a NaN or an infinity."""
    # Shrunk like this, finite numbers have a finite sum. On a CPU that needs no temporary, as an
    # elementwise `isfinite` does, and unlike x - x it is not folded away by fast math.
    sums = [jnp.sum(x * 2.0**-64) for x in jax.tree.leaves(widen(tree))]
    # Without the barrier, XLA makes one `and` for each leaf, and compiles that slowly.
    return jax.lax.optimization_barrier(jnp.array([jnp.isfinite(x) for x in sums], bool)).all()


def squared_norm(tree: Tree, dtype: DTypeLike = np.float32) -> jax.Array:
    """Returns the sum of all squares, in `dtype` so that half precision does not overflow."""
    squares = [jnp.sum((x * x.conj()).real) for x in jax.tree.leaves(cast(tree, dtype))]
    # One reduction: XLA would copy a chain of scalar additions into the kernel of every leaf.
    return jnp.array(squares, dtype).sum()


def same_structure(a: Tree, b: Tree) -> bool:
    """Whether two trees have equal nodes, whatever their leaves are."""
    structure: Any = jax.tree.structure(a)
    return structure == jax.tree.structure(b)


def unflatten_like(like: Tree, leaves: Iterable[object]) -> Tree:
    """Returns a tree with the structure of `like` and these `leaves`."""
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def arrays(tree: Tree, kind: Any = jax.Array) -> list[Any]:
    """Returns the leaves that are instances of `kind`, in order."""
    return [x for x in jax.tree.leaves(tree) if isinstance(x, kind)]


def with_arrays(tree: Tree, new: Iterable[Any], kind: Any = jax.Array) -> Tree:
    """Returns `tree` with `new` values for the leaves that `arrays` returns.

    Functions, settings and other leaves stay as they are.
    """
    given = iter(new)
    return jax.tree.map(lambda x: next(given) if isinstance(x, kind) else x, tree)


def children(node: Tree) -> list[Tree]:
    """Returns the subtrees directly below `node`."""
    return jax.tree.leaves(node, is_leaf=lambda x: x is not node)


def with_children(node: Tree, new: Iterable[Tree]) -> Tree:
    """Returns `node` with `new` subtrees directly below it."""
    return jax.tree.unflatten(jax.tree.structure(node, is_leaf=lambda x: x is not node), new)


def path_name(path: jax.tree_util.KeyPath) -> str:
    """Returns a path as text, such as "head/kernel"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def differences(given: dict[str, str], expected: dict[str, str]) -> str:
    """Compares two mappings from a path to a description, for an error message.

    Returns a line for each path that they describe differently, or "" if there is none.
    """
    return "".join(
        f"\n  {path}: expected {expected.get(path, 'nothing')}, got {given.get(path, 'nothing')}"
        for path in expected | given
        if given.get(path) != expected.get(path)
    )


def leaves_outside(paths: frozenset[jax.tree_util.KeyPath], tree: Tree) -> list[Any]:
    """Returns the leaves of `tree` whose path is not among `paths`."""
    return [x for path, x in jax.tree.leaves_with_path(tree) if path not in paths]
