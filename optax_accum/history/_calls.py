"""Copies what a `History` needs of a call's metrics from the device to the host, in one transfer.

`Metrics` has many small arrays, and fetching each would cost a transfer. So `pack` concatenates
their bits into one uint32 array on the device, and `unpack` later views that array on the host as
a structured NumPy record. With only three fields, this would be:

    on the device   outcome=int32(1), loss=float32(2.0), weight=float32(1.0)
    packed          [0x00000001, 0x40000000, 0x3F800000], and the dtype (int32, float32, float32)
    on the host     Reading(outcome=1, loss=2.0, weight=1.0)

Metrics may have leading axes. Those from `lax.scan` hold separate calls, which are all kept. Those
from `pmap` hold replicas of one call, of which only the first is kept.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_accum._state.metrics import GROUP_COLUMNS, Metrics, extras
from optax_accum._state.states import Static
from optax_accum._util import checks


class Reading(NamedTuple):
    """The fields of `Metrics` that a `History` uses. A field that the run lacks is `None`.

    The leaves are arrays before `pack`. After `unpack`, the scalars are Python numbers. A field
    that is not listed below is the scalar of the same name in `Metrics` or in one of its parts.

    Attributes:
        step: The number of the last update that `track_norms` saw.
        vectors: That update's four `[groups]` arrays, in the order of `GROUP_COLUMNS`.
        terms: The loss and the weight of each term of the loss, by name.
        others: The scalar `aux` values and the counts of positions, by their names in
            `Metrics.flat`.
        counters: The lifetime counts of microbatches and of skips. They are packed only so that
            two calls with otherwise equal metrics are not mistaken for replicas.
    """

    outcome: Any
    loss: Any
    weight: Any
    loss_scale: Any
    noise_scale: Any
    lifetime_weight: Any
    total_updates: Any
    stalled: Any
    total_rejected: Any
    total_dropped: Any
    step: Any
    vectors: Any
    terms: Any
    others: Any
    reason: Any
    counters: Any

    @classmethod
    def from_metrics(cls, metrics: Metrics) -> "Reading":
        """Returns the selected fields of `metrics`, without copying any array."""
        accumulation = metrics.accumulation
        precision = metrics.precision
        norms = metrics.step
        return cls(
            outcome=metrics.outcome,
            loss=metrics.loss,
            weight=metrics.weight,
            loss_scale=precision and precision.loss_scale,
            noise_scale=metrics.noise_scale,
            lifetime_weight=metrics.lifetime_weight,
            total_updates=accumulation and accumulation.total_updates,
            stalled=metrics.stalled,
            total_rejected=metrics.total_rejected,
            total_dropped=metrics.total_dropped,
            step=norms and norms.step,
            vectors=norms and tuple(getattr(norms, field) for field in GROUP_COLUMNS.values()),
            terms=metrics.terms,
            others=extras(metrics),
            reason=metrics.reason,
            counters=(
                accumulation and accumulation.total_micro_batches,
                precision and precision.total_skipped,
            ),
        )


class Packed(NamedTuple):
    """One or more `Reading`s as a single array on the device.

    Attributes:
        data: The bits of all leaves, as uint32 `[*leading_axes, row_size]`.
        layout: The tree structure of the `Reading`, the structured dtype of one row of `data`, and
            for each leading axis whether it may hold replicas.
    """

    data: jax.Array
    layout: Static


def pack(metrics: Metrics) -> Packed:
    """Returns a packed copy of `metrics` on the device. It raises `TypeError` inside `jit`.

    A copy is needed because metrics that were read outside `jit` share their arrays with the
    optimizer state, and are deleted when that state is donated.
    """
    if checks.is_traced(metrics.outcome):
        raise TypeError("`record` runs on the host. Return the metrics from jit and record those.")
    reading = Reading.from_metrics(metrics)
    if not getattr(metrics.outcome, "is_fully_addressable", True):
        # Metrics are the same on every device, so any device of this process will do.
        reading = jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), reading)
    return _concatenate_bits(reading, _possible_replica_axes(metrics))


def unpack(packed: Packed) -> Iterator[Reading]:
    """Fetches `packed` from the device, and yields a `Reading` for each call in it, in order."""
    structure, row_dtype, replica_axes = packed.layout.content
    for row in _rows_without_replicas(np.array(packed.data), replica_axes):
        leaves = row.view(row_dtype).item()
        yield structure.unflatten(leaves)


def _possible_replica_axes(metrics: Metrics) -> tuple[bool, ...]:
    """Returns for each leading axis of `metrics` whether equal entries along it are replicas.

    They are replicas if each lies on a separate device, as the results of `pmap` do. With
    `accumulate` they always are, since its counter distinguishes the calls. In any other case, a
    scan may have given equal results for separate calls.
    """
    shard_shape = np.shape(metrics.outcome)
    if hasattr(metrics.outcome, "sharding"):
        shard_shape = metrics.outcome.sharding.shard_shape(shard_shape)
    counts_calls = metrics.accumulation is not None
    return tuple(counts_calls or size == 1 for size in shard_shape)


@functools.partial(jax.jit, static_argnums=1)
def _concatenate_bits(reading: Reading, replica_axes: tuple[bool, ...]) -> Packed:
    """Returns the `[*leading_axes, ...]` leaves of `reading` joined into one uint32 array.

    `replica_axes` is only stored in the result's layout, for `unpack` to use.
    """
    leading_shape = reading.outcome.shape
    # Booleans and narrow `aux` values are widened, so that every element fills whole uint32s.
    others = {name: x.real.astype(float) for name, x in reading.others.items()}
    leaves, structure = jax.tree.flatten(reading._replace(others=others))
    leaves = [x.astype(jnp.int32) if x.dtype == bool else x for x in leaves]

    row_dtype = np.dtype([("", x.dtype, x.shape[len(leading_shape) :]) for x in leaves])
    bits = [lax.bitcast_convert_type(x, jnp.uint32) for x in leaves if x.size]
    data = jnp.concatenate([x.reshape(*leading_shape, -1) for x in bits], axis=-1)
    return Packed(data, Static((structure, row_dtype, replica_axes)))


def _rows_without_replicas(data: np.ndarray, replica_axes: tuple[bool, ...]) -> list[np.ndarray]:
    """Flattens `[*leading_axes, row_size]` data into one `[row_size]` array for each call.

    Along an axis that is true in `replica_axes`, only the first entry is kept if all are equal.
    """
    if data.ndim == 1:
        return [data]
    if replica_axes[0] and (data == data[0]).all():
        data = data[:1]
    return [row for entry in data for row in _rows_without_replicas(entry, replica_axes[1:])]
