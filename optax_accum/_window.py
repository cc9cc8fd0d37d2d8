"""Admitting a microbatch to the open window: all the bookkeeping, which devices do alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_accum import _axes, _checks, _trees
from optax_accum._counters import add_to_tally, count
from optax_accum._states import AccumulateState


class Microbatch(NamedTuple):
    """What one device knows of a microbatch, apart from its gradient.

    Attributes:
        weight: Its weight, in the caller's dtype.
        loss_sum: The loss times the weight, if a loss was given.
        present: False if the call only flushes.
        flush: Whether the caller asks to close the window.
        finite: False if the gradient is to be dropped.
        weighted_square: The weight times the squared norm of the unscaled mean gradient.
        common_factor: If the gradient holds parts of other devices' losses, already weighted: what
            is left to multiply it by.
    """

    weight: jax.Array
    loss_sum: jax.Array | None
    present: Any = True
    flush: Any = False
    finite: Any = True
    weighted_square: Any = 0.0
    common_factor: jax.Array | None = None


class Verdict(NamedTuple):
    """What to do about an admitted microbatch.

    Attributes:
        keep: Whether this device's buffer holds a sum to add to.
        add: Whether this device's gradient is added.
        counts: Whether this device's own loss is.
        flush: Whether any device asked to close the window.
    """

    keep: jax.Array
    add: jax.Array
    counts: jax.Array
    flush: jax.Array


def whole_sum_owner() -> jax.Array:
    return jnp.array([[0, 1]], jnp.int32)


def _claim_buffer(state: AccumulateState) -> tuple[AccumulateState, jax.Array, jax.Array]:
    """Marks the buffer as this device's.

    Returns:
        The state; whether what the buffer holds is this device's to add; and whether it is a
        stray share, as after copying one replica's state to all devices in mid-window.
    """
    if state.owners is None:
        return state, jnp.array(True), jnp.array(False)
    me = _axes.position(state.axes.content)[None]
    if state.owners.shape != me.shape:
        raise ValueError(
            f"Each device must get one slot of the state, but this one got {len(state.owners)}. "
            "Pass optax_accum.state_specs(state) in shard_map's in_specs and out_specs."
        )
    mine, whole = (state.owners == me).all(), (state.owners == whole_sum_owner()).all()
    return state._replace(owners=me), mine | (whole & (me[0, 0] == 0)), ~(mine | whole)


def admit(state: AccumulateState, micro: Microbatch) -> tuple[AccumulateState, Verdict]:
    """Counts a microbatch in, or rejects it. The caller does the arithmetic on the buffer."""
    axes, dtype = state.axes.content, state.window.dtype.dtype
    state, mine, stray = _claim_buffer(state)

    weight = micro.weight.astype(dtype)
    valid = _checks.is_valid_weight(weight)
    matters = valid & (weight > 0)
    needed = matters if micro.common_factor is None else micro.common_factor > 0
    flags = (~valid, needed & ~jnp.asarray(micro.finite), jnp.asarray(micro.flush), stray)
    invalid, overflowed, flush, torn = _axes.anywhere(flags, axes)
    accepted, rejected = micro.present & ~invalid, micro.present & invalid
    dropped = accepted & overflowed
    add, counts = (accepted & x & ~dropped for x in (needed, matters))

    exact = micro.weight if micro.weight.dtype == jnp.int32 else weight
    loss_sum = 0 if micro.loss_sum is None else micro.loss_sum
    sums = jnp.stack([jnp.asarray(x, dtype) for x in (weight, loss_sum, micro.weighted_square)])
    shares = _trees.keep_if(counts, (sums, exact, jnp.int32(1)))
    (weight, loss_sum, square), exact, samples = _axes.total(shares, axes)

    # A sum that has lost a device's share cannot be finished, so its microbatches are rejected.
    lost = jnp.where(torn, state.window.microbatches, 0)
    is_open = (state.window.microbatches > 0) & ~torn

    def so_far(total: jax.Array) -> jax.Array:
        return _trees.keep_if(is_open, total)

    window, call, totals, noise = state.window, state.last_call, state.totals, state.noise
    window = window._replace(
        total_weight=so_far(window.total_weight) + weight,
        microbatches=count(so_far(window.microbatches), accepted),
    )
    state = state._replace(
        window=window,
        dropped_in_window=so_far(state.dropped_in_window) | dropped,
        last_call=call._replace(
            loss_sum=so_far(call.loss_sum) + loss_sum,
            loss_weight=so_far(call.loss_weight) + (0 if micro.loss_sum is None else weight),
        ),
        totals=totals._replace(
            total_micro_batches=count(totals.total_micro_batches, accepted),
            total_rejected=count(count(totals.total_rejected, rejected), lost),
            total_dropped=count(totals.total_dropped, dropped),
            lifetime_weight=add_to_tally(totals.lifetime_weight, exact),
        ),
        noise=noise
        and noise._replace(
            weighted_squares=so_far(noise.weighted_squares) + square,
            samples=count(so_far(noise.samples), samples),
        ),
    )
    # An empty window's buffer is left alone until a microbatch comes to overwrite it.
    return state, Verdict(jnp.where(is_open, mine, ~accepted), add, counts, flush)
