"""Helpers for trees of parameters and gradients."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

Tree: TypeAlias = Any


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf can have a gradient."""
    dtype = getattr(leaf, "dtype", type(leaf))
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex) and bool(
        jnp.issubdtype(dtype, jnp.inexact)
    )


def cast(tree: Tree, dtype: Any) -> Tree:
    """Casts real leaves to `dtype`, and complex leaves to its complex counterpart."""
    complex_dtype = np.promote_types(dtype, np.complex64)
    return jax.tree.map(
        lambda x: jnp.asarray(x).astype(complex_dtype if jnp.iscomplexobj(x) else dtype), tree
    )


def as_gradients(grads: Tree) -> Tree:
    """Gives integer leaves, such as frozen int8 weights, a gradient that arithmetic accepts."""

    def convert(path: jax.tree_util.KeyPath, x: Any) -> Any:
        kind = jax.typeof(x) if isinstance(x, jax.Array) else None
        if kind and (kind.sharding.spec.unreduced or kind.manual_axis_type.unreduced):
            raise ValueError(
                f"The gradient{jax.tree_util.keystr(path)} is unreduced, and JAX cannot mask or "
                "check such an array. Reshard it to a spec without `unreduced`. For one "
                "all-reduce a window, use shard_map and axis_name."
            )
        dtype = getattr(x, "dtype", np.float32)
        if dtype == jax.dtypes.float0:
            return jnp.zeros(x.shape, jnp.float32)
        return x if jnp.issubdtype(dtype, jnp.inexact) else jnp.asarray(x).astype(jnp.float32)

    return jax.tree.map_with_path(convert, on_device(grads))


