"""Which sequences share a packed row, and where each lies in it. This is the one planner.

The sequences are put in an order in which each may skip a beginning that the one before it has.
That order is split into *runs* that fit a packed row, and whose first sequence skips nothing. The
runs are then put into rows by first-fit decreasing. Without `prefix`, or if the sequences have
nothing in common, each run is one sequence. Otherwise two ways to split are tried side by side.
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


class Nodes(NamedTuple):
    """The nodes of the prefix trees of a `Layout`, numbered from 1 along its stream.

    Attributes:
        numbers: `[stream]`, the node at each index.
        parents: `[2 * members + 1]`, each node's parent, or 0.
        anchors: `[members]`, the index of the last position that each skips, or -1.
        owners: `[sequences, positions]`, the sequence that appends each position of each sequence.
    """

    numbers: jax.Array
    parents: jax.Array
    anchors: jax.Array
    owners: jax.Array


class Layout(NamedTuple):
    """The packed rows of one pool, from the fullest to the emptiest.

    There are as many rows as sequences, and the last are empty. Laid end to end without padding,
    they form the *stream*. A *member* is a sequence in its place there. Empty ones come last.

    Attributes:
        used: `[rows]`, the number of columns that are not padding.
        sizes: `[rows]`, the number of real positions in the batch that each stands for.
        row_starts: `[rows]`, the index in the stream at which each begins.
        members: `[stream]`, the member that appends each index.
        sequences: `[members]`, the number of each member's sequence in the pool.
        starts: `[members]`, the index at which it begins to append.
        skips: `[members]`, how many of its positions earlier members have appended already.
        tree: What is shared, or `None` without `prefix`.
    """

    used: jax.Array
    sizes: jax.Array
    row_starts: jax.Array
    members: jax.Array
    sequences: jax.Array
    starts: jax.Array
    skips: jax.Array
    tree: Nodes | None = None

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
        numbers, zeros = jnp.arange(len(lengths), dtype=jnp.int32), 0 * lengths
        order, skips = prefixes or (numbers + zeros, zeros)
        lengths = lengths[order]

        def pack(runs: jax.Array) -> tuple[jax.Array, ...]:
            """From the first sequence of each one's run: its skip, its run's size and its row."""
            kept_skips = jnp.where(runs == numbers, 0, skips)
            run_sizes = zeros.at[runs].add(lengths - kept_skips)
            rows = jnp.where(is_apart, numbers, bins.first_fit(run_sizes, widths, groups))
            return kept_skips, run_sizes[runs], rows[runs], zeros.at[rows].add(run_sizes)

        if prefixes:
            needs = prefix_tree.room_needed(lengths, skips, columns, widths[-1])
            runs = jax.vmap(lambda x: bins.split_into_runs(lengths, skips, x, widths[-1]))(needs)
            options = jax.vmap(pack)(jnp.where(skips.any(), runs, numbers))
            # The cost of an option is the total width of its rows.
            listed = jnp.array([0, *widths], jnp.int32)
            costs = listed[(options[-1][..., None] > listed).sum(-1)].sum(1)
            skips, run_sizes, rows, used = (x[costs.argmin()] for x in options)
        else:
            skips, run_sizes, rows, used = pack(numbers)

        fullest = jnp.argsort(-used)
        rows = jnp.where(lengths > 0, zeros.at[fullest].set(numbers)[rows], len(lengths))
        # The largest run of a row comes last, where it is the best sample of that row.
        placed = lax.sort((rows, run_sizes, numbers + zeros), num_keys=3)[-1]
        appended = jnp.stack([used[fullest], (lengths - skips)[placed]])
        row_starts, starts = appended.cumsum(1, jnp.int32) - appended
        stream = jnp.zeros(len(lengths) * columns, jnp.int32)
        members = _count_marks(stream, jnp.where(appended[1] > 0, starts, len(stream))) - 1
        layout = cls(
            used=appended[0],
            sizes=zeros.at[rows].add(lengths, mode="drop"),
            row_starts=row_starts,
            members=jnp.maximum(members, 0),
            sequences=order[placed],
            starts=starts,
            skips=skips[placed],
        )
        return layout._replace(tree=_tree_of(layout, columns)) if prefixes else layout

    def slots(
        self, row: jax.Array, width: int, one_node_a_position: jax.Array | bool = False
    ) -> Slots:
        """Returns the `[width]` slots of one row. A `row` past the last gives an empty one.

        With `one_node_a_position`, the same tree is described by segments of length 1.
        """
        columns = jnp.arange(width, dtype=jnp.int32)
        is_real = columns < self.used.at[row].get(mode="fill", fill_value=0)
        first = jnp.minimum(self.row_starts.at[row].get(mode="clip"), len(self.members) - 1)
        index = jnp.where(is_real, first + columns, first)
        member = take(self.members, index)
        position = index - take(self.starts, member) + take(self.skips, member)
        sequence = take(self.sequences, member)
        if self.tree is None:
            return Slots(sequence, position * is_real, (member - self.members[first] + 1) * is_real)

        node, nodes_before = take(self.tree.numbers, index), self.tree.numbers[first] - 1
        segment, parent = node - nodes_before, take(self.tree.parents, node) - nodes_before
        if one_node_a_position is not False:
            is_first = index == take(self.starts, member)
            previous = jnp.where(is_first, take(self.tree.anchors, member), index - 1)
            segment = jnp.where(one_node_a_position, columns + 1, segment)
            parent = jnp.where(one_node_a_position, previous - first + 1, parent)
        return Slots(
            sequence, position * is_real, segment * is_real, jnp.maximum(parent, 0) * is_real
        )

    def last_members(self) -> tuple[jax.Array, jax.Array]:
        """Returns each row's last member, and the column at which that begins."""
        members = self.members[jnp.maximum(self.row_starts + self.used - 1, 0)]
        return members, jnp.where(self.used > 0, self.starts[members] - self.row_starts, 0)


def _tree_of(layout: Layout, columns: int) -> Nodes:
    """Returns the nodes of the prefix trees in `layout`, for a batch of so many `columns`."""
    starts, skips, sequences = layout.starts, layout.skips, layout.sequences
    owning_members = prefix_tree.owners(skips, columns)
    owners = (0 * owning_members).at[sequences].set(sequences[owning_members])
    members = jnp.arange(len(skips), dtype=jnp.int32)
    owner = take(owning_members, members, jnp.maximum(skips - 1, 0))
    anchors = jnp.where(skips > 0, starts[owner] - skips[owner] + skips - 1, -1)

    # A node begins with each member, and after each position at which one branches off.
    beyond = len(layout.members)
    node_starts = jnp.concatenate([starts, jnp.where(skips > 0, anchors + 1, beyond)])
    nodes = _count_marks(0 * layout.members, node_starts)
    parent = jnp.tile(jnp.where(skips > 0, nodes[anchors], 0), 2)
    children = nodes.at[node_starts].get(mode="fill", fill_value=0)
    parents = jnp.zeros(2 * len(skips) + 1, jnp.int32).at[children].max(parent)
    return Nodes(nodes, parents, anchors, owners)


def _count_marks(zeros: jax.Array, indices: jax.Array) -> jax.Array:
    """Returns for each index of `zeros` how many different `indices` are at most that."""
    return zeros.at[indices].set(1, mode="drop").cumsum(dtype=jnp.int32)
