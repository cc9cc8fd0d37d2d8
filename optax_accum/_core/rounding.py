"""Rounding float32 to bfloat16 up or down at random, so that the expected value is exact.

A bfloat16 is the upper half of a float32. The work is done on the bits, since a compiler may drop
a cast to bfloat16 and back.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optax_accum._core import boxes, hashing, trees
from optax_accum._core.trees import Tree

BFLOAT16 = jnp.dtype(jnp.bfloat16)
_LOWER, _UPPER = np.uint32(0xFFFF), np.uint32(0xFFFF0000)
_LARGEST = np.float32(jnp.finfo(BFLOAT16).max)


def is_bfloat16(leaf: object) -> bool:
    return getattr(leaf, "dtype", None) == BFLOAT16


def widened(tree: Tree) -> Tree:
    """With float32 in place of bfloat16."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_bfloat16(x) else x, tree)


def names(tree: Tree) -> list[str]:
    """A name for each leaf, which is the same with or without the boxes of NNX."""
    return [trees.path_name(path) for path, _ in jax.tree.leaves_with_path(boxes.unbox(tree))]


def seed_of(*numbers: ArrayLike) -> jax.Array:
    """One word that depends on all of these integers, and on their order."""
    word = jnp.uint32(0)
    for number in numbers:
        word = hashing.mix(word + hashing.GOLDEN + jnp.asarray(number).astype(jnp.uint32))
    return word


def seed_for_leaf(seed: jax.Array, name: str) -> jax.Array:
    return seed * np.uint32(zlib.crc32(name.encode()) | 1)


def rounded(tree: Tree, like: Tree, seed: jax.Array, blocks: Mapping[str, Any] = {}) -> Tree:
    """`tree`, rounded where `like` is bfloat16. `blocks` has the `hashing.Block` of any shard."""
    leaves = (
        _rounded(x, seed_for_leaf(seed, name), blocks.get(name)) if is_bfloat16(target) else x
        for name, x, target in zip(names(tree), *map(jax.tree.leaves, (tree, like)), strict=True)
    )
    return trees.with_leaves(tree, leaves)


@jax.jit  # So that leaves of one shape are traced once.
def _rounded(x: jax.Array, seed: jax.Array, block: hashing.Block | None) -> jax.Array:
    x = x.astype(jnp.float32)
    result = _cut(x, hashing.words(x, seed, block) >> 16)
    # Adding to its bits could make an infinity of a finite number, and anything of a NaN.
    beyond = jnp.where(jnp.isfinite(x), _cut(x, np.uint32(0)), x)
    return _in_place_of(x, jnp.where(abs(x) <= _LARGEST, result, beyond)).astype(BFLOAT16)


@jax.jit
def rounded_update(
    update: jax.Array, param: jax.Array, seed: jax.Array, block: hashing.Block | None
) -> jax.Array:
    """An update in bfloat16 whose sum with `param`, rounded to nearest, is right on average.

    Of two candidates, one leads to the bfloat16 below the exact sum, and one to that above. If a
    distance has too many bits for a bfloat16, it is rounded outwards. So the odds are taken from
    where the two really lead.
    """
    update, param = update.astype(jnp.float32), param.astype(jnp.float32)
    exact = param + update
    # Mirrored, so that only the upper candidate can overflow. It is then never chosen.
    sign = jnp.where(exact < 0, np.float32(-1), np.float32(1))
    param, size = param * sign, abs(exact)
    down, up = _cut(size, np.uint32(0)) - param, _cut(size, _LOWER) - param
    down, up = _cut(down, _LOWER * (down < 0)), _cut(up, _LOWER * (up > 0))
    low, high = (lax.reduce_precision(param + x, 8, 7) for x in (down, up))
    chance = (hashing.words(exact, seed, block) >> 8).astype(jnp.float32) * 2.0**-24
    chosen = jnp.where(chance * (high - low) < size - low, up, down) * sign
    return _in_place_of(update, jnp.where(jnp.isfinite(exact), chosen, update)).astype(BFLOAT16)


def _cut(x: jax.Array, added: Any) -> jax.Array:
    """Adds to the bits of `x`, and drops the lower half. With 0 that rounds towards zero."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return lax.bitcast_convert_type((bits + added) & _UPPER, jnp.float32)


@jax.custom_jvp
def _in_place_of(exact: jax.Array, result: jax.Array) -> jax.Array:
    """`result`, with the derivative of its expected value. That of the bits would be zero."""
    return result


_in_place_of.defjvps(lambda tangent, *_: tangent, None)
