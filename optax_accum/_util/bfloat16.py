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
from optax_accum._util.randomness import Block, Stream
from optax_accum._util.trees import Tree

BFLOAT16 = jnp.dtype(jnp.bfloat16)

_LOWER, _UPPER = np.uint32(0xFFFF), np.uint32(0xFFFF0000)

_LARGEST = np.float32(jnp.finfo(BFLOAT16).max)


def is_bfloat16(leaf: object) -> bool:
    return getattr(leaf, "dtype", None) == BFLOAT16


def widened(tree: Tree) -> Tree:
    """With float32 in place of bfloat16."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.float32) if is_bfloat16(x) else x, tree)


def leaf_names(tree: Tree) -> list[str]:
    """A name of its own for each leaf, which is the same with or without the boxes of NNX."""
    found, seen = [], collections.Counter[str]()
    for path, _ in jax.tree.leaves_with_path(boxes.unbox(tree)):
        seen[name := trees.path_name(path)] += 1  # A key may hold the separator.
        found.append(name if seen[name] == 1 else f"{name} (number {seen[name]})")
    return found


def combine_seeds(*numbers: ArrayLike) -> jax.Array:
    """One word that depends on all of these integers, and on their order."""
    word = jnp.uint32(0)
    for number in numbers:
        word = randomness.mix(word + randomness.GOLDEN + jnp.asarray(number).astype(jnp.uint32))
    return word


def random_streams(
    paths: list[str], seed: jax.Array, blocks: Mapping[str, Block] | None = None
) -> list[Stream]:
    """One for each leaf of these names. `blocks` says where those lie that are shards."""
    seed, factors = _hidden(seed, [np.uint32(zlib.crc32(name.encode()) | 1) for name in paths])
    return [Stream(seed, x, (blocks or {}).get(name)) for name, x in zip(paths, factors)]


def _hidden(seed: jax.Array, factors: list[Any]) -> tuple[jax.Array, list[Any]]:
    """The same numbers, which the compiler now has to pass to each kernel as arguments.

    As constants they would make the kernels of equal leaves differ, and each would be compiled.
    """

    def on_a_cpu() -> Tree:  # Its compiler drops a barrier too early, but keeps a conditional.
        others = [np.uint32(0)] * len(factors)
        return lax.cond(seed | 1 == 0, lambda: (~seed, others), lambda: (seed, factors))

    def elsewhere() -> Tree:
        return lax.optimization_barrier(seed), lax.optimization_barrier(factors)

    if not checks.is_traced(seed):
        return seed, factors
    return lax.platform_dependent(cpu=on_a_cpu, default=elsewhere)


def rounded(tree: Tree, like: Tree, bits: list[Stream]) -> Tree:
    """`tree`, rounded where `like` is bfloat16."""
    leaves = zip(*map(jax.tree.leaves, (tree, like)), bits, strict=True)
    results = (_rounded(x, stream) if is_bfloat16(target) else x for x, target, stream in leaves)
    return trees.unflatten_like(tree, results)


def rounded_updates(updates: Tree, params: Tree, bits: list[Stream]) -> Tree:
    """Updates that take each bfloat16 parameter to its rounded new value."""
    leaves = zip(*map(jax.tree.leaves, (updates, params)), bits, strict=True)
    results = (_rounded_update(x, p, stream) if is_bfloat16(p) else x for x, p, stream in leaves)
    return trees.unflatten_like(updates, results)


@jax.jit  # So that leaves of one shape are traced once.
def _rounded(x: jax.Array, stream: Stream) -> jax.Array:
    x = x.astype(jnp.float32)
    # Adding to its bits could make an infinity of a finite number. Cutting could, of a NaN.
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
    """Adds to the bits of `x`, and drops the lower half. With 0 that rounds towards zero."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return lax.bitcast_convert_type((bits + added) & _UPPER, jnp.float32)


@jax.custom_jvp
def _in_place_of(exact: jax.Array, result: jax.Array) -> jax.Array:
    """`result`, with the derivative of its expected value. That of the bits would be zero."""
    return result


_in_place_of.defjvps(lambda tangent, *_: tangent, None)
