"""Which keys a query sees in a packed row, described by a few integers for each position.

Each position has at most one *parent*: the position before it in its own sequence. So a packed row
is a forest, and a query sees itself and its ancestors. Here a prompt has two answers, and is
followed by an unrelated sequence:

    column         0  1  2  3  4  5  6
    segment_ids    1  1  2  2  3  4  4
    prefix_ids     0  0  1  1  1  0  0
    parent         -  0  1  2  1  -  5
    depth          0  1  2  3  2  0  1
    root           0  0  0  0  0  5  5
    last           4  4  3  3  4  6  6

The columns are in depth-first order. A key is therefore seen by the queries of its tree from its
own column up to `last`, its last descendant. Padding, segment 0, is one more sequence.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax


class Ancestry(NamedTuple):
    """The place of some positions in the forest of their packed row. All arrays have one shape.

    Attributes:
        column: The column of each position.
        depth: The number of its ancestors, which is its index in its own sequence.
        root: The column of the first position of that sequence.
        last: The column of its last descendant, or its own if it has none.
    """

    column: jax.Array
    depth: jax.Array
    root: jax.Array
    last: jax.Array

    @classmethod
    def from_segments(cls, segment_ids: jax.Array, prefix_ids: jax.Array | None) -> Self:
        """Describes every position of one packed row. The arguments are `[positions]`."""
        # Derived from `segment_ids`, so that inside `shard_map` it varies over the same axes.
        column = jnp.arange(len(segment_ids), dtype=jnp.int32) + jnp.zeros_like(segment_ids, "i4")
        parent = _parents(segment_ids, prefix_ids, column)

        def double(_: int, reached: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            """Pointer jumping: each position looks twice as far up its tree as it did before."""
            ancestor, distance, last = reached
            return ancestor[ancestor], distance + distance[ancestor], last.at[ancestor].max(last)

        start = parent, (parent != column).astype(jnp.int32), column
        root, depth, last = lax.fori_loop(0, len(column).bit_length(), double, start)
        return cls(column, depth, root, last)

    def take(self, columns: jax.Array) -> Self:
        """Selects positions of a whole row. A column past its end gives a key that nothing sees."""
        return jax.tree.map(lambda x: x.at[columns].get(mode="fill", fill_value=-1), self)


def visibility(queries: Ancestry, keys: Ancestry, window: int | None) -> jax.Array:
    """Returns the mask `[..., queries, keys]` for positions `[..., queries]` and `[..., keys]`.

    A query sees itself and its ancestors. With a `window`, it sees that many of them at most.
    """
    query = jax.tree.map(lambda x: x[..., :, None], queries)
    key = jax.tree.map(lambda x: x[..., None, :], keys)
    is_ancestor = (query.root == key.root) & (key.column <= query.column)
    is_ancestor &= query.column <= key.last
    return is_ancestor if window is None else is_ancestor & (query.depth - key.depth < window)


def earlier_keys(row: Ancestry, is_real: jax.Array, block_size: int, count: int) -> jax.Array:
    """Returns `[blocks, count]`: candidates for the columns before each block that it sees.

    Such a key is an ancestor of the block's first position too. In depth-first order, the ancestor
    at a given depth is the latest column with that depth. So each depth has a slot, and a running
    maximum over the blocks fills it. Depths of `count` or more wrap around, which keeps the nearest
    ancestors for a sliding window. An unused slot holds the width of the row. A slot may also hold
    a column of another branch, which `visibility` masks later.

    Args:
        row: All positions of one packed row, whose width is a multiple of `block_size`.
        is_real: `[positions]`, false for padding.
        block_size: The number of queries in a block.
        count: The number of slots.
    """
    width = len(row.column)
    # Padding in the middle of a sequence must not take the slots of that sequence.
    real_so_far = is_real.cumsum(dtype=jnp.int32)
    is_gap = ~is_real & (real_so_far > 0) & (real_so_far < real_so_far[-1])
    next_block = row.column // block_size + 1
    slots = jnp.full((width // block_size, count), -1, jnp.int32)
    slots = slots.at[next_block, row.depth % count].max(
        jnp.where(is_gap, -1, row.column), mode="drop"
    )
    latest = lax.cummax(slots, axis=0)
    return jnp.where(latest < 0, width, latest)


def _parents(segment_ids: jax.Array, prefix_ids: jax.Array | None, column: jax.Array) -> jax.Array:
    """Returns the column of each position's parent. A root is its own parent."""
    sorted_ids, sorted_columns = lax.sort((segment_ids, column), num_keys=1)
    starts_segment = (sorted_ids != jnp.roll(sorted_ids, 1)).at[0].set(True)
    previous = jnp.where(starts_segment, sorted_columns, jnp.roll(sorted_columns, 1))
    parent = column.at[sorted_columns].set(previous)
    if prefix_ids is None:
        return parent
    # The first position of a segment follows the last position of the segment that it continues.
    prefix_ids = prefix_ids.astype(segment_ids.dtype)
    index = jnp.searchsorted(sorted_ids, prefix_ids, side="right") - 1
    prefix_end = sorted_columns[index]
    has_prefix = (segment_ids != 0) & (prefix_ids != 0) & (sorted_ids[index] == prefix_ids)
    return jnp.where((parent == column) & has_prefix & (prefix_end < column), prefix_end, parent)
