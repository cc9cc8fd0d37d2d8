"""Which sequences share a packed row, and where each lies in it.

The sequences are put in an order in which each may skip a beginning that the one before it has.
That order is split into *runs* that fit a packed row, and whose first sequence skips nothing. The
runs are then put into rows by first-fit decreasing. With rows of 10 columns:

    sequence   A  B  C  D
    length     6  5  7  3
    skip       0  3  0  0      B has its first 3 positions in common with A

    runs       A+B (8)   C (7)   D (3)
    rows       [C D]   [A B]           the fullest first

Without `prefix`, or if the sequences have nothing in common, each run is one sequence. Otherwise
two ways to split into runs are tried side by side, and the one with fewer columns is kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import prefix_tree
from optax_accum._batching.batch_arrays import take
from optax_accum._batching.sequences import Slots

# Splitting into runs and bin packing take one step for each item, and a step of bin packing looks
# at every bin. So a large batch is divided into chunks of this many items, which are worked on side
# by side. The time then grows only in proportion to the batch.
_CHUNK_SIZE = 512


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
        group_sizes: Sequence[int],
        is_apart: jax.Array,
    ) -> Self:
        """Decides which sequences share a packed row, and returns the layout of those rows.

        Args:
            lengths: `[sequences]`, each at most `columns`.
            prefixes: What they can share, or `None` without `prefix`.
            columns: The width of the batch.
            widths: The widths that a row may have, ascending.
            group_sizes: For each width, the number of such rows that run together.
            is_apart: Whether each run gets a row to itself.
        """
        numbers = jnp.arange(len(lengths), dtype=jnp.int32)
        zeros = 0 * lengths  # Unlike `jnp.zeros`, these vary by device as the lengths do.
        order, skips = prefixes or (numbers + zeros, zeros)
        lengths = lengths[order]

        def pack(run_starts: jax.Array) -> _Assignment:
            """Puts the runs into rows. `run_starts` has the first sequence of each one's run."""
            kept_skips = jnp.where(run_starts == numbers, 0, skips)
            run_sizes = zeros.at[run_starts].add(lengths - kept_skips)
            rows = jnp.where(is_apart, numbers, _first_fit(run_sizes, widths, group_sizes))
            used = zeros.at[rows].add(run_sizes)
            return _Assignment(kept_skips, run_sizes[run_starts], rows[run_starts], used)

        def runs_for(needs: jax.Array) -> jax.Array:
            return _split_into_runs(lengths, skips, needs, widths[-1])

        if prefixes:
            needs = prefix_tree.room_needed(lengths, skips, columns, widths[-1])
            runs = jax.vmap(runs_for)(needs)
            candidates = jax.vmap(pack)(jnp.where(skips.any(), runs, numbers))
            assignment = _cheapest(candidates, widths)
        else:
            assignment = pack(numbers)
        skips, run_sizes, rows, used = assignment

        # Number the rows from the fullest. An empty sequence gets a row past the last.
        fullest_first = jnp.argsort(-used)
        row_ranks = zeros.at[fullest_first].set(numbers)
        rows = jnp.where(lengths > 0, row_ranks[rows], len(lengths))
        # The largest run of a row comes last, where it is the best sample of that row.
        *_, stream_order = lax.sort((rows, run_sizes, numbers + zeros), num_keys=3)

        # One cumulative sum gives where each row begins in the stream, and where each member does.
        appended = jnp.stack([used[fullest_first], (lengths - skips)[stream_order]])
        row_starts, starts = appended.cumsum(1, jnp.int32) - appended
        row_lengths, member_lengths = appended
        stream = jnp.zeros(len(lengths) * columns, jnp.int32)
        members = _count_marks(stream, jnp.where(member_lengths > 0, starts, len(stream))) - 1
        layout = cls(
            used=row_lengths,
            sizes=zeros.at[rows].add(lengths, mode="drop"),
            row_starts=row_starts,
            members=jnp.maximum(members, 0),
            sequences=order[stream_order],
            starts=starts,
            skips=skips[stream_order],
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

        # The nodes are numbered along the whole stream, and a row's segments from 1.
        node = take(self.tree.numbers, index)
        nodes_before = self.tree.numbers[first] - 1
        segment = node - nodes_before
        parent = take(self.tree.parents, node) - nodes_before
        if one_node_a_position is not False:
            is_first = index == take(self.starts, member)
            previous = jnp.where(is_first, take(self.tree.anchors, member), index - 1)
            segment = jnp.where(one_node_a_position, columns + 1, segment)
            parent = jnp.where(one_node_a_position, previous - first + 1, parent)
        return Slots(
            sequence, position * is_real, segment * is_real, jnp.maximum(parent, 0) * is_real
        )

    def last_members(self) -> tuple[jax.Array, jax.Array]:
        """Returns `[rows]` twice: each row's last member, and the column at which that begins."""
        members = self.members[jnp.maximum(self.row_starts + self.used - 1, 0)]
        return members, jnp.where(self.used > 0, self.starts[members] - self.row_starts, 0)


class _Assignment(NamedTuple):
    """One way to put the sequences of a pool into rows. The sequences are in depth-first order.

    Attributes:
        skips: `[sequences]`, the positions that each skips. The first of a run skips none.
        run_sizes: `[sequences]`, the columns that its whole run takes.
        rows: `[sequences]`, the number of its packed row.
        used: `[rows]`, the columns of each packed row that are not padding.
    """

    skips: jax.Array
    run_sizes: jax.Array
    rows: jax.Array
    used: jax.Array


def _cheapest(candidates: _Assignment, widths: Sequence[int]) -> _Assignment:
    """Returns the one of the stacked `candidates` whose rows have the least total width.

    Each row counts with the narrowest of the ascending `widths` that holds it.
    """
    choices = jnp.array([0, *widths], jnp.int32)
    row_widths = choices[(candidates.used[..., None] > choices).sum(-1)]
    best = row_widths.sum(1).argmin()
    return _Assignment(*(x[best] for x in candidates))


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


def _split_into_runs(
    lengths: jax.Array, skips: jax.Array, needs: jax.Array, capacity: int
) -> jax.Array:
    """Splits the items, in their order, into runs that fit the `capacity`.

    The first item of each chunk of 512 starts a new run too.

    Args:
        lengths: `[items]`, the room that each takes as the first of a run.
        skips: `[items]`, the prefix that each shares with the one before it, and so saves in a run.
        needs: `[items]`, the room that must be left for an item to join the current run. It is more
            than the item takes if those that follow should stay with it.
        capacity: The room in one run.

    Returns:
        `[items]`, the index of the first item of each item's run.
    """

    def add_item(state: tuple[jax.Array, jax.Array], item: jax.Array) -> tuple[Any, jax.Array]:
        used, run_start = state
        index, length, skip, need = item
        starts_a_run = used + need > capacity
        run_start = jnp.where(starts_a_run, index, run_start)
        used = jnp.where(starts_a_run, length, used + length - skip)
        return (used, run_start), run_start

    count = len(lengths)
    chunk_size = min(count, _CHUNK_SIZE)
    items = jnp.stack([jnp.arange(count, dtype=jnp.int32), lengths, skips, needs])
    items = jnp.pad(items, ((0, 0), (0, -count % chunk_size)))
    items = items.reshape(4, -1, chunk_size).transpose(2, 0, 1)  # [chunk_size, 4, chunks]
    zeros = 0 * items[0, 0]
    overfull = zeros + capacity + 1  # So each chunk's first item starts a run.
    _, run_starts = lax.scan(add_item, (overfull, zeros), items)
    return run_starts.T.ravel()[:count]


def _first_fit(sizes: jax.Array, widths: Sequence[int], group_sizes: Sequence[int]) -> jax.Array:
    """Packs items into bins by first-fit decreasing: the largest first, each where it first fits.

    An item that fits nowhere opens a group of new bins, of the narrowest width that holds it.
    More than 512 items are divided into chunks, which are packed apart and then have their last
    bins merged.

    Args:
        sizes: `[items]`, the room that each takes.
        widths: The capacities that a bin may have, ascending.
        group_sizes: For each width, how many bins are opened at once. They are the rows of one
            microbatch, which has to be computed whole once it is begun.

    Returns:
        `[items]`, the number of each item's bin, which is less than the number of items.
    """
    count = len(sizes)
    chunks = -(-count // _CHUNK_SIZE)
    order = jnp.argsort(-sizes).astype(jnp.int32)
    # The chunks take the sorted items in turn, so each gets a like mix of sizes.
    chunked_sizes = jnp.pad(sizes[order], (0, -count % chunks)).reshape(-1, chunks).T
    bin_kinds = jnp.array([widths, [max(1, n // chunks) for n in group_sizes]], jnp.int32)
    bin_numbers = jnp.arange(chunked_sizes.shape[1], dtype=jnp.int32)

    def place_item(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
        capacity, used = state  # A bin that is not open yet has the capacity 0.
        fits = used + size <= capacity
        open_count = (capacity > 0).sum(dtype=jnp.int32)
        width, group_size = bin_kinds[:, (size > bin_kinds[0]).sum()]
        opens = ~fits.any() & (bin_numbers >= open_count) & (bin_numbers < open_count + group_size)
        chosen = jnp.where(fits.any(), fits.argmax().astype(jnp.int32), open_count)
        capacity = jnp.where(opens, width, capacity)
        return (capacity, used + size * (bin_numbers == chosen)), chosen

    def pack_chunk(chunk: jax.Array) -> jax.Array:
        _, chosen_bins = lax.scan(place_item, (0 * chunk, 0 * chunk), chunk)
        return chosen_bins

    bins_in_chunk = jax.vmap(pack_chunk)(chunked_sizes)
    bins = bins_in_chunk * chunks + jnp.arange(chunks, dtype=jnp.int32)[:, None]
    if chunks > 1:
        bins = _merge_last_bins(chunked_sizes, bins, widths[0])
    return (0 * order).at[order].set(bins.T.ravel()[:count])


def _merge_last_bins(sizes: jax.Array, bins: jax.Array, width: int) -> jax.Array:
    """Merges the last, partly filled bin of each chunk into as few bins of `width` as they need.

    `sizes` and `bins` are `[chunks, items]`, and so are the new bin numbers that are returned.
    """
    last_bins = jnp.where(sizes > 0, bins, -1).max(1, keepdims=True)
    moving_sizes = jnp.where(bins == last_bins, sizes, 0)
    moving_sizes = jnp.where(moving_sizes.sum(1, keepdims=True) <= width, moving_sizes, 0)
    # The items that move are laid end to end, and that line is split wherever a bin is full.
    item_ends = moving_sizes.ravel().cumsum(dtype=jnp.int32)

    def fill_one_bin(start: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        end = item_ends[jnp.searchsorted(item_ends, start + width, side="right") - 1]
        return end, end

    _, bin_ends = lax.scan(fill_one_bin, 0 * item_ends[0], length=len(bins))
    new_bins = jnp.searchsorted(bin_ends, item_ends)
    # In this order they need no more bins than they had, so those bins' numbers suffice.
    free_numbers = last_bins[jnp.argsort(moving_sizes.sum(1) == 0), 0]
    return jnp.where(moving_sizes > 0, free_numbers[new_bins].reshape(bins.shape), bins)
