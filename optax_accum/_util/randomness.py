"""Random keys, and cheap random bits that depend on an element's index and on a seed alone.

The bits are a few integer operations on an index. So the compiler fuses them into whatever reads
them, and each device computes those of its own shard.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike

# 2**32 over the golden ratio. Its multiples spread evenly over all words.
GOLDEN = np.uint32(0x9E3779B9)

# An array of up to this many entries is its own sketch.
_LARGEST_UNSKETCHED = 4096


class Block(struct.PyTreeNode):
    """The place of a part of an array, such as one layer of it or a shard under `shard_map`.

    Attributes:
        whole: The shape of the whole array.
        start: The index in it of the part's first element.
    """

    whole: tuple[int, ...] = struct.field(pytree_node=False)
    start: tuple[ArrayLike, ...]


class Stream(NamedTuple):
    """Chooses the random bits of one array on one occasion.

    Attributes:
        offset: A random uint32 for the occasion, such as one update.
        factor: An odd uint32 that comes from the array's name.
        block: Where the array lies if it is part of a larger one, whose bits it then gets.
    """

    offset: jax.Array
    factor: jax.Array
    block: Block | None


def flat_indices(
    shape: Sequence[int],
    factor: ArrayLike,
    sharding: jax.NamedSharding | None = None,
    block: Block | None = None,
) -> jax.Array:
    """Returns a uint32 array of `shape`: each element's row-major index times `factor`.

    With a `block`, the index is that in the whole array. The product wraps around at 2**32. The
    factor is applied to the strides, since a CPU would store an index that several arrays share.
    """
    index, start, whole = jnp.uint32(0), jnp.uint32(0), block.whole if block else shape
    for axis in range(len(shape)):
        stride = factor * jnp.uint32(math.prod(whole[axis + 1 :]) % 2**32)
        index += lax.broadcasted_iota(jnp.uint32, shape, axis, out_sharding=sharding) * stride
        if block:
            start += jnp.asarray(block.start[axis]).astype(jnp.uint32) * stride
    return index + start if block else index


def mix(words: ArrayLike) -> jax.Array:
    """Hashes each uint32. This is a permutation, in which each new bit depends on every old one."""
    x = _mix_upper(jnp.asarray(words, jnp.uint32))
    return x ^ (x >> 16)


def _mix_upper(x: jax.Array) -> jax.Array:
    """`mix` without its last step, which leaves the upper 16 bits of each word well mixed."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)  # The constants are MurmurHash3's.
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def random_words(shape: Sequence[int], seed: ArrayLike) -> jax.Array:
    """Returns a uint32 array of `shape` with pseudo-random entries, for a scalar `seed`."""
    return mix(flat_indices(shape, GOLDEN) + mix(seed))


def dither(like: jax.Array, stream: Stream) -> jax.Array:
    """Returns a uint32 array with the shape of `like`, each entry uniform from 0 to 2**16 - 1.

    Each step permutes the words, so with a random offset every element's bits are exactly uniform.
    """
    (offset, factor, block), sharding = stream, jax.typeof(like).sharding
    index = flat_indices(like.shape, factor, sharding if any(sharding.spec) else None, block)
    return _mix_upper(index + offset * factor) >> 16


def sketch(x: jax.Array, seed: ArrayLike) -> jax.Array:
    """Returns a small array that is linear in `x`, and has about the same norm.

    The entries are added up with random signs, along all axes but the longest.
    """
    if x.size <= _LARGEST_UNSKETCHED or x.ndim == 1:
        return x
    others = [axis for axis in range(x.ndim) if axis != np.argmax(x.shape)]
    return jnp.where(random_words(x.shape, seed) >> 31 == 1, x, -x).sum(others)


def fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """As `jax.random.fold_in`, but the order of two such calls matters for every generator."""
    if str(jax.random.key_impl(key)) == "unsafe_rbg":  # Its own is an exclusive or.
        key = jax.random.split(key)[0]
    return jax.random.fold_in(key, number)


def is_key(x: jax.Array) -> bool:
    """Whether `x` is an array of typed random keys."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
