"""What a loss's own weight says about a plan.

A weight is usually a count of labels, which needs no model. So it is cheap enough to take for all
rows, and in several ways. It then shows which padding the loss ignores, and which labels it counts.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from optax_accum._batching import comparison, sequences
from optax_accum._batching.batch_arrays import take
from optax_accum._batching.leftover import WithLeftover
from optax_accum._batching.packing import Level, Packing
from optax_accum._batching.plan import Microbatch, Plan, Shape
from optax_accum._batching.sequences import Sequences, Slots
from optax_accum._batching.trimming import Trimming
from optax_accum._devices import array_types, collectives
from optax_accum._util import trees

# Gives a microbatch's weight, or a vector with that of each term.
Weigh: TypeAlias = Callable[[Microbatch], jax.Array]
# If the loss counts the batch's own padding value, or the batch has none, these are tried.
OTHER_PADDINGS = 0, -100, -1


def total_weight(microbatches: Plan, weigh: Weigh, axes: array_types.Axes) -> jax.Array:
    """Returns the sum of `weigh(microbatch)` over a plan's `microbatches` and all devices."""
    _, weights = microbatches.loop(
        lambda _, microbatch: (None, trees.widen(weigh(microbatch))), None
    )
    return collectives.psum(lax.stop_gradient(weights).sum(0), axes)


def without_empty_rows(microbatches: Plan, weigh: Weigh) -> Plan:
    """Returns a trimming plan that skips its microbatches of empty rows, unless one has weight.

    A row is empty if its length is 0. Any other kind of plan is returned as it is.
    """
    if isinstance(microbatches, WithLeftover):
        *share, last = microbatches.parts
        return dataclasses.replace(
            microbatches, parts=(*(without_empty_rows(x, weigh) for x in share), last)
        )
    if not isinstance(microbatches, Trimming):  # Packing never computes an empty sequence.
        return microbatches
    shape, axes = microbatches.shapes[0], microbatches.shards.axes
    empty_count = (microbatches.needed <= 0).sum(dtype=jnp.int32) // shape.rows

    def visit(number: jax.Array, has_weight: jax.Array) -> jax.Array:
        return has_weight | (weigh(microbatches.microbatch(shape, number * shape.rows)) != 0).any()

    has_weight = lax.fori_loop(
        jnp.int32(0), empty_count, visit, array_types.mark_varying(jnp.array(False), axes)
    )
    skipped = jnp.where(collectives.any_device(has_weight, axes), 0, empty_count * shape.rows)
    return dataclasses.replace(microbatches, skipped=skipped)


def unshared(microbatches: Plan) -> Plan:
    """Returns the same packing, but with a common prefix computed for each sequence that has it."""
    if isinstance(microbatches, WithLeftover):
        return dataclasses.replace(microbatches, parts=tuple(map(unshared, microbatches.parts)))
    assert isinstance(microbatches, Packing)
    return microbatches.at_level(jnp.maximum(microbatches.level, Level.PACKED))


def with_uncounted_padding(
    packing: Packing, weigh: Weigh, weight_reads: list[bool]
) -> tuple[Packing, jax.Array]:
    """Chooses what fills up a packed row: the batch's own padding, or one of `OTHER_PADDINGS`.

    `weight_reads` says for each leaf of the batch whether the weight depends on it. Only those
    leaves get another value.

    Returns:
        The plan whose padding has the least weight, and whether the loss counts even that.
    """

    def padded_with(choice: jax.Array) -> Packing:
        def choose(x: jax.Array, batch_padding: Any, is_read: bool) -> Any:
            if not (is_read and sequences.can_be_padded(x)) or trees.is_inexact(x):
                return batch_padding
            is_signed = jnp.issubdtype(x.dtype, jnp.signedinteger)
            others = (jnp.full_like(batch_padding, n * is_signed) for n in OTHER_PADDINGS)
            return jnp.stack([batch_padding, *others])[choice]

        paddings = map(choose, packing.local.arrays, packing.paddings, weight_reads)
        return dataclasses.replace(packing, paddings=list(paddings))

    choices = jnp.arange(1 + len(OTHER_PADDINGS), dtype=jnp.int32)
    weights = lax.map(lambda choice: weigh(padded_with(choice).examples()[0]).max(), choices)
    # A weight of up to 1 may be a floor under the count.
    counts_padding = collectives.any_device(weights.min() > 1, packing.shards.axes)
    return padded_with(weights.argmin()), counts_padding


