"""The prefix that a prompt's answers share: where it ends, and how its pieces are binned.

These functions take the sequences of whole prompts, `answers` to each, on one device.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._core import trees
from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree
from optax_accum._step.batching import bins, sequences
from optax_accum._step.batching.bins import Bins, Sharing
from optax_accum._step.batching.sequences import Prefixes, Sequences


def given(prefix: Callable[[Tree], Any], batch: Tree, prompts: int) -> jax.Array:
    found = jnp.asarray(prefix(batch))
    if found.shape != (prompts,) or not jnp.issubdtype(found.dtype, jnp.integer):
        raise ValueError(
            f"`prefix` gave {found.dtype}{list(found.shape)} for {prompts} prompts. Return one "
            "integer for each prompt: how many of its first real tokens all its answers share."
        )
    return (found.clip(0, 2**30) if found.dtype.itemsize >= 4 else found).astype(jnp.int32)


def measure(own: Sequences, prefix: jax.Array, answers: int) -> Prefixes:
    """All but the last token of each prefix, which is no longer than the shortest answer.

    It is one shorter if the answers differ at that token, as labels that were shifted beforehand
    do. A token that is left to open each answer is then one that they all have.
    """
    counts = own.is_real.sum(1, dtype=jnp.int32)
    shortest = jnp.where(counts > 0, counts, 2**30).reshape(-1, answers).min(1)
    prefix = jnp.minimum(prefix, shortest)

    def of(prefix: jax.Array) -> Prefixes:
        positions = jnp.repeat(jnp.maximum(prefix - 1, 0), answers) * (counts > 0)
        return Prefixes((_column_of(own, positions) - own.starts) * (positions > 0), positions)

    first, unequal = of(prefix), counts < 0
    leader, place = leaders(own, answers), jnp.arange(len(counts), dtype=jnp.int32)
    last = own.starts + first.columns
    for x in filter(_is_content, jax.tree.leaves(own.leaves)):
        ours, theirs = (sequences.picked(x, i, last[i], counts > 0) for i in (place, leader))
        unequal |= (ours != theirs).any(range(1, ours.ndim))
    return of(prefix - unequal.reshape(-1, answers).any(1))


def precedes_gap(own: Sequences, prefix: jax.Array, answers: int) -> jax.Array:
    """Whether some answer is parted from its prefix by padding."""
    prefix = jnp.repeat(prefix, answers)
    last, following = (_column_of(own, prefix - n) for n in (1, 0))
    return ((prefix > 0) & (following > last + 1) & (following < own.columns)).any()


def leaders(own: Sequences, answers: int) -> jax.Array:
    """For each sequence, the one whose prefix is computed: its prompt's first that is not empty."""
    first = (own.lengths > 0).reshape(-1, answers).argmax(1).astype(jnp.int32)
    return jnp.repeat(first + answers * jnp.arange(len(first), dtype=jnp.int32), answers)


def differences(own: Sequences, answers: int) -> list[jax.Array]:
    """For each leaf, and last for the mask, whether some answers differ in their prefix."""
    place = jnp.arange(len(own.lengths))[:, None], jnp.arange(own.columns)[None]

    def differs(x: jax.Array, where: Any) -> jax.Array:
        leader, column, inside = _in_leader(own, answers, with_last=_is_content(x))
        x, inside = jax.random.key_data(x) if is_key(x) else x, inside & where
        return (
            sequences.picked(x, leader, column, inside) != sequences.picked(x, *place, inside)
        ).any()

    found = [differs(x, own.is_real) for x in jax.tree.leaves(own.leaves)]
    assert own.shared
    is_longer = own.shared.columns != own.shared.columns[leaders(own, answers)]
    return [*found, differs(own.is_real, True) | (is_longer & (own.lengths > 0)).any()]


def in_content(own: Sequences, differ: list[jax.Array]) -> list[jax.Array]:
    """Those of the `differences` that are in the mask or in tokens. Others may never be read."""
    return [x & _is_content(y) for x, y in zip(differ, [*jax.tree.leaves(own.leaves), own.is_real])]


def copied(own: Sequences, answers: int, x: jax.Array) -> jax.Array:
    """Values for each position, with those of each prefix given to all its answers."""
    leader, column, inside = _in_leader(own, answers, x.shape[1])
    return sequences.zeroed(x, ~inside) + sequences.picked(x, leader, column, inside)


