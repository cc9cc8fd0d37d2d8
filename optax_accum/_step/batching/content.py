"""Whether a batch holds more than padding where its rows' lengths would cut it."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_accum._core import trees
from optax_accum._core.keys import is_key
from optax_accum._core.trees import Tree
from optax_accum._step.batching.buckets import Buckets, Shape, lead_and_columns
from optax_accum._step.batching.spans import Spans


def outside(buckets: Buckets, batch: Tree, spans: Spans) -> dict[str, jax.Array]:
    """For each array that can tell, which sequences have content outside their spans.

    Integers and booleans may hold one padding value on each side, repeat their last value, or go on
    as position numbers do. Floats often hold anything there. So they are read only in a batch
    without tokens, and only if they are evidently padded with zeros. A sequence of length 0 is left
    out on purpose.
    """
    before, after = _sides(buckets, batch, spans)
    found = {}
    for name, x in _telling(_with_positions(batch, after.shape)).items():
        x = x.reshape(*after.shape, -1) if x.ndim > after.ndim else x[..., None]
        if trees.is_inexact(x):
            real, is_short = (abs(x) > 0).any(-1), (before | after).any(-1)
            is_padded = is_short & ~(real[..., 0] & real[..., -1])
            found[name] = (real & (before | after)).any(-1) & (2 * is_padded.sum() > is_short.sum())
            continue
        steps, inside = jnp.diff(x.astype(jnp.int32), axis=-2), ~(before | after)
        within = inside if spans.mask is None else spans.mask
        counts_up = ~((steps != 1).any(-1) & within[..., 1:] & within[..., :-1]).any()
        jumps = ((steps != 0) & ~((steps == 1) & counts_up)).any(-1)
        found[name] = jnp.zeros_like(spans.lengths, bool)
        for side, column, crossed in (before, 0, before[..., :-1]), (after, -1, after[..., 1:]):
            differs = (side & (x != _padding(x, side, column)).any(-1)).any(-1)
            found[name] |= differs & (jumps & crossed).any(-1)
    return found


def paddings(buckets: Buckets, batch: Tree, spans: Spans) -> Tree:
    """For each leaf with an integer for each position, what it is padded with. Else `None`."""
    before, after = _sides(buckets, batch, spans)

    def of_leaf(x: Any) -> jax.Array | None:
        if is_key(x) or trees.is_inexact(x) or x.shape != after.shape:
            return None
        # With no padding to learn from, a negative number such as -100 still stands for it.
        value = jnp.minimum(x.min(), jnp.zeros((), x.dtype))
        for side, column in (before, 0), (after, -1):
            found = _padding(x[..., None], side, column)[0]
            value = jnp.where(side.any() & ((x == found) | ~side).all(), found, value)
        return value

    return [of_leaf(x) for x in jax.tree.leaves(batch)]


def cut_off(shapes: list[Shape], batch: Tree, lengths: jax.Array) -> jax.Array:
    """For a `trim` of the user's: which rows would lose content at a width that they fit."""
    cuts = (_loses(x.trim, batch, lengths) & (lengths <= x.width) for x in shapes[:-1])
    return functools.reduce(operator.or_, cuts, jnp.zeros_like(lengths, bool))


def _loses(trim: Callable[[Tree], Tree], batch: Tree, lengths: jax.Array) -> jax.Array:
    """Padding is 0, or what the shortest row has at one of its ends."""
    lost, shortest = jnp.zeros_like(lengths, bool), lengths == lengths.min()
    whole, parts = (_with_positions(x, lengths.shape) for x in (batch, trim(batch)))
    for name, x in _telling({n: x for n, x in whole.items() if x.size > parts[n].size}).items():
        x, part = (y.reshape(len(y), -1) for y in (x, parts[name]))
        ends = [_padding(x[..., None], shortest[:, None], column) for column in (0, -1)]
        values: list[Any] = [0] if trees.is_inexact(x) else [0, *ends]
        counts = ([jnp.not_equal(y, value).sum(1) for value in values] for y in (x, part))
        is_kept = jnp.equal(*map(jnp.stack, counts)).any(0)
        lost |= ~is_kept & is_kept.any() & ((x == 0).any() | (not trees.is_inexact(x)))
    return lost


def _sides(buckets: Buckets, batch: Tree, spans: Spans) -> tuple[jax.Array, jax.Array]:
    """The positions before each span, and those after it."""
    columns, lengths = jnp.arange(lead_and_columns(buckets, batch)[1]), spans.lengths[..., None]
    places = columns - (0 * lengths if spans.starts is None else spans.starts[..., None])
    return (places < 0) & (lengths > 0), (places >= lengths) & (lengths > 0)


def _with_positions(batch: Tree, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    return {
        f"batch{jax.tree_util.keystr(path)}": x
        for path, x in jax.tree.leaves_with_path(batch)
        if x.shape[: len(shape)] == shape and x.size and not is_key(x)
    }


def _telling(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    has_tokens = any(jnp.issubdtype(x.dtype, jnp.integer) for x in arrays.values())
    return {name: x for name, x in arrays.items() if not (has_tokens and trees.is_inexact(x))}


def _padding(x: jax.Array, side: jax.Array, column: int) -> jax.Array:
    """The end of a sequence with the most positions on that `side`. `x` has a last axis more."""
    room = side.sum(-1, keepdims=True)
    ends, axes = x[..., column, :], range(x.ndim - 2)
    low = jnp.where(room == room.max(), ends, ends.max()).min(axes)
    high = jnp.where(room == room.max(), ends, ends.min()).max(axes)
    return jnp.where((ends == high).sum(axes) > (ends == low).sum(axes), high, low)
