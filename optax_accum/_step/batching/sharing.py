"""Packing in which a prompt is computed once for all its answers, and the checks of that."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import lax

from optax_accum._core import devices, reasons, trees
from optax_accum._core.control import conform
from optax_accum._core.keys import is_key
from optax_accum._core.reasons import Reason
from optax_accum._core.trees import Tree
from optax_accum._step.batching import plan, prefixes, samples, sequences
from optax_accum._step.batching.bins import Bins, Sharing, Slots
from optax_accum._step.batching.buckets import Buckets
from optax_accum._step.batching.lanes import like_rows
from optax_accum._step.batching.packing import SAMPLED, Packing
from optax_accum._step.batching.plan import Carry, Microbatch, PackedRows, Positions
from optax_accum._step.batching.samples import Sample, Sampler
from optax_accum._step.batching.sequences import Sequences

# Which of its four pieces each row of a sample has: a stranger, a prefix and two answers.
_ROWS = (1, 1, 1, 1), (0, 1, 1, 0), (0, 1, 0, 1)
# A row of a sample is no wider. This width suits the blocks of any attention kernel.
_WIDTH = 128


@dataclasses.dataclass(frozen=True)
class SharedPacking(Packing):
    """A `Plan` for `Buckets` with `prefix`."""

    def loop(
        self,
        body: Callable[[Carry, Microbatch], tuple[Carry, Tree]],
        carry: Carry,
        extras: Tree = None,
    ) -> tuple[Carry, Tree]:
        def copied(x: Any) -> Any:
            is_value = plan.is_per_row(x)
            return x.replace(value=self._by_prompt(prefixes.copied, x.value)) if is_value else x

        extras = jax.tree.map(functools.partial(self._by_prompt, prefixes.summed), extras)
        carry, kept = super().loop(body, carry, extras)
        return carry, plan.map_tagged(copied, kept)

    def positions(self) -> Positions:
        def saved(own: Sequences) -> jax.Array:
            assert own.shared
            each = own.shared.positions.reshape(-1, self._answers)
            return each.sum(1, dtype=jnp.int32) - each.max(1)

        computed, real = super().positions()
        return Positions(computed, real - self._in_each_lane(saved).sum())

    def _compared(self, sampler: Sampler) -> Self:
        """If sharing is right, so is packing. That is checked only if nothing is shared."""
        assert self.own.shared
        differ = self.differences()
        is_unequal = jnp.array(prefixes.in_content(self.own, differ)).any()
        wanted = devices.anywhere((self.own.shared.columns > 0).any(), self.lanes.axes)
        holds = wanted & ~is_unequal & ~self._sample_differs(sampler, differ)
        if sampler.weigh:
            holds &= ~self._weight_differs(sampler.weigh, sampler.has_features)

        def unshared() -> Tree:
            plain = Packing._compared(self._sharing_if(False)._packed(), sampler)
            reason = reasons.first(plain.reason, reasons.because(wanted, Reason.UNSHARED))
            return jax.tree.map(conform, (plain.bins, reason, plain.least_width), kept)

        kept = self.bins, self.reason, jnp.int32(0)
        table, reason, least = lax.cond(holds, lambda: kept, unshared)
        found = self._sharing_if(holds)
        return dataclasses.replace(found, bins=table, reason=reason, least_width=least)

    def differences(self) -> list[jax.Array]:
        """As in `prefixes`, on any device."""
        found = self._in_each_lane(lambda own: prefixes.differences(own, self._answers))
        return devices.anywhere([x.any() for x in found], self.lanes.axes)

    @property
    def _answers(self) -> int:
        return math.prod(self.lead[1:])

    def _prepared(self, buckets: Buckets, batch: Tree) -> Self:
        assert buckets.prefix
        first = self.own.lengths
        given = like_rows(prefixes.given(buckets.prefix, batch, self.lead[0]), first)
        found = self._in_each_lane(lambda own, x: prefixes.measure(own, x, self._answers), given)
        shared = jax.tree.map(lambda x: like_rows(plan.from_blocks(x), first), found)
        reason = self.reason
        if buckets.check:  # Not every function has a weight that would show this.
            has_gap = functools.partial(prefixes.precedes_gap, answers=self._answers)
            gaps = self._in_each_lane(has_gap, given)
            reason = self._reason_if(gaps.any(), Reason.LABEL_AFTER_GAP)
        return dataclasses.replace(self, own=self.own._replace(shared=shared), reason=reason)

    def _first_fit(self, pool: Sequences, widths: Sequence[int], groups: Sequence[int]) -> Bins:
        return prefixes.first_fit(pool, self._answers, widths, groups)

    def _one_each(self, pool: Sequences) -> Bins:
        return prefixes.one_each(pool, self._answers)

    def _sharing_if(self, condition: Any) -> Self:
        """The bins stay as they are."""
        return self._with(lambda x: x._replace(shared=trees.keep_if(condition, x.shared)))

    def _in_each_lane(self, function: Callable[..., Tree], *rows: Tree) -> Tree:
        blocks = self.lanes.as_blocks((self.own, *rows))
        return self.lanes.map(lambda _, *own: function(*own), None, *blocks)

    def _by_prompt(self, function: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        """For values in the batch's own shape."""
        flat = sequences.flattened(x, self.lead)
        found = self._in_each_lane(lambda own, x: function(own, self._answers, x), flat)
        rows = jax.typeof(flat).sharding.spec[0], *[None] * (len(self.lead) - 1)
        return like_rows(plan.reshape(plan.from_blocks(found), 1, self.lead, rows), x)

    def _weight_differs(self, weigh: Callable[..., Any], has_features: bool) -> jax.Array:
        """Whether sharing changes the batch's weight, or a prefix has some.

        A prefix's last token may have weight if the labels are shifted beforehand. With features
        that cannot be told from a label that is lost, since their weight need not follow the shift.
        """

        def cut(part: jax.Array, own: Any) -> Sequences:
            """The whole sequence, its prefix, or that one's last token."""
            shares, columns = (own.shared.columns > 0).astype(jnp.int32), own.shared.columns
            lengths = own.lengths, (columns + 1) * shares, shares * (not has_features)
            starts = own.starts + columns * (part == 2)
            return own._replace(starts=starts, lengths=lax.select_n(part, *lengths))

        def weight_of(part: jax.Array) -> jax.Array:
            found = self._with(functools.partial(cut, part))._sharing_if(False)._apart()
            return plan.total_weight(found, weigh)

        weights = plan.total_weight(self, weigh), lax.map(weight_of, jnp.arange(3, dtype=jnp.int32))
        shared, (whole, prefix, last) = devices.total(weights, self.lanes.axes)
        return samples.counts_differ(shared, whole) | samples.counts_differ(prefix, last)

    def _sample_differs(self, sampler: Sampler, differ: list[jax.Array]) -> jax.Array:
        """Tries answers until one has a loss. In GRPO many have an advantage of zero."""

        def attempt(state: Tree) -> Tree:
            run = functools.partial(self._run_shared, sampler, differ, state[0])
            found = lax.map(run, jnp.array(_ROWS))
            together, first, second = (
                jax.tree.map(operator.itemgetter(n), found) for n in range(3)
            )
            apart = optax.tree.add(first, second)._replace(values=second.values)
            shows = jnp.array([(x != 0).any() for x in (*second.totals, *second.values)]).any()
            flags = shows, sampler.differ(together, apart)
            return state[0] + 1, *devices.anywhere(flags, self.lanes.axes)

        def goes_on(state: Tree) -> jax.Array:
            return (state[0] < samples.CANDIDATES) & ~state[1] & ~state[2]

        return lax.while_loop(goes_on, attempt, (jnp.int32(0), *jnp.zeros(2, bool)))[2]

    def _run_shared(self, sampler: Sampler, differ: Any, rank: jax.Array, wanted: Any) -> Sample:
        """Its values are the second answer's, at the columns that they have without the others."""

        def lane(shared: Tree, own: Sequences) -> Tree:
            return _sample(own, self._answers, sampler.has_features, *shared)

        found = self.lanes.map(lane, (differ[:-1], rank, wanted), self.lanes.as_blocks(self.own))
        packed, columns, real = jax.tree.map(plan.from_blocks, found)
        sample = sampler.run(Microbatch(self._filled(packed), jnp.int32(0)))

        def placed(x: jax.Array) -> jax.Array:
            sequences.missing_columns("A value", x, len(columns), columns.shape[1] + 1)
            x = self.lanes.map(lambda _, x, i: x.at[i].get(mode="clip"), None, x, columns)
            return sequences.zeroed(x, real)

        return sample._replace(values=[*map(placed, sample.values)])


