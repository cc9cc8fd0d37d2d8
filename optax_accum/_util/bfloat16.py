"""Rounding float32 to bfloat16 up or down at random, so that the expected value is exact.

A bfloat16 is the upper half of a float32. The work is done on the bits, since a compiler may drop
a cast to bfloat16 and back.
"""

import collections
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optax_accum._util import boxes, checks, randomness, trees
from optax_accum._util.barriers import materialize
from optax_accum._util.randomness import Block, Stream
from optax_accum._util.trees import Tree

BFLOAT16 = jnp.dtype(jnp.bfloat16)

_LOWER, _UPPER = np.uint32(0xFFFF), np.uint32(0xFFFF0000)

_LARGEST = np.float32(jnp.finfo(BFLOAT16).max)


def is_bfloat16(leaf: object) -> bool:
    """Whether `leaf` is an array of bfloat16."""
    return getattr(leaf, "dtype", None) == BFLOAT16


def widened(tree: Tree) -> Tree:
    """Returns `tree` with its bfloat16 leaves cast to float32. Float16 is left as it is."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_bfloat16(x) else x, tree)


def leaf_names(tree: Tree) -> list[str]:
    """Returns a distinct name for each leaf, from its path without the boxes of NNX."""
    names, seen = [], collections.Counter[str]()
    for path, _ in jax.tree.leaves_with_path(boxes.unbox(tree)):
        seen[name := trees.path_name(path)] += 1  # A key may hold the separator.
        names.append(name if seen[name] == 1 else f"{name} (number {seen[name]})")
    return names


def combine_seeds(*numbers: ArrayLike) -> jax.Array:
    """Hashes integer scalars into one uint32, which depends on their order too."""
    word = jnp.uint32(0)
    for number in numbers:
        word = randomness.mix(word + randomness.GOLDEN + jnp.asarray(number).astype(jnp.uint32))
    return word


def random_streams(
    names: list[str], seed: jax.Array, blocks: Mapping[str, Block] | None = None
) -> list[Stream]:
    """Returns a `Stream` of random bits for each of these leaf names.

    `seed` is a uint32 for the occasion. `blocks` gives, by name, the place of each leaf that is a
    shard.
    """
    factors: list[Any] = [np.uint32(zlib.crc32(name.encode()) | 1) for name in names]
    if checks.is_traced(seed):
        # As constants, the factors would make the kernels of equal leaves differ, and each would be
        # compiled. Two barriers, since one would make the factors vary by device as the seed may.
        counter = (seed >> 1).astype(jnp.int32)
        seed, factors = materialize(seed, counter), materialize(factors, counter)
    return [Stream(seed, x, (blocks or {}).get(name)) for name, x in zip(names, factors)]


def rounded(tree: Tree, like: Tree, bits: list[Stream]) -> Tree:
    """Rounds each leaf of `tree` stochastically to bfloat16, if that leaf of `like` is bfloat16.

    `bits` has a `Stream` for each leaf.
    """
    leaves = zip(*map(jax.tree.leaves, (tree, like)), bits, strict=True)
    results = (_rounded(x, stream) if is_bfloat16(target) else x for x, target, stream in leaves)
    return trees.unflatten_like(tree, results)


def rounded_updates(updates: Tree, params: Tree, bits: list[Stream]) -> Tree:
    """Returns updates that take each bfloat16 parameter to a stochastically rounded value.

    That is the rounding of `param + update`. Other updates are unchanged. `bits` has a `Stream` for
    each leaf.
    """
    leaves = zip(*map(jax.tree.leaves, (updates, params)), bits, strict=True)
    results = (_rounded_update(x, p, stream) if is_bfloat16(p) else x for x, p, stream in leaves)
    return trees.unflatten_like(updates, results)


@jax.jit  # So that leaves of one shape are traced once.
def _rounded(x: jax.Array, stream: Stream) -> jax.Array:
    """Rounds `x` up or down to bfloat16, with odds that make the expected value equal `x`."""
    x = x.astype(jnp.float32)
    # Adding to the bits could turn a finite number into an infinity, and truncating could a NaN.
    added = jnp.where(abs(x) <= _LARGEST, randomness.dither(x, stream), np.uint32(0))
    return _in_place_of(x, jnp.where(jnp.isnan(x), x, _truncate(x, added))).astype(BFLOAT16)


@jax.jit
def _rounded_update(update: jax.Array, param: jax.Array, stream: Stream) -> jax.Array:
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
    down, up = _truncate(size, np.uint32(0)) - param, _truncate(size, _LOWER) - param
    down = _truncate(down, _LOWER * (down < 0).astype(jnp.uint32))
    up = _truncate(up, _LOWER * (up > 0).astype(jnp.uint32))
    low, high = (lax.reduce_precision(param + x, 8, 7) for x in (down, up))
    chance = randomness.dither(exact, stream).astype(jnp.float32) * 2.0**-16
    chosen = jnp.where(chance * (high - low) < size - low, up, down) * sign
    return _in_place_of(update, jnp.where(jnp.isfinite(exact), chosen, update)).astype(BFLOAT16)


def _truncate(x: jax.Array, added: Any) -> jax.Array:
    """Adds `added` to the bits of a float32 array, and clears their lower half.

    The result is a float32 that a bfloat16 can hold. Adding 0 rounds towards zero, and adding
    0xFFFF rounds away from it.
    """
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return lax.bitcast_convert_type((bits + added) & _UPPER, jnp.float32)


@jax.custom_jvp
def _in_place_of(exact: jax.Array, result: jax.Array) -> jax.Array:
    """Returns `result`, a rounding of `exact`, but with the derivative of `exact`."""
    return result


_in_place_of.defjvps(lambda tangent, *_: tangent, None)
