"""Which columns of each row matter, by what `lengths` says, and the signs that it is wrong."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_accum._core import trees
from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree
from optax_accum._step.batching.buckets import Buckets, Shape, lead_and_columns
from optax_accum._step.batching.plan import count_rows


class Spans(NamedTuple):
    """For each sequence, its first column that matters, or `None` for 0, and how many follow.

    `mask` is what `lengths` gave, if it gave one. It may have gaps inside a span.
    """

    starts: jax.Array | None
    lengths: jax.Array
    mask: jax.Array | None = None

    def of_rows(self) -> "Spans":
        """For each row, the span that holds all of its answers."""
        (starts, lengths, _), answers = self, tuple(range(1, self.lengths.ndim))
        if starts is None:
            return Spans(None, lengths.max(answers))
        ends = jnp.where(lengths > 0, starts + lengths, 0).max(answers)
        starts = jnp.minimum(jnp.where(lengths > 0, starts, 2**30).min(answers), ends)
        return Spans(starts, ends - starts)


def measure(buckets: Buckets, rows: Tree) -> Spans:
    found = jnp.asarray(buckets.lengths(rows))
    lead, columns = ((count_rows(rows),), None) if buckets.trim else lead_and_columns(buckets, rows)
    if found.dtype == bool and found.shape == (*lead, columns):
        starts = found.argmax(-1).astype(jnp.int32)
        ends = (found * jnp.arange(1, found.shape[-1] + 1, dtype=jnp.int32)).max(-1)
        return Spans(starts, ends - starts, found)
    if found.dtype == bool or found.shape not in (lead[:1], lead):
        mask = f", or a boolean mask of the shape {(*lead, columns)}, as in batch != 0"
        other = ". A mask cannot be combined with `trim`" if buckets.trim else mask
        if not buckets.trim and found.ndim > len(lead) + (found.dtype == bool):
            other += f". If the positions are not axis {buckets.axis}, name theirs with `axis`"
        raise ValueError(
            f"`lengths` gave {found.dtype}{list(found.shape)} for {lead[0]} rows. Return one count "
            f"for each row, as in (batch != 0).sum(1){other}."
        )
    if trees.is_half(found):
        raise ValueError(f"`lengths` gave {found.dtype}, which rounds. Sum the mask as integers.")
    # A NaN is taken for the longest row, which is not trimmed.
    found = jnp.ceil(jnp.nan_to_num(jax.lax.stop_gradient(found), nan=2**30))
    found = (found.clip(0, 2**30) if found.dtype.itemsize >= 4 else found).astype(jnp.int32)
    return Spans(None, jnp.broadcast_to(jnp.expand_dims(found, range(found.ndim, len(lead))), lead))


def leaves_out_content(buckets: Buckets, batch: Tree) -> jax.Array:
    """Whether `lengths` is a count of tokens, of which some lie past it, as after left padding."""
    (starts, lengths, _), axis = measure(buckets, batch), buckets.axis
    if starts is not None:
        return jnp.array(False)
    past = jnp.arange(lead_and_columns(buckets, batch)[1]) >= lengths[..., None]

    def after(change: Callable[[jax.Array], jax.Array]) -> jax.Array:
        def changed(x: jax.Array) -> jax.Array:
            return change(x) if x.shape[: axis + 1] == past.shape and not is_key(x) else x

        return measure(buckets, jax.tree.map(changed, batch)).lengths

    def filled(column: int | None, x: jax.Array) -> jax.Array:
        fill = jnp.zeros_like(x) if column is None else jax.lax.index_in_dim(x, column, axis)
        return jnp.where(jnp.expand_dims(past, range(axis + 1, x.ndim)), fill, x)

    is_count = after(lambda x: jnp.roll(x, 1, axis)) == lengths
    # Padding is a row's first column, its last, or zeros. More of it lowers no right count.
    lowered = [after(functools.partial(filled, column)) < lengths for column in (0, -1, None)]
    return (is_count & jnp.stack(lowered).any(0)).any()


def safe_lengths(buckets: Buckets, batch: Tree, shapes: list[Shape]) -> jax.Array:
    """The rows' lengths, raised past each width whose trim `lengths` itself shows to cut them."""

    def longest(rows: Tree) -> jax.Array:
        return measure(buckets, rows).of_rows().lengths

    def changes(shape: Shape) -> jax.Array:
        return longest(shape.trim(batch)) != given

    def drops_content(shape: Shape) -> jax.Array:
        rest = _dropped(shape.trim, batch)
        blank = jax.tree.map(lambda x, whole: x if x is whole else jnp.zeros_like(x), rest, batch)
        return longest(rest) > longest(blank)

    lengths = given = longest(batch)
    for shape, cuts in itertools.product(shapes[:-1], (changes, drops_content)):
        # A `lengths` that takes the full width only has nothing to tell here.
        with contextlib.suppress(TypeError, ValueError, IndexError):
            lengths = jnp.where(cuts(shape), jnp.maximum(lengths, shape.width + 1), lengths)
    return lengths


def _dropped(trim: Callable[[Tree], Tree], batch: Tree) -> Tree:
    """The end of each array that `trim` cuts off. An array that is not cut so stays whole."""

    def axes(x: jax.Array, part: Tree) -> list[int]:
        return [axis for axis in range(1, x.ndim) if x.shape[axis] != part.shape[axis]]

    def positions(x: jax.Array, part: Tree) -> np.ndarray:
        shape, axis = (1, *x.shape[1:]), [*axes(x, part), 0][0]
        return np.broadcast_to(np.indices(shape, np.int32, sparse=True)[axis], shape)

    def rest(x: jax.Array, kept: np.ndarray) -> jax.Array:
        if len(axes(x, kept)) == 1:
            (axis,) = axes(x, kept)
            if kept.max() == kept.shape[axis] - 1:
                return jax.lax.slice_in_dim(x, kept.shape[axis], None, axis=axis)
            if kept.min() == x.shape[axis] - kept.shape[axis]:
                return jax.lax.slice_in_dim(x, 0, int(kept.min()), axis=axis)
        return x

    parts = jax.eval_shape(trim, batch)
    with jax.ensure_compile_time_eval():
        kept = jax.tree.map(np.asarray, trim(jax.tree.map(positions, batch, parts)))
    return jax.tree.map(rest, batch, kept)