def _sample(
    own: Sequences, answers: int, with_prefix: bool, differ: Any, rank: jax.Array, wanted: Any
) -> tuple[PackedRows, jax.Array, jax.Array]:
    """One row with the `wanted` pieces: four segments if it has all, and otherwise one.

    They are the start of a prefix, which stands for another prompt's; its end; the start of one
    answer; and a short answer. Beside each other, the leaves that `differ` in some prefix are
    changed in this one, since the model must not read them there.

    Also returns where the positions of the prefix and the last answer lie, and which to compare.
    """
    assert own.shared
    width, shared = min(own.columns, _WIDTH), own.shared.columns
    rest, is_together = own.lengths - shared, wanted[0] > 0
    too_short = rest < jnp.minimum(SAMPLED, (rest * (shared > 0)).max())
    second = jnp.lexsort((rest, too_short, shared == 0))[jnp.minimum(rank, len(rest) - 1)]
    others = second - second % answers + jnp.arange(answers)
    first = others[(rest[others] * (others != second)).argmax()]
    rows = jnp.stack([second, jnp.where(wanted[3] > 0, second, first), first, second])
    pieces = jax.tree.map(lambda x: x[rows], own)

    most = [min(SAMPLED // 2, width // 8), *[min(SAMPLED, max(1, width // 4))] * 2]
    lengths = jnp.minimum(jnp.stack([shared[second]] * 2 + [rest[first]]), jnp.array(most))
    lengths = jnp.append(lengths, jnp.clip(width - lengths.sum(), 0, rest[second]))
    full = lengths.at[2].multiply(first != second) * (shared[second] > 0)
    lengths = full * wanted
    # The prefix is cut short, so its positions begin anew.
    starts = pieces.starts + (shared[rows] - full[1]) * (jnp.arange(4) > 0)
    columns = jnp.arange(width, dtype=jnp.int32)
    tail = sequences.picked(pieces.is_real, jnp.int32(1), starts[1] + columns, columns < full[1])

    def changed(x: jax.Array, differs: jax.Array) -> jax.Array:
        other = jnp.where(differs & is_together, _changed(x[:2]), x[:2])
        return jnp.concatenate([other, x[2:]])

    leaves = map(changed, jax.tree.leaves(pieces.leaves), differ)
    pieces = pieces._replace(leaves=trees.with_leaves(pieces.leaves, leaves), starts=starts)
    ends = lengths.cumsum(dtype=jnp.int32)
    piece = (columns >= ends[:3, None]).sum(0, dtype=jnp.int32)
    segments = jnp.where(is_together, (lengths > 0).cumsum(dtype=jnp.int32), 1)
    is_answer, real = (piece >= 2).astype(jnp.int32), columns < ends[3]
    distance = (segments[piece] - segments[1]) * is_answer
    sharing = Sharing(
        piece, full[1] * is_answer, tail.sum(dtype=jnp.int32) * is_answer, distance, columns < 0
    )
    slots = Slots(
        piece, segments[piece] * real, (columns - (ends - lengths)[piece]) * real, sharing
    )
    packed = pieces.packed(jax.tree.map(lambda x: x[None], slots))

    # As in plain packing, a position is compared only if the next one is real too.
    places = columns + lengths[0] + lengths[2] * (columns >= full[1])
    is_real = packed.segment_ids[0].at[places].get(mode="fill", fill_value=0) > 0
    compared = is_real[:-1] & is_real[1:] & (with_prefix | (columns[:-1] >= full[1]))
    return packed, places[None, :-1], compared[None]


def _changed(x: Any) -> jax.Array:
    if is_key(x):
        return jax.random.wrap_key_data(jax.random.key_data(x) + 1, dtype=x.dtype)
    if not trees.is_inexact(x):
        return x ^ jnp.ones((), x.dtype)
    # Not a constant, which a normalization would take out again.
    return 1.25 * x + (1 + jnp.cos(jnp.arange(x.size)) / 2).reshape(x.shape).astype(x.dtype)
