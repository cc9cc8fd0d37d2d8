"""Random bits that depend on an element's place in its array, and on nothing else.

They are a few integer operations on an index, so the compiler fuses them into whatever reads them,
and each device computes those of its own shard.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike

# 2**32 over the golden ratio. Its multiples spread evenly over all words.
GOLDEN = np.uint32(0x9E3779B9)


class Block(struct.PyTreeNode):
    """Where a shard lies, for code under `shard_map`, which takes it for a whole array."""

    whole: tuple[int, ...] = struct.field(pytree_node=False)
    start: tuple[jax.Array, ...]


def places(shape: Sequence[int], sharding: jax.NamedSharding | None = None) -> jax.Array:
    """Each element's index in the flat array, modulo 2**32."""
    index = jnp.uint32(0)
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        index += lax.broadcasted_iota(jnp.uint32, shape, axis, out_sharding=sharding) * stride
    return index


def mix(words: ArrayLike) -> jax.Array:
    """A permutation of all 32-bit words, in which each bit of the result depends on every bit."""
    x = jnp.asarray(words, jnp.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)  # The constants are MurmurHash3's.
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def words(like: jax.Array, seed: jax.Array, block: Block | None = None) -> jax.Array:
    """A random word for each element of `like`. `seed` is a random word itself."""
    sharding = jax.typeof(like).sharding
    index = places(block.whole if block else like.shape, sharding if any(sharding.spec) else None)
    index = lax.dynamic_slice(index, block.start, like.shape) if block else index
    return mix(index * GOLDEN + seed)