def reference_weight(packing: Packing, weigh: Weigh) -> tuple[jax.Array, jax.Array]:
    """Returns the weight of the sequences by themselves, and whether `lengths` drops a label.

    It does if the loss counts something in the rows as they were given, though their segments say
    that it is padding, and no longer counts it once it is overwritten with padding.
    """
    shards = packing.shards
    shape = next(x for x in packing.shapes if x.width == packing.apart_width)
    build = functools.partial(_one_sequence_a_row, shape, shards.per_pool)

    def weight_of(form: jax.Array) -> jax.Array:
        def at(place: jax.Array) -> jax.Array:
            arrays, slots, is_kept = shards.map_shards(build, (form, place), packing.pool)
            weights = trees.widen(weigh(packing.assembled(arrays, slots, is_kept)))
            return trees.zeros_unless(slots.segment.any(), weights)

        return lax.map(at, jnp.arange(0, packing.places, shape.rows, dtype=jnp.int32)).sum(0)

    weights = collectives.psum(
        lax.map(weight_of, jnp.arange(len(_Form), dtype=jnp.int32)), shards.axes
    )
    given = jnp.minimum(weights[_Form.GIVEN], weights[_Form.GIVEN_UNEQUAL])
    kept = jnp.maximum(weights[_Form.APART], weights[_Form.OVERWRITTEN])
    return weights[_Form.APART], comparison.weights_differ(jnp.maximum(given, kept), kept)


class _Form(enum.IntEnum):
    """A way to put one sequence into a packed row.

    Attributes:
        APART: From the first column on, and without gaps.
        GIVEN: As it is in the batch, with the segment 0 outside `lengths`.
        GIVEN_UNEQUAL: The same, with a negative segment of its own for each column there. A loss
            may tell padding by a segment of 0, or by a label whose segment is not its input's.
        OVERWRITTEN: At its columns in the batch, with padding outside `lengths`.
    """

    APART = 0
    GIVEN = 1
    GIVEN_UNEQUAL = 2
    OVERWRITTEN = 3


def _one_sequence_a_row(
    shape: Shape,
    per_pool: int,
    common: tuple[jax.Array, jax.Array],
    pool: Sequences,
    rank: jax.Array,
) -> tuple[list[jax.Array], Slots, list[jax.Array]]:
    """Builds `shape.rows` packed rows for one shard, each of which holds a single sequence.

    Args:
        shape: The number of rows, and their width.
        per_pool: The number of shards that pick from the pool.
        common: The `_Form` of the rows, and the place of the first.
        pool: The sequences.
        rank: The number of this shard among those of the pool.

    Returns:
        The three arguments of `Packing.assembled`.
    """
    form, place = common
    count = len(pool.lengths)
    places = place + jnp.arange(shape.rows, dtype=jnp.int32)[:, None]
    numbers = places * per_pool + rank
    columns = jnp.arange(shape.width, dtype=jnp.int32)
    length = pool.lengths.at[numbers].get(mode="fill", fill_value=0)
    sequence, column = jnp.broadcast_arrays(
        jnp.minimum(numbers, count - 1), jnp.minimum(columns, pool.width - 1)
    )
    is_in_batch = (columns < pool.width) & (length > 0)  # An empty row is left out on purpose.
    was_real = is_in_batch & take(pool.is_real, sequence, column)

    is_real = jnp.where(form == _Form.APART, columns < length, was_real)
    outside = jnp.where((form == _Form.GIVEN_UNEQUAL) & is_in_batch, -1 - columns, 0)
    slots = Slots(
        sequence, (is_real.cumsum(1, jnp.int32) - 1) * is_real, jnp.where(is_real, 1, outside)
    )

    def is_kept(x: jax.Array) -> jax.Array:
        shift = shape.width - x.shape[1]  # 1 for labels, which go with the next column.
        given = jnp.roll(jnp.where(form == _Form.OVERWRITTEN, was_real, is_in_batch), -shift, 1)
        return jnp.where(form == _Form.APART, is_real, given)

    both = zip(pool.gather(slots), pool.gather_columns(sequence, column, column))
    arrays = [jnp.where(form == _Form.APART, apart, given) for apart, given in both]
    return arrays, slots, [*map(is_kept, arrays)]
