"""Finding which sequences begin alike, in the order of a depth-first walk of their prefix tree.

In that order, each sequence has the most in common with the one just before it. So it can skip
that beginning, and append only the rest:

    sequence      common   skip   appends
    5 6 7 3       0        0      5 6 7 3
    5 6 7 1 2     3        2          7 1 2
    5 6 4         2        1        6 4

The last common position is appended again, because it predicts a token that differs by branch.

All functions here take the sequences of one pool. Time and memory are in proportion to the size of
the padded batch, times the logarithm of the number of sequences.
"""

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching.batch_arrays import take
from optax_accum._devices.array_types import match_type
from optax_accum._util import randomness

# If a subtree is this many times as large as its prefix, it is packed apart from its siblings.
_NOT_WORTH_SHARING = 16


def depth_first_order(fingerprints: jax.Array) -> jax.Array:
    """Returns an order of the rows of `[sequences, positions]` in which each subtree is adjacent.

    A lexicographic sort would take one operand for each position, and compile slowly. This is a
    quicksort instead. In each round, every group of rows is compared with its first, the pivot.
    Rows that leave the pivot at the same position and with the same token form the next groups.
    The pivots are random, so the expected number of rounds is logarithmic.
    """
    count, width = fingerprints.shape
    numbers = jnp.arange(count, dtype=jnp.int32)
    shuffle = randomness.random_words((count,), jnp.uint32(0))

    def refine(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        order, group_start, _ = state
        rows = take(fingerprints, order)
        common = _leading_true(rows == take(rows, group_start))
        token = take(rows, numbers, jnp.minimum(common, width - 1))
        # Within a group, the random last key decides which row is the next pivot.
        *keys, _, order = lax.sort((group_start, -common, token, shuffle[order], order), num_keys=4)
        is_first = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(0)
        has_split = (common < width).any()
        return order, lax.cummax(numbers * is_first), has_split

    # Inside `shard_map`, the start of a loop has to be each device's own already.
    start = jax.tree.map(
        lambda x: match_type(x, fingerprints[0, 0].astype(x.dtype)),
        (numbers, 0 * numbers, jnp.array(True)),
    )
    order, _, _ = lax.while_loop(lambda state: state[2], refine, start)
    return order


def common_lengths(
    contents: list[jax.Array], lengths: jax.Array, order: jax.Array, width: int
) -> jax.Array:
    """Returns how many leading positions each sequence in `order` shares with the one before it.

    This compares the `contents` themselves, so two equal hashes can cost speed but nothing else.
    """
    previous = jnp.roll(order, 1)
    shorter = jnp.minimum(lengths[order], lengths[previous]).at[0].set(0)
    is_equal = jnp.arange(width, dtype=jnp.int32) < shorter[:, None]
    for words in contents:
        is_equal &= (take(words, order) == take(words, previous)).all(2)
    return _leading_true(is_equal)


def owners(skips: jax.Array, width: int) -> jax.Array:
    """Returns `[sequences, positions]`: the index of the sequence that appends each position.

    That is the sequence itself, or the nearest before it that does not skip the position.
    """
    numbers = jnp.arange(len(skips), dtype=jnp.int32)[:, None]
    return lax.cummax(numbers * (skips[:, None] <= jnp.arange(width, dtype=jnp.int32)), 0)


def room_needed(lengths: jax.Array, skips: jax.Array, width: int, capacity: int) -> jax.Array:
    """Returns `[2, sequences]`: the room that each needs to join the run before it, in two ways.

    The first way keeps each subtree whole if it fits a packed row. It asks for `capacity + 1`,
    which forces a new run, where a sequence shares nothing, or little within a tree that has to be
    split anyway. Such runs pack well if they are small.

    The second way fills each row before it starts the next, which is better for large subtrees. It
    keeps only pairs together, since a loss such as DPO then needs one pass.

    Args:
        lengths: `[sequences]`, in depth-first order.
        skips: `[sequences]`, how many leading positions each shares with the one before it.
        width: The most positions that a sequence can have.
        capacity: The width of a packed row.
    """
    count = len(lengths)
    numbers = jnp.arange(count, dtype=jnp.int32)
    appended_before = jnp.pad((lengths - skips).cumsum(dtype=jnp.int32), (1, 0))
    # `ends[i, p]` is the first sequence after `i` that does not share position `p` with it.
    leaves_at = jnp.where(
        skips[:, None] <= jnp.arange(width, dtype=jnp.int32), numbers[:, None], count
    )
    ends = jnp.pad(
        lax.cummin(leaves_at, 0, reverse=True)[1:], ((0, 1), (0, 0)), constant_values=count
    )
    subtree_end = take(ends, numbers, skips)
    subtree_size = appended_before[subtree_end] - appended_before[:-1]

    # A family is all the sequences that share the prefix which this one skips.
    last_shared = jnp.maximum(skips - 1, 0)
    first_sibling = take(owners(skips, width), numbers, last_shared)
    family_size = appended_before[take(ends, numbers, last_shared)] - appended_before[first_sibling]
    family_fits = family_size + skips[first_sibling] <= capacity
    starts_run = (skips == 0) | (~family_fits & (skips * _NOT_WORTH_SHARING <= subtree_size))
    keeping_subtrees = jnp.where(starts_run, capacity + 1, subtree_size)
    keeping_pairs = jnp.where(subtree_end - numbers <= 2, subtree_size, lengths - skips)
    return jnp.stack([keeping_subtrees, keeping_pairs])


def _leading_true(flags: jax.Array) -> jax.Array:
    """Returns the number of true entries before the first false one, in each row."""
    width = flags.shape[1]
    return jnp.where(flags, width, jnp.arange(width, dtype=jnp.int32)).min(1)
