"""Taking what a `History` needs of a call's metrics off the device, in one piece."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_accum._core import checks
from optax_accum._core.static import Static
from optax_accum._metrics import Metrics, extras


class Reading(NamedTuple):
    """Those fields of `Metrics`, with `None` for what a run does not have.

    `others` has the scalar `aux` values and the counts of positions, by their flat names.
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


class Packed(NamedTuple):
    """The bytes of one `Reading` or an array of them, and their structure and NumPy record type."""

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
    )
    if not getattr(m.outcome, "is_fully_addressable", True):
        # Metrics are the same on every device, so one of this process's will do.
        call = jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), call)
    return _pack(call)


@jax.jit
def _pack(call: Reading) -> Packed:
    lead = call.outcome.shape
    others = {name: x.real.astype(float) for name, x in call.others.items()}
    leaves, structure = jax.tree.flatten(call._replace(others=others))
    leaves = [x.astype(jnp.int32) if x.dtype == bool else x for x in leaves]
    record = np.dtype([("", x.dtype, x.shape[len(lead) :]) for x in leaves])
    words = [lax.bitcast_convert_type(x, jnp.uint32).reshape(*lead, -1) for x in leaves if x.size]
    return Packed(jnp.concatenate(words, axis=-1), Static((structure, record)))


def unpack(packed: Packed) -> Iterator[Reading]:
    """Calls with Python numbers for their scalars."""
    structure, record = packed.layout.content
    for row in _rows(np.array(packed.data)):
        yield structure.unflatten(row.view(record).item())


def _rows(data: np.ndarray) -> list[np.ndarray]:
    """Takes off leading axes. Equal rows are replicas of one call, and others come from a scan."""
    if data.ndim == 1:
        return [data]
    return [row for part in (data[:1] if (data == data[0]).all() else data) for row in _rows(part)]
