"""Taking what a `History` needs of a call's metrics off the device, in one piece."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_accum._state.metrics import Metrics, extras
from optax_accum._state.states import Static
from optax_accum._util import checks


class Reading(NamedTuple):
    """Those fields of `Metrics`, with `None` for what a run does not have.

    `others` has the scalar `aux` values and the counts of positions, by their flat names.
    `counters` are those that tell two calls apart which are otherwise equal.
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


class Packed(NamedTuple):
    """The bytes of one `Reading` or an array of them, and what is needed to read them."""

    data: jax.Array
    layout: Static


def pack(m: Metrics) -> Packed:
    """A copy, because metrics that were read outside jit go when the state is donated."""
    if checks.is_traced(m.outcome):
        raise TypeError("`record` runs on the host. Return the metrics from jit and record those.")
    call = Reading(
        m.outcome,
        m.loss,
        m.weight,
        m.precision and m.precision.loss_scale,
        m.noise_scale,
        m.lifetime_weight,
        m.accumulation and m.accumulation.total_updates,
        m.stalled,
        m.total_rejected,
        m.total_dropped,
        m.step and m.step.step,
        m.step and m.step[1:5],
        m.terms,
        extras(m),
        m.reason,
        (
            m.accumulation and m.accumulation.total_micro_batches,
            m.precision and m.precision.total_skipped,
        ),
    )
    if not getattr(m.outcome, "is_fully_addressable", True):
        # Metrics are the same on every device, so one of this process's will do.
        call = jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), call)
    return _pack(call, _possible_replica_axes(m))


def _possible_replica_axes(m: Metrics) -> tuple[bool, ...]:
    """For each leading axis, whether equal entries along it are replicas of one call.

    They are if each lies on a device of its own, as the results of `pmap` do. With `accumulate`
    they are in any case, since it counts the calls. Otherwise a scan may have given equal results.
    """
    shape = np.shape(m.outcome)
    on_a_device = m.outcome.sharding.shard_shape(shape) if hasattr(m.outcome, "sharding") else shape
    return tuple(m.accumulation is not None or size == 1 for size in on_a_device)


@functools.partial(jax.jit, static_argnums=1)
def _pack(call: Reading, replica_axes: tuple[bool, ...]) -> Packed:
    lead = call.outcome.shape
    others = {name: x.real.astype(float) for name, x in call.others.items()}
    leaves, structure = jax.tree.flatten(call._replace(others=others))
    leaves = [x.astype(jnp.int32) if x.dtype == bool else x for x in leaves]
    record = np.dtype([("", x.dtype, x.shape[len(lead) :]) for x in leaves])
    words = [lax.bitcast_convert_type(x, jnp.uint32).reshape(*lead, -1) for x in leaves if x.size]
    return Packed(jnp.concatenate(words, axis=-1), Static((structure, record, replica_axes)))


def unpack(packed: Packed) -> Iterator[Reading]:
    """Calls with Python numbers for their scalars."""
    structure, record, replica_axes = packed.layout.content
    for row in _rows(np.array(packed.data), replica_axes):
        yield structure.unflatten(row.view(record).item())


def _rows(data: np.ndarray, replica_axes: tuple[bool, ...]) -> list[np.ndarray]:
    """Takes off the leading axes, and keeps one row for each call."""
    if data.ndim == 1:
        return [data]
    calls = data[:1] if replica_axes[0] and (data == data[0]).all() else data
    return [row for call in calls for row in _rows(call, replica_axes[1:])]
