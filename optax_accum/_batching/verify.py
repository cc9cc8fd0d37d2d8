"""The one check that trimming or packing leaves a model's results as they are.

- **The reference** is the same rows, untrimmed or each by itself, at a width that the plan has.
- **The sample** is real. Under trimming, it is the rows that fit their width most tightly. Under
  packing, it is a whole packed row, and the long sequence at its far end is compared.
- **The weights** of all rows are compared too, if they can be had without running the model.
- **The response** to a difference is to run the rows as the reference does, and to give a `Reason`.

A batch is rejected only if the reference is wrong as well: if the loss's own weight shows that
`lengths` drops a label, or if the padding of a packed row matters whatever it holds.

All devices reach the same decision. The model appears once in the program for each width.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import comparison, sequences, weighing
from optax_accum._batching.batch_arrays import from_blocks, slice_rows, zeroed
from optax_accum._batching.comparison import Sample
from optax_accum._batching.layout import Layout
from optax_accum._batching.leftover import WithLeftover
from optax_accum._batching.packing import Level, Packing
from optax_accum._batching.plan import Microbatch, Plan, Shape
from optax_accum._batching.sequences import Sequences, Slots
from optax_accum._batching.trimming import Trimming
from optax_accum._devices import array_types, collectives
from optax_accum._devices.array_types import match_type, zeros_of_type
from optax_accum._state import reasons
from optax_accum._state.reasons import Reason
from optax_accum._util.trees import Tree

# So many samples are tried to find one that has a loss. In GRPO, many rows have no advantage.
_MOST_SAMPLES = 8
# The rows of each data shard in a sample of trimming, if that is at most half a microbatch.
_TRIMMED_ROWS = 2
# The forms of a sample of packing: its last sequence, the whole row, and the row without that one.
_LAST, _ROW, _OTHERS = range(3)


class Model(NamedTuple):
    """What the check needs of the user's function.

    Attributes:
        sample: Runs it on a small microbatch.
        weigh: Gives a microbatch's weights. It is `None` if they show nothing or need the model.
        weight_reads: For each leaf of the batch, whether the weights depend on it.
        has_totals: Whether a sample has totals or a gradient, which mix the rows.
        tolerance: The relative difference that rounding may cause.
    """

    sample: Callable[[Microbatch], Sample]
    weigh: Callable[[Microbatch], jax.Array] | None
    weight_reads: list[bool]
    has_totals: bool
    tolerance: jax.Array


@jax.named_scope("check_buckets")
def verified(unchecked: Plan, model: Model) -> tuple[Plan, jax.Array]:
    """Checks a plan that trims or packs, on a sample of its rows.

    Returns:
        The plan to run, which trims or packs less if the check has failed. And an int32 scalar: the
        `Reason` for that or for rejecting the batch, or 0.
    """
    if isinstance(unchecked, WithLeftover):
        parts, causes = zip(*(verified(part, model) for part in unchecked.parts))
        return dataclasses.replace(unchecked, parts=parts), reasons.first(*causes)
    if isinstance(unchecked, Packing):
        return _verified_packing(unchecked, model)
    assert isinstance(unchecked, Trimming)
    return _verified_trimming(unchecked, model)


def _verified_trimming(trimming: Trimming, model: Model) -> tuple[Plan, jax.Array]:
    """Returns the plan, untrimmed if trimming changes a result, and the `Reason`."""
    full_shapes = [shape for shape in trimming.shapes if shape.width == trimming.full_width]
    if full_shapes == trimming.shapes:
        return trimming, jnp.int32(Reason.NONE)
    axes = trimming.shards.axes
    has_changed = _trimmed_sample_differs(trimming, model)
    if model.weigh:
        untrimmed = dataclasses.replace(trimming, shapes=full_shapes, skipped=0)
        weights = (weighing.total_weight(x, model.weigh, axes) for x in (trimming, untrimmed))
        has_changed |= comparison.weights_differ(*weights)
    return trimming.untrimmed_if(has_changed), reasons.reason_if(has_changed, Reason.UNTRIMMED)


def _trimmed_sample_differs(trimming: Trimming, model: Model) -> jax.Array:
    """Returns whether the model gives other results on a sample of the rows once they are trimmed.

    The result is a boolean scalar, and the same on all devices. The sample has the rows with the
    fewest columns to spare, since a length that is too small does harm to those first.
    """
    widths = [shape.width for shape in trimming.shapes if shape.width < trimming.full_width]
    rows = min(_TRIMMED_ROWS, max(1, trimming.shapes[len(widths)].rows // 2))
    schedule = trimming.schedule
    places = jnp.arange(len(trimming.needed), dtype=jnp.int32)
    rows_by_shape = [count * shape.rows for count, shape in zip(schedule.counts, schedule.shapes)]
    shape_ends = trimming.skipped + jnp.stack(rows_by_shape[: len(widths)]).cumsum(dtype=jnp.int32)
    width_indices = (places[:, None] >= shape_ends).sum(1, jnp.int32)
    is_trimmed = (places >= trimming.skipped) & (width_indices < len(widths))
    spare_columns = jnp.array([*widths, 0], jnp.int32)[width_indices] - trimming.needed
    spare_columns = jnp.where(is_trimmed, spare_columns, trimming.full_width)
    tightest_first = jnp.argsort(spare_columns).astype(jnp.int32)

    def compare(width: int, place: jax.Array, reference: Sample) -> jax.Array:
        trial = model.sample(trimming.microbatch(Shape(width, rows), place))
        offsets, is_real = trimming.columns(Shape(width, rows), place)

        def aligned(part: jax.Array, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
            if not _fits_into(part, whole):  # That raises an error when the value is collected.
                return part, part
            axis = trimming.buckets.axis
            sliced = slice_rows(whole, part.shape, offsets)
            if trimming.grid is None or part.shape[axis : axis + 1] not in ((width,), (width - 1,)):
                return part, sliced
            if part.shape[axis] == whole.shape[axis]:
                return part, sliced
            # A value of padding may follow the width, as that of a query without any key does.
            keep = is_real if part.shape[axis] == width else is_real[:, 1:] & is_real[:, :-1]
            keep = jnp.expand_dims(keep, range(1, axis))
            return zeroed(part, keep), zeroed(sliced, keep)

        pairs = list(map(aligned, trial.values, reference.values))
        trial = trial._replace(values=[part for part, _ in pairs])
        reference = reference._replace(values=[whole for _, whole in pairs])
        differs = comparison.differ(trial, reference, model.tolerance)
        return array_types.mark_varying(differs, trimming.shards.axes)

    def attempt(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        place = jnp.maximum(tightest_first[number] + 1 - rows, 0)
        reference = model.sample(trimming.microbatch(Shape(trimming.full_width, rows), place))
        branches = [functools.partial(compare, width) for width in widths]
        differs = lax.switch(width_indices[tightest_first[number]], branches, place, reference)
        return reference.is_informative, differs

    return _first_sample_differs(attempt, is_trimmed.sum(dtype=jnp.int32), trimming.shards.axes)


def _verified_packing(packing: Packing, model: Model) -> tuple[Plan, jax.Array]:
    """Returns the plan at the first `Level` that gives the reference's results, and a `Reason`.

    The levels are packed with shared prefixes, packed, and each sequence by itself.
    """
    axes, reason = packing.shards.axes, jnp.int32(Reason.NONE)
    if model.weigh:
        packing, counts_padding = weighing.with_uncounted_padding(
            packing, model.weigh, model.weight_reads
        )
        weight_apart, drops_labels = weighing.reference_weight(packing, model.weigh)
        reason = reasons.first(
            reasons.reason_if(drops_labels, Reason.WRONG_LENGTHS),
            reasons.reason_if(counts_padding, Reason.FILLING_COUNTS),
        )

    @jax.jit  # Its cache lets one trace serve both `eval_shape` and the loop.
    def attempt(level: jax.Array) -> tuple[jax.Array, Layout, jax.Array]:
        laid_out = packing.at_level(level)
        has_changed = _packed_sample_differs(laid_out, model)
        if model.weigh:
            # Sharing is meant to count a common prefix once, and the step then weighs rows apart.
            differs = comparison.weights_differ(
                weighing.total_weight(laid_out, model.weigh, axes), weight_apart
            )
            has_changed |= differs & (level == Level.PACKED)
        return level, laid_out.layout, has_changed

    def needs_a_plainer_level(state: tuple[jax.Array, Layout, jax.Array]) -> jax.Array:
        level, _, has_changed = state
        return has_changed & (level < Level.APART)

    # The loop starts as if a level before the best had failed.
    _, layout_types, _ = attempt.eval_shape(jnp.int32(0))
    start = jnp.int32(packing.best_level - 1), zeros_of_type(layout_types), jnp.array(True)
    level, layout, has_changed = lax.while_loop(
        needs_a_plainer_level, lambda state: attempt(state[0] + 1), start
    )
    reason = reasons.first(
        reason,
        reasons.reason_if(has_changed, Reason.FILLING_COUNTS),
        reasons.reason_if(level == Level.APART, Reason.UNPACKED),
        reasons.reason_if(level > packing.best_level, Reason.UNSHARED),
    )
    return dataclasses.replace(packing, level=level, layout=layout), reason


def _packed_sample_differs(packing: Packing, model: Model) -> jax.Array:
    """Returns whether the last sequence of a packed row gives other results than it does by itself.

    The result is a boolean scalar, and the same on all devices. Totals and gradients mix the
    sequences, so for those the rest of the row is run by itself too.
    """
    # By itself a sequence may get more padding than it has in the batch, so that must not matter.
    # Other padding could add to a correct loss's totals, so those are tried only as a last resort.
    has_more_padding = packing.apart_width > packing.grid.columns
    tries_padding = has_more_padding & ((packing.level == Level.APART) | (not model.has_totals))
    forms = jnp.arange(3 if model.has_totals else 2, dtype=jnp.int32)

    def run(number: jax.Array, form: jax.Array) -> Sample:
        build = functools.partial(_sample_row, packing, model.weight_reads)
        common = packing.level, tries_padding, number, form
        pooled = packing.pool, packing.layout
        arrays, slots, is_kept, compared = packing.shards.map_shards(build, common, pooled)
        sample = model.sample(packing.assembled(arrays, slots, is_kept))

        def by_position(x: jax.Array) -> jax.Array:
            sequences.missing_columns("A value", x, *from_blocks(slots.segment).shape)
            return packing.shards.map_local(_compared_values, x, compared)

        return sample._replace(values=[by_position(x) for x in sample.values])

    def attempt(number: jax.Array) -> tuple[jax.Array, jax.Array]:
        samples = lax.map(functools.partial(run, number), forms)
        last, row, *others = (
            jax.tree.map(operator.itemgetter(n), samples) for n in range(len(forms))
        )
        last, row = (
            x._replace(values=_informative_values(x.values, last.values)) for x in (last, row)
        )
        return last.is_informative, comparison.differ(row, last, model.tolerance, *others)

    used = packing.shards.largest_at_each_place(packing.layout.used)
    is_reference = (packing.level == Level.APART) & ~tries_padding
    count = jnp.where(is_reference, 0, (used > 0).sum(dtype=jnp.int32))
    return _first_sample_differs(attempt, count, packing.shards.axes)


class _Compared(NamedTuple):
    """Where the values of a sample's last sequence lie in its row.

    Attributes:
        columns: `[positions]`, the column of each position.
        is_inner: `[positions]`, whether it has the same two neighbours as in a row by itself.
        is_end: `[positions]`, whether it is the first or the last.
        has_label: `[positions]`, whether a token of the same sequence follows it.
        width: An empty array whose first axis is as long as the packed row.
    """

    columns: jax.Array
    is_inner: jax.Array
    is_end: jax.Array
    has_label: jax.Array
    width: jax.Array


def _sample_row(
    packing: Packing, weight_reads: list[bool], common: Tree, pooled: Tree, rank: jax.Array
) -> tuple[list[jax.Array], Slots, list[jax.Array], _Compared]:
    """Builds one shard's packed row for a sample of the check.

    Args:
        packing: The plan.
        weight_reads: For each leaf of the batch, whether the loss's weight depends on it.
        common: The `Level`, whether to try other padding, the number of the sample, and its form,
            which is `_LAST`, `_ROW` or `_OTHERS`.
        pooled: The sequences of this shard's pool, and their layout.
        rank: The number of this shard among those of the pool.

    Returns:
        The three arguments of `Packing.assembled` for that one row, and where its values to compare
        lie.
    """
    level, tries_padding, number, form = common
    pool, layout = pooled
    width = packing.shapes[0].width
    row = _ranked_rows(layout, pool)[(number * packing.shards.per_pool + rank) % len(layout.used)]
    last, offset = (x[row] for x in layout.last_members())
    sequence = layout.sequences[last]
    length = jnp.where(layout.used[row] > 0, pool.lengths[sequence], 0)
    columns = jnp.arange(width, dtype=jnp.int32)

    # Any position may end a node in some row, so here each does. A model that drops the label
    # after a node, or sees only a node's parent, then differs everywhere.
    packed = layout.slots(row, width, one_node_a_position=level == Level.SHARED)
    is_last, is_other = columns < length, columns < offset
    no_parent = None if packed.parent is None else 0 * packed.parent
    alone = Slots(sequence + 0 * columns, columns * is_last, is_last.astype(jnp.int32), no_parent)
    others = jax.tree.map(lambda x: x * is_other, packed)
    slots = jax.tree.map(lambda *x: jnp.stack(x)[form], alone, packed, others)

    # To try other padding, the sequence is repeated where the segment is 0.
    repeats = (form == _ROW) & tries_padding & (offset == 0)
    repeated = alone._replace(position=columns % jnp.maximum(length, 1))
    source = jax.tree.map(lambda x, y: jnp.where(repeats, x, y)[None], repeated, slots)
    is_kept = [((slots.segment > 0) | (repeats & (not is_read)))[None] for is_read in weight_reads]

    owners = layout.tree.owners[sequence, packed.position] if layout.tree else sequence
    on_path = (packed.segment > 0) & (packed.sequence == owners)
    positions = jnp.arange(pool.width, dtype=jnp.int32)
    # For each position of the last sequence, the column of the packed row that computes it.
    position_of_column = jnp.where(on_path, packed.position, pool.width)
    path = (0 * positions).at[position_of_column].set(columns, mode="drop")
    compared = _Compared(
        columns=jnp.where(form == _ROW, path, positions),
        is_inner=(positions > 0) & (positions < length - 1) & (path == jnp.roll(path, 1) + 1),
        is_end=(positions < length) & ((positions == 0) | (positions == length - 1)),
        has_label=positions < length - 1,
        width=jnp.zeros((width, 0)),
    )
    return pool.gather(source), jax.tree.map(lambda x: x[None], slots), is_kept, compared


def _ranked_rows(layout: Layout, pool: Sequences) -> jax.Array:
    """Returns `[rows]`: the numbers of the packed rows, with the best samples for the check first.

    The best is one whose last sequence shares a prefix, follows other sequences, and is long.
    """
    last, offsets = layout.last_members()
    # At a round offset, attention in blocks of columns would be as it is for the sequence alone.
    merits = jnp.stack([layout.skips[last] > 0, offsets > 0, offsets % 8 > 0]).sum(0, jnp.int32)
    score = merits * pool.width + layout.used - offsets
    return jnp.argsort(jnp.where(layout.used > 0, -score, 0)).astype(jnp.int32)


def _compared_values(x: jax.Array, compared: _Compared) -> jax.Array:
    """Returns the values of a sample's last sequence, from the `[width, ...]` values of its row.

    The result is `[2, positions, ...]`. The first part has the inner positions, and the second the
    first and the last. All other entries are 0.
    """
    values = x.at[compared.columns].get(mode="clip")
    if len(x) < len(compared.width):
        return jnp.stack([zeroed(values, compared.has_label), jnp.zeros_like(values)])
    return jnp.stack([zeroed(values, compared.is_inner), zeroed(values, compared.is_end)])


def _informative_values(values: list[jax.Array], references: list[jax.Array]) -> list[jax.Array]:
    """Returns the inner values, or those of the ends if the reference has no other.

    After a shift, a value at either end comes from a neighbouring sequence, and is never used. But
    a reward may be returned for the last position alone.
    """
    return [jnp.where((y[:, 0] != 0).any(), x[:, 0], x.sum(1)) for x, y in zip(values, references)]


def _first_sample_differs(
    attempt: Callable[[jax.Array], tuple[jax.Array, jax.Array]],
    count: jax.Array,
    axes: array_types.Axes,
) -> jax.Array:
    """Tries up to `count` samples, until one is informative. Returns whether any has differed.

    `attempt(number)` returns whether that sample is informative, which is to say not all zeros, and
    whether it differs. The devices along `axes` agree after each.
    """

    def should_continue(state: Tree) -> jax.Array:
        number, is_informative, differs = state
        return (number < jnp.minimum(count, _MOST_SAMPLES)) & ~is_informative & ~differs

    def visit(state: Tree) -> Tree:
        flags = collectives.any_device(attempt(state[0]), axes)
        return state[0] + 1, *map(match_type, flags, state[1:])

    start = jnp.int32(0), jnp.array(False), jnp.array(False)
    _, _, differs = lax.while_loop(should_continue, visit, start)
    return differs


def _fits_into(part: jax.Array, whole: jax.Array) -> bool:
    """Whether `part` has the rank of `whole`, and is no longer along any axis."""
    return part.ndim == whole.ndim and all(map(operator.le, part.shape, whole.shape))