def is_on_host(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def on_device(tree: Tree) -> Tree:
    """Fetches the leaves that are kept in the host's memory."""

    def fetch(x: Any) -> Any:
        if not is_on_host(x):
            return x
        traced = isinstance(x, jax.core.Tracer)
        return jax.device_put(
            x, jax.memory.Space.Device if traced else x.sharding.with_memory_kind("device")
        )

    return jax.tree.map(fetch, tree)


def is_narrow(leaf: Any) -> bool:
    """Whether a leaf is of a type, such as int8 or float8, to which no float32 can be added."""
    return hasattr(leaf, "dtype") and not (is_inexact(leaf) and leaf.dtype.itemsize > 1)


def widen(tree: Tree, dtype: Any = np.float32) -> Tree:
    """Gives inexact leaves at least the precision of `dtype`."""

    def widen_leaf(x: Any) -> Any:
        if is_inexact(x) and jnp.finfo(jnp.result_type(x)).bits < jnp.finfo(dtype).bits:
            return cast(x, dtype)
        return x

    return jax.tree.map(widen_leaf, tree)


def keep_if(condition: Any, tree: Tree) -> Tree:
    """Returns `tree` or zeros. `where`, not a product: 0 * NaN would keep the NaN."""
    # Where it is chosen, the condition is 0. A constant 0 would be shared with the model's by an
    # H100's compiler, and become a real array that is copied for each microbatch.
    return jax.tree.map(
        lambda x: jnp.where(condition, x, jnp.asarray(condition).astype(jnp.result_type(x))), tree
    )


def with_zeros(grads: Tree, like: Tree, params: Tree) -> Tree:
    """`grads` with zeros for the integer leaves of `params` that have a place in `like`."""
    shapes = dict(jax.tree.leaves_with_path(like))
    missing = {p for p, x in jax.tree.leaves_with_path(trained(params)) if not is_inexact(x)} & set(
        shapes
    )

    def fill(path: jax.tree_util.KeyPath, x: Any) -> Any:
        return (
            jnp.zeros(shapes[path].shape, shapes[path].dtype)
            if x is None and path in missing
            else x
        )

    return jax.tree.map_with_path(fill, grads, is_leaf=lambda x: x is None) if missing else grads


def all_finite(tree: Tree) -> jax.Array:
    # Shrunk like this, finite numbers have a finite sum. On a CPU that needs no temporary, as an
    # elementwise `isfinite` does, and unlike x - x it is not folded away by fast math.
    sums = [jnp.sum(x * 2.0**-64) for x in jax.tree.leaves(widen(tree))]
    return jnp.array([jnp.isfinite(x) for x in sums], bool).all()


def squared_norm(tree: Tree, dtype: Any = np.float32) -> jax.Array:
    """The sum of squares, computed in `dtype` so that half-precision leaves do not overflow."""
    squares = [jnp.sum((x * x.conj()).real) for x in jax.tree.leaves(cast(tree, dtype))]
    # One reduction: XLA would copy a chain of scalar additions into the kernel of every leaf.
    return jnp.array(squares, dtype).sum()


def trained(params: Tree) -> Tree:
    """The part of `params` that gradients are shaped like."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def unbox(tree: Tree) -> Tree:
    """Replaces Flax NNX variables by their arrays."""

    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return jax.tree.map(lambda x: x.get_value() if is_variable(x) else x, tree, is_leaf=is_variable)


def same_structure(a: Tree, b: Tree) -> bool:
    structure: Any = jax.tree.structure(a)
    return structure == jax.tree.structure(b)


def with_leaves(like: Tree, leaves: Iterable[Any]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def rebox(tree: Tree, like: Tree) -> Tree:
    """Undoes `unbox`."""
    return with_leaves(like, jax.tree.leaves(tree))


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def per_leaf_values(name: str, spec: Tree | Callable[[Tree], Tree], tree: Tree) -> list[Any]:
    """One value for each leaf of `tree`, from a tree, a prefix or a function of `tree`."""
    tree = unbox(tree)
    # An Equinox module of labels is callable too, but its leaves are not.
    if callable(spec) and all(map(callable, jax.tree.leaves(spec))):
        spec = spec(tree)
    values: list[Any] = []

    def extend(value: Any, subtree: Tree) -> None:
        values.extend([value] * len(jax.tree.leaves(subtree)))

    try:
        jax.tree.map(extend, unbox(spec), tree)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` does not fit the tree that it describes. Pass a tree of the same "
            f"structure, a prefix of it, or a function that returns one. {error}"
        ) from None
    return values


def check_gradients(grads: Tree, like: Tree) -> None:
    """Raises, naming each path, unless `grads` has the structure and shapes of `like`."""

    def describe(tree: Tree) -> dict[str, str]:
        return {
            jax.tree_util.keystr(path) or "the root": f"shape {np.shape(leaf)}"
            + (", complex" if jnp.issubdtype(jnp.result_type(leaf), jnp.complexfloating) else "")
            for path, leaf in jax.tree.leaves_with_path(unbox(tree))
        }

    if problems := differences(describe(grads), describe(like)):
        raise ValueError(
            "The gradients do not match the parameters. Differentiate with respect to the tree "
            f"that was passed to `init`, and pass params if it has integer arrays.{problems}"
        )


def differences(given: dict[str, str], expected: dict[str, str]) -> str:
    """A line for each path that the two describe differently."""
    return "".join(
        f"\n  {path}: expected {expected.get(path, 'nothing')}, got {given.get(path, 'nothing')}"
        for path in expected | given
        if given.get(path) != expected.get(path)
    )


def with_gradients(params: Tree, grads: Tree) -> Tree:
    """`params` without the leaves whose gradient is `None`, such as Equinox's functions."""
    params = trained(params)
    absent = {
        path
        for path, leaf in jax.tree.leaves_with_path(grads, is_leaf=lambda x: x is None)
        if leaf is None
    }
    return jax.tree.map_with_path(lambda path, x: None if path in absent else x, params)


def with_updates(params: Tree, grads: Tree) -> Tree:
    """The part of `params` that an optimizer moves, which includes lookahead's slow weights."""
    return params if isinstance(params, optax.LookaheadParams) else with_gradients(params, grads)
