"""Deriving random keys."""

import jax
from jax.typing import ArrayLike


def fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """As `jax.random.fold_in`, but the order of two such calls matters for every generator."""
    if str(jax.random.key_impl(key)) == "unsafe_rbg":  # Its own is an exclusive or.
        key = jax.random.split(key)[0]
    return jax.random.fold_in(key, number)


def is_key(x: jax.Array) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