def summed(own: Sequences, answers: int, x: jax.Array) -> jax.Array:
    """The transpose of `copied`, for cotangents."""
    leader, column, inside = _in_leader(own, answers, x.shape[1])
    return sequences.zeroed(x, ~inside).at[leader, column].add(sequences.zeroed(x, inside))


def first_fit(pool: Sequences, answers: int, widths: Sequence[int], groups: Sequence[int]) -> Bins:
    """A prompt's answers are put into parts that fit the widest row, and the parts into bins."""
    assert pool.shared
    shared, count = pool.shared.columns, len(pool.lengths)
    rest, prefixes = pool.lengths - shared, shared[leaders(pool, answers)]
    places = jnp.arange(count, dtype=jnp.int32)
    within = jax.vmap(_parts)(rest.reshape(-1, answers), widths[-1] - prefixes[::answers])
    parts = jnp.where(prefixes > 0, places - places % answers + within.ravel(), places)
    sizes = jnp.zeros_like(rest).at[parts].add(rest)
    chosen = bins.first_fit(sizes + prefixes * (sizes > 0), widths, groups)
    return _table(pool, answers, prefixes * (sizes > 0), parts, chosen)


def one_each(pool: Sequences, answers: int) -> Bins:
    """For a pool that shares nothing."""
    places = jnp.arange(len(pool.lengths), dtype=jnp.int32)
    return _table(pool, answers, 0 * pool.lengths, places, places)


def _parts(lengths: jax.Array, room: jax.Array) -> jax.Array:
    """First fit, longest first. The first part is never empty unless all are."""

    def put(used: jax.Array, length: jax.Array) -> tuple[jax.Array, jax.Array]:
        part = (used + length <= room).argmax().astype(jnp.int32)
        return used.at[part].add(length), part

    order = jnp.argsort(-lengths)
    return lax.scan(put, 0 * lengths, lengths[order])[1][jnp.argsort(order)]


def _table(
    pool: Sequences, answers: int, prefixes: jax.Array, parts: jax.Array, chosen: jax.Array
) -> Bins:
    """The pieces are each part's prefix, of the length in `prefixes`, and then the answers.

    `parts` has each answer's part, and `chosen` each part's bin.
    """
    assert pool.shared
    places = jnp.arange(len(parts), dtype=jnp.int32)
    lengths = jnp.concatenate([prefixes, pool.lengths - pool.shared.columns])
    part = jnp.concatenate([places, parts])
    order = jnp.argsort(part)  # It is stable, so a prefix comes just before its answers.
    segment = (lengths[order] > 0).cumsum(dtype=jnp.int32)[jnp.argsort(order)]
    distance = (segment[len(parts) :] - segment[parts]) * (prefixes[parts] > 0)
    zero = 0 * places
    of_prefixes = Sharing(leaders(pool, answers), zero, zero, zero, places % answers > 0)
    of_answers = Sharing(places, *pool.shared, distance, places < 0)
    pieces = jax.tree.map(lambda *x: jnp.concatenate(x), of_prefixes, of_answers)
    return bins.table(lengths, chosen[part], order)._replace(pieces=pieces)


def _is_content(x: jax.Array) -> bool:
    return x.shape[1] > 1 and not is_key(x) and not trees.is_inexact(x)


def _column_of(own: Sequences, position: jax.Array) -> jax.Array:
    """Where each sequence has that real token, or the width if it has fewer."""
    return (own.is_real.cumsum(1, dtype=jnp.int32) <= position[:, None]).sum(1, dtype=jnp.int32)


def _in_leader(
    own: Sequences, answers: int, columns: int | None = None, with_last: bool = False
) -> tuple[Any, ...]:
    """For each position: the leader, the same column there, and whether it is in the prefix."""
    assert own.shared
    leader, shared = leaders(own, answers), own.shared.columns
    place = jnp.arange(columns or own.columns, dtype=jnp.int32) - own.starts[:, None]
    inside = (place >= 0) & (place < (shared + (with_last & (shared > 0)))[:, None])
    return leader[:, None], (own.starts[leader][:, None] + place) * inside, inside
