"""Which sequences share a packed row, and where each lies in it. This is the one planner.

The sequences are put in an order in which each may skip a beginning that the one before it has.
That order is cut into *runs* that fit a packed row, and whose first sequence skips nothing. The
runs are then put into rows by first-fit decreasing. Without `prefix`, or if the sequences have
nothing in common, each run is one sequence. Otherwise two ways to cut are tried side by side.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import bins, prefix_tree
from optax_accum._batching.sequences import Slots
from optax_accum._batching.shards import take


class Prefixes(NamedTuple):
    """A depth-first `order` of a pool's sequences, and the positions that each in turn `skips`."""

    order: jax.Array
    skips: jax.Array


class Layout(NamedTuple):
    """The packed rows of one pool, from the fullest to the emptiest.

    There are as many rows as sequences, and the last are empty. A *member* is a sequence in its
    place in a row. Empty sequences are members of no row.

    Attributes:
        used: `[rows]`, the number of columns that are not padding.
        first: `[rows + 1]`, each row's first member, and last the end of the final row's members.
        sequences: `[members]`, the number of each member's sequence in the pool.
        offsets: `[members]`, the column of the row at which it begins to append.
        skips: `[members]`, how many of its positions earlier members have appended already.
        anchors: `[members]`, the column of the last of those, or -1. It is `None` without `prefix`.
        owners: `[sequences, positions]`, the sequence that appends each position of each sequence.
            It is `None` without `prefix`.
    """

    used: jax.Array
    first: jax.Array
    sequences: jax.Array
    offsets: jax.Array
    skips: jax.Array
    anchors: jax.Array | None = None
    owners: jax.Array | None = None

    @classmethod
    def from_lengths(
        cls,
        lengths: jax.Array,
        prefixes: Prefixes | None,
        columns: int,
        widths: Sequence[int],
        groups: Sequence[int],
        is_apart: jax.Array,
    ) -> Self:
        """Plans the rows.

        Args:
            lengths: `[sequences]`, each at most `columns`.
            prefixes: What they can share, or `None` without `prefix`.
            columns: The width of the batch.
            widths: The widths that a row may have, ascending.
            groups: For each width, the number of such rows that run together.
            is_apart: Whether each run gets a row to itself.
        """
        numbers = jnp.arange(len(lengths), dtype=jnp.int32)
        order, skips = prefixes or (numbers, 0 * lengths)
        lengths = lengths[order]

        def pack(is_start: jax.Array) -> tuple[jax.Array, ...]:
            """Returns each sequence's skip, the size of its run and its row, and each row's use."""
            kept_skips, runs = jnp.where(is_start, 0, skips), lax.cummax(numbers * is_start)
            run_sizes = (0 * lengths).at[runs].add(lengths - kept_skips)
            rows = jnp.where(is_apart, numbers, bins.first_fit(run_sizes, widths, groups))
            return kept_skips, run_sizes[runs], rows[runs], (0 * lengths).at[rows].add(run_sizes)

        if prefixes:
            needs = prefix_tree.room_needed(lengths, skips, columns, widths[-1])
            starts = jax.vmap(lambda x: bins.run_starts(lengths, skips, x, widths[-1]))(needs)
            options = jax.vmap(pack)(starts | ~skips.any())
            # The cost of an option is the total width of its rows.
            listed = jnp.array([0, *widths], jnp.int32)
            costs = listed[(options[-1][..., None] > listed).sum(-1)].sum(1)
            skips, run_sizes, rows, used = (x[costs.argmin()] for x in options)
        else:
            skips, run_sizes, rows, used = pack(jnp.ones_like(lengths, bool))

        fullest = jnp.argsort(-used)
        rows = jnp.where(lengths > 0, (0 * rows).at[fullest].set(numbers)[rows], len(lengths))
        # The largest run of a row comes last. There it is the best sample for `verify.py`.
        members = lax.sort((rows, run_sizes, numbers + 0 * rows), num_keys=3)[-1]
        rows, appended = rows[members], (lengths - skips)[members]
        first = jnp.pad((0 * rows).at[rows].add(1, mode="drop").cumsum(dtype=jnp.int32), (1, 0))
        before = appended.cumsum(dtype=jnp.int32) - appended
        offsets = before - before.at[first[rows]].get(mode="clip")
        layout = cls(used[fullest], first, order[members], offsets, skips[members])
        return layout._with_tree(columns) if prefixes else layout

    def slots(
        self, row: jax.Array, width: int, one_node_a_position: jax.Array | bool = False
    ) -> Slots:
        """Returns the `[width]` slots of one row. A `row` past the last gives an empty one.

        With `one_node_a_position`, the same tree is described by segments of length 1.
        """
        count, columns = len(self.used), jnp.arange(width, dtype=jnp.int32)
        first, end = (self.first[jnp.minimum(row + n, count)] for n in (0, 1))
        candidates = jnp.minimum(first + columns[:count], count - 1)
        is_member = first + columns[:count] < end

        def marks(places: jax.Array) -> jax.Array:
            """Whether each column is among the members' `places`."""
            return (0 * columns).at[jnp.where(is_member, places, width)].set(1, mode="drop")

        starts_member = marks(self.offsets[candidates])
        members_so_far = starts_member.cumsum(dtype=jnp.int32)
        member = jnp.clip(first + members_so_far - 1, 0, count - 1)
        is_real = (columns < self.used.at[row].get(mode="clip")) & (first < end)
        position = (columns - self.offsets[member] + self.skips[member]) * is_real
        if self.anchors is None:
            return Slots(self.sequences[member], position, members_so_far * is_real)

        # A node of the tree begins with each member, and after each position at which one branches.
        starts_node = starts_member | marks(self.anchors[candidates] + 1)
        starts_node = jnp.where(one_node_a_position, 1, starts_node)
        segment = starts_node.cumsum(dtype=jnp.int32)
        previous = jnp.where(starts_member == 1, self.anchors[member], columns - 1)
        end_of_parent = previous[lax.cummax(columns * starts_node)]
        parent = jnp.where(end_of_parent >= 0, segment[end_of_parent], 0)
        return Slots(self.sequences[member], position, segment * is_real, parent * is_real)

    def _with_tree(self, columns: int) -> Self:
        owning_members = prefix_tree.owners(self.skips, columns)
        members = jnp.arange(len(self.skips), dtype=jnp.int32)
        parent = take(owning_members, members, jnp.maximum(self.skips - 1, 0))
        anchors = self.offsets[parent] - self.skips[parent] + self.skips - 1
        owners = (0 * owning_members).at[self.sequences].set(self.sequences[owning_members])
        return self._replace(anchors=jnp.where(self.skips > 0, anchors, -1), owners=owners)
