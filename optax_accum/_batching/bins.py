"""The two greedy steps of packing: cutting a sequence of items into runs, and bin packing.

Both take one step for each item, and a step of bin packing looks at every bin. So a large batch is
divided into chunks that are worked on side by side, and the time grows only in proportion to it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_CHUNK = 512


def split_into_runs(
    lengths: jax.Array, skips: jax.Array, needs: jax.Array, capacity: int
) -> jax.Array:
    """Cuts the items, in their order, into runs that fit the `capacity`. A chunk starts a run too.

    Args:
        lengths: `[items]`, the room that each takes as the first of a run.
        skips: `[items]`, the prefix that each shares with the one before it, and so saves in a run.
        needs: `[items]`, the room that must be left for an item to join the current run. It is more
            than the item takes if those that follow should stay with it.
        capacity: The room in one run.

    Returns:
        `[items]`, the index of the first item of each item's run.
    """

    def add(state: tuple[jax.Array, jax.Array], item: jax.Array) -> tuple[Any, jax.Array]:
        (used, first), (number, length, skip, need) = state, item
        is_start = used + need > capacity
        first = jnp.where(is_start, number, first)
        return (jnp.where(is_start, length, used + length - skip), first), first

    count, chunk = len(lengths), min(len(lengths), _CHUNK)
    items = jnp.stack([jnp.arange(count, dtype=jnp.int32), lengths, skips, needs])
    items = jnp.pad(items, ((0, 0), (0, -count % chunk))).reshape(4, -1, chunk).transpose(2, 0, 1)
    zeros = 0 * items[0, 0]
    return lax.scan(add, (zeros + capacity + 1, zeros), items)[1].T.ravel()[:count]


def first_fit(sizes: jax.Array, widths: Sequence[int], groups: Sequence[int]) -> jax.Array:
    """Returns each item's bin, by first-fit decreasing. A bin's number is less than `len(sizes)`.

    An item that fits nowhere opens bins of the narrowest of the ascending `widths` that holds it.
    They are opened `groups` at a time, one number for each width, since a microbatch that is begun
    has to be computed whole.
    """
    count, chunks = len(sizes), -(-len(sizes) // _CHUNK)
    order = jnp.argsort(-sizes).astype(jnp.int32)
    chunked = jnp.pad(sizes[order], (0, -count % chunks)).reshape(-1, chunks).T
    kinds = jnp.array([widths, [max(1, n // chunks) for n in groups]], jnp.int32)
    places = jnp.arange(chunked.shape[1], dtype=jnp.int32)

    def put(state: Any, size: jax.Array) -> tuple[Any, jax.Array]:
        capacity, used = state
        fits = used + size <= capacity
        opened = (capacity > 0).sum(dtype=jnp.int32)
        width, group = kinds[:, (size > kinds[0]).sum()]
        opens = ~fits.any() & (places >= opened) & (places < opened + group)
        chosen = jnp.where(fits.any(), fits.argmax().astype(jnp.int32), opened)
        return (jnp.where(opens, width, capacity), used + size * (places == chosen)), chosen

    def pack(chunk: jax.Array) -> jax.Array:
        return lax.scan(put, (0 * chunk, 0 * chunk), chunk)[1]

    bins = jax.vmap(pack)(chunked) * chunks + jnp.arange(chunks, dtype=jnp.int32)[:, None]
    bins = _merge_last_bins(chunked, bins, widths[0]) if chunks > 1 else bins
    return (0 * order).at[order].set(bins.T.ravel()[:count])


def _merge_last_bins(sizes: jax.Array, bins: jax.Array, width: int) -> jax.Array:
    """Merges the last, partly filled bin of each chunk. Both arrays are `[chunks, items]`."""
    last = jnp.where(sizes > 0, bins, -1).max(1, keepdims=True)
    merged = jnp.where(bins == last, sizes, 0)
    merged = jnp.where(merged.sum(1, keepdims=True) <= width, merged, 0)
    ends = merged.ravel().cumsum(dtype=jnp.int32)

    def fill(start: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        end = ends[jnp.searchsorted(ends, start + width, side="right") - 1]
        return end, end

    # In this order they need no more bins than they had, so those bins' numbers suffice.
    number = jnp.searchsorted(lax.scan(fill, 0 * ends[0], length=len(bins))[1], ends)
    free = last[jnp.argsort(merged.sum(1) == 0), 0]
    return jnp.where(merged > 0, free[number].reshape(bins.shape), bins)
