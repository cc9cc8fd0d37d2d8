"""Which axes and columns of a batch hold its positions, by what `Buckets.lengths` says."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from optax_accum._batching import plan
from optax_accum._batching.buckets import Buckets
from optax_accum._jaxpr.traced import Traced
from optax_accum._util import trees
from optax_accum._util.trees import Tree

_LONGEST = 2**30


class Grid(NamedTuple):
    """The shape `[*lead, columns]` of an array with an entry for each position of the batch.

    Each index of the `lead` axes is one *sequence*: a row, or with `axis=2` one answer of a row.
    """

    lead: tuple[int, ...]
    columns: int

    @classmethod
    def from_batch(cls, buckets: Buckets, batch: Tree) -> Self:
        """Takes the shape of the mask that `lengths` returns, or of the widest array that it reads.

        If it reads only stored counts, the shape is that of the batch's widest array.
        """
        axis, leaves = buckets.axis, jax.tree.leaves(batch)
        traced = Traced.from_function(lambda batch: jnp.asarray(buckets.lengths(batch)), batch)
        numbers = traced.dependencies(trees.unflatten_like(batch, range(len(leaves))))
        shapes = [x.shape[: axis + 1] for x in leaves if x.ndim > axis]
        if not shapes:
            raise ValueError(
                f"Buckets takes axis {axis} for the positions, but no array of the batch has such "
                "an axis. Name theirs with `axis`, or say what to cut with `trim`."
            )
        measured = [leaves[n].shape[: axis + 1] for n in sorted(numbers) if leaves[n].ndim > axis]
        if traced.result_types.ndim == axis + 1:
            measured = [traced.result_types.shape]
        measured = [x for x in measured if x[axis] != 1] or shapes
        width = max(x[axis] for x in measured)
        if not width:
            raise ValueError(
                f"The batch has no positions along axis {axis}. Pad it to one or more."
            )
        # `lengths` may have read an array of labels, which has one column less than the tokens.
        is_mask = traced.result_types.ndim == axis + 1
        width += not is_mask and any(x[axis] == width + 1 for x in shapes)
        *lead, _ = map(max, zip(*measured, *(x for x in shapes if x[axis] == width)))
        return cls(tuple(lead), width)

    @property
    def answers(self) -> int:
        """The number of sequences in one row."""
        return math.prod(self.lead[1:])

    def has_positions(self, x: jax.Array) -> bool:
        """Whether `x` has an entry for each position, or for each label."""
        axis = len(self.lead)
        return x.ndim > axis and x.shape[axis] in (self.columns, max(1, self.columns - 1))

    def fits(self, x: jax.Array) -> bool:
        """Whether `x` has positions, or one value for each row or each sequence."""
        is_constant = x.ndim <= len(self.lead) or x.shape[len(self.lead)] == 1
        has_lead = all(n in (1, size) for n, size in zip(x.shape, self.lead))
        return has_lead and (is_constant or self.has_positions(x))

    def describe_misfits(self, batch: Tree, fits: Callable[[jax.Array], bool]) -> dict[int, str]:
        """Returns a phrase on each leaf of the batch for which `fits` is false, by its number."""
        positions = f"but the positions have {(*self.lead, self.columns)}"
        return {
            number: f"{name} has the shape {x.shape}, {positions}"
            for number, (name, x) in enumerate(plan.named_leaves(batch).items())
            if not fits(x)
        }


class Spans(NamedTuple):
    """Where each sequence's real positions lie.

    Attributes:
        starts: `[*lead]`, the first real column, or `None` if that is always 0.
        lengths: `[*lead]`, the number of columns from there to the last real one.
        mask: `[*lead, columns]`, if `lengths` gave a mask. It may have gaps inside a span.
    """

    starts: jax.Array | None
    lengths: jax.Array
    mask: jax.Array | None = None

    def of_rows(self) -> "Spans":
        """Returns for each row the span that holds all of its sequences."""
        (starts, lengths, _), answers = self, tuple(range(1, self.lengths.ndim))
        if starts is None:
            return Spans(None, lengths.max(answers))
        ends = jnp.where(lengths > 0, starts + lengths, 0).max(answers)
        starts = jnp.minimum(jnp.where(lengths > 0, starts, _LONGEST).min(answers), ends)
        return Spans(starts, ends - starts)

    def is_real(self, columns: int) -> jax.Array:
        """Returns a `[*lead, columns]` mask."""
        if self.mask is not None:
            return self.mask
        return jnp.arange(columns, dtype=jnp.int32) < self.lengths[..., None]


def measure(buckets: Buckets, batch: Tree, grid: Grid | None) -> Spans:
    """Calls `buckets.lengths`, and checks its result. With `trim` there is no `grid`."""
    given = jnp.asarray(buckets.lengths(batch))
    lead, columns = grid or ((plan.count_rows(batch),), None)
    if given.dtype == bool and given.shape == (*lead, columns):
        starts = given.argmax(-1).astype(jnp.int32)
        ends = (given * jnp.arange(1, given.shape[-1] + 1, dtype=jnp.int32)).max(-1)
        return Spans(starts, ends - starts, given)
    if given.dtype == bool or given.shape not in (lead[:1], lead):
        mask = f", or a boolean mask of the shape {(*lead, columns)}, as in attention_mask == 1"
        other = ". A mask cannot be combined with `trim`" if buckets.trim else mask
        if not buckets.trim and given.ndim > len(lead) + (given.dtype == bool):
            other += f". If the positions are not axis {buckets.axis}, name theirs with `axis`"
        raise ValueError(
            f"`lengths` gave {given.dtype}{list(given.shape)} for {lead[0]} rows. Return one count "
            f"for each row, as in attention_mask.sum(1){other}."
        )
    if trees.is_half(given):
        raise ValueError(f"`lengths` gave {given.dtype}, which rounds. Sum the mask as integers.")
    # A NaN is taken for the longest row, which is not trimmed.
    counts = jnp.ceil(jnp.nan_to_num(jax.lax.stop_gradient(given), nan=_LONGEST))
    counts = (counts.clip(0, _LONGEST) if counts.dtype.itemsize >= 4 else counts).astype(jnp.int32)
    counts = jnp.expand_dims(counts, range(counts.ndim, len(lead)))
    return Spans(None, jnp.broadcast_to(counts, lead))


def misfit_error(buckets: Buckets, misfits: list[str]) -> ValueError:
    """Returns the error for arrays that the model reads, and that have no place in a microbatch."""
    fix = "Say what to cut with trim=lambda microbatch, width: ..."
    if buckets.pack:
        fix = (
            "Read an array that covers only the answers in the `loss` of whole_batch, or pad it "
            "to the whole row. If an array has a vector for each row, give it one column, as in "
            f"jnp.expand_dims(x, {buckets.axis}). Make keys with jax.random.key."
        )
    return ValueError(
        f"{'. '.join(misfits)}. All arrays that the model reads need the same number of columns, "
        f"or one less for a value for each label, or none. {fix} If the positions have another "
        "shape, let `lengths` return their mask."
    )
