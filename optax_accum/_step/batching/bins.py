"""Putting sequences into bins: first fit, longest first.

That takes a step for each sequence, and each step looks at every bin. So a large batch is dealt
into hands that are packed side by side, and the time grows only in proportion to the batch.
What the hands have left over then shares bins.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_HAND = 512


class Sharing(NamedTuple):
    """What is known of a piece of a sequence, or of each position of a packed row.

    Attributes:
        sequence: The sequence that it is cut from.
        columns: How many of that one's columns come before the piece.
        positions: How many of those are real.
        distance: How many segments earlier its prefix lies, or 0 if it has none.
        is_repeat: Whether it is a prefix that an earlier packed row has too.
    """

    sequence: jax.Array
    columns: jax.Array
    positions: jax.Array
    distance: jax.Array
    is_repeat: jax.Array


class Bins(NamedTuple):
    """The bins go from the fullest to the emptiest. There are as many as sequences.

    Attributes:
        used: How many positions each holds.
        first: Where each one's sequences begin in `members`, and last where the final one's end.
        members: The sequences, bin by bin.
        offsets: For each of those, its first column in its bin.
        pieces: If prefixes are shared, `members` numbers these, and not whole sequences.
    """

    used: jax.Array
    first: jax.Array
    members: jax.Array
    offsets: jax.Array
    pieces: Sharing | None = None


class Slots(NamedTuple):
    """For each position of a packed row: its sequence, that one's number, and its place there."""

    sequence: jax.Array
    segment: jax.Array
    position: jax.Array
    sharing: Sharing | None = None

    @property
    def is_original(self) -> jax.Array:
        """Whether it is the one slot that stands for a position of the batch."""
        return (self.segment > 0) & ~self.sharing.is_repeat if self.sharing else self.segment > 0


def first_fit(lengths: jax.Array, widths: Sequence[int], groups: Sequence[int]) -> jax.Array:
    """Each one's bin. One that fits nowhere opens bins of the narrowest width that holds it.

    They are opened `groups` at a time, one number for each width, since a microbatch that is begun
    has to be computed whole.
    """
    count, hands = len(lengths), -(-len(lengths) // _HAND)
    order = jnp.argsort(-lengths).astype(jnp.int32)
    dealt = jnp.pad(lengths[order], (0, -count % hands)).reshape(-1, hands).T
    sizes = jnp.array([widths, [max(1, n // hands) for n in groups]], jnp.int32)
    places = jnp.arange(dealt.shape[1], dtype=jnp.int32)

    def put(state: Any, length: jax.Array) -> tuple[Any, jax.Array]:
        width, used = state
        fits = used + length <= width
        opened = (width > 0).sum(dtype=jnp.int32)
        new, group = sizes[:, (length > sizes[0]).sum()]
        width = jnp.where(~fits.any() & (places >= opened) & (places < opened + group), new, width)
        chosen = jnp.where(fits.any(), fits.argmax().astype(jnp.int32), opened)
        return (width, used + length * (places == chosen)), chosen

    def pack(hand: jax.Array) -> jax.Array:
        return lax.scan(put, (0 * hand, 0 * hand), hand)[1]

    bins = jax.vmap(pack)(dealt) * hands + jnp.arange(hands, dtype=jnp.int32)[:, None]
    bins = _merge_last(dealt, bins, widths[0]) if hands > 1 else bins
    return bins.T.ravel()[jnp.argsort(order)]


def _merge_last(lengths: jax.Array, bins: jax.Array, width: int) -> jax.Array:
    """Pours the hands' last bins together, in order. Both arrays have a row for each hand."""
    last = jnp.where(lengths > 0, bins, -1).max(1, keepdims=True)
    poured = jnp.where(bins == last, lengths, 0)
    poured = jnp.where(poured.sum(1, keepdims=True) <= width, poured, 0)
    ends = poured.ravel().cumsum(dtype=jnp.int32)

    def fill(start: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        end = ends[jnp.searchsorted(ends, start + width, side="right") - 1]
        return end, end

    # In this order they need no more bins than they had, so those bins' numbers suffice.
    number = jnp.searchsorted(lax.scan(fill, 0 * ends[0], length=len(bins))[1], ends)
    free = last[jnp.argsort(poured.sum(1) == 0), 0]
    return jnp.where(poured > 0, free[number].reshape(bins.shape), bins)


def slots(bins: Bins, index: jax.Array, width: int) -> Slots:
    """Those of one bin. An `index` past the last bin gives an empty one."""
    count, columns = len(bins.used), jnp.arange(width, dtype=jnp.int32)
    first, end = (bins.first[jnp.minimum(index + n, count)] for n in (0, 1))
    members = first + columns[:count]
    starts = jnp.where(members < end, bins.offsets.at[members].get(mode="clip"), width)
    segment = jnp.zeros(width, jnp.int32).at[starts].set(1, mode="drop").cumsum(dtype=jnp.int32)
    real = (columns < bins.used.at[index].get(mode="clip")) & (first < end)
    member = jnp.clip(first + segment - 1, 0, count - 1)
    sequence, position = bins.members[member], (columns - bins.offsets[member]) * real
    sharing = jax.tree.map(lambda x: x[sequence], bins.pieces)
    return Slots(sharing.sequence if sharing else sequence, segment * real, position, sharing)


def table(lengths: jax.Array, bins: jax.Array, order: jax.Array) -> Bins:
    """From each sequence's bin, which is less than their number, and their `order` within bins.

    One of length 0 is left out.
    """
    count, sequences = len(lengths), order.astype(jnp.int32)
    lengths, bins = lengths[order], bins[order]
    used = jnp.zeros_like(lengths).at[bins].add(lengths)
    fullest = jnp.argsort(-used)
    bins = jnp.where(lengths > 0, jnp.argsort(fullest)[bins], count)
    order = jnp.argsort(bins)
    bins, lengths = bins[order], lengths[order]
    first = jnp.searchsorted(bins, jnp.arange(count + 1), method="sort").astype(jnp.int32)
    before = lengths.cumsum(dtype=jnp.int32) - lengths
    offsets = before - before.at[first[bins]].get(mode="clip")
    return Bins(used[fullest], first, sequences[order], offsets)
